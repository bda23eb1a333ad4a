// sliding.h for channels-first bytes. A task transposes its band of x into scratch, slides along
// that, and transposes the results into place. So a band's worth of workspace serves any image.
//
// Needs   Each plane of x is dense, and so is all of out.
#pragma once

#include "depthwise/sliding.h"

INLINE struct convolution nhwc_convolution(const struct depthwise_job *job) {
    struct convolution conv = *job->phases;
    conv.x_batch_stride = 0;
    conv.x_channel_stride = 1;
    conv.axes[2].x_stride = job->channels;
    conv.axes[1].x_stride = job->channels * conv.axes[2].inputs;
    return conv;
}

// The run has the transposed epilogue and convolution. The job's `phases` still say where x lies.
static void nchw_transpose_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct depthwise_job *job = run->job;
    const struct convolution *conv = job->phases;
    const struct axis *down = &conv->axes[1], *across = &conv->axes[2];
    const struct view *out = &job->epilogue.out, *bias = &job->epilogue.bias;
    THREAD_SCRATCH(scratch, job->scratch, run->workspace, thread);
    char *const inputs = scratch + job->scratch.panel;
    char *const outputs = scratch + job->scratch.fresh;

    const struct stretch s = sliding_lines(run, task);
    const ptrdiff_t channels = job->channels, plane = down->outputs * across->outputs;
    const ptrdiff_t top = MAX(0, input_at(down, s.index[1], 0));
    const ptrdiff_t end = MIN(down->inputs, input_at(down, s.index[1] + s.count - 1, 2) + 1);
    transpose_8bits(
        inputs, channels,
        (char *)run->pointers[0] + s.image * conv->x_batch_stride + top * across->inputs,
        conv->x_channel_stride, channels, (end - top) * across->inputs);

    // Where x, any weights, the bias and out would start, if all of each lay as its band does.
    uintptr_t pointers[4] = {(uintptr_t)inputs - top * across->inputs * channels};
    pointers[out->slot] = (uintptr_t)outputs - position_of(conv, &s) * channels;
    if (present(bias)) pointers[bias->slot] = run->pointers[bias->slot];
    sliding_levels_task(&(struct run){job, pointers, NULL, run->packed, run->part}, task, thread);

    transpose_8bits((char *)run->pointers[out->slot] + s.image * channels * plane +
                        s.index[1] * across->outputs,
                    plane, outputs, channels, s.count * across->outputs, channels);
}
