// Layer, RMS and group norm. One task has all the values of a set of statistics.
//
// Squares are summed about a first estimate of the mean, and the deviations' own sum then corrects
// both, so that a large mean costs no accuracy. Long sums continue in float64.
#pragma once

#include "reduce.h"

enum {
    NORMALIZE_TILE = 4096,
    MOST_TILE_ROWS = 64,
    MOST_TILE_CHANNELS = 512,
    NORMALIZE_TASK_TILES = 4
};

// The sums of (v - centre) and of its square.
struct moments {
    double sum, squares;
};

// A value becomes (v - centre) * factor + offset.
struct standardiser {
    float centre, factor, offset;
};

INLINE struct standardiser standardiser_of(const struct normalize_job *job, float centre,
                                           struct moments m, double share) {
    const double mean = job->centres ? m.sum * share : 0,
                 variance = m.squares * share - mean * mean;
    const float factor = 1 / sqrtf((float)(variance < 0 ? 0 : variance) + job->epsilon);
    return (struct standardiser){centre, factor, job->centres ? -mean * factor : 0};
}

INLINE struct moments moments_about(float centre, const char *from, ptrdiff_t count) {
    vfloat sums[4] = {{0}}, squares[4] = {{0}};
#define ADD(i, deviation)                            \
    {                                                \
        const vfloat d = deviation;                  \
        sums[i] += d;                                \
        squares[i] = multiply_add(d, d, squares[i]); \
    }
    ptrdiff_t c = 0;
    for (; c + 4 * LANES <= count; c += 4 * LANES)
        EACH_OF(i, 4) ADD(i, load_float(from + 4 * (c + i * LANES)) - centre);
    for (; c + LANES <= count; c += LANES) ADD(0, load_float(from + 4 * c) - centre);
    if (c < count) {
        const ptrdiff_t first = MAX(count - LANES, 0);
        const vint place = lane_numbers() + (int)first,
                   is_new = (place >= (int)c) & (place < (int)count);
        ADD(1, (vfloat)((vint)(load_float(from + 4 * first) - centre) & is_new));
    }
#undef ADD
    return (struct moments){
        across_lanes(FOLD_SUM, (sums[0] + sums[1]) + (sums[2] + sums[3])),
        across_lanes(FOLD_SUM, (squares[0] + squares[1]) + (squares[2] + squares[3]))};
}

// Whole vectors are read and written.
INLINE void standardise(struct standardiser s, char *to, const char *from, const char *weight,
                        const char *bias, ptrdiff_t count) {
    BY_FOURS for (ptrdiff_t c = 0; c < 4 * count; c += sizeof(vfloat)) {
        const vfloat v =
            multiply_add(load_float(from + c) - s.centre, splat(s.factor), splat(s.offset));
        store_float(to + c, multiply_add(v, load_float(weight + c), load_float(bias + c)));
    }
}

// Whether a block can stand in for a tile with this pitch, which is dense or has whole vectors.
INLINE int serves_as_tile(const struct block *b, int is_dense) {
    if (!has_float_rows(b)) return 0;
    return is_dense ? is_one_run(b) && b->rows * b->columns % LANES == 0 : b->columns % LANES == 0;
}

// A task's operands and tiles.
struct normalizer {
    const struct normalize_job *job;
    const uintptr_t *pointers;
    struct corner corner;
    int is_dense;  // Tiles are one run, and not rows of whole vectors.
    float values[NORMALIZE_TILE] ALIGNED, residual[NORMALIZE_TILE];
};

INLINE ptrdiff_t pitch_of(const struct normalizer *n, ptrdiff_t columns) {
    return n->is_dense ? columns : round_up(columns, LANES);
}

OUTLINE struct float_rows rows_of(const struct normalizer *n, const struct operand *operand,
                                  ptrdiff_t rows, float *tile) {
    struct block b = block_at(operand, n->pointers, &n->corner);
    b.rows = rows;
    if (serves_as_tile(&b, n->is_dense))
        return (struct float_rows){b.data, n->is_dense ? 0 : b.row_stride};
    const ptrdiff_t pitch = pitch_of(n, b.columns);
    load_operand(tile, pitch, b, operand);
    return (struct float_rows){(char *)tile, 4 * pitch};
}

// x + z.
OUTLINE struct float_rows values_of(struct normalizer *n) {
    ptrdiff_t rows = n->corner.rows, columns = n->corner.columns;
    const struct float_rows x = rows_of(n, &n->job->x, rows, n->values);
    if (n->job->z.slot < 0) return x;
    const struct float_rows from[] = {x, rows_of(n, &n->job->z, rows, n->residual)};
    const struct float_rows to = {(char *)n->values, 4 * pitch_of(n, columns)};
    if (n->is_dense) columns *= rows, rows = 1;
    CHEAP_MAP(X(0) + X(1));
    return to;
}

