// A warp's way from sums to outputs, for every implicit GEMM kernel.
//
// Sums lie as mma and wgmma have them: in each 16 x 8 block, lane l holds rows l / 4 and l / 4 + 8
// of columns 2 (l % 4) and the next.
//
// Settings  COLUMNS: output channels of a block. WARP_COLUMNS, ROW_BLOCKS, ROW_STEP: a warp has
//         ROW_BLOCKS blocks of 16 rows, ROW_STEP apart. OUT_ZERO, WEIGHT_ZERO: those zero points
//         may be other than 0. MIXED_GROUPS: float groups share a tile. HELD_TABLES,
//         EARLY_RESIDUAL: what waits in registers during the main loop; binary operands that
//         differ in every output go with z. WHOLE_COLUMNS: no tile has
//         a channel tail.
#pragma once
#include "igemm/forward/gemm.cuh"
#include "common/epilogue_vector.cuh"

constexpr int WARP_SUMS = WARP_COLUMNS / 2, THREAD_ROWS = 2 * ROW_BLOCKS;
// Thanks to the packed order, a thread has RUN adjacent channels in every SPAN.
constexpr int LONGEST_RUN = WARP_COLUMNS / 4 & -(WARP_COLUMNS / 4);  // a power of two
constexpr int RUN = 16 / size_of(DST) < LONGEST_RUN ? 16 / size_of(DST) : LONGEST_RUN;
constexpr int SPAN = 4 * RUN, SPANS = WARP_COLUMNS / SPAN;
constexpr int CHANNEL_OPERANDS = count_operands(form_per_oc);

// The epilogue's constants for a block's columns, in shared memory. They depend on x's scale and
// zero point, which may change from call to call, so each block works them out. Within a span the
// four lanes' values alternate in fours, so that reading them causes no bank conflict.
struct __align__(16) ChannelTable {
  float multiplier[COLUMNS];
  float floats[1 + CHANNEL_OPERANDS][COLUMNS];  // the float bias, then binary operands
  int integer_bias[COLUMNS], weight_zero[COLUMNS];

  template <int THREADS> void fill(const ConvArguments& a, int first_channel) {
    constexpr int EACH = (COLUMNS + THREADS - 1) / THREADS;
    // All loads leave before the first is used: behind a ring of stages, each trip takes a
    // microsecond.
    struct {
      Bits<BIAS> bias;
      int total, zero;
      float scale, operands[OPERAND_SLOTS];
    } loaded[EACH] = {};
#pragma unroll
    for (int n = 0; n < EACH; ++n) {
      const int i = n * THREADS + threadIdx.x % THREADS;
      const int channel =
          min(first_channel + i / SPAN * SPAN + i % 16 / 4 * RUN + i % SPAN / 16 * 4 + i % 4,
              a.out_channels - 1);
      if constexpr (BIAS != none) loaded[n].bias = load_bits<BIAS>(a.bias, channel * a.bias_stride);
      if constexpr (INTEGER_SUMS) loaded[n].total = a.totals[channel];
      if constexpr (SCALED) loaded[n].scale = weight_scale(a.epilogue, channel);
      if constexpr (WEIGHT_ZERO) loaded[n].zero = ::weight_zero(a.epilogue, channel);
      for_operands([&](auto operand) {
        using O = decltype(operand);
        const Pixels& tensor = a.operands[O::INDEX];
        if constexpr (O::FORM == form_per_oc)
          loaded[n].operands[O::PLACE] = operand_value<O::STEP>(
              Place{tensor.base, channel * tensor.channel_stride}, a.epilogue);
      });
    }
    // Signed nibbles are widened with 8 added, which is cheaper than extending their signs.
    const int x_origin = a.epilogue.x_zero + (SRC == s4 ? 8 : 0);
#pragma unroll
    for (int n = 0; n < EACH; ++n) {
      const int i = n * THREADS + threadIdx.x % THREADS;
      if (COLUMNS % THREADS && i >= COLUMNS) break;
      if constexpr (INTEGER_SUMS)
        integer_bias[i] =
            (INTEGER_BIAS ? as_integer<BIAS>(loaded[n].bias) : 0) - x_origin * loaded[n].total;
      if constexpr (SCALED) multiplier[i] = multiplier_for(a.epilogue, loaded[n].scale);
      if constexpr (FLOAT_BIAS) floats[0][i] = scaled_bias(a.epilogue, loaded[n].bias);
      if constexpr (WEIGHT_ZERO) weight_zero[i] = loaded[n].zero;
#pragma unroll
      for (int k = 0; k < CHANNEL_OPERANDS; ++k) floats[1 + k][i] = loaded[n].operands[k];
    }
  }
};

