// A few rows times a large matrix, as dot products. The time goes into reading the weights, so
// they stay as narrow as they came, and are widened in registers.
//
// Tile    up to 3 rows by DOT_COLUMNS columns, with the sum across the vectors' lanes. With
//         AVX-512, a single row takes twice as many, since more streams read memory faster.
// By rows Weights that lie the other way are read DOT_LINES rows at a time, and each panel of
//         columns is added to sums that stay in L1.
#pragma once

#include "k_lanes.h"

enum { DOT_COLUMNS = 4, MOST_DOT_COLUMNS = LANES == 16 ? 8 : 4 };
enum { DOT_LINES = 8, DOT_LOOKAHEAD = 384 };

INLINE vint load_dot_weights(const char *from, int element) {
    return is_float(element) ? load_wide(from, element) : (vint)load_words(from, element);
}

INLINE void dot_tile(const struct dots_job *job, int element, int rows, int streams, const char *x,
                     const char *const *columns, int32_t *results) {
    const int lane_type = is_float(element) ? FLOATS : WORDS;
    const int step = (LANES << lane_type) * size_of(element), per_line = 64 / step;
    const ptrdiff_t bytes = job->depth * size_of(element), row_bytes = job->row_bytes;
    const char *w[MOST_DOT_COLUMNS];
    vint sums[3][MOST_DOT_COLUMNS];
#define EACH_COLUMN UNROLLED_FOR (int j = 0; j < streams; j++)
#define EACH_ROW UNROLLED_FOR (int i = 0; i < rows; i++)
#define MULTIPLY(address)                                                           \
    do {                                                                            \
        vint values[3];                                                             \
        EACH_ROW                                                                    \
            values[i] = load_int(x + i * row_bytes);                                \
        EACH_COLUMN {                                                               \
            const vint weights = load_dot_weights(address, element);                \
            EACH_ROW                                                                \
                sums[i][j] = accumulate(lane_type, sums[i][j], values[i], weights); \
        }                                                                           \
        x += sizeof(vint);                                                          \
    } while (0)
    EACH_COLUMN
        w[j] = columns[j];
    EACH_ROW
        EACH_COLUMN
            sums[i][j] = (vint){0};

    ptrdiff_t k = 0;
    for (; k + 64 <= bytes; k += 64) {
        // A loop that loads whole lines runs far enough ahead by itself.
        if (step < 64)
            EACH_COLUMN
                prefetch(w[j] + k + DOT_LOOKAHEAD);
        UNROLLED_FOR (int u = 0; u < per_line; u++) MULTIPLY(w[j] + k + u * step);
    }
    if (k < bytes) {
        char rest[MOST_DOT_COLUMNS][64];
        EACH_COLUMN {
            if (HAS_MASKS) store_int(rest[j], load_first(w[j] + k, bytes - k));
            else memset(rest[j], 0, 64), memcpy(rest[j], w[j] + k, bytes - k);
        }
        for (ptrdiff_t u = 0; k + u < bytes; u += step) MULTIPLY(rest[j] + u);
    }
    EACH_ROW
        EACH_COLUMN
            results[i * job->block_columns + j] = sum_of_lanes(lane_type, sums[i][j]);
#undef EACH_COLUMN
#undef EACH_ROW
#undef MULTIPLY
}

INLINE void dot_rows(const struct dots_job *job, int element, const char *x,
                     const char *const *columns, int32_t *results) {
    if (job->rows == 1) return dot_tile(job, element, 1, MOST_DOT_COLUMNS, x, columns, results);
    // Without VNNI, integer products need a spare register.
    const int most = is_float(element) || VNNI ? 3 : 2;
    for (ptrdiff_t left = job->rows; left > 0; left -= most) {
        if (left >= 3 && most == 3) dot_tile(job, element, 3, DOT_COLUMNS, x, columns, results);
        else if (left >= 2) dot_tile(job, element, 2, DOT_COLUMNS, x, columns, results);
        else dot_tile(job, element, 1, DOT_COLUMNS, x, columns, results);
        x += most * job->row_bytes, results += most * job->block_columns;
    }
}

// Each lane of the tile walks its own share of the columns, as one long stream.
INLINE void multiply_by_columns(const struct dots_job *job, int element, const char *x,
                                const char *w, ptrdiff_t width, int32_t *sums) {
    const int streams = job->rows == 1 ? MOST_DOT_COLUMNS : DOT_COLUMNS;
    const ptrdiff_t share = ceil_div(width, streams), size = job->rows * job->block_columns;
    int32_t *const tile = sums + size;
    for (ptrdiff_t column = 0; column < share; column++) {
        const char *columns[MOST_DOT_COLUMNS];
        for (int j = 0; j < streams; j++)
            columns[j] = w + MIN(column + j * share, width - 1) * job->w_stride;
        dot_rows(job, element, x, columns, tile);
        for (ptrdiff_t row = 0; row < size; row += job->block_columns)
            for (int j = 0; j < streams; j++) sums[row + column + j * share] = tile[row + j];
    }
}

