// Packs weights for the implicit GEMM kernels, and sums them for zero-point corrections.
//
// Work    One block for each output channel, padding included.
// Layout  [column tile][step][row][K tile bytes], each tile as it will lie in shared memory:
//         16-byte chunks are swizzled, and rows are permuted so that the accumulators of one
//         thread are `run` adjacent channels. Channels of other groups, and padding, are zero.
// Sums    totals[channel] is the sum of w - zw. missing[class][channel] is the part of that sum on
//         taps that fall outside the image, for each class of border pixel. Class 0 misses none.
// Settings  WEI: the stored type. PACKED: the type that is multiplied. ORDER: how steps cover
//         taps and K tiles. EVEN_FIRST: x has 4 bits, so each 32 channels have the even ones first.
#include "igemm/borders.cuh"

enum Order { taps_inner, channels_inner, no_gaps };

#include "settings.cuh"

constexpr int MOST_TAPS = 4096;

struct PackArguments {
  const char* w;
  char* packed;
  int *totals, *missing;
  const int* zeros;  // one for each channel, or null for `zero`
  i64 origin, group_stride, out_stride, in_stride, tap_strides[3];
  Axis axes[3];
  Bands bands;
  int zero, out_channels, group_outputs, group_inputs, columns, run, k_tile_bytes, k_tiles, taps,
      classes;
  int pixel_inputs, row_taps;  // with no_gaps, channels and a filter row's taps, padding included
};

constexpr int PER_CHUNK = 16 / size_of(PACKED);

inline i64 tap_offset(const PackArguments& a, u32 tap) {
  i64 offset = 0;
  for (int i = 0; i < 3; tap /= a.axes[i++].taps) offset += tap % a.axes[i].taps * a.tap_strides[i];
  return offset;
}

inline void write_sums(const PackArguments& a, const int* tap_sums, int channel) {
  for (int kind = threadIdx.x; kind < a.classes; kind += blockDim.x) {
    int position[3], rest = kind;
    for (int i = 0; i < 3; rest /= a.axes[i++].classes)
      position[i] = example_of(a.axes[i], rest % a.axes[i].classes);
    int total = 0, missing = 0;
    for (int tap = 0; tap < a.taps; ++tap) {
      bool outside = false;
      for (int i = 0, k = tap; i < 3; k /= a.axes[i++].taps)
        outside |= position[i] >= 0 &&
                   u32(input_of(a.axes[i], position[i], k % a.axes[i].taps)) >= a.axes[i].size;
      total += tap_sums[tap];
      missing += outside ? tap_sums[tap] : 0;
    }
    a.missing[i64(kind) * gridDim.x + channel] = missing;
    if (kind == 0) a.totals[channel] = total;
  }
}

extern "C" __global__ __launch_bounds__(128) void pack(const __grid_constant__ PackArguments a) {
  __shared__ int tap_sums[holds_integers(WEI) ? MOST_TAPS : 1];
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (holds_integers(WEI)) {
    for (int tap = threadIdx.x; tap < a.taps; tap += blockDim.x) tap_sums[tap] = 0;
    __syncthreads();
  }
  const int column = blockIdx.x / a.columns, within = blockIdx.x % a.columns;
  const int first_output = first_output_of(a.bands, column, a.columns),
            channel = first_output + within, group = channel / a.group_outputs;
  const bool real = channel < end_of_band(a.bands, column, a.out_channels);
  const int zero = real && a.zeros ? a.zeros[channel] : a.zero;
  const int first_input =
      first_input_of(first_output, a.group_outputs, a.group_inputs, PER_CHUNK << EVEN_FIRST) -
      group * a.group_inputs;
  const i64 filter = a.origin + group * a.group_stride + channel % a.group_outputs * a.out_stride;
  const int row = packed_row_of(within, a.run), chunks = a.k_tile_bytes / 16,
            steps = a.k_tiles * (ORDER == no_gaps ? 1 : a.taps);

  for (int job = threadIdx.x; job < steps * chunks; job += blockDim.x) {
    const int chunk = job % chunks, step = job / chunks;
    const int position = (ORDER == taps_inner ? step / a.taps : step % a.k_tiles) * chunks + chunk;
    int tap = ORDER == taps_inner ? step % a.taps : step / a.k_tiles, sum = 0;
    i64 offset = filter + tap_offset(a, tap);
    Bytes<16> values;
#pragma unroll
    for (int i = 0; i < PER_CHUNK; ++i) {
      int input = first_input + (EVEN_FIRST ? position / 2 * 32 + 2 * i + position % 2
                                            : position * PER_CHUNK + i);
      if (ORDER == no_gaps) {
        const int slot = input / a.pixel_inputs, across = slot % a.row_taps;
        tap = across < a.axes[0].taps ? slot / a.row_taps * a.axes[0].taps + across : a.taps;
        input %= a.pixel_inputs, offset = filter + tap_offset(a, tap);
      }
      u32 bits = 0;
      if (real && u32(input) < a.group_inputs && tap < a.taps) {
        bits = load_bits<WEI>(a.w, offset + input * a.in_stride);
        if constexpr (PACKED == tf32) bits = from_float<tf32>(as_float<WEI>(bits));
        if constexpr (holds_integers(WEI)) sum += as_integer<WEI>(bits) - zero;
        // A 4-bit weight less its zero point fits a byte, so the kernel need not correct for it.
        if constexpr (is_nibble(WEI)) bits = as_integer<WEI>(bits) - zero & 255;
      }
      values.put<PACKED>(i, bits);
    }
    const i64 tile = (i64(column) * steps + step) * a.columns * a.k_tile_bytes;
    values.store(a.packed + tile + swizzled(row * a.k_tile_bytes + chunk * 16, a.k_tile_bytes));
    if (holds_integers(WEI))
      atomicAdd(tap_sums + (ORDER == no_gaps ? 0 : tap), sum);  // A patch has no borders.
  }
  if (holds_integers(WEI)) {
    __syncthreads();
    if (real) write_sums(a, tap_sums, channel);
  }
}
