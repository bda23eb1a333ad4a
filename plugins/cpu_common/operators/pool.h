// Pooling, with vectors along the channels. A tile is part of a row of outputs.
//
// Channels-last windows are read where they lie. Any other input is first loaded, a row at a time,
// into a channels-last tile of floats.
#pragma once

#include "fold.h"

enum { POOL_TILE = 4096, STAGED_CHANNELS = 32, STAGED_PIXELS = 128 };

typedef uint8_t sixteen_bytes __attribute__((vector_size(16)));

#ifndef larger_bytes
INLINE sixteen_bytes larger_bytes(sixteen_bytes a, sixteen_bytes b) {
    const sixteen_bytes is_larger = (sixteen_bytes)(a > b);
    return (a & is_larger) | (b & ~is_larger);
}
#endif

// `sign` puts signed bytes in unsigned order.
INLINE void largest_levels(int vectors, const struct fold *f, ptrdiff_t c, uint8_t sign, char *to) {
    sixteen_bytes v[4] = {{0}}, next;
    for (ptrdiff_t r = 0; r < f->count; r++) EACH_OF(i, vectors) {
            memcpy(&next, f->data + f->offsets[r] + c + 16 * i, 16);
            v[i] = larger_bytes(v[i], next ^ sign);
        }
    EACH_OF(i, vectors) next = v[i] ^ sign, memcpy(to + c + 16 * i, &next, 16);
}

// The windows of a row of outputs, along D and H.
struct pool_row {
    const char *data;
    ptrdiff_t taps[2], steps[2], counted;
};

INLINE void pool_in_place(const struct pool_job *job, struct pool_row row, ptrdiff_t first_output,
                          struct block out, float *tile) {
    const struct operand *x = &job->x;
    const struct pool_axis *axis = job->axes + 2;
    const int moves_levels = job->keeps_levels && out.column_stride == 1 && out.columns >= 16;
    const int is_direct = has_float_rows(&out);
    ptrdiff_t offsets[MOST_FOLDED], taps = 0, counted = 0;
    struct fold f = {.offsets = offsets};
    for (ptrdiff_t i = 0, o = first_output; i < out.rows; i++, o++) {
        if (axis->taps[o] != taps || axis->counted[o] != counted) {  // Only borders differ.
            taps = axis->taps[o], counted = axis->counted[o], f.count = 0;
            for (ptrdiff_t d = 0; d < row.taps[0]; d++)
                for (ptrdiff_t h = 0; h < row.taps[1]; h++)
                    for (ptrdiff_t w = 0; w < taps; w++)
                        offsets[f.count++] =
                            d * row.steps[0] + h * row.steps[1] + w * axis->step * x->strides[3];
            f.shift = x->zero_point * (job->kind == FOLD_SUM ? f.count : 1);
            f.factor = x->scale / (job->kind == FOLD_SUM ? (float)(row.counted * counted) : 1);
        }
        f.data = row.data + axis->first[o] * x->strides[3];
        char *to = out.data + i * out.row_stride;
        if (moves_levels) {
            const uint8_t sign = x->element == I8 ? 0x80 : 0;
            ptrdiff_t c = 0;
            for (; c + 64 <= out.columns; c += 64) largest_levels(4, &f, c, sign, to);
            for (; c < out.columns; c += 16)
                largest_levels(1, &f, MIN(c, out.columns - 16), sign, to);
        } else {
            fold_rows(job->kind, x->element, &f, out.columns,
                      is_direct ? to : (char *)(tile + i * out.columns));
        }
    }
    if (!moves_levels && !is_direct) store_reals(out, tile, out.columns, &job->out, EXACTLY);
}

