// A stride-2 convolution of up to 4 channels of bytes, then 3 x 3 max pooling with stride 2.
//
// Block   Walks down strips of 8 * DEPTH pooled columns, its slots. Blocks share the strips' rows
//         out evenly. One warpgroup multiplies, with the weights of 64 channels in its registers.
//         The other moves x in and the outputs out.
// x       Is quantised if it is GIVEN as floats, and staged in a ring of lines, a word a pixel.
//         A chunk of 16 bytes is then the step from one slot to the next. So a filter row reads two
//         chunks, and wgmma's operand overlaps itself: nothing is unfolded. Each slot has two of
//         the convolution's columns. The second reads a copy of the line that starts 2 pixels on.
// Groups  Chunk DEPTH * r + g is row r of wgmma's group g, and the two copies' groups alternate.
//         So a thread gets adjacent slots, and pooling across needs one shuffle for each channel.
// Pool    Takes the largest int32 sums, so only a quarter of them meet the epilogue. A strip's
//         first slot lacks the column before it, and counts only where that is padding.
// Keeps   The two meet once for each pooled row. While one computes it, the other stages the next
//         row's lines, loads those after them, and writes the row before.
//         One image of x or of the output spans under 2^31 bytes.
// Settings  CHANNELS and TAPS (the filter's rows). ACCESS: how two pixels are loaded. RAGGED: the
//         last window reaches beyond the convolution's columns. VECTORS: 16 outputs are adjacent.
//         CONSTANT: the weights and bias are.
enum PairAccess { pixels, planes, elements };

#include "common/hopper.cuh"
#include "common/image_convolution.cuh"
#include "instructions.cuh"

struct StemArguments {
  Operands io;
  i64 x_channel_stride, out_channel_stride;
  Divisor rows, strips, channel_tiles;  // rows are pooled ones
  u32 share, longer_shares;             // of rows: the first blocks have one more
  int sum_rows, sum_columns, pool_above, pool_before, above, before;  // `before` is even
  float x_inverse, x_low, x_high;
};

constexpr int THREADS = 128, SLOTS = 8 * DEPTH, RING = 16, LEAST = lowest(s32);
constexpr int LINE_BYTES = 2 * (DEPTH + 1) * GROUP_BYTES, PAIRS = 2 * SLOTS + 3;
// The 16 spare bytes spread a matrix's rows over the banks.
constexpr int STAGED_PIXEL = 80, STAGED_BYTES = SLOTS * STAGED_PIXEL;

inline u32 own_index() { return threadIdx.x % THREADS; }
inline void meet_partner() { meet<0, 2 * THREADS>(); }

// Two adjacent pixels of x, as they were given.
struct Pair {
  Bytes<2 * size_of(GIVEN)> pieces[CHANNELS];

  Bits<GIVEN> get(int pixel, int channel) const {
    const int i = ACCESS == pixels ? CHANNELS * pixel + channel : 2 * channel + pixel;
    return pieces[i / 2].get<GIVEN>(i % 2);
  }

  u32 word(const StemArguments& a, int pixel) const {
    const EpilogueArguments& e = a.io.epilogue;
    // Counted from the lowest level, each is within a byte, so one sum packs them all.
    u32 levels = is_float(GIVEN) ? (e.x_zero - lowest(SRC) - ROUNDING_BITS) * ones(CHANNELS) : 0;
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel) {
      u32 level = get(pixel, channel);
      if constexpr (is_float(GIVEN)) {
        const float real = fminf(fmaxf(as_float<GIVEN>(level), a.x_low), a.x_high);
        level = __float_as_uint(__fadd_rn(divide(real, e.x_scale, a.x_inverse), 0x1.8p23f));
      }
      levels += level << 8 * channel;
    }
    return is_float(GIVEN) && SRC == s8 ? levels ^ 0x80808080 : levels;
  }
};

// A thread's share of every line of a strip: one pair of pixels.
struct LineLoader {
  const char* column;  // its first pixel, in the image's first row
  int first_row;
  bool inside[2];

