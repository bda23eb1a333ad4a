// GEMM micro-kernels for one panel of B and any number of rows of A. igemm/gemm.h has the layouts.
//
// Tile    6 x 16, in 24 accumulators, with 3 registers for A and 4 for B. A register of A holds
//         8 bytes of each of a pair of rows: SMMLA takes it whole, SDOT and FMLA by lane.
//         The last tile may have fewer pairs, and the last panel half the columns.
//         Plain NEON takes half a tile at a time, with 2 bytes of a row repeated in a register.
// Keeps   Integer sums are exact modulo 2^32 for every input.
#include "igemm/gemm.h"

#include "igemm/smlal_step.h"

// The starting sums of a tile's rows, from the `first` on.
INLINE void load_start(const struct product *p, int32x4_t acc[][4], int first, int rows,
                       int quads) {
    const int32_t *start = p->start + first * BLOCK;
    OPAQUE(start);
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int q = 0; q < quads; q += 2) {
            acc[r][q] = vld1q_s32(start + r * BLOCK + 4 * q);
            acc[r][q + 1] = vld1q_s32(start + r * BLOCK + 4 * q + 4);
            TOGETHER(acc[r][q], acc[r][q + 1]);
        }
}

INLINE void narrow_rows(struct byte_rows *to, const float32x4_t t[][4], int rows, int quads,
                        enum narrowing narrowing) {
    const struct requantiser own = *to->requantiser;
    UNROLLED_FOR (int r = 0; r < rows; r++)
        put_strided(&to->out, to->pitch, narrowed(t[r], quads, &own, narrowing), quads);
}

INLINE void store_bytes(struct byte_rows *to, const int32x4_t acc[][4], int rows, int quads) {
    OPAQUE(to->lanes);  // Or else their vectors would stay in registers, which the main loop needs.
    OPAQUE(to->requantiser);
    float32x4_t t[TILE_ROWS][4];
    UNROLLED_FOR (int q = 0; q < quads; q++)
        UNROLLED_FOR (int r = 0; r < rows; r++)
            t[r][q] = vcvtq_f32_s32(acc[r][q]) * to->lanes->scale[q];
    if (to->requantiser->has_bias)
        UNROLLED_FOR (int q = 0; q < quads; q++)
            UNROLLED_FOR (int r = 0; r < rows; r++) t[r][q] += to->lanes->bias[q];
    WITH_NARROWING(*to->requantiser, narrow_rows(to, t, rows, quads, narrowing))
}

// Stores rows as bytes, if they may be and the product asks for it, or else as sums.
INLINE void store_rows(struct product *p, int32x4_t acc[][4], int rows, int quads, bool may) {
    if (may && p->bytes.out && p->rows >= TILE_ROWS) {
        store_bytes(&p->bytes, acc, rows, quads);
    } else {
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int q = 0; q < quads; q++)
                vst1q_s32(p->sums + r * BLOCK + 4 * q, acc[r][q]);
    }
    p->sums += rows * BLOCK;
}

#define NAME(name) sdot_##name
#define TARGET DOTPROD
#define ELEMENT int8_t
#define SUMS int32x4_t
#define LOAD(count, pointer) TAKE(s8, count, pointer)
#define MULTIPLY_ADD vdotq_laneq_s32
#include "igemm/gemm_by_lane.h"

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

// An accumulator of SMMLA is 2 rows by 2 columns. Starting and partial sums lie in that order too.
I8MM INLINE void smmla_tile(int pairs, int quads, int steps, struct product *p) {
    int32x4_t acc[TILE_ROWS / 2][BLOCK / 2];
    int32x4_t rows[TILE_ROWS][4];
    load_start(p, rows, 0, 2 * pairs, 4);
    UNROLLED_FOR (int i = 0; i < pairs; i++)
        UNROLLED_FOR (int j = 0; j < 2 * quads; j++) acc[i][j] = rows[2 * i + j / 4][j % 4];

    const int8_t *a = p->a, *b = p->b, *end = a + TILE_ROWS * p->depth;
    do
        UNROLLED_FOR (int i = 0; i < steps; i++) smmla_step(pairs, quads, acc, &a, &b);
    while (a != end);
    p->a = a;

    if (p->is_partial) {
        UNROLLED_FOR (int i = 0; i < pairs; i++, p->sums += 2 * BLOCK)
            UNROLLED_FOR (int j = 0; j < 2 * quads; j++) vst1q_s32(p->sums + 4 * j, acc[i][j]);
        return;
    }
    UNROLLED_FOR (int i = 0; i < pairs; i++)
        UNROLLED_FOR (int q = 0; q < quads; q++) {
            rows[2 * i][q] = low_halves(acc[i][2 * q], acc[i][2 * q + 1]);
            rows[2 * i + 1][q] = high_halves(acc[i][2 * q], acc[i][2 * q + 1]);
        }
    store_rows(p, rows, 2 * pairs, quads, pairs == 3);
}

