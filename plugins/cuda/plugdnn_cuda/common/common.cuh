// Element types, loads, stores and fast division. It needs no CUDA header, only NVRTC.
//
// Offsets are in bytes, but in nibbles for the 4-bit types.
#pragma once
#include "common/float8.cuh"

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

enum Type { none, s4, u4, s8, u8, e4m3, e5m2, s32, s64, f16, bf16, tf32, f32, f64 };

// FP8 has a scale, as quantised integers do, so it is not among the floats.
constexpr bool is_float(Type t) { return t >= f16; }
constexpr bool is_float8(Type t) { return t == e4m3 || t == e5m2; }
constexpr bool holds_integers(Type t) { return !is_float(t) && !is_float8(t); }
constexpr bool is_nibble(Type t) { return t == s4 || t == u4; }
constexpr int size_of(Type t) {
  return t <= e5m2 ? 1 : t == f16 || t == bf16 ? 2 : t == f64 || t == s64 ? 8 : 4;
}
constexpr int bytes_of(Type t, int count) { return is_nibble(t) ? count / 2 : count * size_of(t); }
constexpr int per_chunk(Type t) { return is_nibble(t) ? 32 : 16 / size_of(t); }  // of 16 bytes
constexpr int lowest(Type t) {
  return t == s4 ? -8 : t == s8 ? -128 : t == s32 ? -2147483647 - 1 : 0;
}
constexpr int highest(Type t) {
  return t == s4 ? 7 : t == u4 ? 15 : t == s8 ? 127 : t == u8 ? 255 : 2147483647;
}

template <bool FIRST, class A, class B> struct Either {
  using type = A;
};
template <class A, class B> struct Either<false, A, B> {
  using type = B;
};
template <bool FIRST, class A, class B> using either = typename Either<FIRST, A, B>::type;

// An int that a generic lambda can use at compile time.
template <int N> struct Int {
  static constexpr int VALUE = N;
  constexpr operator int() const { return N; }
};

// A list of ints that unrolled loops can index at compile time.
template <int... VALUES> struct List {
  static constexpr int size = sizeof...(VALUES);
  static constexpr int at(int i) {
    constexpr int values[] = {VALUES..., 0};
    return values[i];
  }
};

struct __align__(64) TensorMap {
  u64 opaque[16];
};

struct Divisor {
  u64 size;
  u32 magic, shift;
};

// Divides `index` in place and gives the remainder. A 32-bit index must be below 2^31.
inline u32 fast_divmod(u32& index, const Divisor& by) {
  const u32 quotient = (__umulhi(index, by.magic) + index) >> by.shift;
  const u32 remainder = index - quotient * u32(by.size);
  index = quotient;
  return remainder;
}
inline u64 fast_divmod(u64& index, const Divisor& by) {
  const u64 quotient = index / by.size, remainder = index - quotient * by.size;
  index = quotient;
  return remainder;
}

template <int BYTES>
using Word =
    either<BYTES == 1, unsigned char, either<BYTES == 2, u16, either<BYTES == 4, u32, u64>>>;

// The stored bits of one element, in the low end of a register.
template <Type T> using Bits = either<size_of(T) == 8, u64, u32>;

template <Type T> inline Bits<T> load_bits(const char* base, i64 offset) {
  if constexpr (is_nibble(T)) return u32(base[offset >> 1]) >> 4 * (offset & 1) & 15;
  else return *reinterpret_cast<const Word<size_of(T)>*>(base + offset);
}

template <Type T> inline void store_bits(char* address, Bits<T> bits) {
  *reinterpret_cast<Word<size_of(T)>*>(address) = bits;
}

template <Type T> inline int as_integer(u32 bits) {
  if constexpr (T == s4) return int(bits << 28) >> 28;
  else if constexpr (T == s8) return static_cast<signed char>(bits);
  else return bits;
}

template <Type T> inline float as_float(Bits<T> bits) {
  if constexpr (T == f16) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
  } else if constexpr (is_float8(T)) return as_float<f16>(widen_float8s<T == e4m3>(bits));
  else if constexpr (T == bf16) return __uint_as_float(bits << 16);
  else if constexpr (T == f64) return __longlong_as_double(bits);
  else return __uint_as_float(bits);
}

