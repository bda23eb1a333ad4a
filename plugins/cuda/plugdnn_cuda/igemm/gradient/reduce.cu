// Adds up the weight gradient's partial results, in a fixed order, and stores each in its place.
//
// Work    `split_lanes` adjacent lanes share four adjacent columns of one row. With a bias, one
//         more four in each row stands for it.
#include "igemm/gradient/gradient.cuh"

extern "C" __global__ __launch_bounds__(256) void reduce_gradient(
    const __grid_constant__ GradientArguments a) {
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
  const int lane = thread & (a.split_lanes - 1);
  u32 row = thread >> __ffs(a.split_lanes) - 1;
  const int column = 4 * fast_divmod(row, a.quads);
  const Quad quad(a, row, row / a.tile_rows * a.tile_rows, column);
  const bool is_bias = quad.tap == a.taps && row < a.out_channels, wanted = quad.is_wanted(a);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  float4 sums = {};
  if (is_bias)
    for (int split = lane; split < a.splits; split += a.split_lanes)
      sums.x += a.bias_partials[i64(split) * a.rows + row];
  else if (wanted)
#pragma unroll 8
    for (int split = lane; split < a.splits; split += a.split_lanes)
      add(sums, *reinterpret_cast<const float4*>(a.partials +
                                                 (i64(split) * a.rows + row) * a.columns + column));
  for (int distance = a.split_lanes / 2; distance; distance /= 2) {
    auto other = [&](float sum) { return __shfl_xor_sync(~0u, sum, distance); };
    add(sums, {other(sums.x), other(sums.y), other(sums.z), other(sums.w)});
  }
  if (is_bias && !lane) store_bits<DST>(a.dbias + row * size_of(DST), from_float<DST>(sums.x));
  if (wanted && !lane) quad.store(a, sums);
}