// Where the results go before the activation: to out itself if nothing remains to be done.
INLINE struct float_rows results_of(struct normalizer *n, const struct block *out) {
    if (n->job->activation < 0 && serves_as_tile(out, n->is_dense))
        return (struct float_rows){out->data, out->row_stride};
    return (struct float_rows){(char *)n->values, 4 * pitch_of(n, out->columns)};
}

OUTLINE void finish_results(struct normalizer *n, const struct block *out,
                            struct float_rows results) {
    const struct normalize_job *job = n->job;
    const ptrdiff_t pitch = pitch_of(n, out->columns);
    if (results.data != (char *)n->values) return;
    if (job->activation >= 0) {
        const ptrdiff_t rows = n->is_dense ? 1 : out->rows, columns = out->rows * pitch / rows;
        const int is_direct = serves_as_tile(out, n->is_dense);
        const struct float_rows to =
            is_direct ? (struct float_rows){out->data, out->row_stride} : results;
        map_activation(job->activation, job->alpha, job->beta, to, results, rows, columns);
        if (is_direct) return;
    }
    store_reals(*out, n->values, pitch, &job->out, NEARLY);
}

OUTLINE void normalize_short_rows(struct normalizer *n, ptrdiff_t task) {
    const struct normalize_job *job = n->job;
    const ptrdiff_t first = task * NORMALIZE_TASK_TILES, columns = job->walk.tile_columns;
    const ptrdiff_t end = MIN(first + NORMALIZE_TASK_TILES, tiles_in(&job->walk, 0));
    const double share = 1.0 / columns;
    float weights[NORMALIZE_TILE] ALIGNED, biases[NORMALIZE_TILE] ALIGNED;
    find_tile(&n->corner, &job->walk, 0, first);
    const char *weight = rows_of(n, &job->weight, 1, weights).data,
               *bias = rows_of(n, &job->bias, 1, biases).data;
    for (ptrdiff_t tile = first; tile < end; tile++) {
        find_tile(&n->corner, &job->walk, 0, tile);
        const struct block out = block_at(&job->out, n->pointers, &n->corner);
        const struct float_rows v = values_of(n), to = results_of(n, &out);
        // Each pass goes over all the rows, so that their long chains of latencies overlap.
        struct standardiser s[MOST_TILE_ROWS];
        for (ptrdiff_t r = 0; r < out.rows; r++)
            s[r].centre = job->centres
                              ? fold_run_as(FOLD_SUM, v.data + r * v.stride, columns) * (float)share
                              : 0;
        for (ptrdiff_t r = 0; r < out.rows; r++)
            s[r] =
                standardiser_of(job, s[r].centre,
                                moments_about(s[r].centre, v.data + r * v.stride, columns), share);
        for (ptrdiff_t r = 0; r < out.rows; r++)
            standardise(s[r], to.data + r * to.stride, v.data + r * v.stride, weight, bias,
                        columns);
        finish_results(n, &out, to);
    }
}

// Moves moments of `count` values to another centre, which lies `shift` below their own.
INLINE void add_moments(struct moments *total, struct moments m, double shift, double count) {
    total->sum += m.sum + count * shift;
    total->squares += m.squares + shift * (2 * m.sum + count * shift);
}

OUTLINE void normalize_any_axes(struct normalizer *n, ptrdiff_t task) {
    const struct normalize_job *job = n->job;
    const struct walk *walk = &job->walk;
    const ptrdiff_t tiles = tiles_in(walk, job->outer);
    float weights[NORMALIZE_TILE] ALIGNED, biases[NORMALIZE_TILE] ALIGNED;
    struct moments total = {0};
    n->is_dense = 1;
    unravel(n->corner.at, walk, 0, job->outer, task);
    float centre = 0;
    for (ptrdiff_t tile = 0; tile < tiles; tile++) {
        find_tile(&n->corner, walk, job->outer, tile);
        const ptrdiff_t count = n->corner.rows * n->corner.columns;
        const char *v = values_of(n).data;
        const float own = job->centres ? fold_run(FOLD_SUM, v, count) / count : 0;
        if (tile == 0) centre = own;
        const struct moments m = moments_about(own, v, count);
        if (job->centres) add_moments(&total, m, (double)own - centre, count);
        else total.squares += m.squares;
    }
    const struct standardiser s =
        standardiser_of(job, centre, total, 1.0 / positions_in(walk, job->outer, walk->rank));
    for (ptrdiff_t tile = 0; tile < tiles; tile++) {
        find_tile(&n->corner, walk, job->outer, tile);
        const struct block out = block_at(&job->out, n->pointers, &n->corner);
        const struct float_rows v = values_of(n), to = results_of(n, &out);
        standardise(s, to.data, v.data, rows_of(n, &job->weight, out.rows, weights).data,
                    rows_of(n, &job->bias, out.rows, biases).data, out.rows * out.columns);
        finish_results(n, &out, to);
    }
}