// One span of the table, as one thread needs it.
struct SpanConstants {
  __align__(16) float multiplier[RUN], float_bias[RUN], operands[OPERAND_SLOTS][RUN];
  __align__(16) int integer_bias[RUN], weight_zero[RUN];

  // Loads those that stay in registers from tile to tile (the first HELD_TABLES), or the others.
  template <bool HELD> void load(const ChannelTable& table, int first_slot) {
    int count = 0;
    auto load_if = [&](bool used, void* to, const void* from) {
      if (!used || (count++ < HELD_TABLES) != HELD) return;
#pragma unroll
      for (int i = 0; i < RUN / 4; ++i)
        static_cast<Bytes<16>*>(to)[i] =
            static_cast<const Bytes<16>*>(from)[first_slot / 4 + 4 * i];
    };
    load_if(SCALED, multiplier, table.multiplier);
    load_if(INTEGER_SUMS, integer_bias, table.integer_bias);
    load_if(FLOAT_BIAS, float_bias, table.floats[0]);
    load_if(WEIGHT_ZERO, weight_zero, table.weight_zero);
#pragma unroll
    for (int k = 0; k < CHANNEL_OPERANDS; ++k) load_if(true, operands[k], table.floats[1 + k]);
  }
};

struct ThreadConstants {
  const ChannelTable& table;
  int first_slot;
  SpanConstants held[SPANS];

  ThreadConstants(const ChannelTable& table, int warp_column, int lane)
      : table(table), first_slot(warp_column + lane % 4 * 4) {}

  void hold() {
#pragma unroll
    for (int span = 0; span < SPANS; ++span) held[span].load<true>(table, first_slot + span * SPAN);
  }
  SpanConstants of(int span) const {
    SpanConstants all = held[span];
    all.load<false>(table, first_slot + span * SPAN);
    return all;
  }
};

using Residuals = Run<RESIDUAL, RUN>;
constexpr int PIECE =
    VECTORS && VECTORS < RUN ? VECTORS : RUN;  // the channels of one load or store

// One float output by itself, from its own group's inputs alone.
inline void write_one_output(const ConvArguments& a, const Position& p, int channel) {
  constexpr int SIZE = size_of(SRC);
  const int column = channel / COLUMNS, begin = channel / a.group_outputs * a.group_inputs;
  const int first_input = first_input_of(a, column);
  float sum = 0;
  Tap tap;
#pragma unroll 1
  for (int t = 0; t < a.taps; ++t, tap.advance(a)) {
    i64 pixel = p.image * a.x.image_stride;
    bool inside = true;
#pragma unroll
    for (int i = 0; i < DIMS; ++i) {
      const int at = input_of(a.axes[i], p.along[i], 0) + tap.by[i];
      inside &= u32(at) < a.axes[i].size;
      pixel += at * a.x.strides[i];
    }
#pragma unroll 1
    for (int c = begin; inside && c < begin + a.group_inputs; ++c) {
      const int byte = (c - first_input) * SIZE;
      const i64 step =
          i64(column) * a.k_tiles * a.taps +
          (CHANNELS_INNER ? t * a.k_tiles + byte / K_TILE : byte / K_TILE * a.taps + t);
      const i64 weight =
          step * COLUMNS * K_TILE +
          swizzled(packed_row_of(channel % COLUMNS, RUN) * K_TILE + byte % K_TILE, K_TILE);
      sum += as_float<SRC>(load_bits<SRC>(a.x.base, pixel + c * SIZE)) *
             as_float<SRC>(load_bits<SRC>(a.packed, weight));
    }
  }
  float bias = 0, z = 0;
  if constexpr (FLOAT_BIAS)
    bias = scaled_bias(a.epilogue, load_bits<BIAS>(a.bias, channel * a.bias_stride));
  if constexpr (RESIDUAL != none)
    z = centred<RESIDUAL>(load_bits<RESIDUAL>(address_of<RESIDUAL>(a.z, p, channel), 0),
                          a.epilogue.z_zero);
  const Bits<DST> bits =
      apply_epilogue(sum, multiplier_of(a.epilogue, channel), bias, z, a.epilogue, [&](auto step) {
        constexpr int K = operands_before(decltype(step)::VALUE);
        return Place{address_of<s8, false>(a.operands[K], p, channel), 0};
      });
  store_bits<DST>(address_of<DST>(a.out, p, channel), bits);
}