// For at most STAGED_PIXELS outputs of at most STAGED_CHANNELS.
OUTLINE void pool_staged(const struct pool_job *job, struct pool_row row, ptrdiff_t first_output,
                         struct block out, float *tile) {
    const struct operand *x = &job->x;
    const int64_t *first = job->axes[2].first + first_output,
                  *taps = job->axes[2].taps + first_output;
    const ptrdiff_t step = job->axes[2].step, pitch = round_up(out.columns, LANES);
    union total totals[STAGED_PIXELS * STAGED_CHANNELS / LANES];
    float staged[STAGED_PIXELS * STAGED_CHANNELS] ALIGNED;
    ptrdiff_t offsets[STAGED_PIXELS], start = PTRDIFF_MAX, end = 0;
    for (ptrdiff_t w = 0; w < STAGED_PIXELS; w++) offsets[w] = 4 * w * step * pitch;
    for (ptrdiff_t i = 0; i < out.rows; i++)
        start = MIN(start, first[i]), end = MAX(end, first[i] + (taps[i] - 1) * step + 1);
    clear_totals(job->kind, totals, out.rows * pitch);
    for (ptrdiff_t tap = 0; tap < row.taps[0] * row.taps[1]; tap++) {
        const char *data =
            row.data + tap / row.taps[1] * row.steps[0] + tap % row.taps[1] * row.steps[1];
        for (ptrdiff_t left = start; left < end; left += STAGED_PIXELS) {
            const struct block b = {(char *)data + left * x->strides[3],
                                    x->element,
                                    MIN(STAGED_PIXELS, end - left),
                                    out.columns,
                                    x->strides[3],
                                    x->strides[4]};
            load_reals(staged, pitch, b, 1, x->zero_point);
            for (ptrdiff_t i = 0; i < out.rows; i++) {
                ptrdiff_t at = first[i] - left, count = taps[i];
                if (at < 0) count -= ceil_div(-at, step), at += ceil_div(-at, step) * step;
                if (at + (count - 1) * step >= b.rows)
                    count = at < b.rows ? ceil_div(b.rows - at, step) : 0;
                if (count > 0)
                    fold_rows(job->kind, F32,
                              &(struct fold){(char *)(staged + at * pitch), offsets, count, 0, 1},
                              pitch, tile + i * pitch);
                else
                    for (ptrdiff_t c = 0; c < pitch; c++)
                        tile[i * pitch + c] = neutral_for(job->kind);
            }
            add_to_totals(job->kind, totals, tile, out.rows * pitch);
        }
    }
    for (ptrdiff_t i = 0; i < out.rows; i++) {
        const ptrdiff_t counted = row.counted * job->axes[2].counted[first_output + i];
        const float factor = x->scale / (job->kind == FOLD_SUM ? (float)counted : 1);
        finish_totals(job->kind, totals + i * pitch / LANES, factor, tile + i * pitch, pitch);
    }
    store_reals(out, tile, pitch, &job->out, EXACTLY);
}

static void pool_task(const void *context, ptrdiff_t task, int thread) {
    const struct launch *launch = context;
    const struct pool_job *job = launch->job;
    const struct operand *x = &job->x;
    struct corner corner;
    find_tile(&corner, &job->walk, 0, task);
    const struct block out = block_at(&job->out, launch->pointers, &corner);
    struct pool_row row = {
        address_at(x, launch->pointers, corner.at, 1) + corner.at[4] * x->strides[4], .counted = 1};
    for (int i = 0; i < 2; i++) {
        const struct pool_axis *axis = job->axes + i;
        const ptrdiff_t o = corner.at[1 + i];
        row.data += axis->first[o] * x->strides[1 + i];
        row.taps[i] = axis->taps[o], row.steps[i] = axis->step * x->strides[1 + i];
        row.counted *= axis->counted[o];
    }
    float tile[POOL_TILE] ALIGNED;
    if (job->most_taps <= MOST_FOLDED &&
        folds_in_place(job->kind, x->element, out.columns, x->strides[4]))
        return pool_in_place(job, row, corner.at[3], out, tile);
    for (ptrdiff_t c = 0; c < out.columns;
         c += STAGED_CHANNELS, row.data += STAGED_CHANNELS * x->strides[4])
        for (ptrdiff_t r = 0; r < out.rows; r += STAGED_PIXELS) {
            struct block part = out;
            part.data += r * out.row_stride + c * out.column_stride;
            part.rows = MIN(STAGED_PIXELS, out.rows - r),
            part.columns = MIN(STAGED_CHANNELS, out.columns - c);
            pool_staged(job, row, corner.at[3] + r, part, tile);
        }
}

static void run_pool(const void *pool, const uintptr_t *pointers, char *workspace) {
    const struct pool_job *job = pool;
    parallel_for(job->threads, tiles_in(&job->walk, 0), pool_task, &(struct launch){job, pointers});
}