// Each channel has its own moments, about the mean of its first pixels, until they are complete.
OUTLINE void normalize_channels_last(struct normalizer *n, ptrdiff_t task) {
    enum { MOST = MOST_TILE_CHANNELS };
    const struct normalize_job *job = n->job;
    const struct walk *walk = &job->walk;
    const ptrdiff_t parts = ceil_div(walk->sizes[2], walk->tile_columns), pixels = walk->sizes[1];
    const ptrdiff_t down = ceil_div(pixels, walk->tile_rows),
                    first = task / parts * down * parts + task % parts;
    float centres[MOST] ALIGNED, factors[MOST] ALIGNED, offsets[MOST] ALIGNED;
    VECTOR_OF(double) sums[MOST / LANES], squares[MOST / LANES];
    find_tile(&n->corner, walk, 0, first);
    const ptrdiff_t channels = n->corner.columns;
    for (ptrdiff_t tile = 0; tile < down; tile++) {
        find_tile(&n->corner, walk, 0, first + tile * parts);
        const struct float_rows v = values_of(n);
        const ptrdiff_t rows = n->corner.rows;
        for (ptrdiff_t c = 0; c < channels; c += LANES) {
            vfloat sum = {0}, square = {0};
            if (tile == 0) {
                vfloat mean = {0};
                for (ptrdiff_t r = 0; r < rows; r++)
                    mean += load_float(v.data + r * v.stride + 4 * c);
                store_float(centres + c, mean / (float)rows);
                sums[c / LANES] = squares[c / LANES] = (VECTOR_OF(double)){0};
            }
            const vfloat centre = load_float(centres + c);
            for (ptrdiff_t r = 0; r < rows; r++) {
                const vfloat d = load_float(v.data + r * v.stride + 4 * c) - centre;
                sum += d, square = multiply_add(d, d, square);
            }
            sums[c / LANES] += CONVERT(sum, VECTOR_OF(double));
            squares[c / LANES] += CONVERT(square, VECTOR_OF(double));
        }
    }
    const char *weight = rows_of(n, &job->weight, 1, factors).data,
               *bias = rows_of(n, &job->bias, 1, offsets).data;
    for (ptrdiff_t group = 0; group < channels; group += job->group_channels) {
        const ptrdiff_t end = group + job->group_channels;
        struct moments total = {0};
        double mean = 0;
        for (ptrdiff_t c = group; c < end; c++)
            mean += centres[c] + sums[c / LANES][c % LANES] / pixels;
        const float centre = mean / job->group_channels;
        for (ptrdiff_t c = group; c < end; c++) {
            const struct moments m = {sums[c / LANES][c % LANES], squares[c / LANES][c % LANES]};
            add_moments(&total, m, (double)centres[c] - centre, pixels);
        }
        const struct standardiser s =
            standardiser_of(job, centre, total, 1.0 / (pixels * job->group_channels));
        for (ptrdiff_t c = group; c < end; c++) {
            const float w = float_at(weight, c);
            centres[c] = centre, factors[c] = s.factor * w,
            offsets[c] = s.offset * w + float_at(bias, c);
        }
    }
    // Backwards, to start with the tiles that the cache still holds.
    for (ptrdiff_t tile = down - 1; tile >= 0; tile--) {
        find_tile(&n->corner, walk, 0, first + tile * parts);
        const struct block out = block_at(&job->out, n->pointers, &n->corner);
        const struct float_rows from[] = {
            values_of(n), {(char *)centres}, {(char *)factors}, {(char *)offsets}};
        const struct float_rows to = results_of(n, &out);
        const ptrdiff_t rows = out.rows, columns = channels;
        CHEAP_MAP(multiply_add(X(0) - X(1), X(2), X(3)));
        finish_results(n, &out, to);
    }
}

static void normalize_task(const void *context, ptrdiff_t task, int thread) {
    const struct launch *launch = context;
    struct normalizer n;
    n.job = launch->job, n.pointers = launch->pointers, n.is_dense = 0;
    if (n.job->method == SHORT_ROWS) normalize_short_rows(&n, task);
    else if (n.job->method == ANY_AXES) normalize_any_axes(&n, task);
    else normalize_channels_last(&n, task);
}

static void run_normalize(const void *normalize, const uintptr_t *pointers, char *workspace) {
    const struct normalize_job *job = normalize;
    const struct walk *walk = &job->walk;
    ptrdiff_t tasks = positions_in(walk, 0, job->outer);
    if (job->method == SHORT_ROWS) tasks = ceil_div(tiles_in(walk, 0), NORMALIZE_TASK_TILES);
    if (job->method == CHANNELS_LAST)
        tasks = walk->sizes[0] * ceil_div(walk->sizes[2], walk->tile_columns);
    parallel_for(job->threads, tasks, normalize_task, &(struct launch){job, pointers});
}
