// Layer, RMS or group norm with a row for each set of statistics, in one launch.
//
// Settings  Those of rows.cuh, and CENTRES: the mean is taken away.
#include "normalize/rows.cuh"
#include "program.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void norm_rows(
    const __grid_constant__ Arguments a) {
  Row row(a);
  // The mean is `pivot` and a small rest, which keeps it exact where the spread is far smaller.
  float pivot = 0, rest = 0, variance;
  if constexpr (CENTRES) {
    float total[1], moments[2];
    row.sum(total, [](float* sums, float x) { sums[0] += x; });
    pivot = total[0] * a.inverse_length;
    row.sum(moments, [&](float* sums, float x) {
      sums[0] += x - pivot, sums[1] += (x - pivot) * (x - pivot);
    });
    rest = moments[0] * a.inverse_length;
    variance = larger(moments[1] * a.inverse_length - rest * rest, 0);
  } else {
    float squares[1];
    row.sum(squares, [](float* sums, float x) { sums[0] += x * x; });
    variance = squares[0] * a.inverse_length;
  }
  const float factor = rsqrtf(variance + a.epsilon), shift = -rest * factor;
  row.write([&](float* values, Index vector) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] = fmaf(values[i] - pivot, factor, shift);
    row.apply<role_weight>(vector, values, [](float x, float weight) { return x * weight; });
    row.apply<role_bias>(vector, values, Plus());
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] = activation(values[i]);
  });
}
