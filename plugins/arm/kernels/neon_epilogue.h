// Where sums start, and how they become outputs. Kernels hand them over while they are in L1.
//
// `pixel` counts through one image's outputs. Channels count over all groups.
#pragma once

#include "family.h"

// bias - zx * sum(w - zw) for `channels` of a unit, up to 16. Zeros for floats, and past the end.
void starting_sums(const struct call *call, const struct header *header, ptrdiff_t channel,
                   int channels, int32_t start[BLOCK]);

// Consecutive outputs. In NHWC they may run on into the next images.
struct run {
    ptrdiff_t image, pixel, pixels, channel;
};

// sums[pixels][16], of which the first `channels` count, in any layout.
// Unless that is NHWC, a run has at most MOST_COLUMNS pixels.
void epilogue_channels(const struct call *call, const int32_t *sums, const struct run *run,
                       int channels);

// Four lanes from a channel's value on, or four times that value.
INLINE float32x4_t four_of(const float *values, bool repeated) {
    return repeated ? vld1q_dup_f32(values) : vld1q_f32(values);
}

INLINE void set_lanes(struct lanes *lanes, const struct call *call, ptrdiff_t channel,
                      enum layout layout, int quads) {
    const struct epilogue *epilogue = &call->job->epilogue;
    const int step = layout == NHWC ? 4 : 0;
    UNROLLED_FOR (int q = 0; q < 4; q++)
        lanes->scale[q] = four_of(epilogue->scales + channel + q * step, layout == NCHW);
    if (epilogue->bias.slot < 0) return;
    const float *bias = (const float *)call->pointers[epilogue->bias.slot] + channel;
    UNROLLED_FOR (int q = 0; q < 4; q++)
        if (q < quads)
            lanes->bias[q] = four_of(bias + q * step, layout == NCHW) / epilogue->out.scale;
}

// Whether a channels-last kernel may requantise its sums itself, while they are in registers.
INLINE bool requantises_in_kernel(const struct job *job) {
    return job->epilogue_kind == EPILOGUE_REQUANTISE && job->epilogue.z.slot < 0 && !job->spreads;
}

// Where such a kernel stores a run.
INLINE struct byte_rows byte_rows_of(const struct call *call, const struct run *run,
                                     const struct lanes *lanes) {
    const struct epilogue *epilogue = &call->job->epilogue;
    const ptrdiff_t pitch = epilogue->out.strides[0];
    const ptrdiff_t position = run->image * out_pixels(call->job) + run->pixel;
    uint8_t *out = (uint8_t *)call->pointers[epilogue->out.slot] + position * pitch + run->channel;
    return (struct byte_rows){out, pitch, lanes, &call->requantiser};
}

// sums[pixels] of one channel, in NCHW. They must be readable up to a multiple of 16.
void epilogue_plane(const struct call *call, const int32_t *sums, const struct run *run);

// sums[pixels][4] of one block of channels, in NCHW44. They too are read 16 at a time.
void epilogue_quads(const struct call *call, const int32_t *sums, const struct run *run);
