// Softmax along the columns of a tile. Rows longer than a tile are read three times.
#pragma once

#include "reduce.h"

enum { SOFTMAX_TILE = 8192, MOST_SOFTMAX_ROWS = 64 };

// The rows of a block, in whole vectors whose last lanes are -inf.
INLINE struct float_rows padded_rows(const struct operand *x, struct block b, float *tile,
                                     ptrdiff_t pitch) {
    if (has_float_rows(&b) && b.columns == pitch) return (struct float_rows){b.data, b.row_stride};
    load_operand(tile, pitch, b, x);
    const vint is_inside = lane_numbers() < (int)(b.columns - pitch + LANES);
    for (ptrdiff_t r = 1; r <= b.rows && b.columns < pitch; r++) {
        float *last = tile + r * pitch - LANES;
        store_float(last, choose(is_inside, load_float(last), splat(-INFINITY)));
    }
    return (struct float_rows){(char *)tile, 4 * pitch};
}

// Stores x - highest for a logarithm, or else its exponential. Returns the exponentials' sum.
INLINE float shift_row(int log, float highest, float *to, const char *from, ptrdiff_t pitch) {
    vfloat sum = {0};
    for (ptrdiff_t c = 0; c < pitch; c += LANES) {
        const vfloat shifted = load_float(from + 4 * c) - highest, e = decay(shifted);
        store_float(to + c, log ? shifted : e);
        sum += e;
    }
    return across_lanes(FOLD_SUM, sum);
}

static void softmax_task(const void *context, ptrdiff_t task, int thread) {
    const struct launch *launch = context;
    const struct softmax_job *job = launch->job;
    const struct walk *walk = &job->walk;
    const ptrdiff_t parts = ceil_div(walk->sizes[walk->rank - 1], walk->tile_columns);
    float tile[SOFTMAX_TILE] ALIGNED, highest[MOST_SOFTMAX_ROWS];
    double sums[MOST_SOFTMAX_ROWS];
    struct corner corner;
    struct float_rows x = {0};
    for (int pass = 0; pass < 3; pass++)
        for (ptrdiff_t part = 0; part < parts; part++) {
            const int is_fresh = parts > 1 || pass == 0;
            if (is_fresh) find_tile(&corner, walk, 0, task * parts + part);
            const ptrdiff_t rows = corner.rows, pitch = round_up(corner.columns, LANES);
            if (is_fresh)
                x = padded_rows(&job->x, block_at(&job->x, launch->pointers, &corner), tile, pitch);
            for (ptrdiff_t r = 0; r < rows && pass == 0; r++) {
                // A NaN that this drops comes back in the sum.
                const float own = fold_run_as(FOLD_MAX, x.data + r * x.stride, pitch);
                highest[r] = part && highest[r] > own ? highest[r] : own, sums[r] = 0;
            }
            for (ptrdiff_t r = 0; r < rows && (pass == 1 || (pass == 2 && is_fresh)); r++) {
                const float sum =
                    shift_row(job->log, highest[r], tile + r * pitch, x.data + r * x.stride, pitch);
                if (pass == 1) sums[r] += sum;
            }
            if (pass < 2) continue;
            const struct block out = block_at(&job->out, launch->pointers, &corner);
            const int is_direct = has_float_rows(&out) && out.columns == pitch;
            for (ptrdiff_t r = 0; r < rows; r++) {
                const vfloat factor = splat(job->log ? 1 : 1 / (float)sums[r]);
                const vfloat offset = splat(job->log ? -logf(sums[r]) : 0);
                char *to = is_direct ? out.data + r * out.row_stride : (char *)(tile + r * pitch);
                BY_FOURS for (ptrdiff_t c = 0; c < pitch; c += LANES) store_float(
                    to + 4 * c, multiply_add(load_float(tile + r * pitch + c), factor, offset));
            }
            if (!is_direct) store_reals(out, tile, pitch, &job->out, NEARLY);
        }
}

static void run_softmax(const void *softmax, const uintptr_t *pointers, char *workspace) {
    const struct softmax_job *job = softmax;
    const struct walk *walk = &job->walk;
    const ptrdiff_t parts = ceil_div(walk->sizes[walk->rank - 1], walk->tile_columns);
    parallel_for(job->threads, tiles_in(walk, 0) / parts, softmax_task,
                 &(struct launch){job, pointers});
}
