// Resizing. A task has a band of output rows, and goes down it a strip of columns at a time.
//
// Each source row is resized along W once, into a dense channels-last tile that the following
// output rows share. Interpolation along H and D then runs over whole tiles.
#pragma once

#include "tiles.h"

enum { RESIZE_TILE = 2048, RESIZE_BAND = 16, HELD_ROWS = 4 };

struct strip {
    ptrdiff_t first, outputs, channels;  // along out's W
    ptrdiff_t left, inputs;              // along x's
    const char *sources[HELD_ROWS];      // of the rows that are held
    ptrdiff_t used[HELD_ROWS], clock;
    // With room for a vector that starts at the last channel.
    float held[HELD_ROWS][RESIZE_TILE + 16] ALIGNED, staged[RESIZE_TILE + 16],
        blended[2][RESIZE_TILE];
};

INLINE void interpolate(void *to, const float *lower, const float *upper, float weight,
                        ptrdiff_t count) {
    const float rest = 1 - weight;
    for (ptrdiff_t c = 0; c < count; c += LANES)
        store_float((char *)to + 4 * c,
                    load_float(lower + c) * rest + load_float(upper + c) * weight);
}

// The strip's part of a source row, resized along W.
OUTLINE const float *resized_row(const struct resize_job *job, struct strip *s,
                                 const char *source) {
    int oldest = 0;
    for (int i = 0; i < HELD_ROWS; i++) {
        if (s->sources[i] == source) return s->used[i] = ++s->clock, s->held[i];
        if (s->used[i] < s->used[oldest]) oldest = i;
    }
    s->sources[oldest] = source, s->used[oldest] = ++s->clock;
    const struct operand *x = &job->x;
    const struct resize_axis axis = job->axes[2];
    const ptrdiff_t channels = s->channels;
    const struct block b = {(char *)source + s->left * x->strides[3],
                            x->element,
                            s->inputs,
                            channels,
                            x->strides[3],
                            x->strides[4]};
    load_operand(s->staged, channels, b, x);
    // A pixel's last vector spills into the next pixel, which then overwrites that.
    float *to = s->held[oldest];
    for (ptrdiff_t o = s->first; o < s->first + s->outputs; o++, to += channels) {
        const float *lower = s->staged + (axis.lower[o] - s->left) * channels;
        const float *upper = s->staged + (axis.upper[o] - s->left) * channels;
        if (axis.weight) interpolate(to, lower, upper, axis.weight[o], channels);
        else
            for (ptrdiff_t c = 0; c < channels; c += LANES)
                store_float(to + c, load_float(lower + c));
    }
    return s->held[oldest];
}

// Output row h of a source plane.
INLINE void resize_in_plane(const struct resize_job *job, struct strip *s, const char *plane,
                            ptrdiff_t h, void *to) {
    const struct resize_axis *axis = job->axes + 1;
    const ptrdiff_t count = s->outputs * s->channels, stride = job->x.strides[2];
    const float *lower = resized_row(job, s, plane + axis->lower[h] * stride);
    if (!axis->weight) memcpy(to, lower, 4 * count);
    else
        interpolate(to, lower, resized_row(job, s, plane + axis->upper[h] * stride),
                    axis->weight[h], count);
}

// As many outputs from `first` as a tile holds, with their inputs.
INLINE void begin_strip(const struct resize_job *job, struct strip *s, ptrdiff_t first) {
    const struct resize_axis *axis = job->axes + 2;
    const ptrdiff_t most = RESIZE_TILE / s->channels, end = MIN(job->walk.sizes[3], first + most);
    s->first = first, s->left = axis->lower[first], s->outputs = s->inputs = s->clock = 0;
    for (ptrdiff_t o = first;
         o < end && axis->lower[o] >= s->left && axis->upper[o] < s->left + most; o++)
        s->outputs++, s->inputs = MAX(s->inputs, axis->upper[o] + 1 - s->left);
    for (int i = 0; i < HELD_ROWS; i++) s->sources[i] = NULL, s->used[i] = 0;
}

