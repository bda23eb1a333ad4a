// What the weight gradients share. Each dw is summed by one task in one order, so its bits do not
// depend on the threads. Short sums are added to a total, which keeps the rounding error small.
#pragma once

#include "family.h"

INLINE char *origin_of(const struct strided *tensor, const uintptr_t *pointers) {
    return (char *)pointers[tensor->slot] + tensor->offset;
}

struct point {
    ptrdiff_t z, y, x;
};

// Unsigned, since the offset of a point far out in the padding may wrap.
INLINE ptrdiff_t offset_of(const struct strided *tensor, ptrdiff_t outer, struct point p) {
    return (size_t)outer * tensor->outer + (size_t)p.z * tensor->depth +
           (size_t)p.y * tensor->height + (size_t)p.x * tensor->width;
}

INLINE ptrdiff_t filter_taps(const struct gradient_job *job) {
    return job->depth.kernel * job->height.kernel * job->width.kernel;
}

INLINE struct point tap_of(const struct gradient_job *job, ptrdiff_t index) {
    const ptrdiff_t line = index / job->width.kernel;
    return (struct point){line / job->height.kernel, line % job->height.kernel,
                          index % job->width.kernel};
}

INLINE ptrdiff_t input_of(const struct axis *axis, ptrdiff_t output, ptrdiff_t tap) {
    return output * axis->stride - axis->before + tap * axis->dilation;
}

struct gradient_call {
    const struct gradient_job *job;
    const uintptr_t *pointers;
    ptrdiff_t share, shares;  // of a row of dw: how much a task has, and how many tasks have some
};
