// mma.sync on 16-bit floats, for the depthwise kernels: 16 x 8 sums, over 16 or 8 terms.
#pragma once
#include "common/ampere.cuh"
#include "depthwise/outputs.cuh"

#define MULTIPLY(shape, type, factors, ...)                                                     \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, " factors \
      ", {%0, %1, %2, %3};"                                                                     \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                              \
      : __VA_ARGS__)
inline void multiply_16(float* sums, const u32* x, u32 low, u32 high) {
  if (SRC == f16)
    MULTIPLY("m16n8k16", "f16", "{%4, %5, %6, %7}, {%8, %9}", "r"(x[0]), "r"(x[1]), "r"(x[2]),
             "r"(x[3]), "r"(low), "r"(high));
  else
    MULTIPLY("m16n8k16", "bf16", "{%4, %5, %6, %7}, {%8, %9}", "r"(x[0]), "r"(x[1]), "r"(x[2]),
             "r"(x[3]), "r"(low), "r"(high));
}
inline void multiply_8(float* sums, const u32* x, u32 low) {
  if (SRC == f16) MULTIPLY("m16n8k8", "f16", "{%4, %5}, {%6}", "r"(x[0]), "r"(x[1]), "r"(low));
  else MULTIPLY("m16n8k8", "bf16", "{%4, %5}, {%6}", "r"(x[0]), "r"(x[1]), "r"(low));
}
#undef MULTIPLY
