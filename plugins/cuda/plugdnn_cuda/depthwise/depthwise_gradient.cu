// The depthwise weight and bias gradients, as partial sums that depthwise_reduce.cu adds up.
//
// Thread  Down::TAPS filter rows of CHANNELS channels, summed over every so many tiles of dy.
// Block   LANES threads across the channels, times THREADS / LANES workers. It adds up its
//         workers' sums in a fixed order, so the result is the same on every run.
// Partials  [split][band of filter rows][value][channel]. A band's values are its taps, then the
//         bias.
// Settings  X_RUN, DY_RUN: pixels in one load. SURE_ROWS, SURE_COLUMNS: those that even the last
//         tile has.
#include "depthwise/window.cuh"
#include "settings.cuh"

using Down = Window<DOWN>;
using Across = Window<ACROSS>;
constexpr int TAPS = Down::TAPS * Across::TAPS, VALUES = TAPS + 1, WORKERS = THREADS / LANES;

struct GradientArguments {
  Image x, dy;
  float* partials;
  Tiling down, across;
  Divisor multiplier, channel_groups, bands;
  u32 tiles, splits, channels;
};

using InputRow = PixelRow<SRC, Across, CHANNELS, X_RUN, X_STRIDE>;
using OutputRow = PixelRow<SRC, Window<List<1, 1, 1, 1, 0, Across::TILE, 0, SURE_COLUMNS>>,
                           CHANNELS, DY_RUN, DY_STRIDE>;
using Sums = float[VALUES][CHANNELS];

inline void add_tile(Sums& sums, const GradientArguments& a, u32 image, u32 channel, u32 band) {
  const int tile_x = fast_divmod(image, a.across.tiles), tile_y = fast_divmod(image, a.down.tiles);
  const int y = tile_y * Down::TILE, x = tile_x * Across::TILE;
  float dy[Down::TILE][Across::TILE][CHANNELS];
#pragma unroll
  for (int i = 0; i < Down::TILE; ++i) {
    const OutputRow row(a.dy, plane_of<SRC>(a.dy, image, channel), y + i, x,
                        i < SURE_ROWS || y + i < a.dy.height);
#pragma unroll
    for (int j = 0; j < Across::TILE * CHANNELS; ++j)
      sums[TAPS][j % CHANNELS] += dy[i][j / CHANNELS][j % CHANNELS] =
          row.at(j / CHANNELS, j % CHANNELS);
  }
  fast_divmod(channel, a.multiplier);
  const char* const plane = plane_of<SRC>(a.x, image, channel);
  const int top = tile_y * Down::STEP + a.down.origin + band * Down::TAPS * Down::DILATION;
#pragma unroll
  for (int n = 0; n < Down::inputs_met(); ++n) {
    const int line = Down::input_met(n);
    const InputRow row(a.x, plane, top + line, tile_x * Across::STEP + a.across.origin,
                       Down::inside(top, line, a.x.height));
#pragma unroll
    for (int i = 0; i < Down::TILE; ++i) {
      // A zero past the end of dy would not hide a NaN in x.
      const int ky = Down::tap(i, line);
      if (ky < 0 || (i >= SURE_ROWS && y + i >= a.dy.height)) continue;
#pragma unroll
      for (int j = 0; j < Across::TILE; ++j) {
        if (j >= SURE_COLUMNS && x + j >= a.dy.width) continue;
#pragma unroll
        for (int kx = 0; kx < Across::TAPS; ++kx)
#pragma unroll
          for (int c = 0; c < CHANNELS; ++c)
            sums[ky * Across::TAPS + kx][c] += dy[i][j][c] * row.at(Across::input(j, kx), c);
      }
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void depthwise_gradient(
    const __grid_constant__ GradientArguments a) {
  __shared__ float totals[VALUES][LANES * CHANNELS];
  u32 split = blockIdx.x;
  const u32 first_channel = fast_divmod(split, a.channel_groups) * LANES * CHANNELS,
            band = fast_divmod(split, a.bands);
  const u32 own = threadIdx.x % LANES * CHANNELS;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  Sums sums = {};
  if (first_channel + own < a.channels)
#pragma unroll 1
    for (u32 tile = split * WORKERS + threadIdx.x / LANES; tile < a.tiles;
         tile += a.splits * WORKERS)
      add_tile(sums, a, tile, first_channel + own, band);

#pragma unroll
  for (int distance = LANES; distance < 32; distance *= 2)
#pragma unroll
    for (int i = 0; i < VALUES * CHANNELS; ++i)
      sums[i / CHANNELS][i % CHANNELS] +=
          __shfl_xor_sync(~0u, sums[i / CHANNELS][i % CHANNELS], distance);
#pragma unroll 1
  for (int warp = 0; warp < THREADS / 32; ++warp) {
    if (threadIdx.x / 32 == warp && threadIdx.x % 32 < LANES)
#pragma unroll
      for (int i = 0; i < VALUES * CHANNELS; ++i) {
        float& total = totals[i / CHANNELS][own + i % CHANNELS];
        total = (warp ? total : 0) + sums[i / CHANNELS][i % CHANNELS];
      }
    __syncthreads();
  }
  float* const partials =
      a.partials + (i64(split) * a.bands.size + band) * VALUES * a.channels + first_channel;
  for (int i = threadIdx.x; i < VALUES * LANES * CHANNELS; i += THREADS) {
    const int value = i / (LANES * CHANNELS), channel = i % (LANES * CHANNELS);
    if (first_channel + channel < a.channels)
      partials[i64(value) * a.channels + channel] = totals[value][channel];
  }
}
