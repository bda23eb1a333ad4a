// Clears the nibble that pads each row of a 4-bit output, whose rows have an odd length.
#include "common/nibbles.cuh"

struct Arguments {
  char* first;  // in nibbles, as is the pitch
  i64 pitch, rows;
};

extern "C" __global__ __launch_bounds__(256) void nibble_padding(
    const __grid_constant__ Arguments a) {
  const i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (row < a.rows) *byte_of(a.first + row * a.pitch) &= 15;
}
