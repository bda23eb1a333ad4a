// What the convolution families have in common.
//
// Signs    Kernels multiply signed bytes. An unsigned x has its top bit flipped as it is read,
//          which takes 128 from its values and from its zero point, zx.
// Zeros    Padding is read as zx, and sums start at bias - zx * sum(w - zw). So packed weights do
//          not depend on zx, and no inner loop knows of it.
// Weights  They are packed in units of up to 16 output channels: a header, then the family's own.
#pragma once

#include "requantise.h"

struct header {
    int32_t weight_sums[BLOCK];  // sum(w - zw)
    bool overflows;              // Two weights of -128 lie where plain NEON would add in int16.
} __attribute__((aligned(16)));

enum { HEADER_BYTES = 2 * CACHE_LINE };
static_assert(sizeof(struct header) <= HEADER_BYTES, "weights would overwrite the header");

static_assert(sizeof(struct axis) == 6 * sizeof(ptrdiff_t), "geometry.py fills it from a tuple");

// One run of a job.
struct call {
    const struct job *job;
    const uintptr_t *pointers;
    const uint8_t *x;
    const char *packed;
    ptrdiff_t unit_bytes;  // with the header
    char *scratch;
    struct requantiser requantiser;
};

struct family {
    ptrdiff_t (*units)(const struct job *);
    ptrdiff_t (*weight_bytes)(const struct job *);  // of one unit
    // `header` and `to` hold zeros beforehand.
    void (*pack)(const struct job *, const uint8_t *w, ptrdiff_t unit, struct header *header,
                 void *to);
    ptrdiff_t (*scratch_bytes)(const struct job *);  // for all threads; NULL if it needs none
    void (*run)(const struct call *);
};

INLINE const struct header *header_of(const struct call *call, ptrdiff_t unit) {
    return (const struct header *)(call->packed + unit * call->unit_bytes);
}

INLINE const void *weights_of(const struct header *header) {
    return (const char *)header + HEADER_BYTES;
}

INLINE bool is_integer(const struct job *job) { return job->x_element != F32; }
INLINE int item_bytes(const struct job *job) { return is_integer(job) ? 1 : 4; }
INLINE uint8_t sign_flip(int element) { return element == U8 ? 0x80 : 0; }
INLINE int signed_zero_point(const struct job *job) {
    return job->x_zero_point - sign_flip(job->x_element);
}

// zw, for weights that have been made signed like x.
INLINE int weight_zero_point(const struct job *job, ptrdiff_t channel) {
    return job->filter.zero_points[channel] - sign_flip(job->filter.element);
}

INLINE bool has_dense_pixels(const struct job *job) {
    return job->x_pitch == job->groups * job->in_channels * item_bytes(job);
}

INLINE ptrdiff_t taps_of(const struct job *job) {
    return job->depth.kernel * job->height.kernel * job->width.kernel;
}
INLINE ptrdiff_t out_pixels(const struct job *job) {
    return job->depth.out * job->height.out * job->width.out;
}

// How many inputs this many consecutive outputs reach over.
INLINE ptrdiff_t reach(const struct axis *axis, ptrdiff_t outputs) {
    return (outputs - 1) * axis->stride + (axis->kernel - 1) * axis->dilation + 1;
}

INLINE bool is_within(ptrdiff_t index, ptrdiff_t size) { return (size_t)index < (size_t)size; }

// Of `count` indices from `first`, those from `begin` to `end` lie in an axis, not its padding.
struct span {
    ptrdiff_t begin, end;
};

INLINE struct span span_within(ptrdiff_t first, ptrdiff_t count, ptrdiff_t size) {
    const ptrdiff_t begin = MIN(MAX(-first, 0), count);
    return (struct span){begin, MAX(MIN(size - first, count), begin)};
}

