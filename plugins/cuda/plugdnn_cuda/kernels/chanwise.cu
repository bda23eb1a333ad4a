// Depthwise convolution and its transpose, from registers.
//
// Thread  A tile of Down::TILE x Across::TILE pixels and CHANNELS channels. It loads each input row
//         once, straight from memory, and adds it into every output row that it meets. Threads
//         follow the order of the output in memory, so L1 serves the overlap between tiles.
// Floats  One FFMA for each tap.
// Bytes   Four taps of a filter row are gathered into a word, and multiplied by one dp4a.
//         Padding is filled with x's zero point.
// w       [block][input of the group][filter row][word][W_BLOCK channels]. A word is a float32
//         tap, or four integer ones.
// Settings  X_RUN: pixels in one load. ONE_INPUT: a group has one. WEIGHT_ZERO: w has a zero point.
#include "chanwise.cuh"

constexpr int WORDS = INTEGER_SUMS ? (Across::TAPS + 3) / 4 : Across::TAPS;
using Row = PixelRow<SRC, Across, CHANNELS, X_RUN, X_STRIDE>;
using Filter = Bytes<4 * CHANNELS>[Down::TAPS][WORDS];

// The bytes that taps 4 * word and on meet. Those past the filter's end are any.
inline u32 gather(const Row& row, int output, int word, int channel) {
  int pixel[4];
  u32 from[4], byte[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pixel[i] = Across::input(output, min(4 * word + i, Across::TAPS - 1));
    const int place = pixel[i] % X_RUN + channel;
    from[i] = row.pieces[pixel[i] / X_RUN].word[place / 4], byte[i] = place % 4;
  }
  if (X_RUN >= 4 && Across::DILATION == 1) {
    auto index = [&](int i) { return byte[i] + (pixel[i] / 4 == pixel[0] / 4 ? 0 : 4); };
    return __byte_perm(from[0], from[3], index(0) | index(1) << 4 | index(2) << 8 | index(3) << 12);
  }
  if (CHANNELS > 1) {  // Each pair of pixels serves two channels, and two outputs.
    const int interleave = channel & 2 ? 0x7362 : 0x5140;
    const u32 low = __byte_perm(from[0], from[1], interleave);
    if (pixel[2] == pixel[3]) return __byte_perm(low, from[2], (channel & 1 ? 0x32 : 0x10) | (4 + byte[2]) << 8);
    return __byte_perm(low, __byte_perm(from[2], from[3], interleave), channel & 1 ? 0x7632 : 0x5410);
  }
  const u32 low = __byte_perm(from[0], from[1], byte[0] | (4 + byte[1]) << 4);
  return __byte_perm(low, __byte_perm(from[2], from[3], byte[2] | (4 + byte[3]) << 4), 0x5410);
}

template <class T>
inline void add_row(T (&sums)[Across::TILE][CHANNELS], const Row& row, const Bytes<4 * CHANNELS>* taps, const int* zeros) {
#pragma unroll
  for (int k = 0; k < WORDS; ++k)
#pragma unroll
    for (int x = 0; x < Across::TILE; ++x)
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c) {
        if constexpr (INTEGER_SUMS) {
          const u32 pixels = gather(row, x, k, c);
          sums[x][c] = dot_bytes<SRC, WEI>(pixels, taps[k].word[c], sums[x][c]);
          if (WEIGHT_ZERO) sums[x][c] -= zeros[c] * dot_bytes<SRC, u8>(pixels, ones(Across::TAPS - 4 * k), 0);
        } else if (Across::input(x, k) >= 0)
          sums[x][c] += row.at(max(Across::input(x, k), 0), c) * __uint_as_float(taps[k].word[c]);
      }
}

// What x's zero point adds to every sum.
inline int zero_point_term(const Filter& filter, int channel, int weight_zero, int x_zero) {
  int total = -Down::TAPS * Across::TAPS * weight_zero;
#pragma unroll
  for (int i = 0; i < Down::TAPS * WORDS; ++i) total = dot_bytes<WEI, u8>(filter[i / WORDS][i % WORDS].word[channel], ones(4), total);
  return x_zero * total;
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void chanwise(const __grid_constant__ ChanwiseArguments a) {
  const Operands& io = a.io;
  u32 image = blockIdx.x * THREADS + threadIdx.x;
  const bool idle = image >= a.count;
  const u32 inner = peel(image, a.inner), tile_x = peel(image, a.across.tiles), tile_y = peel(image, a.down.tiles);
  const u32 channel = (peel(image, a.outer) * u32(a.inner.size) + inner) * CHANNELS;
  u32 group = channel;
  peel(group, a.multiplier);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (idle) return;

  Writer writer(io, image, channel);
  Sum sums[Down::TILE][Across::TILE][CHANNELS] = {};
  const int top = tile_y * Down::STEP + a.down.origin, left = tile_x * Across::STEP + a.across.origin;
  const int inputs = ONE_INPUT ? 1 : a.group_inputs;
#pragma unroll 1
  for (int input = 0; input < inputs; ++input) {
    Filter filter;
    const char* const words = io.w + 4 * ((channel / W_BLOCK * inputs + input) * Down::TAPS * WORDS * W_BLOCK + channel % W_BLOCK);
#pragma unroll
    for (int i = 0; i < Down::TAPS * WORDS; ++i) filter[i / WORDS][i % WORDS].load(words + 4 * W_BLOCK * i);
    int zeros[CHANNELS] = {};
    if constexpr (INTEGER_SUMS) {
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c) {
        if (WEIGHT_ZERO) zeros[c] = weight_zero(io.tail, channel + c);
        writer.constants[c].integer_bias -= zero_point_term(filter, c, zeros[c], io.tail.x_zero);
      }
    }
    const u32 padding = INTEGER_SUMS ? (io.tail.x_zero & 255) * ones(4) : 0;
    const char* const plane = plane_of<SRC>(io.x, image, group * inputs + input);
#pragma unroll
    for (int line = 0; line < Down::extent(Down::TILE); ++line) {
      const Row row(io.x, plane, top + line, left, Down::inside(top, line, io.x.height), padding);
#pragma unroll
      for (int y = 0; y < Down::TILE; ++y)
#pragma unroll
        for (int k = 0; k < Down::TAPS; ++k)
          if (Down::input(y, k) == line) add_row(sums[y], row, filter[k], zeros);
    }
  }
#pragma unroll
  for (int y = 0; y < Down::TILE; ++y) writer.write(sums[y], tile_y * Down::TILE + y, tile_x * Across::TILE);
}
