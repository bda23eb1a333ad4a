// Rounding four floats to the bytes of a word.
#pragma once
#include "common/common.cuh"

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