  LineLoader(const StemArguments& a, u32 image, int first_slot, int first_sum_row) {
    const Image& x = a.io.x;
    const int at = 4 * first_slot + 2 - 2 * a.pool_before - a.before + 2 * int(own_index());
    column = x.base + image * x.image_stride + i64(at) * x.column_stride;
    first_row = 2 * first_sum_row - a.above;
    for (int i = 0; i < 2; ++i) inside[i] = own_index() < PAIRS && u32(at + i) < x.width;
  }

  Pair load(const StemArguments& a, int line, bool wanted) const {
    const Image& x = a.io.x;
    const bool exists = wanted && u32(first_row + line) < x.height;
    const char* const from = column + int(u32(first_row + line) * x.row_stride);
    const u32 padding = is_float(GIVEN) ? 0 : a.io.epilogue.x_zero & 255;
    const i64 step = ACCESS == pixels ? 2 * size_of(GIVEN) : a.x_channel_stride;
    Pair pair;
#pragma unroll
    for (int k = 0; k < CHANNELS; ++k) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const bool loads = ACCESS == elements && exists && inside[i];
        const char* const element = from + k * step + i * i64(x.column_stride);
        pair.pieces[k].put<GIVEN>(i, loads ? load_bits<GIVEN>(element, 0) : padding);
      }
      if (ACCESS != elements && exists && inside[0]) pair.pieces[k].load(from + k * step);
    }
    return pair;
  }
};

// Where a thread's pair lies in each copy of a line. A row's first chunk also ends the row before.
struct LineWriter {
  u32 places[2];
  bool starts[2], ends[2];

  explicit LineWriter(u32 ring) {
#pragma unroll
    for (int copy = 0; copy < 2; ++copy) {
      const u32 pair = own_index() - copy, chunk = pair / 2, group = chunk % DEPTH;
      places[copy] = ring + (2 * group + copy) * GROUP_BYTES + chunk / DEPTH * 16 + pair % 2 * 8;
      starts[copy] = chunk < SLOTS, ends[copy] = chunk && chunk <= SLOTS && !group;
    }
  }

  void store(const StemArguments& a, int line, const Pair& pair) const {
    const uint2 words = {pair.word(a, 0), pair.word(a, 1)};
#pragma unroll
    for (int copy = 0; copy < 2; ++copy) {
      const u32 place = places[copy] + u32(line) % RING * LINE_BYTES;
      if (starts[copy]) in_shared<uint2>(place) = words;
      if (ends[copy]) in_shared<uint2>(place + 2 * DEPTH * GROUP_BYTES - 16) = words;
    }
  }
};

// A row of the convolution. A thread has two channels, in two runs of DEPTH slots.
struct SumRow {
  int sums[8 * DEPTH];

  void convolve(const int (&weights)[TAPS][4], u32 ring, int first_line) {
    wgmma_begin();
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      const u32 line = (ring & 0x3FFFF) / 16 + u32(first_line + tap) % RING * (LINE_BYTES / 16);
      const u64 steps = u64(2 * GROUP_BYTES / 16) << 16 | u64(GROUP_BYTES / 16) << 32;
      wgmma(sums, weights[tap], line + steps, tap);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
  }

  // The largest of each slot's three columns, of which the thread's first `columns` exist. Index
  // 2 * run + channel is the order in which outputs are staged.
  void pool(int (&largest)[DEPTH][4], int columns) {
    auto at = [&](int group, int column, int channel, int run) {
      const bool exists = !RAGGED || 2 * (DEPTH * run + group) + column < columns;
      return exists ? sums[4 * (2 * group + column) + 2 * channel + run] : LEAST;
    };
    int before[4];
#pragma unroll
    for (int channel = 0; channel < 2; ++channel) {
      const int neighbour = __shfl_up_sync(~0u, at(DEPTH - 1, 1, channel, 1), 1);
      before[channel] = own_index() % 4 ? neighbour : LEAST;
      before[2 + channel] = at(DEPTH - 1, 1, channel, 0);
    }
#pragma unroll
    for (int group = 0; group < DEPTH; ++group)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int last = at(group, 1, i % 2, i / 2);
        largest[group][i] = max(max(before[i], at(group, 0, i % 2, i / 2)), last);
        before[i] = last;
      }
  }
};

