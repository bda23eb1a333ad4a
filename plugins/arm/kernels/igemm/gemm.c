// GEMM micro-kernels for one panel of B and any number of rows of A. igemm/gemm.h has the layouts.
//
// Tile    6 x 16, in 24 accumulators, with 3 registers for A and 4 for B. A register of A holds
//         8 bytes of each of a pair of rows: SMMLA takes it whole, SDOT and FMLA by lane.
//         The last tile may have fewer pairs, and the last panel half the columns.
//         Plain NEON takes 16 bytes of a row or column in a register, 3 x 4 at a time.
// Keeps   Integer sums are exact modulo 2^32 for every input.
#include "igemm/gemm.h"

#define NAME(name) sdot_##name
#define TARGET DOTPROD
#define ELEMENT int8_t
#define SUMS int32x4_t
#define LOAD(count, pointer) TAKE(s8, count, pointer)
#define MULTIPLY_ADD vdotq_laneq_s32
#include "igemm/gemm_by_lane.h"

// With registers this scarce, GCC spills around the intrinsic, whose sum it may move elsewhere.
#define FMLA_IN_PLACE(sums, w, x, lane)                                                  \
    ({                                                                                   \
        __asm__("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(sums) : "w"(w), "w"(x), "i"(lane)); \
        sums;                                                                            \
    })

#define NAME(name) fmla_##name
#define TARGET
#define ELEMENT float
#define SUMS float32x4_t
#define LOAD(count, pointer) TAKE(f32, count, pointer)
#define MULTIPLY_ADD FMLA_IN_PLACE
#include "igemm/gemm_by_lane.h"

I8MM INLINE void smmla_step(int pairs, int quads, int32x4_t acc[TILE_ROWS / 2][BLOCK / 2],
                            const int8_t **next_a, const int8_t **next_b) {
    const int8_t *a = *next_a, *b = *next_b;
    const int8x16x3_t x = TAKE(s8, 3, a);
    UNROLLED_FOR (int j = 0; j < BLOCK / 2; j += 4) {
        const int8x16x4_t w = TAKE(s8, 4, b);
        if (j < 2 * quads)
            UNROLLED_FOR (int q = 0; q < 4; q++)
                UNROLLED_FOR (int i = 0; i < pairs; i++)
                    acc[i][j + q] = vmmlaq_s32(acc[i][j + q], x.val[i], w.val[q]);
    }
    *next_a = a, *next_b = b;
}

// An accumulator of SMMLA is 2 rows by 2 columns, so rows are zipped on the way in and out.
I8MM INLINE void smmla_tile(int pairs, int quads, int steps, struct product p) {
    int32x4_t acc[TILE_ROWS / 2][BLOCK / 2];
    UNROLLED_FOR (int i = 0; i < pairs; i++) {
        const int32_t *upper = p.start + 2 * i * p.start_step, *lower = upper + p.start_step;
        OPAQUE(upper);
        OPAQUE(lower);
        UNROLLED_FOR (int q = 0; q < quads; q++) {
            acc[i][2 * q] = low_halves(vld1q_s32(upper + 4 * q), vld1q_s32(lower + 4 * q));
            acc[i][2 * q + 1] = high_halves(vld1q_s32(upper + 4 * q), vld1q_s32(lower + 4 * q));
        }
    }

    const int8_t *a = p.a, *b = p.b, *end = a + TILE_ROWS * p.depth;
    do
        UNROLLED_FOR (int i = 0; i < steps; i++) smmla_step(pairs, quads, acc, &a, &b);
    while (a != end);

    UNROLLED_FOR (int i = 0; i < pairs; i++) {
        int32_t *upper = p.sums + 2 * i * BLOCK, *lower = upper + BLOCK;
        UNROLLED_FOR (int q = 0; q < quads; q++)
            vst1q_s32(upper + 4 * q, low_halves(acc[i][2 * q], acc[i][2 * q + 1]));
        UNROLLED_FOR (int q = 0; q < quads; q++)
            vst1q_s32(lower + 4 * q, high_halves(acc[i][2 * q], acc[i][2 * q + 1]));
    }
}

// Two products are added in int16 before they are widened, which takes 3 instructions for 16
// where widening each takes 4. Only (-128 * -128) * 2 overflows, and packing has noted the
// columns whose weights would allow that: those are not `paired`.
INLINE void smlal_step(bool paired, bool is_first, int32x4_t acc[3][4], const int8_t *a,
                       const int8_t *b) {
    const int8x16x3_t x = vld1q_s8_x3(a);
    const int8x16x4_t w = vld1q_s8_x4(b);
    // Four chains at a time, so that an in-order core need not wait for each product.
    UNROLLED_FOR (int r = 0; r < 3; r++) {
        int16x8_t products[4];
        UNROLLED_FOR (int j = 0; j < 4; j++) products[j] = vmull_high_s8(x.val[r], w.val[j]);
        if (paired)
            UNROLLED_FOR (int j = 0; j < 4; j++)
                products[j] = vmlal_s8(products[j], vget_low_s8(x.val[r]), vget_low_s8(w.val[j]));
        UNROLLED_FOR (int j = 0; j < 4; j++)
            acc[r][j] = is_first ? vpaddlq_s16(products[j]) : vpadalq_s16(acc[r][j], products[j]);
        if (paired) continue;
        UNROLLED_FOR (int j = 0; j < 4; j++)
            products[j] = vmull_s8(vget_low_s8(x.val[r]), vget_low_s8(w.val[j]));
        UNROLLED_FOR (int j = 0; j < 4; j++) acc[r][j] = vpadalq_s16(acc[r][j], products[j]);
    }
}

INLINE void smlal_block(bool paired, int row, int column, struct product p) {
    enum { STEP = 16 };
    int32x4_t acc[3][4];
    const int8_t *a = (const int8_t *)p.a + STEP * row, *end = a + TILE_ROWS * p.depth;
    const int8_t *b = (const int8_t *)p.b + STEP * column;
    smlal_step(paired, true, acc, a, b);
    while ((a += TILE_ROWS * STEP) != end) smlal_step(paired, false, acc, a, b += BLOCK * STEP);

    UNROLLED_FOR (int r = 0; r < 3; r++) {
        int32x4_t total =
            vpaddq_s32(vpaddq_s32(acc[r][0], acc[r][1]), vpaddq_s32(acc[r][2], acc[r][3]));
        int32x4_t start = vld1q_s32(p.start + (row + r) * p.start_step + column);
        vst1q_s32(p.sums + (row + r) * BLOCK + column, vaddq_s32(start, total));
    }
}

INLINE struct product next_tile(struct product p) {
    p.a = (const int8_t *)p.a + TILE_ROWS * p.depth;
    p.start += TILE_ROWS * p.start_step;
    p.sums += TILE_ROWS * BLOCK;
    p.rows -= TILE_ROWS;
    return p;
}

static void smlal_panel(const struct product *product) {
    for (struct product p = *product; p.rows > 0; p = next_tile(p))
        for (int row = 0; row < MIN(p.rows, TILE_ROWS); row += 3)
            for (int column = 0; column < p.columns; column += 4) {
                if (p.overflows >> column & 15) smlal_block(false, row, column, p);
                else smlal_block(true, row, column, p);
            }
}

// A tile has `quads` of columns, and a turn of its loop takes `steps` of depth.
// clang-format off
#define TILES_OF(tile, quads, steps)                                   \
    {                                                                  \
        struct product p = *product;                                   \
        for (; p.rows > 4; p = next_tile(p)) tile(3, quads, steps, p); \
        if (p.rows > 2) tile(2, quads, 1, p);                          \
        else if (p.rows > 0) tile(1, quads, 1, p);                     \
    }
#define PANEL_OF(tile)                                      \
    {                                                       \
        if (product->columns <= 8) TILES_OF(tile, 2, 1)     \
        else if (product->depth % 16) TILES_OF(tile, 4, 1)  \
        else TILES_OF(tile, 4, 2)                           \
    }
DOTPROD static void sdot_panel(const struct product *product) PANEL_OF(sdot_tile)
I8MM static void smmla_panel(const struct product *product) PANEL_OF(smmla_tile)
static void fmla_panel(const struct product *product) PANEL_OF(fmla_tile)
    // clang-format on

    void multiply(enum arithmetic arithmetic, const struct product *product) {
    static void (*const kernels[])(const struct product *) = {
        [ARM_NEON] = smlal_panel,
        [ARM_DOTPROD] = sdot_panel,
        [ARM_I8MM] = smmla_panel,
        [ARM_FLOAT] = fmla_panel,
    };
    kernels[arithmetic](product);
}
