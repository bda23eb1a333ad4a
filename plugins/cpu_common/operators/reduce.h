// Reductions. One task has all of an output, so the order of its sum never depends on the threads.
#pragma once

#include "fold.h"

enum { REDUCE_OUTPUTS = 1024, REDUCE_ROWS = 32, STAGED_COLUMNS = 128, REDUCE_RUN = 2048 };

// Outputs that are neighbours in x: each step folds some rows of them.
INLINE void reduce_across(const struct reduce_job *job, const uintptr_t *pointers, position at,
                          ptrdiff_t outputs, float factor, float *results) {
    const struct operand *x = &job->x;
    const int last = job->walk.rank - 1, kind = job->kind;
    const ptrdiff_t length = job->walk.sizes[last], step = x->strides[job->kept - 1];
    const int in_place = folds_in_place(kind, x->element, outputs, step);
    const ptrdiff_t width = in_place ? outputs : STAGED_COLUMNS;
    union total totals[REDUCE_OUTPUTS / LANES];
    float staged[REDUCE_ROWS * STAGED_COLUMNS] ALIGNED;
    ptrdiff_t offsets[REDUCE_ROWS];
    for (int r = 0; r < REDUCE_ROWS; r++)
        offsets[r] = r * (in_place ? x->strides[last] : 4 * width);
    clear_totals(kind, totals, outputs);
    do {
        char *data = address_at(x, pointers, at, last);
        for (ptrdiff_t r = 0; r < length;
             r += REDUCE_ROWS, data += REDUCE_ROWS * x->strides[last]) {
            const ptrdiff_t rows = MIN(REDUCE_ROWS, length - r);
            const float shift = x->zero_point * (kind == FOLD_SUM ? rows : 1);
            if (in_place)
                fold_rows(kind, x->element, &(struct fold){data, offsets, rows, shift, 1}, outputs,
                          results);
            else
                for (ptrdiff_t c = 0; c < outputs; c += width) {
                    const struct block b = {data + c * step,         x->element,       rows,
                                            MIN(width, outputs - c), x->strides[last], step};
                    load_reals(staged, width, b, 1, x->zero_point);
                    fold_rows(kind, F32, &(struct fold){(char *)staged, offsets, rows, 0, 1},
                              round_up(b.columns, LANES), results + c);
                }
            add_to_totals(kind, totals, results, outputs);
        }
    } while (next_position(at, &job->walk, job->kept, last));
    finish_totals(kind, totals, factor, results, outputs);
}

INLINE float fold_run_as(int kind, const char *from, ptrdiff_t count) {
    const vfloat neutral = splat(neutral_for(kind));
    vfloat v[4] = {neutral, neutral, neutral, neutral};
#define NEXT(c) (vfloat) fold_input(kind, F32, from + 4 * (c))
    ptrdiff_t c = 0;
    for (; c + 4 * LANES <= count; c += 4 * LANES)
        EACH_OF(i, 4) v[i] = combined(kind, v[i], NEXT(c + i * LANES));
    for (; c + LANES <= count; c += LANES) v[0] = combined(kind, v[0], NEXT(c));
    if (c < count) {
        const ptrdiff_t first = MAX(count - LANES, 0);
        const vint place = lane_numbers() + (int)first;
        v[1] = combined(kind, v[1],
                        choose((place >= (int)c) & (place < (int)count), NEXT(first), neutral));
    }
#undef NEXT
    return across_lanes(kind,
                        combined(kind, combined(kind, v[0], v[1]), combined(kind, v[2], v[3])));
}

// The fold of a run of floats. At least one whole vector must be readable.
OUTLINE float fold_run(int kind, const void *from, ptrdiff_t count) {
    switch (kind) {
    case FOLD_SUM: return fold_run_as(FOLD_SUM, from, count);
    case FOLD_MAX: return fold_run_as(FOLD_MAX, from, count);
    case FOLD_MIN: return fold_run_as(FOLD_MIN, from, count);
    default: return fold_run_as(FOLD_MAX_ABS, from, count);
    }
}

