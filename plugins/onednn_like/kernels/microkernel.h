// The one inner loop of every GEMM here: some rows of cells, times one panel.
//
// Tile    TILE_ROWS x PANEL sums in registers. Each step loads a row of the panel, and broadcasts
//         one cell from each input row.
// Rows    come from a table of pointers, a set for each segment, so that a convolution's taps need
//         no copy. Padding is a pointer to zeros.
// Keeps   Each block of a float sum starts from zero and is added last, which limits rounding error.
//         Integer sums wrap, so only the final value has to fit.
#pragma once

#include "cells.h"

struct panel_product {
    const char *const *table;  // [segments][rows]
    ptrdiff_t rows, segments, cells;
    ptrdiff_t offset, step;  // bytes to a row's first cell and, for FLOATS only, to its next
    const char *panel;       // For BYTES, a first row holds each channel's sum of weights.
    int x_zero;
    const char *upcoming;  // as many bytes as the panel's, to fetch meanwhile

    int32_t *sums;
    ptrdiff_t pitch;
    int resume;  // Add what `sums` holds.

    // With a `tail`, which must be simple and all float32, results go to the output instead.
    const struct tail *tail;
    const ptrdiff_t *positions;
    const float *bias;
    const char *z;
    char *out;
};

// The next panel is fetched a little on each turn of the loop, to arrive just in time.
struct lookahead {
    const char *next;
    ptrdiff_t step;
};

INLINE void multiply_step(int cell, int rows, vint sums[][2], const char *const *x, ptrdiff_t k,
                          const char *w) {
    const vint left = load_int(w), right = load_int(w + sizeof(vint));
    UNROLLED for (int i = 0; i < rows; i++)
        accumulate_pair(cell, sums[i], broadcast_cell(x[i] + k), left, right);
}

#define EACH_SUM UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < 2; j++)

INLINE void finish_floats(const struct panel_product *p, int rows, ptrdiff_t first, vint sums[][2]) {
    const struct tail *tail = p->tail;
    const ptrdiff_t *positions = p->positions + first;
    if (p->z)
        EACH_SUM sums[i][j] = add_sums(
            FLOATS, sums[i][j], load_int(p->z + positions[i] * tail->z.strides[0] + j * sizeof(vint)));
    if (tail->lowest != -INFINITY) EACH_SUM sums[i][j] = (vint)SIMD(max_ps)(splat(tail->lowest), (vfloat)sums[i][j]);
    if (tail->highest != INFINITY) EACH_SUM sums[i][j] = (vint)SIMD(min_ps)(splat(tail->highest), (vfloat)sums[i][j]);
    const ptrdiff_t stride = tail->out.strides[0];
    char *const out = p->out;
    UNROLLED for (int i = 0; i < rows; i++) {
        char *row = out + positions[i] * stride;
        store_int(row, sums[i][0]);
        store_int(row + sizeof(vint), sums[i][1]);
    }
}

INLINE void multiply_tile(int cell, int rows, const struct panel_product *p, ptrdiff_t first,
                          struct lookahead *ahead) {
    vint sums[TILE_ROWS][2];
    const char *w = p->panel, *next = ahead->next;
    const ptrdiff_t step = cell == FLOATS ? p->step : 4, next_step = ahead->step;
    vint start[2] = {0};
    UNROLLED for (int j = 0; j < 2; j++) {
        if (cell == BYTES) start[j] = load_int(w + j * sizeof(vint)) * -p->x_zero;
        if (cell == FLOATS && p->tail && p->bias) start[j] = load_int(p->bias + j * LANES);
    }
    EACH_SUM sums[i][j] = start[j];
    if (cell == BYTES) w += PANEL_BYTES;
    if (cell == FLOATS && p->tail)
        UNROLLED for (int i = 0; i < rows; i++) {
            prefetch(p->out + p->positions[first + i] * p->tail->out.strides[0]);
            if (p->z) prefetch(p->z + p->positions[first + i] * p->tail->z.strides[0]);
        }

    for (ptrdiff_t segment = 0; segment < p->segments; segment++) {
        const char *x[TILE_ROWS];
        UNROLLED for (int i = 0; i < rows; i++) x[i] = p->table[segment * p->rows + first + i];
        ptrdiff_t k = p->offset;
        for (const char *end = w + (p->cells & ~3) * PANEL_BYTES; w != end; w += 4 * PANEL_BYTES) {
            prefetch_far(next);
            prefetch_far(next + next_step);
            next += 2 * next_step;
            UNROLLED for (int u = 0; u < 4; u++, k += step)
                multiply_step(cell, rows, sums, x, k, w + u * PANEL_BYTES);
            __asm__("" : "+r"(k));  // One index for all rows, rather than a pointer for each.
        }
#pragma GCC unroll 1
        for (int left = p->cells & 3; left; left--, k += step, w += PANEL_BYTES)
            multiply_step(cell, rows, sums, x, k, w);
    }
    ahead->next = next;

    const ptrdiff_t pitch = p->pitch;
    int32_t *const kept = p->sums + first * pitch;
    if (p->resume)
        EACH_SUM sums[i][j] = add_sums(cell, sums[i][j], load_int(kept + i * pitch + j * LANES));
    if (cell == FLOATS && p->tail) finish_floats(p, rows, first, sums);
    else EACH_SUM store_int(kept + i * pitch + j * LANES, sums[i][j]);
#undef EACH_SUM
}

// Rows are shared evenly among the tiles, since one with few rows waits on its own sums.
INLINE void multiply_tiles(int cell, const struct panel_product *p) {
    const int tiles = ceil_div(p->rows, TILE_ROWS);
    const int least = (int)p->rows / tiles, taller = (int)p->rows % tiles;
    struct lookahead ahead = {p->upcoming, (2 * PANEL_BYTES + tiles - 1) / tiles};
    for (int tile = 0, first = 0; tile < tiles; tile++) {
        const int rows = least + (tile < taller);
#define CASE(n) \
    if (n <= TILE_ROWS && rows == n) multiply_tile(cell, MIN(n, TILE_ROWS), p, first, &ahead); else
        CASE(8) CASE(7) CASE(6) CASE(5) CASE(4) CASE(3) CASE(2) multiply_tile(cell, 1, p, first, &ahead);
#undef CASE
        first += rows;
    }
}

OUTLINE void multiply_floats(const struct panel_product *p) { multiply_tiles(FLOATS, p); }
OUTLINE void multiply_words(const struct panel_product *p) { multiply_tiles(WORDS, p); }
OUTLINE void multiply_bytes(const struct panel_product *p) {
    if (VNNI) multiply_tiles(BYTES, p);
}

INLINE void multiply_panel(int cell, const struct panel_product *p) {
    (cell == FLOATS ? multiply_floats : cell == WORDS ? multiply_words : multiply_bytes)(p);
}
