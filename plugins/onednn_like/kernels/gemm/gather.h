// A convolution's input as the rows of a matrix: one for each output pixel, a block at a time.
#pragma once

#include "k_lanes.h"

static const char zeros[4 * MAX_DEPTH];

// One block of a product's sum: `k_lanes` from `k_lane`, in each of `segments` from `segment`.
struct depth {
    ptrdiff_t segment, segments, k_lane, k_lanes;
};

INLINE ptrdiff_t depth_blocks(const struct product *p) {
    return MAX(1,
               ceil_div(p->segments, p->block_segments) * ceil_div(p->k_lanes, p->block_k_lanes));
}

INLINE struct depth depth_block(const struct product *p, ptrdiff_t index) {
    const ptrdiff_t k_lane =
        take_digit(&index, ceil_div(p->k_lanes, p->block_k_lanes)) * p->block_k_lanes;
    const ptrdiff_t segment = index * p->block_segments;
    return (struct depth){segment, MIN(p->block_segments, p->segments - segment), k_lane,
                          MIN(p->block_k_lanes, p->k_lanes - k_lane)};
}

// The input channels in a block of the sum.
INLINE struct range depth_channels(const struct product *p, int lane_type, struct depth d) {
    return (struct range){d.k_lane << lane_type,
                          MIN((d.k_lane + d.k_lanes) << lane_type, p->conv.in_channels)};
}

struct tap {
    ptrdiff_t index[3];
};

INLINE ptrdiff_t segments_per_line(const struct product *p) {
    return p->feed == FEED_LINES ? 1 : p->conv.axes[2].taps;
}

INLINE struct tap first_tap(const struct product *p, struct depth d) {
    if (!d.segment) return (struct tap){0};
    const ptrdiff_t column = take_digit(&d.segment, segments_per_line(p));
    const ptrdiff_t row = take_digit(&d.segment, p->conv.axes[1].taps);
    return (struct tap){{d.segment, row, column}};
}

INLINE void next_tap(const struct product *p, struct tap *tap) {
    if (++tap->index[2] < segments_per_line(p)) return;
    tap->index[2] = 0;
    if (++tap->index[1] < p->conv.axes[1].taps) return;
    tap->index[1] = 0;
    tap->index[0]++;
}

INLINE ptrdiff_t tap_offset(const struct convolution *conv, struct tap tap) {
    ptrdiff_t offset = conv->w_offset;
    for (int a = 0; a < 3; a++) offset += tap.index[a] * conv->axes[a].w_stride;
    return offset;
}

INLINE ptrdiff_t pixel_count(const struct convolution *conv) {
    return conv->batch * conv->axes[0].outputs * conv->axes[1].outputs * conv->axes[2].outputs;
}

// Consecutive output pixels on one line. They are rows `row` onwards of a block.
struct stretch {
    ptrdiff_t image, index[3], row, count;
};

INLINE struct stretch first_stretch(const struct convolution *conv, ptrdiff_t pixel,
                                    ptrdiff_t rows) {
    struct stretch s = {0};
    for (int a = 2; a >= 0; a--) s.index[a] = take_digit(&pixel, conv->axes[a].outputs);
    s.image = pixel;
    s.count = MIN(rows, conv->axes[2].outputs - s.index[2]);
    return s;
}

INLINE void next_stretch(const struct convolution *conv, struct stretch *s, ptrdiff_t rows) {
    s->row += s->count;
    s->count = MIN(rows - s->row, conv->axes[2].outputs);
    s->index[2] = 0;
    if (++s->index[1] < conv->axes[1].outputs) return;
    s->index[1] = 0;
    if (++s->index[0] < conv->axes[0].outputs) return;
    s->index[0] = 0;
    s->image++;
}

#define EACH_STRETCH(s, conv, pixel, rows) \
    for (struct stretch s = first_stretch(conv, pixel, rows); s.count; next_stretch(conv, &s, rows))

INLINE ptrdiff_t position_of(const struct convolution *conv, const struct stretch *s) {
    ptrdiff_t position = conv->first_position + s->image * conv->position_batch_stride;
    for (int a = 0; a < 3; a++) position += s->index[a] * conv->axes[a].position_stride;
    return position;
}

// The line of x that a stretch reads at a tap, or NULL if that is padding.
INLINE const char *line_at(const struct convolution *conv, const char *x, const struct stretch *s,
                           struct tap tap) {
    x += s->image * conv->x_batch_stride;
    for (int a = 0; a < 2; a++) {
        const ptrdiff_t input = input_at(&conv->axes[a], s->index[a], tap.index[a]);
        if (!within(&conv->axes[a], input)) return NULL;
        x += input * conv->axes[a].x_stride;
    }
    return x;
}

INLINE void pad_pixels(const struct factors *f, char *to, ptrdiff_t stride, ptrdiff_t bytes,
                       ptrdiff_t count) {
    if (count && stride == bytes) bytes *= count, count = 1;
    for (; count; count--, to += stride) memset(to, x_zero(f), bytes);
}