// Nearest resizing of whole pixels, which only moves bytes.
INLINE void copy_pixels(const struct resize_job *job, char *to, const char *from, ptrdiff_t bytes) {
    const ptrdiff_t to_stride = job->out.strides[3], stride = job->x.strides[3];
    const int64_t *lower = job->axes[2].lower, *end = lower + job->walk.sizes[3];
    for (; lower < end; lower++, to += to_stride) {
        const char *pixel = from + *lower * stride;
        if (bytes < (ptrdiff_t)sizeof(vint)) memcpy(to, pixel, bytes);
        else
            for (ptrdiff_t next = 0; next < bytes; next += sizeof(vint)) {
                const ptrdiff_t c = MIN(next, bytes - (ptrdiff_t)sizeof(vint));
                store_int(to + c, load_int(pixel + c));
            }
    }
}

static void resize_task(const void *context, ptrdiff_t task, int thread) {
    const struct launch *launch = context;
    const struct resize_job *job = launch->job;
    const ptrdiff_t *sizes = job->walk.sizes, *strides = job->x.strides,
                    width = job->walk.tile_columns;
    const ptrdiff_t parts = ceil_div(sizes[4], width), bands = ceil_div(sizes[2], RESIZE_BAND);
    position at = {[2] = task / parts % bands * RESIZE_BAND, [4] = task % parts * width};
    unravel(at, &job->walk, 0, 2, task / parts / bands);
    const ptrdiff_t top = at[2], bottom = MIN(top + RESIZE_BAND, sizes[2]), d = at[1];
    const char *image = address_at(&job->x, launch->pointers, at, 1) + at[4] * strides[4];
    const char *lower = image + job->axes[0].lower[d] * strides[1];
    const char *upper = image + job->axes[0].upper[d] * strides[1];
    struct strip s;
    s.channels = MIN(width, sizes[4] - at[4]);
    if (job->keeps_bits) {
        for (; at[2] < bottom; at[2]++)
            copy_pixels(job, address_at(&job->out, launch->pointers, at, 5),
                        lower + job->axes[1].lower[at[2]] * strides[2],
                        s.channels * size_of(job->x.element));
        return;
    }
    for (; at[3] < sizes[3]; at[3] += s.outputs) {
        begin_strip(job, &s, at[3]);
        const ptrdiff_t count = s.outputs * s.channels;
        for (at[2] = top; at[2] < bottom; at[2]++) {
            const struct block out = {address_at(&job->out, launch->pointers, at, 5),
                                      job->out.element,
                                      s.outputs,
                                      s.channels,
                                      job->out.strides[3],
                                      job->out.strides[4]};
            const int is_direct = has_float_rows(&out) && is_one_run(&out) && count % LANES == 0;
            void *to = is_direct ? out.data : (char *)s.blended[0];
            if (job->axes[0].weight) {
                resize_in_plane(job, &s, lower, at[2], s.blended[0]);
                resize_in_plane(job, &s, upper, at[2], s.blended[1]);
                interpolate(to, s.blended[0], s.blended[1], job->axes[0].weight[d], count);
            } else {
                resize_in_plane(job, &s, lower, at[2], to);
            }
            if (!is_direct) store_reals(out, to, s.channels, &job->out, EXACTLY);
        }
    }
}

static void run_resize(const void *resize, const uintptr_t *pointers, char *workspace) {
    const struct resize_job *job = resize;
    const struct walk *walk = &job->walk;
    const ptrdiff_t tasks = positions_in(walk, 0, 2) * ceil_div(walk->sizes[2], RESIZE_BAND) *
                            ceil_div(walk->sizes[4], walk->tile_columns);
    parallel_for(job->threads, tasks, resize_task, &(struct launch){job, pointers});
}
