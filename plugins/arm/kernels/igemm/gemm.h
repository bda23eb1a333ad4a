// The GEMM micro-kernels, and the packed operands on which they work.
//
// Depth is counted in bytes, so int8 and float32 share all of the geometry.
//
// A     tiles of 6 rows:       [depth / s][6 rows][s bytes],     s = step_of(arithmetic)
// B     panels of 16 columns:  [depth / g][16 columns][g bytes], g = granule_of(arithmetic)
// sums  [rows][16 columns], int32 or float32
#pragma once

#include "neon.h"

enum { TILE_ROWS = 6 };

INLINE int step_of(enum arithmetic arithmetic) { return arithmetic == ARM_NEON ? 16 : 8; }

INLINE int granule_of(enum arithmetic arithmetic) {
    return arithmetic == ARM_DOTPROD || arithmetic == ARM_FLOAT ? 4 : step_of(arithmetic);
}

// sums = start + A * B, for one panel. Rows are computed in pairs, or threes with plain NEON,
// so A and sums must hold whole tiles.
struct product {
    const void *a, *b;
    const int32_t *start;
    ptrdiff_t start_step;  // between its rows: 0 for a bias, or 16 to go on from earlier sums
    int32_t *sums;
    ptrdiff_t rows;
    ptrdiff_t depth;     // a positive multiple of the step
    int columns;         // The sums of the others may be left unwritten.
    uint32_t overflows;  // bit j: column j has -128 at both depths k and k + 8 of some step
};

void multiply(enum arithmetic arithmetic, const struct product *product);
