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

// sums[pixels] of one channel, in NCHW. They must be readable up to a multiple of 16.
void epilogue_plane(const struct call *call, const int32_t *sums, const struct run *run);

// sums[pixels][4] of one block of channels, in NCHW44. They too are read 16 at a time.
void epilogue_quads(const struct call *call, const int32_t *sums, const struct run *run);
