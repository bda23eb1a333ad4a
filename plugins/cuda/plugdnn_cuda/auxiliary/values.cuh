// Reading and writing vectors of float, quantised or integer elements, in any strides.
//
// Settings  DST: the output's type. FAST_DIVISION: 8-bit integers with a scale of ordinary size.
//           CENTRED: it also has no zero point. WIDE: indices need 64 bits. Offsets always have
//           them.
// 4 bits    Their addresses and strides count nibbles, and adjacent ones are no vector.
#pragma once
#include "common/nibbles.cuh"
#include "common/activations.cuh"
#include "common/bytes.cuh"

// Where a vector's elements lie: side by side and aligned, all in one place, or a step apart.
enum Access { adjacent, repeated, scattered };
enum Reduction { by_sum, by_max, by_min, by_max_abs };

#include "settings.cuh"

using Index = either<WIDE, u64, u32>;

struct Scaling {
  float scale, inverse;
  float low, high;  // the real values of the lowest and the highest level
  int zero;
  float biased_zero;             // 2^23 + zero - lowest
  float shrink, shrunk_inverse;  // a power of two that takes `high` below 1, and inverse / shrink
};

// A thread's index as one digit for each loop, innermost first.
template <int LOOPS> struct Position {
  Index digit[LOOPS];

  Position() = default;
  Position(Index index, const Divisor* extents) {
#pragma unroll
    for (int i = 0; i < LOOPS - 1; ++i) digit[i] = fast_divmod(index, extents[i]);
    digit[LOOPS - 1] = index;
  }
  i64 offset(const i64* strides) const {
    i64 sum = 0;
#pragma unroll
    for (int i = 0; i < LOOPS; ++i) sum += i64(digit[i]) * strides[i];
    return sum;
  }
};

template <int LOOPS> struct View {
  char* base;
  i64 step;  // between the elements of a vector
  i64 stride[LOOPS];
  Scaling scaling;

  char* at(const Position<LOOPS>& position) const { return base + position.offset(stride); }
};

inline Index global_thread() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }

template <Type T, int N, Access ACCESS> struct Vector {
  static constexpr bool PACKED = ACCESS == adjacent && !is_nibble(T);
  Bytes<PACKED ? N * size_of(T) : 4> packed;
  Bits<T> loose[ACCESS == scattered ? N : 1];

  void load(const char* from, i64 step) {
    if constexpr (PACKED) packed.load(from);
    else
#pragma unroll
      for (int i = 0; i < (ACCESS == scattered ? N : 1); ++i)
        loose[i] = is_nibble(T) ? load_nibble(from + i * step) : load_bits<T>(from, i * step);
  }
  void store(char* to, i64 step) const {
    if constexpr (PACKED) packed.store(to);
    else
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if constexpr (is_nibble(T)) store_nibble<T>(to + i * step, bits(i));
        else store_bits<T>(to + i * step, bits(i));
      }
  }
  Bits<T> bits(int i) const {
    if constexpr (PACKED) return packed.template get<T>(i);
    else return loose[ACCESS == scattered ? i : 0];
  }
  // In rising order.
  void put(int i, Bits<T> value) {
    if constexpr (PACKED) packed.template put<T>(i, size_of(T) == 1 ? value & 255 : value);
    else loose[ACCESS == scattered ? i : 0] = value;
  }
  auto integer(int i) const {
    if constexpr (T == s64) return i64(bits(i));
    else return as_integer<T>(bits(i));
  }
  float real(int i, const Scaling& scaling) const {
    if constexpr (is_float(T)) return as_float<T>(bits(i));
    else if constexpr (T != s8 && T != u8)
      return __fmul_rn(centred<T>(bits(i), scaling.zero), scaling.scale);
    else {  // A byte in the mantissa of 2^23 is that much more, which spares a slow conversion.
      const u32 word = (PACKED ? packed.word[i / 4] : bits(i)) ^ (T == s8 ? 0x80808080 : 0);
      const u32 biased = __byte_perm(word, 0x4B000000, 0x7440 + (PACKED ? i % 4 : 0));
      return __fmul_rn(__fsub_rn(__uint_as_float(biased), scaling.biased_zero), scaling.scale);
    }
  }
};

template <Type T> inline float load_real(const char* from, const Scaling& scaling) {
  Vector<T, 1, repeated> element;
  element.load(from, 0);
  return element.real(0, scaling);
}

