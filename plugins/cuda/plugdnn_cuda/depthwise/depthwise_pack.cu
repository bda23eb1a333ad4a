// Packs a depthwise filter into words, flipped if it is to be.
//
// Layout  [block][input of the group, or slice][filter row][word][BLOCK channels].
// Work    A thread writes one word. Word i of a filter row holds PER_WORD taps from i * ADVANCE -
//         MARGIN on, with zeros for taps that do not exist. A lone tap becomes float32.
#include "common/common.cuh"
#include "settings.cuh"

struct PackArguments {
  const char* w;
  u32* packed;
  Divisor words, rows, inputs, multiplier;
  i64 origin, group_stride, filter_stride, input_stride, row_stride, tap_stride;
  u32 count, channels;
  int taps;
};

extern "C" __global__ __launch_bounds__(256) void depthwise_pack(
    const __grid_constant__ PackArguments a) {
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  u32 block = index / BLOCK;
  const u32 place = fast_divmod(block, a.words), line = fast_divmod(block, a.rows),
            input = fast_divmod(block, a.inputs);
  u32 group = block * BLOCK + index % BLOCK, word = 0;
  const bool wanted = index < a.count && group < a.channels;
  const u32 output = fast_divmod(group, a.multiplier);
  const i64 row = a.origin + group * a.group_stride + output * a.filter_stride +
                  input * a.input_stride + line * a.row_stride;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (!wanted) return;
#pragma unroll
  for (int i = 0; i < PER_WORD; ++i) {
    const int tap = place * ADVANCE - MARGIN + i;
    const u32 bits = u32(tap) < a.taps ? load_bits<WEI>(a.w, row + tap * a.tap_stride) : 0;
    word |= PER_WORD == 1 ? __float_as_uint(as_float<WEI>(bits)) : bits << 32 / PER_WORD * i;
  }
  a.packed[index] = word;
}
