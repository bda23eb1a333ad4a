// The softmax of each row or, with LOG, its logarithm. NaN passes the maximum by, but not the sum.
#include "normalize/rows.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void softmax(const __grid_constant__ Arguments a) {
  Row row(a);
  float highest[] = {__uint_as_float(0xFF800000)}, total[1];
  row.pass([&](const float* values, bool) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) highest[0] = fmaxf(highest[0], values[i]);
  });
  row.combine(highest, [](float x, float y) { return fmaxf(x, y); });
  row.sum(total, [&](float* sums, float x) { sums[0] += __expf(x - highest[0]); });
  const float last = LOG ? logf(total[0]) : 1 / total[0];
  row.write([&](float* values, Index) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i)
      values[i] = LOG ? values[i] - highest[0] - last : __expf(values[i] - highest[0]) * last;
  });
}