// The outputs for which this tap reads x, and not its padding.
INLINE struct span outputs_inside(const struct axis *axis, ptrdiff_t tap) {
    const ptrdiff_t ahead = axis->before - tap * axis->dilation;
    const ptrdiff_t begin = MIN(ceil_div(MAX(ahead, 0), axis->stride), axis->out);
    const ptrdiff_t end = MIN(ceil_div(MAX(ahead + axis->in, 0), axis->stride), axis->out);
    return (struct span){begin, end};
}

// The size of the fewest, most equal parts of at most `most`, in multiples of `step`.
INLINE ptrdiff_t even_part(ptrdiff_t total, ptrdiff_t most, ptrdiff_t step) {
    return round_up(ceil_div(total, ceil_div(total, most)), step);
}

// Into how many parts to cut each of `tasks`, at most `most`, so that no thread idles.
INLINE ptrdiff_t splits_for(const struct job *job, ptrdiff_t tasks, ptrdiff_t most) {
    return job->threads == 1 ? 1 : MIN(ceil_div(2 * job->threads, tasks), most);
}

// w - zw, with the channel counted over all groups. It is also added to the header's sum.
INLINE int take_weight(const struct job *job, const uint8_t *w, ptrdiff_t channel, ptrdiff_t input,
                       ptrdiff_t tap, int32_t *sum) {
    const struct filter *f = &job->filter;
    const uint8_t stored = w[f->outs[channel] + f->ins[input] + f->taps[tap]];
    const int weight = (f->element == U8 ? stored : (int8_t)stored) - f->zero_points[channel];
    *sum += weight;
    return weight;
}

// A plane's outputs, cut into patches whose padded inputs can be staged in the L1 cache.
struct tiling {
    ptrdiff_t rows, columns, down, across;
};

struct region {
    ptrdiff_t top, left, rows, columns;
};

enum { MOST_COLUMNS = 64, STAGE_BYTES = 32 << 10 };

static_assert(MOST_COLUMNS == 64, "depthwise.py works out the size of a patch");

INLINE ptrdiff_t patch_columns(const struct job *job) {
    return job->width.out <= MOST_COLUMNS ? job->width.out
                                          : even_part(job->width.out, MOST_COLUMNS, 16);
}

// `input_rows` fit in the cache. A patch has a few rows even if they don't, and as many as its
// halo, or else a dilated filter would have each row of x staged many times over.
INLINE struct tiling tiling_for(const struct job *job, ptrdiff_t input_rows) {
    const struct axis *height = &job->height;
    const ptrdiff_t extent = reach(height, 1), least = MAX((extent - 1) / height->stride, 4);
    const ptrdiff_t most = MAX((input_rows - extent) / height->stride + 1, least);
    const ptrdiff_t rows = even_part(height->out, most, 1), columns = patch_columns(job);
    return (struct tiling){rows, columns, ceil_div(height->out, rows),
                           ceil_div(job->width.out, columns)};
}

INLINE struct region patch_of(const struct job *job, const struct tiling *t, ptrdiff_t index) {
    const ptrdiff_t top = index / t->across * t->rows, left = index % t->across * t->columns;
    return (struct region){top, left, MIN(t->rows, job->height.out - top),
                           MIN(t->columns, job->width.out - left)};
}

// Rows of a patch that can be finished at once: as many as adjoin in out and make `most` pixels.
INLINE ptrdiff_t rows_at_once(const struct tiling *t, ptrdiff_t most) {
    return t->across == 1 ? most / t->columns : 1;
}

// Stages `count` pixels of row `y` of a plane, from column `left`, with their padding. A pixel has
// `depth` channels, and each becomes a signed value of 16 or of 8 bits.
void stage_wide_row(const struct job *job, int16_t *to, const uint8_t *plane, ptrdiff_t y,
                    ptrdiff_t left, ptrdiff_t count, int depth);
void stage_byte_row(const struct job *job, int8_t *to, const uint8_t *plane, ptrdiff_t y,
                    ptrdiff_t left, ptrdiff_t count);
