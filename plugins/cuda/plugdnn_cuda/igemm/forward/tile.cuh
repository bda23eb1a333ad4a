// A warp's way from sums to outputs, for every implicit GEMM kernel.
//
// Settings  MIXED_GROUPS: float groups share a tile. STAGED_STORES: the output's channels are
//         adjacent, but too loosely aligned for vectors longer than a word.
#pragma once
#include "igemm/forward/tile_inputs.cuh"

// One float output by itself, from its own group's inputs alone.
inline void write_one_output(const ConvArguments& a, const Position& p, int column, int channel) {
  constexpr int SIZE = size_of(SRC);
  const int begin = channel / a.group_outputs * a.group_inputs;
  const int row = packed_row_of(channel - first_output_of(a, column), RUN);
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
      const i64 weight = step * COLUMNS * K_TILE + swizzled(row * K_TILE + byte % K_TILE, K_TILE);
      sum += as_float<SRC>(load_bits<SRC>(a.x.base, pixel + c * SIZE)) *
             as_float<WEI>(load_bits<WEI>(a.packed, weight));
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
struct WarpTile : TileInputs {
  Sum sums[ROW_BLOCKS][WARP_SUMS];
  int x_sums[ROW_BLOCKS][4];  // each row's sum of x, twice, if WEIGHT_ZERO

  using TileInputs::TileInputs;

  Sum& sum(int row, int span, int i) {
    return sums[row / 2][span * SPAN / 2 + i / 2 * 4 + row % 2 * 2 + i % 2];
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
      if (p.exists && channel < end_of_band(a, column)) write_one_output(a, p, column, channel);
    }
  }

  // Stores a span of the warp's 8 rows, whose pixels have any alignment. The runs pass through the
  // warp's scratch, so that the lanes of one store have adjacent channels.
  void store_staged(const ConvArguments& a, const Run<DST, RUN>& run, char* first, int span) const {
    constexpr int SIZE = size_of(DST), UNIT = VECTORS ? VECTORS : 1;
    constexpr int LANES = SPAN / UNIT < 32 ? SPAN / UNIT : 32;
    constexpr Type MOVED = VECTORS ? s32 : DST;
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
      for (int done = 0; done < SPAN; done += LANES * UNIT) {
        const int i = done + lane % LANES * UNIT;
        if (pixel && i < left)
          store_bits<MOVED>(pixel + (span * SPAN + i) * SIZE,
                            load_bits<MOVED>(scratch, (row * SPAN + i) * SIZE));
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
        if constexpr (STAGED_STORES) {
          store_staged(a, outputs, to.exists[row] ? to.at[row] : nullptr, span);
        } else if constexpr (VECTORS) {
#pragma unroll
          for (int i = 0; i < RUN; i += PIECE)
            if (to.exists[row] && i < left)
              outputs.template part<bytes_of(DST, PIECE)>(i / PIECE).store(
                  to.at[row] + bytes_of(DST, span * SPAN + i));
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
