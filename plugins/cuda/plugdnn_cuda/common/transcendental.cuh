// The transcendental activations of quantised outputs. Each repeats the steps of its definition in
// plugdnn.operators.transcendental, with intrinsics that the compiler may not contract.
#pragma once
#include "common/common.cuh"

// Unlike fmaxf and fminf, these keep NaN.
inline float larger(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}
inline float smaller(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}
inline float clamp(float x, float low, float high) { return smaller(larger(x, low), high); }

inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Correctly rounded for x from 1 to 2^100. It is __frcp_rn, less its branch for other values.
inline float reciprocal(float x) {
  const float guess = fast_reciprocal(x);
  return fmaf(guess, fmaf(-x, guess, 1), guess);
}

// The coefficients go from the highest power down.
inline float polynomial(float, float sum) { return sum; }
template <class... Rest> inline float polynomial(float x, float sum, float next, Rest... rest) {
  return polynomial(x, fmaf(sum, x, next), rest...);
}

inline float squared(float x) { return __fmul_rn(x, x); }
inline float power_of_two(int exponent) { return __uint_as_float((u32(exponent) + 127) << 23); }

// Splits x into n ln 2 + r, and returns e^r - 1. Adding 1.5 * 2^23 rounds, and leaves n in the low
// bits.
inline float reduced_expm1(float x, int& n) {
  const float shifted = __fadd_rn(__fmul_rn(x, 1.44269504f), 0x1.8p23f),
              whole = __fsub_rn(shifted, 0x1.8p23f);
  const float r = fmaf(whole, 2.12194440e-4f, fmaf(whole, -0.693359375f, x));
  n = __float_as_uint(shifted) - 0x4B400000;
  return fmaf(squared(r), polynomial(r, 1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f),
              r);
}

inline float defined_exp(float x) {
  int n;
  const float fraction = __fadd_rn(reduced_expm1(clamp(x, -105, 89), n), 1);
  // Two factors reach both the subnormals and infinity.
  return __fmul_rn(__fmul_rn(fraction, power_of_two(n >> 1)), power_of_two(n - (n >> 1)));
}

// For x <= 0.
inline float defined_expm1(float x) {
  int n;
  const float fraction = reduced_expm1(clamp(x, -30, 0), n), scale = power_of_two(n);
  return __fadd_rn(__fmul_rn(fraction, scale), __fsub_rn(scale, 1));
}

// For u from -0.3 to 1.
inline float defined_log1p(float u) {
  const float s = __fmul_rn(u, reciprocal(__fadd_rn(2, u)));
  return __fmul_rn(
      s, polynomial(squared(s), 2 / 13.f, 2 / 11.f, 2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f, 2.f));
}

inline float defined_log(float x) {
  const bool is_subnormal = x < 0x1p-126f;
  const u32 bits = __float_as_uint(is_subnormal ? __fmul_rn(x, 0x1p23f) : x);
  const int n = int(bits - __float_as_uint(0.707106781f)) >> 23;
  const float fraction = __uint_as_float(bits - (u32(n) << 23)), infinity = power_of_two(128);
  const float usual =
      fmaf(n - 23 * is_subnormal, 0.693147181f, defined_log1p(__fsub_rn(fraction, 1)));
  return x > 0 && x < infinity ? usual : x == 0 ? -infinity : x < 0 ? nanf("") : x;
}

inline float defined_pow(float x, float a, float b) {
  const float usual = defined_exp(fmaf(b, defined_log(fabsf(x)), defined_log(fabsf(a))));
  const float size = fabsf(x) == 1 || b == 0 ? fabsf(a) : usual;
  const bool is_whole = rintf(b) == b, is_odd = is_whole && rintf(b / 2) != b / 2;
  if (x != x || (x < 0 && !isinf(x) && !is_whole)) return nanf("");
  return copysignf(size, is_odd && __float_as_int(x) < 0 ? -a : a);
}

inline float defined_sigmoid(float x) {
  const float e = defined_exp(-fabsf(x));
  return __fmul_rn(x > 0 ? 1 : e, reciprocal(__fadd_rn(1, e)));
}

inline float defined_gelu(float x) {
  const float size = smaller(fabsf(x), 16), t = reciprocal(fmaf(size, 0.353553391f, 1));
  const float fit =
      polynomial(t, 0.00745960796f, -0.0975202806f, 0.369762653f, -0.593314699f, 0.359681608f,
                 -0.0666704529f, 0.215176136f, 0.240724049f, 0.282626054f, 0.282075299f);
  const float beyond =
      __fmul_rn(__fmul_rn(0.5f * t, fit), defined_exp(__fmul_rn(-0.5f * size, size)));
  return __fmul_rn(x, x > 0 ? __fsub_rn(1, beyond) : beyond);
}

inline float defined_gelu_tanh(float x) {
  return __fmul_rn(x, defined_sigmoid(__fmul_rn(x, fmaf(squared(x), 0.0713548163f, 1.59576912f))));
}

inline float defined_softplus(float x, float a) {
  x = __fmul_rn(a, x);
  const float scaled = __fadd_rn(larger(x, 0), defined_log1p(defined_exp(-fabsf(x))));
  return __fmul_rn(scaled, __frcp_rn(a));
}

inline float defined_mish(float x) {
  const float e = defined_exp(smaller(x, 10)), n = __fmul_rn(e, __fadd_rn(e, 2));
  return x > 10 ? x : __fmul_rn(x, __fmul_rn(n, reciprocal(__fadd_rn(n, 2))));
}

inline float defined_tanh(float x) {
  const float e = defined_expm1(-2 * fabsf(x));
  return copysignf(__fmul_rn(e, reciprocal(__fadd_rn(e, 2))), x);
}

// t g(t), where g(t) + g(-t) = 1 and g(-|t|) = tail * tail_factor.
inline float gated(float t, float tail, float tail_factor) {
  return fmaf(fabsf(t), fmaf(-tail, tail_factor, 0.5f), __fmul_rn(0.5f, t));
}

// Seven instructions, and nine for the other two. Saturating is free, and no value passes 1.
inline float coarse_gelu(float t, float slope, float shift, float top) {
  const float v = fmaf(fabsf(t), slope, shift),
              fourth = squared(squared(__saturatef(fmaf(-v, v, top))));
  return gated(t, fourth, fourth);
}

inline float medium_gelu(float t, float slope, float c3, float c2, float c1, float c0) {
  const float u = __saturatef(__fmul_rn(fabsf(t), slope));
  const float fourth = squared(squared(polynomial(u, c3, c2, c1, c0)));
  return gated(t, fourth, fourth);
}

// Twice the result, if DOUBLED, which is exact and spares halving t.
template <bool DOUBLED = false> inline float coarse_silu(float t, float slope) {
  constexpr float BY = DOUBLED ? 2 : 1;
  const float eighth = squared(squared(squared(__saturatef(fmaf(fabsf(t), -slope, 1)))));
  const float factor = polynomial(eighth, -0.4762484f * BY, 0.913352f * BY, 0.05721806f * BY);
  return DOUBLED ? fmaf(fabsf(t), fmaf(-eighth, factor, 1), t) : gated(t, eighth, factor);
}
