// Plain NEON's step of the GEMM: 8 bytes of one row of A, times 8 or 16 columns.
//
// LD4R repeats each 2 bytes of the row across a register, to meet 2 weights of each column, and
// SADALP adds those two products to the column's sum. So no sums are left to reduce at the end.
//
// Two such products are also added in int16 first, which takes 3 instructions for 16 where widening
// each takes 4. Only (-128 * -128) * 2 overflows, and packing has noted the panels whose weights
// would allow that: those are not `paired`.
//
// It is assembly because GCC spills around LD4R's four consecutive registers. The row is in v24 to
// v27, and the products of each 4 columns in v28 to v31.
#pragma once

#include "neon.h"

// clang-format off
// All columns take each instruction in turn, so that an in-order core need not wait for a product.
#define PRODUCTS_OF(op, x, left, right)                   \
    op "  v28.8h, %[" left "].8b, " x ".8b\n"             \
    op "2 v29.8h, %[" left "].16b, " x ".16b\n"           \
    ".if %c[is_wide]\n"                                   \
    op "  v30.8h, %[" right "].8b, " x ".8b\n"            \
    op "2 v31.8h, %[" right "].16b, " x ".16b\n"          \
    ".endif\n"
#define WIDEN_PRODUCTS                                    \
    "sadalp %[s0].4s, v28.8h\n"                           \
    "sadalp %[s1].4s, v29.8h\n"                           \
    ".if %c[is_wide]\n"                                   \
    "sadalp %[s2].4s, v30.8h\n"                           \
    "sadalp %[s3].4s, v31.8h\n"                           \
    ".endif\n"
#define GRANULE(w, first, second)                         \
    PRODUCTS_OF("smull", first, w "0", w "2")             \
    ".if %c[is_paired]\n"                                 \
    PRODUCTS_OF("smlal", second, w "1", w "3")            \
    ".else\n"                                             \
    WIDEN_PRODUCTS                                        \
    PRODUCTS_OF("smull", second, w "1", w "3")            \
    ".endif\n"                                            \
    WIDEN_PRODUCTS

// `early` and `late` are the two granules of B, four vectors each. It moves `a` on by `skip` bytes.
#define SMLAL_STEP(paired, quads, sums, a, skip, early, late)                                      \
    __asm__("ld4r {v24.8h, v25.8h, v26.8h, v27.8h}, [%[row]], %[step]\n"                           \
            GRANULE("e", "v24", "v25")                                                             \
            GRANULE("l", "v26", "v27")                                                             \
            : [s0] "+w"(sums[0]), [s1] "+w"(sums[1]), [s2] "+w"(sums[2]), [s3] "+w"(sums[3]),      \
              [row] "+r"(a)                                                                        \
            : [e0] "w"(early[0]), [e1] "w"(early[1]), [e2] "w"(early[2]), [e3] "w"(early[3]),      \
              [l0] "w"(late[0]), [l1] "w"(late[1]), [l2] "w"(late[2]), [l3] "w"(late[3]),          \
              [step] "r"((ptrdiff_t)(skip)), [is_paired] "i"((int)(paired)),                       \
              [is_wide] "i"((int)((quads) == 4))                                                   \
            : "v24", "v25", "v26", "v27", "v28", "v29", "v30", "v31", "memory")
// clang-format on
