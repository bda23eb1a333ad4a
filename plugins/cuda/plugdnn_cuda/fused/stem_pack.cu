// Packs a stem's weights as wgmma's A registers: by tile of 64 channels, filter row and thread.
//
// A word holds one tap's channels. Rows r and r + 8 of a warp's matrix are adjacent channels.
#include "common/common.cuh"

struct StemPackArguments {
  const char* w;
  u32* packed;
  i64 origin, out_stride, in_stride, row_stride, column_stride;
  int outputs, inputs, rows, columns;
  int lead;  // unused taps before the first
};

extern "C" __global__ void pack(const __grid_constant__ StemPackArguments a) {
  wait_for_earlier_kernels();
  const int tile = blockIdx.x / a.rows, row = blockIdx.x % a.rows;
  const int place = threadIdx.x % 4, lane = threadIdx.x / 4 % 32, warp = threadIdx.x / 128;
  const int output = 64 * tile + 16 * warp + lane / 4 * 2 + place % 2;
  const int column = lane % 4 + place / 2 * 4 - a.lead;
  u32 word = 0;
  if (output < a.outputs && column >= 0 && column < a.columns) {
    const i64 tap =
        a.origin + output * a.out_stride + row * a.row_stride + column * a.column_stride;
    for (int input = 0; input < a.inputs; ++input)
      word |= load_bits<u8>(a.w, tap + input * a.in_stride) << 8 * input;
  }
  a.packed[blockIdx.x * blockDim.x + threadIdx.x] = word;
}