// One warp's part of a tile.
struct WarpTile {
  Sum sums[ROW_BLOCKS][WARP_SUMS];
  int x_sums[ROW_BLOCKS][4];  // each row's sum of x, twice, if WEIGHT_ZERO
  // Runs of z, and of each binary operand in the first bytes of a RunRoom.
  using RunRoom = Bytes<OPERANDS ? 4 * RUN : 4>;
  static constexpr int EARLY_ROWS = EARLY_RESIDUAL ? THREAD_ROWS : 1,
                       EARLY_SPANS = EARLY_RESIDUAL ? SPANS : 1;
  Residuals z[EARLY_ROWS][EARLY_SPANS];
  RunRoom early_operands[OPERAND_SLOTS][EARLY_ROWS][EARLY_SPANS];
  float row_operands[OPERAND_SLOTS][THREAD_ROWS];
  u32 first_row;  // this thread's, in the whole GEMM
  int first_channel;

  WarpTile(u32 warp_row, int warp_channel, int lane)
      : first_row(warp_row + lane / 4), first_channel(warp_channel + lane % 4 * RUN) {}

  Sum& sum(int row, int span, int i) {
    return sums[row / 2][span * SPAN / 2 + i / 2 * 4 + row % 2 * 2 + i % 2];
  }
  Position position(const ConvArguments& a, int row) const {
    return position_of(a, first_row + row / 2 * ROW_STEP + row % 2 * 8);
  }

  // A value for each row. Neighbouring lanes have the same rows, so they share out the divisions.
  template <class T, class Of>
  void for_rows(const ConvArguments& a, T (&values)[THREAD_ROWS], Of of) const {
    constexpr int SHARERS = !DIMS ? 1 : THREAD_ROWS % 4 ? 2 : 4;
#pragma unroll
    for (int first = 0; first < THREAD_ROWS; first += SHARERS) {
      const T own = of(position(a, first + threadIdx.x % SHARERS));
#pragma unroll
      for (int i = 0; i < SHARERS; ++i)
        values[first + i] = SHARERS > 1 ? __shfl_sync(~0u, own, i, SHARERS) : own;
    }
  }

