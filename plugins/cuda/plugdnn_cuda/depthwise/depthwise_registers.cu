// Depthwise convolution and its transpose, from registers.
//
// Thread  A tile of Down::TILE x Across::TILE pixels and CHANNELS channels. It loads each input row
//         once, straight from memory, and adds it into every output row that it meets. Threads
//         follow the order of the output in memory, so L1 serves the overlap between tiles.
// Floats  One FFMA for each tap.
// Bytes   Four taps of a filter row are gathered into a word, and multiplied by one dp4a.
//         Padding is filled with x's zero point.
// 3-D     If VOLUME, a thread has one slice of the output, and adds up the input slices that it
// meets. w       [block][input of the group, or slice][filter row][word][W_BLOCK channels]. A word
// is a
//         float32 tap, or four integer ones.
// Settings  X_RUN: pixels in one load. ONE_INPUT: a group has one. X_ZERO, WEIGHT_ZERO: x or w has
//         a zero point.
#include "depthwise/outputs.cuh"

constexpr int WORDS = INTEGER_SUMS ? (Across::TAPS + 3) / 4 : Across::TAPS;
using Row = PixelRow<SRC, Across, CHANNELS, X_RUN, X_STRIDE>;
using Filter = Bytes<4 * CHANNELS>[Down::TAPS][WORDS];

// Four pixels of a channel, `step` apart. Those after `last` are any. With step 1 and runs of
// pixels, 4 divides `first`.
inline u32 four_pixels(const Row& row, int first, int step, int last, int channel) {
  u32 from[4], byte[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int pixel = min(first + i * step, last), place = pixel % X_RUN + channel;
    from[i] = row.pieces[pixel / X_RUN].word[place / 4], byte[i] = place % 4;
  }
  if (first >= last && !byte[0]) return from[0];
  if (step == 1 && X_RUN > 1) return X_RUN > 2 ? from[0] : __byte_perm(from[0], from[2], 0x5410);
  auto pair = [&](int i) {  // With several channels, it serves two of them.
    return __byte_perm(from[i], from[i + 1],
                       CHANNELS == 1 ? byte[i] | (4 + byte[i + 1]) << 4
                       : channel & 2 ? 0x7362
                                     : 0x5140);
  };
  const u32 half = channel & 1 ? 0x32 : 0x10;
  if (first + 2 * step >= last) return __byte_perm(pair(0), from[2], half | (4 + byte[2]) << 8);
  return __byte_perm(pair(0), pair(2), half | (half + 0x44) << 8);
}

// A short filter row leaves a byte spare. Shifted into it, the row serves the next output from the
// same word of pixels.
constexpr bool SHARES_WORDS = Across::TAPS < 4 && Across::STRIDE == 1 && Across::DILATION == 1 &&
                              CHANNELS > 1 && !WEIGHT_ZERO;

// The bytes that each word of a filter row meets. Those past the filter's end are any.
struct GatheredRow {
  u32 words[CHANNELS][Across::TILE][WORDS];

  GatheredRow(const Row& row) {
    constexpr int PIXELS = Across::extent(Across::TILE);
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
      u32 aligned[(PIXELS + 3) /
                  4];  // Without dilation, each word is one permutation of two of these.
#pragma unroll
      for (int i = 0; i < PIXELS; i += 4) aligned[i / 4] = four_pixels(row, i, 1, PIXELS - 1, c);
#pragma unroll
      for (int i = 0; i < Across::TILE * WORDS; ++i) {
        const int x = i / WORDS, k = i % WORDS, first = Across::input(x, 4 * k),
                  last = Across::input(x, Across::TAPS - 1);
        if constexpr (Across::DILATION > 1)
          words[c][x][k] = four_pixels(row, first, Across::DILATION, last, c);
        else if (SHARES_WORDS) words[c][x][k] = four_pixels(row, first - x % 2, 1, PIXELS - 1, c);
        else if (first % 4 == 0) words[c][x][k] = aligned[first / 4];
        else
          words[c][x][k] = __byte_perm(aligned[first / 4], aligned[min(first + 3, last) / 4],
                                       0x3210 + first % 4 * 0x1111);
      }
    }
  }
};