INLINE void smlal_rows(bool paired, int rows, int quads, int steps, int first, struct product *p) {
    int32x4_t acc[3][4] = {0};
    load_start(p, acc, first, rows, quads);
    const int8_t *a = (const int8_t *)p->a + first * STEP;
    const int8_t *b = p->b, *end = b + BLOCK * p->depth;
    do
        UNROLLED_FOR (int i = 0; i < steps; i++) {
            const int8x16x4_t early = TAKE(s8, 4, b), late = TAKE(s8, 4, b);
            UNROLLED_FOR (int r = 0; r < rows; r++)
                SMLAL_STEP(paired, quads, acc[r], a, STEP * (r + 1 < rows ? 1 : TILE_ROWS - r),
                           early.val, late.val);
        }
    while (b != end);
    store_rows(p, acc, rows, quads, rows == 3);
}

INLINE void smlal_halves(bool paired, int pairs, int quads, int steps, struct product *p) {
    const int rows = MAX(pairs, 2);
#pragma GCC unroll 1
    for (int first = 0; first < 2 * pairs; first += rows)
        smlal_rows(paired, rows, quads, steps, first, p);
    p->a = (const int8_t *)p->a + TILE_ROWS * p->depth;
}

#define smlal_tile(...) smlal_halves(true, __VA_ARGS__)
#define smull_tile(...) smlal_halves(false, __VA_ARGS__)

INLINE void next_tile(struct product *p) {
    p->rows -= TILE_ROWS;
    p->start += TILE_ROWS * p->start_step;
}

// A tile has `quads` of columns, and a turn of its loop takes `steps` of depth.
// clang-format off
#define TILES_OF(tile, quads, steps)                                       \
    {                                                                      \
        for (; p.rows > 4; next_tile(&p)) tile(3, quads, steps, &p);       \
        if (p.rows > 2) tile(2, quads, 1, &p);                             \
        else if (p.rows > 0) tile(1, quads, 1, &p);                        \
    }
#define PANEL_OF(tile)                              \
    {                                               \
        if (p.columns <= 8) TILES_OF(tile, 2, 1)    \
        else if (p.depth % 16) TILES_OF(tile, 4, 1) \
        else TILES_OF(tile, 4, 2)                   \
    }
// clang-format on

// A copy for the tiles to work on. If all rows start alike, that is written out for one tile.
INLINE struct product opened(const struct product *product, int32_t start[TILE_ROWS * BLOCK],
                             bool in_pairs) {
    struct product p = *product;
    if (p.start_step) return p;
    int32x4_t two[8];
    UNROLLED_FOR (int q = 0; q < 4; q++) {
        const int32x4_t four = vld1q_s32(p.start + 4 * q);
        if (in_pairs) two[2 * q] = low_halves(four, four), two[2 * q + 1] = high_halves(four, four);
        else two[q] = two[4 + q] = four;
    }
    UNROLLED_FOR (int v = 0; v < 4 * TILE_ROWS; v++) vst1q_s32(start + 4 * v, two[v % 8]);
    p.start = start;
    return p;
}

#define PANEL(name, in_pairs)                                 \
    static void name##_panel(const struct product *product) { \
        int32_t start[TILE_ROWS * BLOCK];                     \
        struct product p = opened(product, start, in_pairs);  \
        PANEL_OF(name##_tile)                                 \
    }

// clang-format off
PANEL(smlal, false)
PANEL(smull, false)
DOTPROD PANEL(sdot, false)
I8MM PANEL(smmla, true)
PANEL(fmla, false)

static void (*const PANELS[])(const struct product *) = {
    [ARM_NEON] = smlal_panel,
    [ARM_DOTPROD] = sdot_panel,
    [ARM_I8MM] = smmla_panel,
    [ARM_FLOAT] = fmla_panel,
};
// clang-format on

void multiply(enum arithmetic arithmetic, const struct product *product) {
    if (product->overflows) smull_panel(product);
    else PANELS[arithmetic](product);
}
