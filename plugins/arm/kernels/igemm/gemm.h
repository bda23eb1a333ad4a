// The GEMM micro-kernels, and the packed operands on which they work.
//
// Depth is counted in bytes, so int8 and float32 share all of the geometry.
//
// A     tiles of 6 rows:       [depth / 8][6 rows][8 bytes]
// B     panels of 16 columns:  [depth / g][16 columns][g bytes], g = granule_of(arithmetic)
//       Plain NEON splits each granule in two: [depth / 4][2][2 halves][8 columns][2 bytes]
// sums  [rows][16 columns], int32 or float32
#pragma once

#include "requantise.h"

enum { TILE_ROWS = 6, STEP = 8 };

INLINE int granule_of(enum arithmetic arithmetic) { return arithmetic == ARM_I8MM ? 8 : 4; }

// sums = start + A * B, for one panel. Rows are computed in pairs, so A and sums must hold whole
// tiles.
struct product {
    const void *a, *b;
    const int32_t *start;
    ptrdiff_t start_step;  // between its rows: 0 for a bias, or 16 to go on from partial sums
    int32_t *sums;
    ptrdiff_t rows;
    ptrdiff_t depth;  // a positive multiple of STEP
    int columns;      // The sums of the others may be left unwritten.
    bool is_partial;  // The sums are only a later product's start, and may lie in any order.
    bool overflows;   // Some column has -128 at depths k and k + 2 of a granule.
    // If it has an `out`, whole tiles go there instead of to `sums`. It needs 8 or 16 columns.
    struct byte_rows bytes;
};

void multiply(enum arithmetic arithmetic, const struct product *product);
