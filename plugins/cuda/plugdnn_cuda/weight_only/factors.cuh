// From stored weights and data to the 16-bit factors of mma.sync, with no rounding.
//
// Pairs     A word of weights holds EACH of them. Masking takes two at a time, i and i + EACH / 2,
//           so x is paired in the same way. The order of a sum's terms is free.
// Settings  SRC. WEI: 4 or 8 bits. Zero points count from WEI's lowest value.
#pragma once
#include "common/epilogue.cuh"

constexpr int WEIGHT_BITS = is_nibble(WEI) ? 4 : 8, EACH = 32 / WEIGHT_BITS;
// A float32 is the sum of three bfloat16s.
constexpr Type HALF = SRC == f16 ? f16 : bf16;
constexpr int X_PARTS = SRC == f32 ? 3 : 1;

constexpr u32 twice(u32 half) { return half * 0x10001; }
// 1024 or 128: the float whose last bit counts 1, so that a level can be put in its mantissa.
constexpr u32 BASE = HALF == f16 ? 0x6400 : 0x4300, ONE = HALF == f16 ? 0x3C00 : 0x3F80;
constexpr bool LEVELS_FIT = HALF == f16 || WEIGHT_BITS == 4;

// a * FACTOR + b, on both halves.
template <u32 FACTOR = ONE> inline u32 add_pairs(u32 a, u32 b) {
  if constexpr (HALF == f16)
    asm("fma.rn.f16x2 %0, %0, %2, %1;" : "+r"(a) : "r"(b), "r"(twice(FACTOR)));
  else asm("fma.rn.bf16x2 %0, %0, %2, %1;" : "+r"(a) : "r"(b), "r"(twice(FACTOR)));
  return a;
}

// (word & MASK) ^ FLIP. Left to itself, the compiler spends an instruction on each constant.
template <u32 MASK, u32 FLIP> inline u32 masked(u32 word) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "n"(MASK), "n"(FLIP));
  return word;
}

// What weight_pair adds for a zero point.
inline u32 offset_for(u32 zero) {
  if (LEVELS_FIT) return twice(0x8000 | BASE) + twice(zero);
  const float offset = 0x1p23f + 128 - __uint_as_float(0x4B000000 | zero);
  return __byte_perm(__float_as_uint(offset), 0, 0x3232);
}

// Pair i of a word's weights, less their zero point.
inline u32 weight_pair(u32 word, int i, u32 offset) {
  constexpr u32 SIGN = -lowest(WEI), LEVEL = (1 << WEIGHT_BITS) - 1;
  if (HALF == f16 && WEIGHT_BITS == 4 && i % 2) {
    // A byte's high nibble fits the mantissa too, which spares a shift. It counts 16 times there.
    constexpr u32 SIXTEENTH = 0x2C00, NINE_HUNDRED_SIXTY = 0x6380;  // 1024 - 1024 / 16
    const u32 levels = masked<twice(0xF0), twice(BASE | SIGN << 4)>(word >> i / 2 * 8);
    return add_pairs<SIXTEENTH>(levels, add_pairs(offset, twice(NINE_HUNDRED_SIXTY)));
  }
  word >>= i * WEIGHT_BITS;
  if constexpr (LEVELS_FIT)
    return add_pairs(masked<twice(LEVEL), twice(BASE | SIGN)>(word), offset);
  // Seven bits fit in the mantissa. The eighth takes away 128 or 256, which leaves level - 128.
  const u32 low = masked<twice(0x7F), twice(BASE)>(word),
            high = masked<twice(0x80), twice(0x8000 | BASE | (SIGN ^ 0x80))>(word);
  return add_pairs(add_pairs(low, high), offset);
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
