// Packs weights for blocked.cu, as [block][piece of the sum][32 or all channels][PIECE bytes].
// Padding is zero.
//
// Work    A thread writes one word. The sum runs over groups of GROUP bytes of channels, then the
//         taps, then the bytes of the group.
#include "common/image.cuh"
#include "settings.cuh"

struct PackArguments {
  const char* w;
  u32* packed;
  Divisor block_channels, pieces, taps, row_taps, block;
  i64 origin, channel_stride, block_stride, row_stride, tap_stride;  // in nibbles, for 4 bits
  u32 count, in_channels, out_channels;
};

extern "C" __global__ __launch_bounds__(256) void pack_blocked(
    const __grid_constant__ PackArguments a) {
  constexpr int PER_WORD = is_nibble(WEI) ? 8 : 4 / size_of(WEI);
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (index >= a.count) return;
  u32 rest = index / (PIECE / 4);
  const u32 place = fast_divmod(rest, a.block_channels),
            word = fast_divmod(rest, a.pieces) * (PIECE / 4) + index % (PIECE / 4);
  const u32 channel = rest * u32(a.block_channels.size) + (PIECE == 16 ? channel_at(place) : place);
  u32 group = word / (GROUP / 4), tap_y = fast_divmod(group, a.taps);
  const u32 tap_x = fast_divmod(tap_y, a.row_taps),
            first = (group * (GROUP / 4) + word % (GROUP / 4)) * PER_WORD;
  const i64 tap =
      a.origin + channel * a.channel_stride + tap_y * a.row_stride + tap_x * a.tap_stride;
  Bytes<4> values;
#pragma unroll
  for (int i = 0; i < PER_WORD; ++i) {
    u32 block = first + i;
    const u32 lane = fast_divmod(block, a.block);
    const bool is_real = first + i < a.in_channels && channel < a.out_channels;
    values.put<WEI>(
        i, is_real ? load_bits<WEI>(a.w, tap + block * a.block_stride + lane * size_of(WEI)) : 0);
  }
  a.packed[index] = values.word[0];
}
