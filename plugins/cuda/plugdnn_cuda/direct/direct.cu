// Any sum of products, straight from memory: every operator, with any strides and no workspace.
//
// Work    LANES threads (1 or 32) own one stored element of the output, that is, two 4-bit values.
// Sum     out[i] = epilogue(sum over c and taps k of x[i, c, position(i, k)] * w[i, c, k]), where
//         on each spatial axis position = i * out_step + k * tap_step - before, and if TRANSPOSED
//         that is then divided by `divide`. Terms outside x, or with a remainder, are left out.
//         Without w (WEI is none) the terms are x alone.
// Settings  ORDER: the output's axes, innermost first. CHANNEL: the axis of per-channel values and
//         of groups. SPACE: the output axis that drives each spatial axis, or -1. WIDE: 64-bit
//         indices. GROUP_SCALES: x is float, and w has a scale for each run of channels.
//         POOLED: the largest of the sums in a window is taken. GIVEN: x's type in memory, which is
//         quantised to SRC if that differs.
#include "common/epilogue.cuh"

constexpr int MOST_AXES = 8;

struct Strided {
  char* base;
  i64 strides[MOST_AXES];  // along the output's axes
};

struct TapLoop {
  i64 size, taps, out_step, tap_step, before, divide, x_stride, w_stride;
};

struct PoolLoop {
  i64 size, taps, stride, before;
};

struct DirectArguments {
  Strided x, w, bias, z, out, operands[MOST_POST_OPS];
  EpilogueArguments epilogue;
  Divisor extents[MOST_AXES], group_size;  // extents count stored elements, innermost first
  TapLoop space[3];
  PoolLoop pool[3];
  i64 count, innermost_size, channels, x_channel_stride, w_channel_stride, x_group_stride,
      w_group_stride;
  const float* group_scales;  // by output, then by run
  const int* group_zeros;
  i64 runs, run_length;
};

using Index = either<WIDE, u64, u32>;
constexpr int AXES = ORDER::size;
struct Coordinates {
  Index of[AXES + 1];
};

inline i64 offset_in(const Strided& tensor, const Coordinates& at) {
  i64 offset = 0;
#pragma unroll
  for (int axis = 0; axis < AXES; ++axis) offset += i64(at.of[axis]) * tensor.strides[axis];
  return offset;
}

template <Type T> inline Sum factor(const char* base, i64 offset, int zero_point) {
  if constexpr (T == none) return 1;
  else if constexpr (!holds_integers(T)) return as_float<T>(load_bits<T>(base, offset));
  else return as_integer<T>(load_bits<T>(base, offset)) - zero_point;
}

inline Sum input(const DirectArguments& a, i64 offset) {
  const EpilogueArguments& e = a.epilogue;
  if constexpr (GIVEN == SRC) return factor<SRC>(a.x.base, offset, e.x_zero);
  else {
    const float real = as_float<GIVEN>(load_bits<GIVEN>(a.x.base, offset));
    return as_integer<SRC>(round_to<SRC>(__fdiv_rn(real, e.x_scale), e.x_zero)) - e.x_zero;
  }
}

// The weight of channel c, which lies at `offset`.
inline Sum weight(const DirectArguments& a, const Coordinates& at, i64 offset, i64 c, int zero) {
  if constexpr (!GROUP_SCALES) return factor<WEI>(a.w.base, offset, zero);
  else {
    const i64 run = at.of[CHANNEL] * a.runs + Index(c) / Index(a.run_length);
    return __fmul_rn(factor<WEI>(a.w.base, offset, a.group_zeros[run]), a.group_scales[run]);
  }
}