// Stages `count` pixels of a line, `step` apart from pixel `first`, with padding where it ends.
INLINE void stage_pixels(const struct factors *f, const struct convolution *conv, char *to,
                         ptrdiff_t stride, const char *line, ptrdiff_t first, ptrdiff_t step,
                         ptrdiff_t count, ptrdiff_t channels) {
    const struct axis *across = &conv->axes[2];
    const struct range met = meeting(first, line ? count : 0, step, across->inputs);
    const ptrdiff_t bytes = channels * value_bytes(f->lane_type);
    pad_pixels(f, to, stride, bytes, met.begin);
    struct block b = {(char *)line + (first + met.begin * step) * across->x_stride,
                      f->x_element,
                      met.end - met.begin,
                      channels,
                      step * across->x_stride,
                      conv->x_channel_stride};
    if (b.rows && stride == bytes && b.row_stride == channels * b.column_stride)
        b.columns *= b.rows, b.rows = 1;
    stage_x(f, to + met.begin * stride, stride, b);
    pad_pixels(f, to + met.end * stride, stride, bytes, count - met.end);
}

// Has these entries point into a line of x, in which the 0th output reads pixel `first`.
INLINE void point_at(const char **entries, struct range outputs, const struct axis *across,
                     const char *line, ptrdiff_t first) {
    count_up(entries + outputs.begin,
             (ptrdiff_t)line + (first + outputs.begin * across->stride) * across->x_stride,
             across->stride * across->x_stride, outputs.end - outputs.begin);
}

// Has them point into a staged copy instead, and returns its end. A run's last K lane may reach
// into what follows, where the weights are zero.
INLINE char *stage_runs(const struct factors *f, const struct convolution *conv,
                        const char **entries, struct range outputs, const char *line,
                        ptrdiff_t first, char *staged) {
    const struct axis *across = &conv->axes[2];
    const ptrdiff_t count = outputs.end - outputs.begin,
                    size = conv->in_channels * value_bytes(f->lane_type);
    const ptrdiff_t pixels = (count - 1) * across->stride + across->taps;
    if (!count) return staged;
    stage_pixels(f, conv, staged, size, line, first + outputs.begin * across->stride, 1, pixels,
                 conv->in_channels);
    count_up(entries + outputs.begin, (ptrdiff_t)staged, across->stride * size, count);
    return staged + pixels * size;
}

// An odd number of cache lines, so that staged rows spread over the cache's sets.
INLINE ptrdiff_t staged_stride(struct depth d) {
    return round_up(4 * d.segments * d.k_lanes, 64) | 64;
}

// Fills the microkernel's table for `rows` pixels, and returns its number of segments. With
// FEED_STAGED, the rows are `stride` apart.
OUTLINE ptrdiff_t gather(const struct factors *f, const struct product *p, const char *x,
                         ptrdiff_t pixel, ptrdiff_t rows, struct depth d, const char **table,
                         char *staged, ptrdiff_t stride) {
    const struct convolution *conv = &p->conv;
    const struct axis *across = &conv->axes[2];
    const struct range channels = depth_channels(p, f->lane_type, d);
    const ptrdiff_t count = channels.end - channels.begin;
    const struct tap start = first_tap(p, d);
    x += channels.begin * conv->x_channel_stride;

    const char *padding = zeros;  // Bytes that are read in place keep their zero point.
    if (p->feed == FEED_DIRECT && f->lane_type == BYTES)
        padding = memset(staged, f->x_zero_point, 4 * d.k_lanes);

    EACH_STRETCH (s, conv, pixel, rows) {
        struct tap tap = start;
        for (ptrdiff_t segment = 0; segment < d.segments; segment++, next_tap(p, &tap)) {
            const char *line = line_at(conv, x, &s, tap),
                       **entries = table + segment * rows + s.row;
            const ptrdiff_t first = input_at(across, s.index[2], tap.index[2]);
            if (p->feed == FEED_DIRECT) {
                const struct range met =
                    meeting(first, line ? s.count : 0, across->stride, across->inputs);
                for (ptrdiff_t i = 0; i < met.begin; i++) entries[i] = padding;
                point_at(entries, met, across, line, first);
                for (ptrdiff_t i = met.end; i < s.count; i++) entries[i] = padding;
            } else if (p->feed == FEED_STAGED) {
                stage_pixels(f, conv, staged + s.row * stride + 4 * segment * d.k_lanes, stride,
                             line, first, across->stride, s.count, count);
            } else {
                // Floats whose lines of taps are runs already are staged only at the borders.
                const int runs = f->x_element == F32 && conv->x_channel_stride == 4 &&
                                 across->x_stride == 4 * count;
                const struct range met = meeting(first, line && runs ? s.count : 0, across->stride,
                                                 across->inputs - across->taps + 1);
                staged =
                    stage_runs(f, conv, entries, (struct range){0, met.begin}, line, first, staged);
                point_at(entries, met, across, line, first);
                staged = stage_runs(f, conv, entries, (struct range){met.end, s.count}, line, first,
                                    staged);
            }
        }
    }
    if (p->feed != FEED_STAGED) return d.segments;
    count_up(table, (ptrdiff_t)staged, stride, rows);
    return 1;
}
