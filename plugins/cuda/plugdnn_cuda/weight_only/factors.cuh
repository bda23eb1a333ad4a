// From stored weights and data to the 16-bit factors of tensor cores, with no rounding.
//
// Pairs     A word of weights holds EACH of them. Masking takes two at a time, i and i + EACH / 2,
//           so x is paired in the same way. The order of a sum's terms is free.
// Levels    A level's bits, taken as a float16 or bfloat16, are that many of the least subnormal:
//           bfloat16's first normal numbers go on in the same steps. So one fused multiply-add
//           takes away the zero point, and leaves the weight in units of LEVEL_UNIT.
// Settings  SRC. WEI: 4 or 8 bits. ZEROS: there are zero points, which count from WEI's lowest.
#pragma once
#include "common/epilogue.cuh"

constexpr int WEIGHT_BITS = is_nibble(WEI) ? 4 : 8, EACH = 32 / WEIGHT_BITS;
// A float32 is the sum of three bfloat16s.
constexpr Type HALF = SRC == f16 ? f16 : bf16;
constexpr int X_PARTS = SRC == f32 ? 3 : 1;

constexpr u32 twice(u32 half) { return half * 0x10001; }
// The largest power of two, what dividing it by 16 takes from its bits, and 1 level times it.
constexpr u32 TOP = HALF == f16 ? 0x7800 : 0x7F00, FOUR_BITS = HALF == f16 ? 4 << 10 : 4 << 7;
constexpr float LEVEL_UNIT = HALF == f16 ? 0x1p-9f : 0x1p-6f;

// a * b + c, on both halves.
inline u32 fma_pairs(u32 a, u32 b, u32 c = twice(0x8000)) {
  if constexpr (HALF == f16) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  return a;
}

// (word & MASK) ^ FLIP. Left to itself, the compiler spends an instruction on each constant.
template <u32 MASK, u32 FLIP> inline u32 masked(u32 word) {
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(word) : "r"(word), "n"(MASK), "n"(FLIP));
  return word;
}

// What weight_pair adds for the zero point that is byte i of `zeros`.
inline u32 offset_for(u32 zeros, int i) {
  const u32 levels = ZEROS ? __byte_perm(zeros, 0, 0x4040 + 0x0101 * i) : twice(-lowest(WEI));
  return fma_pairs(levels, twice(0x8000 | TOP));
}

// Pair i of a word's weights, less their zero point.
inline u32 weight_pair(u32 word, int i, u32 offset) {
  constexpr u32 SIGN = -lowest(WEI), LEVEL = (1 << WEIGHT_BITS) - 1;
  word >>= i * WEIGHT_BITS / 8 * 8;
  if (WEIGHT_BITS == 4 && i % 2)  // A high nibble stays where it is, and counts 16 times there.
    return fma_pairs(masked<twice(0xF0), twice(SIGN << 4)>(word), twice(TOP - FOUR_BITS), offset);
  return fma_pairs(masked<twice(LEVEL), twice(SIGN)>(word), twice(TOP), offset);
}

// The EACH values of a row of x that meet one word of weights.
using Values = Bytes<EACH * size_of(SRC)>;

struct Pairs {
  u32 of[X_PARTS][EACH / 2];
};

inline Pairs paired(Values x) {
  Pairs pairs;
#pragma unroll
  for (int i = 0; i < EACH / 2; ++i) {
    if constexpr (SRC != f32)
      pairs.of[0][i] =
          __byte_perm(x.word[i / 2], x.word[i / 2 + EACH / 4], i % 2 ? 0x7632 : 0x5410);
    else {
      u32 two[] = {x.word[i], x.word[i + EACH / 2]};
#pragma unroll
      for (int part = 0; part < X_PARTS; ++part) {
        pairs.of[part][i] = __byte_perm(two[0], two[1], 0x7632);
        for (u32& bits : two) {
          const float whole = __uint_as_float(bits), taken = __uint_as_float(bits & 0xFFFF0000);
          // Nothing is left of an infinity.
          bits = part == 0 && whole == taken ? 0 : __float_as_uint(whole - taken);
        }
      }
    }
  }
  return pairs;
}
