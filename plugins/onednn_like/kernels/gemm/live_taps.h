// Which blocks of the sum a task must visit, since some tap in them meets the input.
//
// A transposed convolution whose filter is larger than its input meets padding nearly everywhere.
// Multiplying all of that would take time that grows with the square of the filter's size.
#pragma once

#include "gemm/gather.h"

// Along each axis, a range that holds every tap at which one of some pixels meets the input.
struct live_taps {
    struct range along[3];
};

INLINE struct live_taps live_taps(const struct product *p, ptrdiff_t pixel, ptrdiff_t rows) {
    const struct stretch first = first_stretch(&p->conv, pixel, 1),
                         last = first_stretch(&p->conv, pixel + rows - 1, 1);
    struct live_taps live;
    int wraps = first.image != last.image;
    for (int a = 0; a < 3; wraps |= first.index[a] != last.index[a], a++) {
        const struct axis *axis = &p->conv.axes[a];
        const ptrdiff_t lowest = input_at(axis, wraps ? 0 : first.index[a], 0),
                        highest = input_at(axis, wraps ? axis->outputs - 1 : last.index[a], 0);
        live.along[a].begin = ceil_div(MAX(-highest, 0), axis->dilation);
        live.along[a].end =
            MIN(ceil_div(MAX(axis->inputs - lowest, 0), axis->dilation), axis->taps);
    }
    if (p->feed == FEED_LINES) live.along[2] = (struct range){0, 1};
    return live;
}

// The first live segment from this one on, or p->segments if there is none.
INLINE ptrdiff_t live_segment(const struct product *p, const struct live_taps *live,
                              ptrdiff_t segment) {
    const ptrdiff_t sizes[3] = {p->conv.axes[0].taps, p->conv.axes[1].taps, segments_per_line(p)};
    for (int a = 0; a < 3; a++)
        if (live->along[a].begin >= live->along[a].end) return p->segments;
    // Each move is to the start of a run along some axis, after which all are checked again.
    for (int a = 0; a < 3 && segment < p->segments; a++) {
        const ptrdiff_t step = (a < 2 ? sizes[2] : 1) * (a < 1 ? sizes[1] : 1);
        const ptrdiff_t tap = segment / step % sizes[a];
        const struct range r = live->along[a];
        if (tap >= r.begin && tap < r.end) continue;
        segment = (segment / step - tap + (tap < r.begin ? r.begin : sizes[a])) * step;
        a = -1;
    }
    return MIN(segment, p->segments);
}

// The first block from this one on that is live. The last always counts: the bias is added there,
// so skipping it would make float results depend on how pixels are shared among tasks.
OUTLINE ptrdiff_t live_block(const struct product *p, const struct live_taps *live,
                             ptrdiff_t block) {
    const ptrdiff_t parts = ceil_div(p->k_lanes, p->block_k_lanes);
    const ptrdiff_t segment = live_segment(p, live, block / parts * p->block_segments);
    const ptrdiff_t last = depth_blocks(p) - 1;
    return segment == p->segments ? last : MAX(block, segment / p->block_segments * parts);
}
