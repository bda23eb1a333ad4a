// Adds up depthwise_gradient.cu's partial sums, in a fixed order, and stores each in its place.
//
// Work    LANES threads share one value of one channel. Rows past the filter's end are dropped, and
//         so is the bias of every band but the first.
#include "common/common.cuh"
#include "settings.cuh"

struct ReduceArguments {
  const float* partials;
  char *out, *dbias;
  Divisor channels, values, row_taps;
  i64 origin, channel_stride, row_stride, tap_stride;
  u32 count, splits, band_rows, rows;
};

extern "C" __global__ __launch_bounds__(256) void depthwise_reduce(
    const __grid_constant__ ReduceArguments a) {
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, index = thread / LANES;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  float sum = 0;
  if (index < a.count)
#pragma unroll 4
    for (u32 split = thread % LANES; split < a.splits; split += LANES)
      sum += a.partials[i64(split) * a.count + index];
  for (int distance = LANES / 2; distance; distance /= 2)
    sum += __shfl_xor_sync(~0u, sum, distance);
  if (index >= a.count || thread % LANES) return;

  u32 band = index;
  const u32 channel = fast_divmod(band, a.channels);
  u32 line = fast_divmod(band, a.values);
  const u32 tap = fast_divmod(line, a.row_taps), row = band * a.band_rows + line;
  if (line == a.band_rows) {
    if (BIAS && !band) store_bits<DST>(a.dbias + channel * size_of(DST), from_float<DST>(sum));
  } else if (row < a.rows)
    store_bits<DST>(
        a.out + a.origin + channel * a.channel_stride + row * a.row_stride + tap * a.tap_stride,
        from_float<DST>(sum));
}
