// Flash attention's two products, on mma.sync or on wgmma, which lay out their registers alike.
//
// Layout    A warp has 16 rows. Of each 8 columns, a lane holds two in row lane / 4 and two in the
//           row 8 below. A tile of keys or values is panels of 64 rows by 128 bytes, swizzled.
// Settings  SRC: f16 or bf16. HEAD and VALUE: the head sizes, padded. WGMMA.
#pragma once
#include "attention/attention.cuh"
#include "common/hopper.cuh"
#include "common/mma.cuh"

constexpr int KEYS = 64, PANEL_BYTES = KEYS * 128;

// Where a row's chunk of 16 bytes lies in a tile.
inline u32 chunk_offset(int row, int chunk) {
  return chunk / 8 * PANEL_BYTES + row * 128 + (chunk % 8 ^ row % 8) * 16;
}

#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define LEFT "r"(left.word[0]), "r"(left.word[1]), "r"(left.word[2]), "r"(left.word[3])

// 64 columns over 16 terms. With TRANSPOSED, the terms are the panel's rows.
template <bool TRANSPOSED>
inline void multiply_in_warpgroup(float* sums, const Bytes<16>& left, u32 right, int adds) {
#define MULTIPLY(type)                                                                          \
  asm volatile(                                                                                 \
      "{ .reg .pred adds; setp.ne.b32 adds, %37, 0;"                                            \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                               \
      " {%0, %1, %2, %3, %4, %5, %6, "                                                          \
      "%7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, " \
      "%25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, adds, 1, 1, %38; }"       \
      : FOUR(0), FOUR(4), FOUR(8), FOUR(12), FOUR(16), FOUR(20), FOUR(24), FOUR(28)             \
      : LEFT, "l"(matrix<128>(right)), "r"(adds), "n"(int(TRANSPOSED)))
  if constexpr (WGMMA && SRC == f16) MULTIPLY("f16");
  else if constexpr (WGMMA) MULTIPLY("bf16");
#undef MULTIPLY
}
#undef FOUR
#undef LEFT

// scores = q k'. Those of the keys from `count` on may be anything.
inline void multiply_keys(float (&scores)[KEYS / 2], const Bytes<16>* q, u32 tile, int count) {
  if constexpr (WGMMA) {
    wgmma_begin();
#pragma unroll
    for (int d = 0; d < HEAD / 16; ++d)
      multiply_in_warpgroup<false>(
          scores, q[d], matrix_start(tile) + (d / 4 * PANEL_BYTES + d % 4 * 32) / 16, d > 0);
    wgmma_commit();
    wgmma_wait<0>();
    pin(scores);
  } else {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) scores[i] = 0;
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
      if (key >= count) break;
#pragma unroll
      for (int d = 0; d < HEAD / 16; ++d) {
        const Bytes<16> k = load_matrices<false>(
            tile + key * 128 + chunk_offset(lane / 16 * 8 + lane % 8, 2 * d + lane / 8 % 2));
        mma<SRC>(scores + key / 2, q[d].word, k.word[0], k.word[1]);
        mma<SRC>(scores + key / 2 + 4, q[d].word, k.word[2], k.word[3]);
      }
    }
  }
}

// sums += weights v, over the first COUNT keys.
template <int COUNT>
inline void multiply_values(float (&sums)[VALUE / 2], const Bytes<16>* weights, u32 tile) {
  if constexpr (WGMMA) {
    pin(sums);
    wgmma_begin();
#pragma unroll
    for (int key = 0; key < COUNT; key += 16)
#pragma unroll
      for (int panel = 0; panel < VALUE / 64; ++panel)
        multiply_in_warpgroup<true>(sums + 32 * panel, weights[key / 16],
                                    matrix_start(tile) + (panel * PANEL_BYTES + key * 128) / 16, 1);
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
  } else {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int key = 0; key < COUNT; key += 16)
#pragma unroll
      for (int e = 0; e < VALUE / 16; ++e) {
        const Bytes<16> v =
            load_matrices<true>(tile + key * 128 + chunk_offset(lane % 16, 2 * e + lane / 16));
        mma<SRC>(sums + 8 * e, weights[key / 16].word, v.word[0], v.word[1]);
        mma<SRC>(sums + 8 * e + 4, weights[key / 16].word, v.word[2], v.word[3]);
      }
  }
}