// One output, whose values lie in runs.
INLINE float reduce_along(const struct reduce_job *job, const uintptr_t *pointers, position at) {
    const struct operand *x = &job->x;
    const int last = job->walk.rank - 1, kind = job->kind;
    const ptrdiff_t length = job->walk.sizes[last], step = x->strides[last];
    float staged[REDUCE_RUN] ALIGNED;
    double total = neutral_for(kind);
    do {
        char *data = address_at(x, pointers, at, last);
        for (ptrdiff_t c = 0; c < length; c += REDUCE_RUN) {
            const struct block b = {
                data + c * step, x->element, 1, MIN(REDUCE_RUN, length - c), 0, step};
            const int in_place = has_float_rows(&b) && b.columns >= LANES;
            if (!in_place) load_reals(staged, REDUCE_RUN, b, 1, x->zero_point);
            const double part = fold_run(kind, in_place ? b.data : (char *)staged, b.columns);
            if (kind == FOLD_SUM) total += part;
            else if (isnan(part) || (kind == FOLD_MIN ? part < total : part > total)) total = part;
        }
    } while (next_position(at, &job->walk, job->kept, last));
    return total;
}

INLINE int64_t reduce_integers(const struct reduce_job *job, const uintptr_t *pointers,
                               position at) {
    const int last = job->walk.rank - 1, kind = job->kind;
    int64_t total = kind == FOLD_SUM ? 0 : kind == FOLD_MIN ? INT64_MAX : INT64_MIN;
    do {
        const char *data = address_at(&job->x, pointers, at, last);
        for (ptrdiff_t c = 0; c < job->walk.sizes[last]; c++) {
            int64_t value = load_integer(data + c * job->x.strides[last], job->x.element);
            if (kind == FOLD_MAX_ABS && value < 0) value = -(uint64_t)value;
            if (kind == FOLD_SUM) total = (uint64_t)total + value;
            else total = kind == FOLD_MIN ? MIN(total, value) : MAX(total, value);
        }
    } while (next_position(at, &job->walk, job->kept, last));
    return total;
}

static void reduce_task(const void *context, ptrdiff_t task, int thread) {
    const struct launch *launch = context;
    const struct reduce_job *job = launch->job;
    const struct walk *walk = &job->walk;
    const int axis = job->kept - 1;
    const ptrdiff_t parts = ceil_div(walk->sizes[axis], walk->tile_columns);
    position at = {0};
    unravel(at, walk, 0, axis, task / parts);
    at[axis] = task % parts * walk->tile_columns;
    const ptrdiff_t outputs = MIN(walk->tile_columns, walk->sizes[axis] - at[axis]);
    const struct block out = {address_at(&job->out, launch->pointers, at, job->kept),
                              job->out.element,
                              1,
                              outputs,
                              0,
                              job->out.strides[axis]};
    const float factor = job->x.scale / (float)job->divisor;
    float results[REDUCE_OUTPUTS] ALIGNED;
    if (job->across) reduce_across(job, launch->pointers, at, outputs, factor, results);
    else
        for (ptrdiff_t i = 0; i < outputs; i++, at[axis]++) {
            if (!job->integers) {
                results[i] = reduce_along(job, launch->pointers, at) * factor;
                continue;
            }
            int64_t total = reduce_integers(job, launch->pointers, at);
            results[i] = (float)total * factor;
            if (job->to_bool) total = total != 0;
            if (job->to_integer)
                move_element(out.data + i * out.column_stride, &total, bytes_of(out.element));
        }
    if (!job->to_integer) store_reals(out, results, REDUCE_OUTPUTS, &job->out, EXACTLY);
}

static void run_reduce(const void *reduce, const uintptr_t *pointers, char *workspace) {
    const struct reduce_job *job = reduce;
    const int axis = job->kept - 1;
    const ptrdiff_t parts = ceil_div(job->walk.sizes[axis], job->walk.tile_columns);
    parallel_for(job->threads, positions_in(&job->walk, 0, axis) * parts, reduce_task,
                 &(struct launch){job, pointers});
}