// Two channels by two slots from each thread become 16 adjacent channels of 8 slots.
inline void stage_outputs(u32 staged, int group, u32 outputs) {
  const u32 row = staged + (8 * group + own_index() % 8) * STAGED_PIXEL + own_index() / 32 * 16;
  asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(row), "r"(outputs)
               : "memory");
}

// `to` is the output row at the strip's first slot and the block's first channel.
inline void write_outputs(const StemArguments& a, u32 staged, char* to, int first_slot,
                          int channels) {
  const int channel = own_index() % 4 * 16;
#pragma unroll
  for (int first = 0; first < SLOTS; first += THREADS / 4) {
    const u32 slot = first + own_index() / 4;
    const bool is_whole = slot || (a.pool_before && !first_slot);
    if (slot >= SLOTS || !is_whole || first_slot + int(slot) >= a.io.out.width) continue;
    const auto outputs =
        in_shared<Bytes<16>>(staged + (slot % DEPTH * 8 + slot / DEPTH) * STAGED_PIXEL + channel);
    char* const pixel = to + int(slot) * a.io.out.column_stride;
    if (VECTORS && channel < channels) outputs.store(pixel + channel);
#pragma unroll
    for (int i = 0; i < (VECTORS ? 0 : 16); ++i)
      if (channel + i < channels)
        store_bits<DST>(pixel + (channel + i) * a.out_channel_stride, outputs.get<DST>(i));
  }
}

// A thread's two channels.
struct Filters {
  int weights[TAPS][4];
  ChannelConstants constants[2];

  Filters(const StemArguments& a, int tile) {
    const int4* const packed = reinterpret_cast<const int4*>(a.io.w) + tile * TAPS * THREADS;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      const int4 words = packed[tap * THREADS + own_index()];
      weights[tap][0] = words.x, weights[tap][1] = words.y;
      weights[tap][2] = words.z, weights[tap][3] = words.w;
    }
    for (int i = 0; i < 2; ++i)
      constants[i].fetch(a.io, min(64 * tile + own_index() / 4 * 2 + i, a.io.out_channels - 1));
  }

  // Padding holds x's zero point, so every sum is too large by the same amount.
  void complete(const StemArguments& a) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int total = 0;
#pragma unroll
      for (int k = 0; k < 2 * TAPS; ++k)
        total = dot_bytes<WEI, u8>(weights[k / 2][k % 2 * 2 + i], ones(4), total);
      total += __shfl_xor_sync(~0u, total, 1), total += __shfl_xor_sync(~0u, total, 2);
      constants[i].integer_bias -= a.io.epilogue.x_zero * total;
      constants[i].divide(a.io);
    }
  }
};

// Some pooled rows of one strip.
struct Piece {
  u32 image;
  int first_slot, first_row, count;

  int first_sum_row(const StemArguments& a) const { return 2 * first_row - a.pool_above; }
};

// Calls job(piece) for each piece of this block's share.
template <class Job> inline void for_pieces(const StemArguments& a, u32 block, Job job) {
  u32 index = block * a.share + min(block, a.longer_shares);
  const u32 end = index + a.share + (block < a.longer_shares);
#pragma unroll 1
  while (index < end) {
    u32 image = index;
    const int row = fast_divmod(image, a.rows), strip = fast_divmod(image, a.strips);
    const int count = min(u32(a.rows.size) - row, end - index);
    job(Piece{image, strip * (SLOTS - 1) + a.pool_before - 1, row, count});
    index += count;
  }
}

inline u32 staged_row(u32 ring, int row) {
  return ring + RING * LINE_BYTES + (row & 1) * STAGED_BYTES;
}