template <Type T> inline u32 pack_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 word;
  if (T == f16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  return from_float<T>(low) | from_float<T>(high) << 16;
#endif
}

// Whether storing a value does a ReLU anyway.
constexpr bool STORE_RECTIFIES = CENTRED && DST == u8;

// ROUNDING_BITS + round(value / scale), saturated. With EXACT the quotient is correctly rounded.
// Clamping comes first: it takes NaN to the lowest level, and keeps infinities from the FMAs.
template <bool EXACT> inline u32 biased_level(float value, const Scaling& scaling) {
  value = fminf(fmaxf(value, scaling.low), scaling.high);
  if constexpr (!EXACT) return __float_as_uint(fmaf(value, scaling.inverse, 0x1.8p23f));
  return __float_as_uint(__fadd_rn(divide(value, scaling.scale, scaling.inverse), 0x1.8p23f));
}

// With no zero point: value / scale, clamped no more than round_to_bytes needs.
template <bool EXACT> inline float unrounded_level(float value, const Scaling& scaling) {
  if constexpr (!EXACT) return (DST == s8 ? fmaxf(value, scaling.low) : value) * scaling.inverse;
  else if constexpr (DST == s8)
    return divide(fminf(fmaxf(value, scaling.low), scaling.high), scaling.scale, scaling.inverse);
  else {  // A product saturates to [0, 1] for nothing.
    asm("mul.rn.sat.f32 %0, %0, %1;" : "+f"(value) : "f"(scaling.shrink));
    return divide(value, __fmul_rn(scaling.scale, scaling.shrink), scaling.shrunk_inverse);
  }
}

// Real values as the output's elements.
template <int N, Access ACCESS, bool EXACT = true>
inline Vector<DST, N, ACCESS> encode(const float* values, const Scaling& scaling) {
  Vector<DST, N, ACCESS> result;
  if constexpr (ACCESS == adjacent && size_of(DST) == 2 && N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i)
      result.packed.word[i] = pack_pair<DST>(values[2 * i], values[2 * i + 1]);
  } else if constexpr (ACCESS == adjacent && CENTRED && N % 4 == 0) {
    float levels[N];
#pragma unroll
    for (int i = 0; i < N; ++i) levels[i] = unrounded_level<EXACT>(values[i], scaling);
#pragma unroll
    for (int i = 0; i < N / 4; ++i)
      result.packed.word[i] = round_to_bytes<DST == u8>(levels + 4 * i);
  } else if constexpr (ACCESS == adjacent && FAST_DIVISION && N % 4 == 0) {
    // Counted from the lowest level, each is within a byte, so one sum packs all four.
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      u32 word = (scaling.zero - lowest(DST) - ROUNDING_BITS) * 0x01010101u;
#pragma unroll
      for (int j = 0; j < 4; ++j) word += biased_level<EXACT>(values[4 * i + j], scaling) << 8 * j;
      result.packed.word[i] = word ^ (DST == s8 ? 0x80808080 : 0);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (is_float(DST)) result.put(i, from_float<DST>(values[i]));
      else if constexpr (FAST_DIVISION)
        result.put(i, biased_level<EXACT>(values[i], scaling) + scaling.zero);
      else result.put(i, round_to<DST>(__fdiv_rn(values[i], scaling.scale), scaling.zero));
    }
  }
  return result;
}

template <int N, Access ACCESS, bool EXACT = true, int LOOPS>
inline void store_reals(const View<LOOPS>& out, char* to, const float* values) {
  encode<N, ACCESS, EXACT>(values, out.scaling).store(to, out.step);
}

// Writes a vector that was read. With MOVES, the two have one dtype and its bits stay as they are.
template <bool MOVES, Access TO, Type T, int N, Access FROM, int LOOPS>
inline void store_converted(const View<LOOPS>& out, char* to, const Vector<T, N, FROM>& x,
                            const Scaling& scaling) {
  if constexpr (MOVES && TO == FROM) x.store(to, out.step);
  else if constexpr (MOVES) {
    Vector<T, N, TO> moved;
#pragma unroll
    for (int i = 0; i < N; ++i) moved.put(i, x.bits(i));
    moved.store(to, out.step);
  } else {
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = x.real(i, scaling);
    store_reals<N, TO>(out, to, values);
  }
}