template <class Line>
inline void add_row(Sum (&sums)[Across::TILE][CHANNELS], const Line& row,
                    const Bytes<4 * CHANNELS>* taps, const int* zeros) {
#pragma unroll
  for (int k = 0; k < WORDS; ++k)
#pragma unroll
    for (int x = 0; x < Across::TILE; ++x)
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c) {
        if constexpr (INTEGER_SUMS) {
          const u32 pixels = row.words[c][x][k];
          sums[x][c] = dot_bytes<SRC, WEI>(pixels, taps[k].word[c] << 8 * (SHARES_WORDS && x % 2),
                                           sums[x][c]);
          if (WEIGHT_ZERO)
            sums[x][c] -= zeros[c] * dot_bytes<SRC, u8>(pixels, ones(Across::TAPS - 4 * k), 0);
        } else if (Across::input(x, k) >= 0)
          sums[x][c] += row.at(max(Across::input(x, k), 0), c) * __uint_as_float(taps[k].word[c]);
      }
}

// What x's zero point adds to every sum.
inline int zero_point_term(const Filter& filter, int channel, int weight_zero, int x_zero) {
  int total = -Down::TAPS * Across::TAPS * weight_zero;
#pragma unroll
  for (int i = 0; i < Down::TAPS * WORDS; ++i)
    total = dot_bytes<WEI, u8>(filter[i / WORDS][i % WORDS].word[channel], ones(4), total);
  return x_zero * total;
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void depthwise_registers(
    const __grid_constant__ DepthwiseArguments a) {
  const Operands& io = a.io;
  u32 image = blockIdx.x * THREADS + threadIdx.x;
  const bool idle = image >= a.count;
  const u32 inner = fast_divmod(image, a.inner), tile_x = fast_divmod(image, a.across.tiles),
            tile_y = fast_divmod(image, a.down.tiles);
  const u32 channel = (fast_divmod(image, a.outer) * u32(a.inner.size) + inner) * CHANNELS;
  const u32 slice = VOLUME ? fast_divmod(image, a.depth.outputs) : 0;
  u32 group = channel;
  fast_divmod(group, a.multiplier);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (idle) return;

  Writer writer(io, image, channel, slice, /*deferred=*/true);
  Sum sums[Down::TILE][Across::TILE][CHANNELS];
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) {  // Starting from an integer bias saves adding it.
#pragma unroll
    for (int i = 0; i < Down::TILE * Across::TILE; ++i)
      sums[i / Across::TILE][i % Across::TILE][c] = writer.constants[c].integer_bias;
    writer.constants[c].integer_bias = 0;
  }
  const int top = tile_y * Down::STEP + a.down.origin,
            left = tile_x * Across::STEP + a.across.origin;
  const int inputs = VOLUME ? a.depth.taps : ONE_INPUT ? 1 : a.group_inputs;
#pragma unroll 1
  for (int input = 0; input < inputs; ++input) {
    const u32 x_slice = slice * a.depth.stride - a.depth.before + input * a.depth.dilation;
    if (VOLUME && x_slice >= a.depth.size) continue;
    Filter filter;
    const char* const words =
        io.w + 4 * ((channel / W_BLOCK * inputs + input) * Down::TAPS * WORDS * W_BLOCK +
                    channel % W_BLOCK);
#pragma unroll
    for (int i = 0; i < Down::TAPS * WORDS; ++i)
      filter[i / WORDS][i % WORDS].load(words + 4 * W_BLOCK * i);
    int zeros[CHANNELS] = {};
    if constexpr (INTEGER_SUMS) {
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c) {
        if (WEIGHT_ZERO) zeros[c] = weight_zero(io.epilogue, channel + c);
        if (X_ZERO)
          writer.constants[c].integer_bias -=
              zero_point_term(filter, c, zeros[c], io.epilogue.x_zero);
      }
    }
    const u32 padding = X_ZERO ? (io.epilogue.x_zero & 255) * ones(4) : 0;
    const char* const plane = VOLUME
                                  ? plane_of<SRC>(io.x, image, group) + x_slice * io.x.slice_stride
                                  : plane_of<SRC>(io.x, image, group * inputs + input);
#pragma unroll
    for (int n = 0; n < Down::inputs_met(); ++n) {
      const int line = Down::input_met(n);
      const either<INTEGER_SUMS, GatheredRow, Row> row =
          Row(io.x, plane, top + line, left, Down::inside(top, line, io.x.height), padding);
#pragma unroll
      for (int y = 0; y < Down::TILE; ++y)
        if (const int k = Down::tap(y, line); k >= 0) add_row(sums[y], row, filter[k], zeros);
    }
  }
  writer.divide();
#pragma unroll
  for (int y = 0; y < Down::TILE; ++y)
    writer.write(sums[y], tile_y * Down::TILE + y, tile_x * Across::TILE);
}