inline void move(const StemArguments& a, const Piece& piece, u32 ring, int tile) {
  const Image& out = a.io.out;
  char* const to = out.base + piece.image * out.image_stride + 64 * tile * a.out_channel_stride +
                   pixel_offset(out, piece.first_row, piece.first_slot);
  auto write = [&](int row) {
    write_outputs(a, staged_row(ring, row), to + row * out.row_stride, piece.first_slot,
                  a.io.out_channels - 64 * tile);
  };
  const LineLoader loader(a, piece.image, piece.first_slot, piece.first_sum_row(a));
  const LineWriter writer(ring);
  Pair first[TAPS + 4], next[4];
  auto load_lines = [&](int row) {
#pragma unroll
    for (int i = 0; i < 4; ++i) next[i] = loader.load(a, TAPS + 4 * row + i, row < piece.count);
  };
#pragma unroll
  for (int i = 0; i < TAPS + 4; ++i) first[i] = loader.load(a, i, true);
#pragma unroll
  for (int i = 0; i < TAPS + 4; ++i) writer.store(a, i, first[i]);
  publish_shared_memory();
  load_lines(1);
  meet_partner();
#pragma unroll 1
  for (int row = 0; row < piece.count; ++row) {
#pragma unroll
    for (int i = 0; i < 4; ++i) writer.store(a, TAPS + 4 * row + 4 + i, next[i]);
    publish_shared_memory();
    if (row) write(row - 1);
    load_lines(row + 2);  // Any earlier, and the fence would wait for them.
    meet_partner();
  }
  write(piece.count - 1);
}

inline void compute(const StemArguments& a, const Piece& piece, u32 ring, const Filters& filters) {
  const int sum_row = piece.first_sum_row(a);
  const int own_slot = piece.first_slot + own_index() % 4 * 2 * DEPTH;
  const int columns = a.sum_columns - (2 * own_slot + 1 - a.pool_before);
  SumRow sums = {};
  // The nearest row stands in for one that is padding.
  auto pool_row = [&](int row, int (&largest)[DEPTH][4]) {
    sums.convolve(filters.weights, ring,
                  2 * (min(max(sum_row + row, 0), a.sum_rows - 1) - sum_row));
    sums.pool(largest, columns);
  };
  int above[DEPTH][4], last[DEPTH][4];
  meet_partner();
  pool_row(0, above);
#pragma unroll 1
  for (int row = 0; row < piece.count; ++row) {
    pool_row(2 * row + 1, last);
#pragma unroll
    for (int i = 0; i < 4 * DEPTH; ++i)
      above[i / 4][i % 4] = max(above[i / 4][i % 4], last[i / 4][i % 4]);
    pool_row(2 * row + 2, last);
#pragma unroll
    for (int group = 0; group < DEPTH; ++group) {
      int window[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        window[i] = max(above[group][i], last[group][i]), above[group][i] = last[group][i];
      const auto outputs =
          apply_channel_epilogues<4, 2>(window, filters.constants, {}, {}, a.io.epilogue);
      stage_outputs(staged_row(ring, row), group, outputs.word[0]);
    }
    meet_partner();
  }
}

extern "C" __global__ __launch_bounds__(2 * THREADS,
                                        2) void stem(const __grid_constant__ StemArguments a) {
  extern __shared__ __align__(128) char shared[];
  const u32 ring = shared_address(shared);
  u32 block = blockIdx.x;
  const int tile = fast_divmod(block, a.channel_tiles);
  // The shuffle tells the compiler that the warpgroup's number is uniform.
  if (__shfl_sync(~0u, threadIdx.x / THREADS, 0)) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 96;");
    wait_for_earlier_kernels();
    let_next_kernel_start();
    for_pieces(a, block, [&](const Piece& piece) { move(a, piece, ring, tile); });
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
    if (!CONSTANT) wait_for_earlier_kernels();
    Filters filters(a, tile);
    filters.complete(a);
    for_pieces(a, block, [&](const Piece& piece) { compute(a, piece, ring, filters); });
  }
}