  // Where the thread's first channel lies in each row of a tensor.
  struct Places {
    char* at[THREAD_ROWS];
    bool exists[THREAD_ROWS];
  };
  template <Type T, bool ADJACENT = VECTORS != 0>
  Places places_in(const ConvArguments& a, const Pixels& tensor) const {
    Places places = {};
    if constexpr (T != none) {
      i64 offsets[THREAD_ROWS];
      for_rows(a, places.exists, [](const Position& p) { return p.exists; });
      for_rows(a, offsets,
               [&](const Position& p) { return address_of<T>(tensor, p, 0) - tensor.base; });
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row)
        places.at[row] =
            tensor.base + offsets[row] + channel_offset<T, ADJACENT>(tensor, first_channel);
    }
    return places;
  }

  int channels_left(const ConvArguments& a, int span) const {
    return WHOLE_COLUMNS ? RUN : a.out_channels - first_channel - span * SPAN;
  }

  void clear() {
#pragma unroll
    for (int block = 0; block < ROW_BLOCKS; ++block) {
#pragma unroll
      for (int i = 0; i < WARP_SUMS; ++i) sums[block][i] = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) x_sums[block][i] = 0;
    }
  }

  // Loaders pad with 0, not with x's zero point, yet the integer bias takes zx * w away for every
  // tap. So a border pixel's sums start from what is taken away too much.
  void start_at_borders(const ConvArguments& a) {
    if constexpr (INTEGER_SUMS && DIMS > 0) {
      u32 kinds[THREAD_ROWS], any = 0;
      for_rows(a, kinds, [&](const Position& p) {
        u32 kind = 0;
#pragma unroll
        for (int i = DIMS - 1; i >= 0; --i)
          kind = kind * a.axes[i].classes + class_of(a.axes[i], p.along[i]);
        if (!p.exists) kind = 0;
        any |= kind;
        return kind;
      });
      if (!__any_sync(~0u, any)) return clear();
#pragma unroll
      for (int i = 0; i < 4 * ROW_BLOCKS; ++i) x_sums[i / 4][i % 4] = 0;
      // With no branch between them, all the loads travel together.
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row) {
        const int* missing =
            a.missing + kinds[row] * u32(a.column_tiles.size) * COLUMNS + first_channel;
#pragma unroll
        for (int i = 0; i < SPANS * RUN; i += 4) {
          int4 w = {};
          asm volatile(
              "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::evict_last.v4.s32 {%0, %1, "
              "%2, %3}, [%4]; }"
              : "+r"(w.x), "+r"(w.y), "+r"(w.z), "+r"(w.w)
              : "l"(missing + i / RUN * SPAN + i % RUN), "r"(kinds[row]));
          const int weights[] = {w.x, w.y, w.z, w.w};
#pragma unroll
          for (int j = 0; j < 4; ++j)
            sum(row, i / RUN, i % RUN + j) = a.epilogue.x_zero * weights[j];
        }
      }
    }
  }

  void start(const ConvArguments& a) {
    if (INTEGER_SUMS && DIMS && a.epilogue.x_zero && a.classes > 1) start_at_borders(a);
    else clear();
  }

  template <Type T, bool ADJACENT>
  Run<T, RUN> load_run(const ConvArguments& a, const Pixels& tensor, const char* from, bool exists,
                       int span) const {
    Run<T, RUN> values = {};
    const int left = exists ? channels_left(a, span) : 0;
    if constexpr (ADJACENT) {
#pragma unroll
      for (int i = 0; i < RUN; i += PIECE)
        if (i < left)
          values.template part<bytes_of(T, PIECE)>(i / PIECE).load(from +
                                                                   bytes_of(T, span * SPAN + i));
    } else {
#pragma unroll
      for (int i = 0; i < RUN; ++i)
        values.template put<T>(
            i, i < left ? load_bits<T>(from, (span * SPAN + i) * tensor.channel_stride) : 0);
    }
    return values;
  }

  // Starts a tensor on its way: into registers, by `keep`, if there is room, and else into L2.
  template <Type T, bool ADJACENT, class Keep>
  void request(const ConvArguments& a, const Pixels& tensor, Keep keep) const {
    const Places from = places_in<T, ADJACENT>(a, tensor);
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row)
#pragma unroll
      for (int span = 0; span < SPANS; ++span) {
        if constexpr (EARLY_RESIDUAL)
          keep(row, span, load_run<T, ADJACENT>(a, tensor, from.at[row], from.exists[row], span));
        else if (ADJACENT && from.exists[row] && channels_left(a, span) > 0)
          asm volatile("prefetch.global.L2 [%0];" ::"l"(from.at[row] + bytes_of(T, span * SPAN)));
      }
  }

  // z, and the binary operands that the channel table does not have.
  void request_residuals(const ConvArguments& a) {
    if constexpr (RESIDUAL != none)
      request<RESIDUAL, VECTORS != 0>(
          a, a.z, [&](int row, int span, Residuals run) { z[row][span] = run; });
    for_operands([&](auto operand) {
      using O = decltype(operand);
      const Pixels& tensor = a.operands[O::INDEX];
      if constexpr (O::FORM == form_per_pixel) {
        const Places from = places_in<O::TYPE, false>(a, tensor);
#pragma unroll
        for (int row = 0; row < THREAD_ROWS; ++row)
          row_operands[O::INDEX][row] =
              from.exists[row] ? operand_value<O::STEP>(Place{from.at[row], 0}, a.epilogue) : 0;
      } else if constexpr (O::FORM != form_per_oc)
        request<O::TYPE, O::FORM == form_axb>(a, tensor, [&](int row, int span, auto run) {
          early_operands[O::INDEX][row][span].take(run);
        });
    });
  }

  template <Type T>
  void prefetch(const ConvArguments& a, const Pixels& tensor, u32 rows_later, int lane) const {
    constexpr int LINES = (bytes_of(T, WARP_COLUMNS) + 127) / 128, PER_LINE = 8 * per_chunk(T);
    const Position p =
        position_of(a, first_row + rows_later + lane % 4 % 2 * 8 + lane % 4 / 2 * ROW_STEP);
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      const int channel = first_channel - lane % 4 * RUN + line * PER_LINE;
      if (p.exists && lane % 4 < THREAD_ROWS && channel < a.out_channels)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(address_of<T>(tensor, p, channel)));
    }
  }

  // Starts those of a tile that is this many rows later on their way into L2, a line for each lane.
  void prefetch_residuals(const ConvArguments& a, u32 rows_later, int lane) const {
    if constexpr (RESIDUAL != none && VECTORS) prefetch<RESIDUAL>(a, a.z, rows_later, lane);
    for_operands([&](auto operand) {
      using O = decltype(operand);
      if constexpr (O::FORM == form_axb)
        prefetch<O::TYPE>(a, a.operands[O::INDEX], rows_later, lane);
    });
  }

  void write(const ConvArguments& a, const ThreadConstants& constants) {
    const Places to = places_in<DST>(a, a.out),
                 from = places_in<EARLY_RESIDUAL ? none : RESIDUAL>(a, a.z);
    if constexpr (MIXED_GROUPS) {
      // Zero weights hide other groups' inputs, unless those are infinite or NaN.
      float all = 0;
#pragma unroll
      for (int i = 0; i < ROW_BLOCKS * WARP_SUMS; ++i) all += sums[i / WARP_SUMS][i % WARP_SUMS];
      if (STAGED_STORES ? __all_sync(~0u, all == all) : all == all)
        write_sums(a, constants, to, from);
      else write_from_scratch(a);
      __syncwarp();
    } else write_sums(a, constants, to, from);
  }

  void write_from_scratch(const ConvArguments& a) const {
#pragma unroll 1
    for (int job = 0; job < THREAD_ROWS * SPANS * RUN; ++job) {
      const Position p = position(a, job % THREAD_ROWS);
      const int i = job / THREAD_ROWS, channel = first_channel + i / RUN * SPAN + i % RUN;
      if (p.exists && channel < a.out_channels) write_one_output(a, p, channel);
    }
  }

  OperandValues<RUN> operands_of(const ConvArguments& a, const SpanConstants& c,
                                 const RunRoom* runs, int row) const {
    OperandValues<RUN> values;
    for_operands([&](auto operand) {
      using O = decltype(operand);
#pragma unroll
      for (int i = 0; i < RUN; ++i)
        values.of[O::INDEX][i] = O::FORM == form_per_oc ? c.operands[O::PLACE][i]
                                 : O::FORM == form_per_pixel
                                     ? row_operands[O::INDEX][row]
                                     : operand_at<O>(runs[O::INDEX], i, a.epilogue);
    });
    return values;
  }

  // Stores a span of the warp's 8 rows, whose pixels have any alignment. The runs pass through the
  // warp's scratch, so that the lanes of one store have adjacent channels.
  void store_staged(const ConvArguments& a, const Run<DST, RUN>& run, char* first, int span) const {
    constexpr int SIZE = size_of(DST), LANES = SPAN < 32 ? SPAN : 32;
    extern __shared__ __align__(1024) char control_bytes[];
    const int lane = threadIdx.x % 32;
    const int left = WHOLE_COLUMNS ? SPAN : channels_left(a, span) + lane % 4 * RUN;
    char* const scratch = control_bytes + CONTROL_BYTES - 512 * (threadIdx.x / 32 + 1);
    __syncwarp();
    run.store(scratch + lane * RUN * SIZE);
    __syncwarp();
#pragma unroll
    for (int rows = 0; rows < 8; rows += 32 / LANES) {
      const int row = rows + lane / LANES;
      char* const pixel = reinterpret_cast<char*>(__shfl_sync(~0u, u64(first), 4 * row));
#pragma unroll
      for (int done = 0; done < SPAN; done += LANES) {
        const int i = done + lane % LANES;
        if (pixel && i < left)
          store_bits<DST>(pixel + (span * SPAN + i) * SIZE,
                          load_bits<DST>(scratch, (row * SPAN + i) * SIZE));
      }
    }
  }

  void write_sums(const ConvArguments& a, const ThreadConstants& constants, const Places& to,
                  const Places& from) {
    Places operand_places[OPERAND_SLOTS];
    for_operands([&](auto operand) {
      using O = decltype(operand);
      if constexpr (O::FORM >= form_axb && !EARLY_RESIDUAL)
        operand_places[O::INDEX] = places_in<O::TYPE, O::FORM == form_axb>(a, a.operands[O::INDEX]);
    });
#pragma unroll
    for (int span = 0; span < SPANS; ++span) {
      const int left = channels_left(a, span);
      const SpanConstants c = constants.of(span);
      Residuals residuals[THREAD_ROWS];
      RunRoom runs[THREAD_ROWS][OPERAND_SLOTS];
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row) {
        if constexpr (EARLY_RESIDUAL) residuals[row] = z[row][span];
        else if constexpr (RESIDUAL != none)
          residuals[row] =
              load_run<RESIDUAL, VECTORS != 0>(a, a.z, from.at[row], to.exists[row], span);
        for_operands([&](auto operand) {
          using O = decltype(operand);
          if constexpr (O::FORM < form_axb) return;
          else if constexpr (EARLY_RESIDUAL)
            runs[row][O::INDEX] = early_operands[O::INDEX][row][span];
          else
            runs[row][O::INDEX].take(load_run<O::TYPE, O::FORM == form_axb>(
                a, a.operands[O::INDEX], operand_places[O::INDEX].at[row], to.exists[row], span));
        });
      }
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row) {
        Sum totals[RUN];
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
          totals[i] = sum(row, span, i);
          if (INTEGER_SUMS) totals[i] += c.integer_bias[i];
          if (WEIGHT_ZERO) totals[i] -= c.weight_zero[i] * x_sums[row / 2][row % 2 * 2];
        }
        auto outputs =
            apply_epilogue_vector<RUN>(totals, c.multiplier, c.float_bias, residuals[row],
                                       operands_of(a, c, runs[row], row), a.epilogue);
        if constexpr (VECTORS) {
#pragma unroll
          for (int i = 0; i < RUN; i += PIECE)
            if (to.exists[row] && i < left)
              outputs.template part<bytes_of(DST, PIECE)>(i / PIECE).store(
                  to.at[row] + bytes_of(DST, span * SPAN + i));
        } else if constexpr (STAGED_STORES) {
          store_staged(a, outputs, to.exists[row] ? to.at[row] : nullptr, span);
        } else {
#pragma unroll
          for (int i = 0; i < RUN; ++i)
            if (to.exists[row] && i < left)
              store_bits<DST>(to.at[row] + (span * SPAN + i) * a.out.channel_stride,
                              outputs.template get<DST>(i));
        }
      }
    }
  }
};
