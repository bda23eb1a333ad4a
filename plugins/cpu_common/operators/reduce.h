// Reductions. One thread adds up all of an output, in an order that never depends on the threads.
#pragma once

#include "fold.h"

enum { REDUCE_OUTPUTS = 1024, REDUCE_ROWS = 32, STAGED_COLUMNS = 128, REDUCE_RUN = 2048 };
enum { REDUCE_STEP_RESULTS = 14 << 10 };  // floats on the caller's stack

// Folds so many rows of outputs that are neighbours in x.
OUTLINE void fold_step(const struct reduce_job *job, char *data, ptrdiff_t rows, ptrdiff_t outputs,
                       float *results) {
    const struct operand *x = &job->x;
    const int kind = job->kind;
    const ptrdiff_t stride = x->strides[job->walk.rank - 1], step = x->strides[job->kept - 1];
    const int in_place = folds_in_place(kind, x->element, outputs, step);
    ptrdiff_t offsets[REDUCE_ROWS];
    for (int r = 0; r < rows; r++) offsets[r] = r * (in_place ? stride : 4 * STAGED_COLUMNS);
    if (in_place) {
        const float shift = x->zero_point * (kind == FOLD_SUM ? rows : 1);
        return fold_rows(kind, x->element, &(struct fold){data, offsets, rows, shift, 1}, outputs,
                         results);
    }
    float staged[REDUCE_ROWS * STAGED_COLUMNS] ALIGNED;
    for (ptrdiff_t c = 0; c < outputs; c += STAGED_COLUMNS) {
        const struct block b = {data + c * step, x->element, rows, MIN(STAGED_COLUMNS, outputs - c),
                                stride,          step};
        load_reals(staged, STAGED_COLUMNS, b, 1, x->zero_point);
        fold_rows(kind, F32, &(struct fold){(char *)staged, offsets, rows, 0, 1},
                  round_up(b.columns, LANES), results + c);
    }
}

INLINE void reduce_across(const struct reduce_job *job, const uintptr_t *pointers, position at,
                          ptrdiff_t outputs, float factor, float *results) {
    const struct operand *x = &job->x;
    const int last = job->walk.rank - 1, kind = job->kind;
    const ptrdiff_t length = job->walk.sizes[last];
    union total totals[REDUCE_OUTPUTS / LANES];
    clear_totals(kind, totals, outputs);
    do {
        char *data = address_at(x, pointers, at, last);
        for (ptrdiff_t r = 0; r < length; r += REDUCE_ROWS) {
            fold_step(job, data + r * x->strides[last], MIN(REDUCE_ROWS, length - r), outputs,
                      results);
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

// The launch's workspace has a row of results for each step.
static void fold_step_task(const void *context, ptrdiff_t step, int thread) {
    const struct launch *launch = context;
    const struct reduce_job *job = launch->job;
    const ptrdiff_t outputs = job->walk.sizes[0], first = step * REDUCE_ROWS;
    fold_step(job, origin_of(&job->x, launch->pointers) + first * job->x.strides[1],
              MIN(REDUCE_ROWS, job->walk.sizes[1] - first), outputs,
              (float *)launch->workspace + step * round_up(outputs, 16));
}

// As reduce_across, but the threads share out its steps, as in the global pooling of one image.
// So each reads the rows that it wrote in the layer before, and not a part of every row.
OUTLINE void reduce_by_steps(const struct reduce_job *job, const uintptr_t *pointers) {
    const ptrdiff_t outputs = job->walk.sizes[0], steps = ceil_div(job->walk.sizes[1], REDUCE_ROWS);
    float results[REDUCE_STEP_RESULTS] ALIGNED;
    parallel_for(job->threads, steps, fold_step_task,
                 &(struct launch){job, pointers, (char *)results});
    union total totals[REDUCE_OUTPUTS / LANES];
    clear_totals(job->kind, totals, outputs);
    for (ptrdiff_t step = 0; step < steps; step++)
        add_to_totals(job->kind, totals, results + step * round_up(outputs, 16), outputs);
    finish_totals(job->kind, totals, job->x.scale / (float)job->divisor, results, outputs);
    const struct block out = {
        origin_of(&job->out, pointers), job->out.element, 1, outputs, 0, job->out.strides[0]};
    store_reals(out, results, REDUCE_OUTPUTS, &job->out, EXACTLY);
}

INLINE int suits_steps(const struct reduce_job *job) {
    const ptrdiff_t outputs = job->walk.sizes[0], steps = ceil_div(job->walk.sizes[1], REDUCE_ROWS);
    return job->threads > 1 && job->across && job->walk.rank == 2 && outputs <= REDUCE_OUTPUTS &&
           steps >= 2 * job->threads && steps * round_up(outputs, 16) <= REDUCE_STEP_RESULTS;
}

static void run_reduce(const void *reduce, const uintptr_t *pointers, char *workspace) {
    const struct reduce_job *job = reduce;
    if (suits_steps(job)) return reduce_by_steps(job, pointers);
    const int axis = job->kept - 1;
    const ptrdiff_t parts = ceil_div(job->walk.sizes[axis], job->walk.tile_columns);
    parallel_for(job->threads, positions_in(&job->walk, 0, axis) * parts, reduce_task,
                 &(struct launch){job, pointers});
}
