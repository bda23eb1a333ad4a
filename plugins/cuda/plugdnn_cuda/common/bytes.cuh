// Rounding floats to bytes.
#pragma once
#include "common/common.cuh"

// Adding 1.5 * 2^23 rounds a float to a whole number, and adds that number to these bits.
constexpr u32 ROUNDING_BITS = 0x4B400000;

// Correctly rounded, given the correctly rounded inverse, unless a step overflows or underflows.
inline float divide(float value, float by, float inverse) {
  const float estimate = __fmul_rn(value, inverse);
  return __fmaf_rn(__fmaf_rn(-estimate, by, value), inverse, estimate);
}

// ptxas turns each pair's rounding and saturation into one F2IP, which turns NaN into 0.
// If UNSIGNED, no value may come straight from a maximum with a literal 0. ptxas (13.0 to 13.5 at
// least) folds that into F2IP.U8.RELU, an illegal instruction: only F2IP.S8 has a RELU form.
template <bool UNSIGNED> inline u32 round_to_bytes(const float* t) {
  const int whole[] = {__float2int_rn(t[0]), __float2int_rn(t[1]), __float2int_rn(t[2]),
                       __float2int_rn(t[3])};
  u32 high, word;
  if (UNSIGNED) {
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(high) : "r"(whole[3]), "r"(whole[2]));
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;"
        : "=r"(word)
        : "r"(whole[1]), "r"(whole[0]), "r"(high));
  } else {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(high) : "r"(whole[3]), "r"(whole[2]));
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;"
        : "=r"(word)
        : "r"(whole[1]), "r"(whole[0]), "r"(high));
  }
  return word;
}