// An element less its zero point, as a float: exact, or rounded once.
template <Type T> inline float centred(Bits<T> bits, int zero_point) {
  if constexpr (!holds_integers(T)) return as_float<T>(bits);
  else if constexpr (T == s32) return i64(int(bits)) - zero_point;
  else return as_integer<T>(bits) - zero_point;
}

// Rounds to nearest even. The instruction came with compute capability 8.0.
inline u16 to_bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
  u16 half;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
#else
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

template <Type T> inline Bits<T> from_float(float value) {
  u16 half;
  u32 word;
  if constexpr (T == f16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  else if constexpr (T == bf16) half = to_bfloat16(value);
  else if constexpr (T == tf32) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
  else if constexpr (T == f64) return __double_as_longlong(value);
  else word = __float_as_uint(value);
  if constexpr (size_of(T) == 2) return half;
  else return word;
}

template <Type T, class Whole> inline u32 saturate(Whole value) {
  const u32 bits = min(max(value, Whole(lowest(T))), Whole(highest(T)));
  return T == s32 ? bits : bits & (is_nibble(T) ? 15 : 255);
}

// saturate(round_half_even(value) + zero_point). NaN gives the lowest value, but stays in FP8.
template <Type T> inline u32 round_to(float value, int zero_point) {
  constexpr float FAR = T == s32 ? 0x1p33f : 512.0f;
  const float bounded = fminf(fmaxf(value, -FAR), FAR);
  if constexpr (is_float8(T)) return to_float8s<T == e4m3>(value, 0);
  else if constexpr (T == s32) return saturate<T>(__float2ll_rn(bounded) + zero_point);
  else return saturate<T>(__float2int_rn(bounded) + zero_point);
}

// N bytes in registers, moved with the widest accesses that their alignment, min(N, 16), allows.
template <int N> struct __align__(N < 4 ? 4 : N < 16 ? N : 16) Bytes {
  u32 word[(N + 3) / 4];

  void load(const char* from) {
    if constexpr (N < 4) word[0] = *reinterpret_cast<const Word<N>*>(from);
    else *this = *reinterpret_cast<const Bytes*>(from);
  }
  void store(char* to) const {
    if constexpr (N < 4) *reinterpret_cast<Word<N>*>(to) = word[0];
    else *reinterpret_cast<Bytes*>(to) = *this;
  }
  template <int SIZE> void take(const Bytes<SIZE>& first) {
#pragma unroll
    for (int i = 0; i < SIZE / 4; ++i) word[i] = first.word[i];
  }
  template <int SIZE> Bytes<SIZE>& part(int i) { return reinterpret_cast<Bytes<SIZE>*>(word)[i]; }
  template <Type T> Bits<T> get(int i) const {
    constexpr int WIDTH = is_nibble(T) ? 4 : 8 * size_of(T);
    if constexpr (size_of(T) == 8) return word[2 * i] | u64(word[2 * i + 1]) << 32;
    else return word[i * WIDTH / 32] >> i * WIDTH % 32 & ~0u >> (32 - WIDTH);
  }
  // Elements must be put in rising order.
  template <Type T> void put(int i, Bits<T> bits) {
    constexpr int WIDTH = is_nibble(T) ? 4 : 8 * size_of(T);
    if constexpr (size_of(T) == 8) word[2 * i] = bits, word[2 * i + 1] = bits >> 32;
    else if (i * WIDTH % 32 == 0) word[i * WIDTH / 32] = bits;
    else word[i * WIDTH / 32] |= bits << i * WIDTH % 32;
  }
};

// Programmatic dependent launch. A kernel may start before the one ahead of it in the stream has
// ended, so until it has waited it touches nothing but its plan's constants. Every block waits.
inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
template <class T> inline T& in_shared(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Where a byte of a row-major tile lies in shared memory: the swizzle of TMA and wgmma.
inline u32 swizzled(u32 offset, u32 row_bytes) { return offset ^ (offset >> 3 & (row_bytes - 16)); }

// Runs job(0) to job(count - 1) on THREADS threads. The counter is uniform because ptxas 13.0 can
// mistake one that starts at threadIdx.x for threadIdx.x itself, in a later cp.async's address.
template <int THREADS, class Job> inline void share_out(int count, Job job) {
#pragma unroll 1
  for (int done = 0; done < count; done += THREADS)
    if (const int i = done + threadIdx.x % THREADS; i < count) job(i);
}
