// Conversions of FP8, two values at a time. The instructions came with compute capability 8.9.
//
// e4m3 has no infinity, and only its highest code is NaN. e5m2 is the upper byte of a float16.
#pragma once

// The two in a word's low half, as float16s, which hold them exactly.
template <bool E4M3> inline unsigned widen_float8s(unsigned two) {
  unsigned halves = __byte_perm(two, 0, 0x1404);
  if constexpr (E4M3 && __CUDA_ARCH__ >= 890)
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<unsigned short>(two)));
  else if constexpr (E4M3) {
    // One bit lower, these are 256 times too small. Only NaN's carries into the bit that is left.
    const unsigned size = halves >> 1 & 0x3F803F80;
    halves = (halves & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x5C005C00));
  }
  return halves;
}

// Rounds to nearest even and saturates. NaN stays NaN.
template <bool E4M3> inline unsigned to_float8(float value) {
  constexpr int MANTISSA = E4M3 ? 3 : 2, BIAS = E4M3 ? 7 : 15, DROPPED = 23 - MANTISSA;
  const float size = fminf(fabsf(value), E4M3 ? 448 : 57344);
  const unsigned bits = __float_as_uint(size);
  const unsigned normal = ((bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED) -
                          ((127 - BIAS) << MANTISSA);
  // The last bit of this sum counts the smallest subnormal.
  const unsigned subnormal = __float_as_uint(__fadd_rn(size, E4M3 ? 0x1p14f : 0x1p7f)) & 255;
  const unsigned code = size < (E4M3 ? 0x1p-6f : 0x1p-14f) ? subnormal : normal;
  return value != value ? 0x7F : code | (__float_as_uint(value) >> 24 & 0x80);
}

// The same for two, in a word's low half, and after a ReLU if RELU.
template <bool E4M3, bool RELU = false> inline unsigned to_float8s(float low, float high) {
  if constexpr (__CUDA_ARCH__ < 890) {
    if (RELU) low = low < 0 ? 0 : low, high = high < 0 ? 0 : high;
    return to_float8<E4M3>(low) | to_float8<E4M3>(high) << 8;
  } else {
    unsigned short two;
#define CONVERT(how) \
  asm("cvt.rn.satfinite." how "x2.f32 %0, %1, %2;" : "=h"(two) : "f"(high), "f"(low))
    if (E4M3 && RELU) CONVERT("relu.e4m3");
    else if (E4M3) CONVERT("e4m3");
    else if (RELU) CONVERT("relu.e5m2");
    else CONVERT("e5m2");
#undef CONVERT
    return two;
  }
}
