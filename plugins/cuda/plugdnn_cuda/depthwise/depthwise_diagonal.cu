// Depthwise convolution of channels-last 16-bit floats, on tensor cores.
//
// Block   A tile of Down::TILE x 16 outputs of one image, and 8 channels for each warp.
// Chunk   16 bytes: two adjacent pixels of 4 channels. A chunk of outputs is the sum, over the
//         CHUNKS that a filter row meets, of each times a matrix of 2 x 2 diagonal blocks, one tap
//         in each. Three quarters of it are zeros, and it still outruns FFMA, which must also
//         convert.
// Warp    Multiplies 16 chunks at once: a row in the tile's upper half, and one in its lower half.
// Shared  Each 4 channels have a plane: first their padded input in chunks, and then their sums,
//         from which the block writes whole pixels.
// w       [4 channels][filter row][word][channel]. The low half of word i is tap i - 1, or 0.
// Keeps   The zeros would spread an infinity or a NaN, so a thread that sees one starts over.
// Settings  PLANE, WARP_PLANES: chunks from a warp's first plane to its second, and to the next
//         warp's.
#include "common/ampere.cuh"
#include "common/mma.cuh"
#include "depthwise/outputs.cuh"

constexpr int WARPS = THREADS / 32, CHUNKS = Across::TAPS / 2 + 1, WORDS = 2 * CHUNKS + 1;
constexpr int PIXELS = Down::TILE * Across::TILE, WIDTH = 7 + CHUNKS,
              INPUTS = Down::extent(Down::TILE) * WIDTH;
constexpr int ROWS = Down::TILE / 2,
              LINES = Down::extent(ROWS);  // of half a tile's outputs, and inputs
static_assert(Across::TILE == 16 && Down::TILE % 2 == 0, "half a tile's row is one matrix");
static_assert(INPUTS <= PLANE && PIXELS <= PLANE && 2 * PLANE <= WARP_PLANES,
              "the host sizes planes");

// Through registers: cp.async is far slower when it must scatter a sector.
inline void load_input(const DepthwiseArguments& a, const BlockTile& tile, char* planes) {
  constexpr int ROUNDS = (INPUTS + 31) / 32, BATCHES = (ROUNDS + 6) / 7,
                IN_FLIGHT = (ROUNDS + BATCHES - 1) / BATCHES;
  const Image& x = a.io.x;
  const u32 octet = threadIdx.x % WARPS, channel = tile.channel + 8 * octet;
  if (channel >= a.io.out_channels) return;
  const int top = tile.y + a.down.origin, left = tile.x + a.across.origin;
  const char* const corner = plane_of<SRC>(x, tile.image, channel) + pixel_offset(x, top, left);
#pragma unroll 1
  for (int done = 0; done < INPUTS; done += 32 * IN_FLIGHT) {
    Bytes<16> pixels[IN_FLIGHT][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * IN_FLIGHT; ++i) {
      const u32 chunk = done + i / 2 * 32 + threadIdx.x / WARPS, row = chunk / WIDTH,
                column = chunk % WIDTH * 2 + i % 2;
      if ((chunk < INPUTS) & (top + row < x.height) & (left + column < x.width))
        pixels[i / 2][i % 2].load(corner + pixel_offset(x, row, column));
    }
#pragma unroll
    for (int i = 0; i < 2 * IN_FLIGHT; ++i) {
      const u32 chunk = done + i / 2 * 32 + threadIdx.x / WARPS;
      const u32 *first = pixels[i / 2][0].word + i % 2 * 2,
                *second = pixels[i / 2][1].word + i % 2 * 2;
      const Bytes<16> both = {first[0], first[1], second[0], second[1]};
      if (chunk < INPUTS) both.store(planes + 16 * (octet * WARP_PLANES + i % 2 * PLANE + chunk));
    }
  }
}

// Tap (line, k) of this channel is in word 4 * (line * WORDS + k).
inline const u32* filter_of(const DepthwiseArguments& a, u32 channel) {
  return reinterpret_cast<const u32*>(a.io.w) + 4 * (channel / 4 * Down::TAPS * WORDS + 1) +
         channel % 4;
}

// What two chunks of each filter row add, or the last one alone, for which a load takes two lines.
template <bool ALONE>
inline void add_chunks(float (&sums)[ROWS][4], u32 chunks, const u32* filter) {
  // A lane has two input channels of one output channel, of which at most one is the same.
  const u32 lane = threadIdx.x % 32, placing = lane / 8 % 2 != lane % 2 ? 0x4444
                                               : lane / 4 % 2           ? 0x1044
                                                                        : 0x4410;
  u32 taps[Down::TAPS][2];
#pragma unroll
  for (int i = 0; i < 2 * Down::TAPS; i += 1 + ALONE)
    taps[i / 2][i % 2] = __byte_perm(filter[4 * (i / 2 * WORDS + i % 2 * 2)], 0, placing);
  Bytes<16> x;
#pragma unroll
  for (int line = 0; line < LINES; ++line) {
    const int apart = !ALONE ? 1 : line + 1 < LINES ? WIDTH : 0;
    if (!ALONE || line % 2 == 0)
      x = load_matrices<false>(chunks + 16 * (line * WIDTH + lane / 16 * apart));
#pragma unroll
    for (int k = 0; k < Down::TAPS; ++k) {
      if (line < k || line - k >= ROWS) continue;
      if (ALONE) half_mma<SRC>(sums[line - k], x.word + line % 2 * 2, taps[k][0]);
      else mma<SRC>(sums[line - k], x.word, taps[k][0], taps[k][1]);
    }
  }
}