// The sum over spatial axes AXIS and up, and then channels. Nested sums keep rounding errors small.
template <int AXIS>
inline Sum sum_from(const DirectArguments& a, const Coordinates& at, i64 x, i64 w, int w_zero,
                    int lane) {
  Sum sum = 0;
  if constexpr (AXIS == SPACE::size) {
    constexpr int BLOCK = 1024 * LANES;
    for (i64 first = 0; first < a.channels; first += BLOCK) {
      Sum part = 0;
      const int count = min(a.channels - first, i64(BLOCK));
      for (int c = lane; c < count; c += LANES)
        part += input(a, x + (first + c) * a.x_channel_stride) *
                weight(a, at, w + (first + c) * a.w_channel_stride, first + c, w_zero);
      sum += part;
    }
  } else {
    const TapLoop& s = a.space[AXIS];
    const i64 origin =
        (SPACE::at(AXIS) < 0 ? 0 : at.of[max(SPACE::at(AXIS), 0)] * s.out_step) - s.before;
    for (i64 k = 0; k < s.taps; ++k) {
      i64 position = origin + k * s.tap_step;
      if (TRANSPOSED && s.divide > 1) {
        if (position % s.divide) continue;
        position /= s.divide;
      }
      if (u64(position) < u64(s.size))
        sum +=
            sum_from<AXIS + 1>(a, at, x + position * s.x_stride, w + k * s.w_stride, w_zero, lane);
    }
  }
  return sum;
}

// Over the pooling window's axes AXIS and up. One thread has the whole sum.
template <int AXIS>
inline Sum largest_from(const DirectArguments& a, Coordinates at, i64 x, i64 w, int w_zero) {
  if constexpr (AXIS == SPACE::size) return sum_from<0>(a, at, x, w, w_zero, 0);
  else {
    const PoolLoop& p = a.pool[AXIS];
    const i64 first = at.of[2 + AXIS] * p.stride - p.before;
    Sum largest = lowest(s32);
    for (i64 position = max(first, i64(0)); position < min(first + p.taps, p.size); ++position) {
      at.of[2 + AXIS] = position;
      largest = max(largest, largest_from<AXIS + 1>(a, at, x, w, w_zero));
    }
    return largest;
  }
}

inline Bits<DST> output_at(const DirectArguments& a, const Coordinates& at, int lane) {
  const Index channel = at.of[CHANNEL];
  Index group = channel;
  fast_divmod(group, a.group_size);
  const i64 x = offset_in(a.x, at) + group * a.x_group_stride;
  const i64 w = offset_in(a.w, at) + group * a.w_group_stride;
  const int w_zero = INTEGER_SUMS ? weight_zero(a.epilogue, channel) : 0;
  Sum sum;
  if constexpr (POOLED) sum = largest_from<0>(a, at, x, w, w_zero);
  else sum = sum_from<0>(a, at, x, w, w_zero, lane);
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2)
    sum += __shfl_xor_sync(~0u, sum, distance);
  if (lane) return 0;

  float bias = 0, z = 0;
  if constexpr (INTEGER_BIAS)
    sum += as_integer<BIAS>(load_bits<BIAS>(a.bias.base, offset_in(a.bias, at)));
  if constexpr (FLOAT_BIAS)
    bias = scaled_bias(a.epilogue, load_bits<BIAS>(a.bias.base, offset_in(a.bias, at)));
  if constexpr (RESIDUAL != none)
    z = centred<RESIDUAL>(load_bits<RESIDUAL>(a.z.base, offset_in(a.z, at)), a.epilogue.z_zero);
  return apply_epilogue(
      sum, SCALED ? multiplier_of(a.epilogue, channel) : 1, bias, z, a.epilogue,
      [&](int step) { return Place{a.operands[step].base, offset_in(a.operands[step], at)}; });
}

extern "C" __global__ __launch_bounds__(256) void direct(
    const __grid_constant__ DirectArguments a) {
  wait_for_earlier_kernels();
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x,
            threads = i64(gridDim.x) * blockDim.x;
  const int lane = threadIdx.x % LANES;
  for (i64 element = thread / LANES; element < a.count; element += threads / LANES) {
    Coordinates at = {};
    Index rest = element;
#pragma unroll
    for (int i = 0; i < AXES; ++i) at.of[ORDER::at(i)] = fast_divmod(rest, a.extents[i]);
    if constexpr (is_nibble(DST)) {
      Index& innermost = at.of[ORDER::at(0)];
      innermost *= 2;
      char* const to = a.out.base + offset_in(a.out, at) / 2;
      u32 byte = output_at(a, at, lane);
      if (++innermost < a.innermost_size) byte |= output_at(a, at, lane) << 4;
      if (!lane) *to = byte;
    } else {
      const Bits<DST> bits = output_at(a, at, lane);
      if (!lane) store_bits<DST>(a.out.base + offset_in(a.out, at), bits);
    }
  }
}
