// Nearest and linear resizing. Coordinates are worked out here, with the reference's own
// operations, so that a new size needs no table.
//
// Settings  Those of pixels.cuh. LINEAR. ROUNDING, for nearest.
enum Rounding { in_floats, down, up, half_down, half_up };

#include "auxiliary/pixels.cuh"

// Output o lies at (o + centre) * over / under - centre + shift.
struct ResizeAxis {
  double centre, over, under, under_inverse, shift, last;
  double rounds_quotient;  // to float32, unless it is 0
  float float_centre, float_ratio;
};

struct Arguments {
  Images images;
  ResizeAxis axes[DIMS];
  i64 rows, height;
};

inline double source_of(Index output, const ResizeAxis& axis) {
  const double product = __dmul_rn(__dadd_rn(output, axis.centre), axis.over);
  const double estimate = __dmul_rn(product, axis.under_inverse);
  double quotient =
      __fma_rn(__fma_rn(-estimate, axis.under, product), axis.under_inverse, estimate);
  if (!LINEAR && axis.rounds_quotient != 0) quotient = float(quotient);
  return __dadd_rn(__dsub_rn(quotient, axis.centre), axis.shift);
}

inline Coordinate nearest(Index output, const ResizeAxis& axis) {
  if constexpr (ROUNDING == in_floats) {
    const float centre =
        output < 1 << 23 ? float(output) + axis.float_centre : float(output + axis.centre);
    return min(Coordinate(__fmul_rn(centre, axis.float_ratio)), Coordinate(axis.last));
  }
  const double source = source_of(output, axis);
  const double whole = ROUNDING == down        ? floor(source)
                       : ROUNDING == up        ? ceil(source)
                       : ROUNDING == half_down ? ceil(source - 0.5)
                                               : floor(source + 0.5);
  return fmin(fmax(whole, 0.0), axis.last);
}

// Two offsets, and the second one's weight. No weight is 0, which would spread an infinity.
struct Taps {
  i64 lower, upper;
  float weight;
};

inline Taps taps_of(Index output, const ResizeAxis& axis, i64 stride) {
  const double source = fmin(fmax(source_of(output, axis), 0.0), axis.last);
  const Coordinate whole = source;
  const float weight = source - whole;
  const bool is_between = weight > 0 && weight < 1;
  const i64 lower = (whole + (weight == 1)) * stride;
  return {lower, is_between ? lower + stride : lower, is_between ? weight : 0.5f};
}

inline void blend(const float* lower, const float* upper, float weight, float* values) {
  const float rest = __fsub_rn(1, weight);
#pragma unroll
  for (int i = 0; i < VECTOR; ++i)
    values[i] = __fadd_rn(__fmul_rn(lower[i], rest), __fmul_rn(upper[i], weight));
}

// Along the axes from AXIS on.
template <int AXIS>
inline void interpolate(const View<AXES>& x, const char* from, const Taps* taps, float* values) {
  if constexpr (AXIS == DIMS) {
    Pixel pixel;
    pixel.load(from, x.step);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] = pixel.real(i, x.scaling);
  } else {
    float upper[VECTOR];
    interpolate<AXIS + 1>(x, from + taps[AXIS].lower, taps, values);
    interpolate<AXIS + 1>(x, from + taps[AXIS].upper, taps, upper);
    blend(values, upper, taps[AXIS].weight, values);
  }
}

// A thread goes down `rows` outputs of the first axis, and keeps the two input rows that it has
// interpolated along the others: in an enlargement, most outputs need no new one.
inline void resize_linearly(const Arguments& a, Position<AXES> at) {
  const View<AXES>&x = a.images.x, &out = a.images.out;
  const char* from = a.images.origin(at);
  Taps taps[DIMS];
#pragma unroll
  for (int d = 1; d < DIMS; ++d) taps[d] = taps_of(at.digit[2 + d], a.axes[d], x.stride[2 + d]);
  const Index first = at.digit[2] *= Index(a.rows),
              end = min(first + Index(a.rows), Index(a.height));
  char* to = out.at(at);
  float lower[VECTOR], upper[VECTOR], values[VECTOR];
#pragma unroll 1
  for (Index row = first; row < end; ++row, to += out.stride[2]) {
    const Taps next = taps_of(row, a.axes[0], x.stride[2]);
    if (row == first || (next.lower != taps[0].lower && next.lower != taps[0].upper)) {
      interpolate<1>(x, from + next.lower, taps, lower);
    } else if (next.lower != taps[0].lower) {
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) lower[i] = upper[i];
    }
    if (row == first || next.upper != taps[0].upper)
      interpolate<1>(x, from + next.upper, taps, upper);
    taps[0] = next;
    blend(lower, upper, next.weight, values);
    store_reals<VECTOR, TO>(out, to, values);
  }
}

extern "C" __global__ __launch_bounds__(256) void resize(const __grid_constant__ Arguments a) {
  const View<AXES>&x = a.images.x, &out = a.images.out;
  const Position<AXES> at = a.images.position();
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (global_thread() >= Index(a.images.threads)) return;
  if constexpr (LINEAR) return resize_linearly(a, at);
  const char* from = a.images.origin(at);
#pragma unroll
  for (int d = 0; d < DIMS; ++d) from += nearest(at.digit[2 + d], a.axes[d]) * x.stride[2 + d];
  Pixel pixel;
  pixel.load(from, x.step);
  store_converted<MOVES, TO>(out, out.at(at), pixel, x.scaling);
}
