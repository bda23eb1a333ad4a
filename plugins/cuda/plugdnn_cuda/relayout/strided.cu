// Any relayout, with conversion, quantisation and padding in the same pass.
//
// Work    A thread writes RUN values that are adjacent in the output, so it owns whole bytes.
//         The host orders the digits of the thread index so that a warp also reads adjacent values.
// Settings  AXES: logical axes. THREAD_AXES: the axis that each digit of the thread index moves
//         along. RUN_AXIS: that of a run. SOURCE_AXES: the axis of each stored axis of the source,
//         and SOURCE_BLOCKED: whether it takes only part of a coordinate. SOURCE_RUN: a run is
//         adjacent and aligned in the source too. PADDED: some outputs have no source.
//         UNALIGNED: elements are not aligned to their size. WIDE: 64-bit indices.
#include "relayout/conversion.cuh"

constexpr int MOST_AXES = 9, MOST_DIGITS = 20;

struct Scaling {
  const float* scales;  // along the settings' SRC_SCALE_AXIS or DST_SCALE_AXIS, if there is one
  const int* zeros;
  float scale;
  int zero;
};

struct ThreadDigit {
  Divisor extent;
  i64 step, out_stride;
};

struct SourceDigit {
  Divisor step, extent;
  i64 stride;
};

struct RelayoutArguments {
  const char* x;
  char* out;
  i64 count, run_step, run_extent, x_shape[MOST_AXES], out_shape[MOST_AXES];
  Scaling from, to;
  ThreadDigit digits[MOST_DIGITS];
  SourceDigit source[MOST_DIGITS];
};

using Index = either<WIDE, u64, u32>;
struct Coordinates {
  Index of[AXES];
};
constexpr int bytes_of(Type t) { return is_nibble(t) ? (RUN + 1) / 2 : RUN * size_of(t); }

template <int AXIS> inline QuantParams quant_params_at(const Scaling& s, const Coordinates& at) {
  if constexpr (AXIS < 0) return {s.scale, s.zero};
  else return {s.scales[at.of[AXIS]], s.zeros[at.of[AXIS]]};
}

inline bool inside(const Coordinates& at, const i64* shape) {
  bool all = true;
#pragma unroll
  for (int axis = 0; axis < AXES; ++axis) all &= at.of[axis] < Index(shape[axis]);
  return all;
}

inline i64 source_offset(const RelayoutArguments& a, const Coordinates& at) {
  i64 offset = 0;
#pragma unroll
  for (int i = 0; i < SOURCE_AXES::size; ++i) {
    Index digit = at.of[SOURCE_AXES::at(i)];
    if (SOURCE_BLOCKED::at(i)) {
      fast_divmod(digit, a.source[i].step);
      digit = fast_divmod(digit, a.source[i].extent);
    }
    const bool in_nibbles = is_nibble(SRC) && i == SOURCE_AXES::size - 1;
    offset += in_nibbles ? i64(digit / 2) * a.source[i].stride + digit % 2
                         : i64(digit) * a.source[i].stride;
  }
  return offset;
}

inline Bits<SRC> load_source(const char* x, i64 offset) {
  if constexpr (!UNALIGNED || is_nibble(SRC)) return load_bits<SRC>(x, offset);
  else {
    Bits<SRC> bits = 0;
    for (int i = 0; i < size_of(SRC); ++i) bits |= Bits<SRC>(load_bits<u8>(x, offset + i)) << 8 * i;
    return bits;
  }
}

extern "C" __global__ __launch_bounds__(256) void relayout(
    const __grid_constant__ RelayoutArguments a) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const i64 threads = i64(gridDim.x) * blockDim.x;
  for (i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x; thread < a.count;
       thread += threads) {
    Coordinates first = {};
    Index rest = thread, along_run = 0;
    i64 out_offset = 0;
#pragma unroll
    for (int i = 0; i < THREAD_AXES::size; ++i) {
      const Index digit = fast_divmod(rest, a.digits[i].extent);
      first.of[THREAD_AXES::at(i)] += digit * Index(a.digits[i].step);
      out_offset += i64(digit) * a.digits[i].out_stride;
      if (i == 0) along_run = digit * RUN;
    }
    auto coordinates = [&](int i) {
      Coordinates at = first;
      at.of[RUN_AXIS] += i * Index(a.run_step);
      return at;
    };

    // All loads come before any use, so that they are in flight together.
    Bits<SRC> values[RUN];
    if constexpr (SOURCE_RUN) {
      Bytes<bytes_of(SRC)> run;
      run.load(a.x + (source_offset(a, first) >> is_nibble(SRC)));
#pragma unroll
      for (int i = 0; i < RUN; ++i) values[i] = run.template get<SRC>(i);
    } else {
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        const Coordinates at = coordinates(i);
        values[i] = !PADDED || inside(at, a.x_shape) ? load_source(a.x, source_offset(a, at)) : 0;
      }
    }

    Bytes<bytes_of(DST)> result;
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      const Coordinates at = coordinates(i);
      // An odd row of nibbles ends in one that belongs to no coordinate.
      const bool exists =
          !PADDED || (inside(at, a.out_shape) && (!is_nibble(DST) || along_run + i < a.run_extent));
      Bits<DST> bits = 0;
      if (exists && (!PADDED || inside(at, a.x_shape)))
        bits = converted(values[i], quant_params_at<SRC_SCALE_AXIS>(a.from, at),
                         quant_params_at<DST_SCALE_AXIS>(a.to, at));
      else if (exists && !is_float(DST))
        bits = saturate<DST>(quant_params_at<DST_SCALE_AXIS>(a.to, at).zero);
      result.template put<DST>(i, bits);
    }
    if constexpr (!UNALIGNED) result.store(a.out + out_offset);
    else
      for (int i = 0; i < bytes_of(DST); ++i) a.out[out_offset + i] = result.template get<u8>(i);
  }
}
