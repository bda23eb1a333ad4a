// mma.sync on every GPU: a warp adds the product of 16 rows by 8 columns to its sums.
//
// Layout  Lane l has word l % 4 of each 16 bytes of terms. a[0] and a[1] are those of the first 16
//         bytes, in rows l / 4 and l / 4 + 8, and a[2] and a[3] those of the second. b0 and b1 are
//         those of column l / 4. `upper` and `lower` are the two rows' sums, in columns 2 (l % 4)
//         and the next.
// Turing  Its instructions take 16 bytes of terms, and 8 rows of integers, in the same layout. So
//         two or four of them make one of Ampere's. It has neither bfloat16 nor TF32.
// FP8     Its tensor cores keep fewer bits of a sum than float32 has, so each instruction starts
//         from zero. Before compute capability 8.9, the factors are widened to float16 instead.
#pragma once
#include "common/common.cuh"

#define SUMS(kind) kind(upper[0]), kind(upper[1]), kind(lower[0]), kind(lower[1])
#define EACH_PAIR(DO, shape, X, Y) DO(shape, X, X) DO(shape, Y, X) DO(shape, X, Y) DO(shape, Y, Y)

template <Type A, Type B> inline void mma_8_rows(int* sums, u32 a, u32 b) {
#define MMA(shape, X, Y)                                                                           \
  if constexpr (A == X && B == Y)                                                                  \
    asm("mma.sync.aligned." shape ".row.col.s32." #X "." #Y ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
        : "+r"(sums[0]), "+r"(sums[1])                                                             \
        : "r"(a), "r"(b));
  EACH_PAIR(MMA, "m8n8k16", s8, u8)
  EACH_PAIR(MMA, "m8n8k32", s4, u4)
#undef MMA
}

// Over 16 bytes of terms.
template <Type A, Type B = A, class T>
inline void half_mma(T* upper, T* lower, const u32* a, u32 b) {
#define MMA(X)                                                   \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." #X "." #X          \
      ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : SUMS("+f")                                               \
      : "r"(a[0]), "r"(a[1]), "r"(b))
  static_assert(A != tf32, "TF32 needs compute capability 8.0");
  if constexpr (A == f16) MMA(f16);
  else if constexpr (A == bf16) MMA(bf16);
  else mma_8_rows<A, B>(upper, a[0], b), mma_8_rows<A, B>(lower, a[1], b);
#undef MMA
}

// Over 32 bytes of terms.
template <Type A, Type B = A, class T>
inline void mma(T* upper, T* lower, const u32* a, u32 b0, u32 b1) {
#define MMA(shape, X, Y, sum, kind)                                        \
  if constexpr (A == X && B == Y)                                          \
    asm("mma.sync.aligned." shape ".row.col." sum "." #X "." #Y "." sum    \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : SUMS(kind)                                                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#define INTEGER(shape, X, Y) MMA(shape, X, Y, "s32", "+r")
#define FLOAT(shape, X, Y) MMA(shape, X, Y, "f32", "+f")
  if constexpr (is_float8(A) && __CUDA_ARCH__ >= 890) {
    const T earlier[] = {upper[0], upper[1], lower[0], lower[1]};
    upper[0] = upper[1] = lower[0] = lower[1] = 0;
    EACH_PAIR(FLOAT, "m16n8k32", e4m3, e5m2)
#pragma unroll
    for (int i = 0; i < 2; ++i) upper[i] += earlier[i], lower[i] += earlier[2 + i];
  } else if constexpr (is_float8(A)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 b = half ? b1 : b0;
      u32 wide[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        wide[i] = widen_float8s<A == e4m3>(a[2 * half + i % 2] >> i / 2 * 16);
      mma<f16>(upper, lower, wide, widen_float8s<B == e4m3>(b), widen_float8s<B == e4m3>(b >> 16));
    }
  } else if constexpr (__CUDA_ARCH__ < 800)
    half_mma<A, B>(upper, lower, a, b0), half_mma<A, B>(upper, lower, a + 2, b1);
  else {
    EACH_PAIR(INTEGER, "m16n8k32", s8, u8)
    EACH_PAIR(INTEGER, "m16n8k64", s4, u4)
    FLOAT("m16n8k16", f16, f16)
    FLOAT("m16n8k16", bf16, bf16)
    FLOAT("m16n8k8", tf32, tf32)
  }
#undef MMA
#undef INTEGER
#undef FLOAT
}
#undef SUMS
#undef EACH_PAIR

// The same, where the four sums are adjacent.
template <Type A, Type B = A, class T> inline void half_mma(T* sums, const u32* a, u32 b) {
  half_mma<A, B>(sums, sums + 2, a, b);
}
template <Type A, Type B = A, class T> inline void mma(T* sums, const u32* a, u32 b0, u32 b1) {
  mma<A, B>(sums, sums + 2, a, b0, b1);
}