// A panel of columns, in DOT_LINES rows of the weights that are `stride` apart.
INLINE void add_lines(const struct dots_job *job, int element, const char *x, const char *w,
                      ptrdiff_t stride, int32_t *sums) {
    const int lane_type = is_float(element) ? FLOATS : WORDS, k_lanes = DOT_LINES >> lane_type;
    vint weights[DOT_LINES][2];
    UNROLLED_FOR (int k = 0; k < k_lanes; k++)
        load_panel_row(weights[k], w + (k << lane_type) * stride, stride, element);
    for (ptrdiff_t left = job->rows; left;
         left--, x += job->row_bytes, sums += job->block_columns) {
        vint sum[2] = {0};
        UNROLLED_FOR (int k = 0; k < k_lanes; k++)
            UNROLLED_FOR (int j = 0; j < 2; j++)
                sum[j] = accumulate(lane_type, sum[j], broadcast_k_lane(x + 4 * k), weights[k][j]);
        UNROLLED_FOR (int j = 0; j < 2; j++)
            store_int(sums + j * LANES, add_sums(lane_type, sum[j], load_int(sums + j * LANES)));
    }
}

INLINE void multiply_by_rows(const struct dots_job *job, int element, const char *x, const char *w,
                             ptrdiff_t width, int32_t *sums) {
    const int size = size_of(element), step = DOT_LINES * (is_float(element) ? 4 : 2);
    const ptrdiff_t stride = job->w_stride;
    memset(sums, 0, 4 * job->rows * job->block_columns);
    for (ptrdiff_t left = job->depth; left > 0;
         left -= DOT_LINES, x += step, w += DOT_LINES * stride) {
        ptrdiff_t column = 0;
        for (; left >= DOT_LINES && column + PANEL <= width; column += PANEL)
            add_lines(job, element, x, w + column * size, stride, sums + column);
        for (; column < width; column += PANEL) {
            char edge[DOT_LINES][PANEL_BYTES];
            UNROLLED_FOR (int k = 0; k < DOT_LINES; k++) {
                memset(edge[k], 0, PANEL * size);
                if (k < left)
                    memcpy(edge[k], w + k * stride + column * size,
                           MIN(PANEL, width - column) * size);
            }
            add_lines(job, element, x, edge[0], sizeof edge[0], sums + column);
        }
    }
}

INLINE void multiply_few(const struct dots_job *job, int element, const char *x, const char *w,
                         ptrdiff_t width, int32_t *sums) {
    if (job->by_rows) multiply_by_rows(job, element, x, w, width, sums);
    else multiply_by_columns(job, element, x, w, width, sums);
}

static void dots_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct dots_job *job = run->job;
    const struct factors *f = &job->factors;
    THREAD_SCRATCH(scratch, job->scratch, run->workspace, thread);
    char *const x = scratch + job->scratch.staged;
    int32_t *const sums = (int32_t *)(scratch + job->scratch.sums);
    const ptrdiff_t first = task * job->block_columns;
    const ptrdiff_t width = MIN(job->block_columns, job->columns - first);
    const char *w = run->packed + first * (job->by_rows ? size_of(f->w_element) : job->w_stride);
    const ptrdiff_t used = job->depth * value_bytes(f->lane_type);

    for (ptrdiff_t row = 0; row < job->rows; row++)
        memset(x + row * job->row_bytes + used, 0, job->row_bytes - used);
    stage_x(f, x, job->row_bytes,
            (struct block){(char *)run->pointers[0], f->x_element, job->rows, job->depth,
                           job->x_row_stride, job->x_stride});

    switch (f->w_element) {
#define CASE(element) \
    case element: multiply_few(job, element, x, w, width, sums); break;
        CASE(F32)
        CASE(F16)
        CASE(BF16)
        CASE(E4M3)
        CASE(E5M2)
        CASE(I8)
        CASE(U8)
#undef CASE
    }

    // The weights kept their zero points, so each sum has zw * sum(x - zx) too much.
    for (ptrdiff_t row = 0; f->lane_type == WORDS && row < job->rows; row++) {
        vint lanes = {0};
        for (ptrdiff_t k = 0; k < used; k += sizeof(vint))
            lanes = accumulate(WORDS, lanes, load_int(x + row * job->row_bytes + k),
                               splat_int(0x10001));
        const uint32_t total = sum_of_lanes(WORDS, lanes);
        for (ptrdiff_t column = 0; column < width; column += LANES) {
            int32_t *v = sums + row * job->block_columns + column;
            const vuint excess = (vuint)load_int(f->w_zero_points + first + column) * total;
            store_int(v, (vint)((vuint)load_int(v) - excess));
        }
    }
    apply_epilogue(&job->epilogue, run->pointers, sums, job->block_columns,
                   (struct patch){0, 1, job->rows, first, width});
}

static void run_dots(const void *dots, const uintptr_t *pointers, char *workspace) {
    const struct dots_job *job = dots;
    const struct factors *f = &job->factors;
    parallel_for(job->scratch.threads, ceil_div(job->columns, job->block_columns), dots_task,
                 &(struct run){job, pointers, workspace,
                               f->packed ? f->packed : (char *)pointers[f->w_slot]});
}