inline void convolve(const DepthwiseArguments& a, u32 channel, char* plane) {
  const int lane = threadIdx.x % 32, input_pixel = lane / 2 % 2, output_pixel = lane / 16;
  const u32 chunks = shared_address(plane) + 16 * (lane % 8 + lane / 8 % 2 * ROWS * WIDTH);
  const u32* const filter = filter_of(a, channel + lane / 4 % 4) + 4 * (input_pixel - output_pixel);
  float sums[ROWS][4] = {};
#pragma unroll(CHUNKS <= 5 ? 2 : 1)
  for (int chunk = 0; chunk + 1 < CHUNKS; chunk += 2)
    add_chunks<false>(sums, chunks + 16 * chunk, filter + 8 * chunk);
  if (CHUNKS % 2) add_chunks<true>(sums, chunks + 16 * (CHUNKS - 1), filter + 8 * (CHUNKS - 1));
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2 * ROWS; ++i) {
    const Bytes<8> two = {__float_as_uint(sums[i / 2][i % 2 * 2]),
                          __float_as_uint(sums[i / 2][i % 2 * 2 + 1])};
    two.store(plane + 16 * (i / 2 + i % 2 * ROWS) * Across::TILE + 8 * lane);
  }
}

__noinline__ float plain_sum(const DepthwiseArguments& a, u32 image, u32 channel, int y, int x) {
  const char* const plane = plane_of<SRC>(a.io.x, image, channel);
  float sum = 0;
#pragma unroll 1
  for (int tap = 0; tap < Down::TAPS * Across::TAPS; ++tap) {
    const int line = tap / Across::TAPS, k = tap % Across::TAPS;
    const u32 row = a.down.origin + Down::position(y, line),
              column = a.across.origin + Across::position(x, k);
    if (row < a.io.x.height && column < a.io.x.width)
      sum += as_float<SRC>(load_bits<SRC>(plane, pixel_offset(a.io.x, row, column))) *
             as_float<SRC>(filter_of(a, channel)[4 * (line * WORDS + k)]);
  }
  return sum;
}

inline void write_outputs(const DepthwiseArguments& a, const BlockTile& tile, const char* planes) {
  constexpr int GROUPS = 8 * WARPS / CHANNELS, AT_ONCE = THREADS / GROUPS,
                PIECE = CHANNELS < 4 ? CHANNELS : 4;
  const u32 first = threadIdx.x % GROUPS * CHANNELS, channel = tile.channel + first;
  if (channel >= a.io.out_channels) return;
  const Writer writer(a.io, tile.image, channel);
  const char* const own =
      planes + 16 * (first / 8 * WARP_PLANES + first % 8 / 4 * PLANE) + first % 4 * 4;
#pragma unroll 2
  for (int done = 0; done < PIXELS; done += AT_ONCE) {
    const u32 pixel = done + threadIdx.x / GROUPS;
    const int y = tile.y + pixel / Across::TILE, x = tile.x + pixel % Across::TILE;
    if (pixel >= PIXELS || y >= a.io.out.height || x >= a.io.out.width) continue;
    Bytes<4 * PIECE> pieces[CHANNELS / PIECE];
    float sums[1][CHANNELS], all = 0;
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
      if (c % PIECE == 0) pieces[c / PIECE].load(own + 16 * (pixel + c / PIECE * PLANE));
      all += sums[0][c] = __uint_as_float(pieces[c / PIECE].word[c % PIECE]);
    }
    if (all != all) {
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c) sums[0][c] = plain_sum(a, tile.image, channel + c, y, x);
    }
    writer.write(sums, y, x);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void depthwise_diagonal(
    const __grid_constant__ DepthwiseArguments a) {
  extern __shared__ __align__(16) char planes[];
  const BlockTile tile(a, 8 * WARPS);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  load_input(a, tile, planes);
  __syncthreads();
  const u32 warp = threadIdx.x / 32;
  if (tile.channel + 8 * warp < a.io.out_channels)
#pragma unroll 1
    for (int half = 0; half < 2; ++half)
      convolve(a, tile.channel + 8 * warp + 4 * half,
               planes + 16 * (warp * WARP_PLANES + half * PLANE));
  __syncthreads();
  write_outputs(a, tile, planes);
}
