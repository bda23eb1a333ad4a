// Winograd's weights.
//
// Packed  [TILE_PANELS panels][weight][panel][K lane][PANEL], one sequential stream. Weights that
//         come with the call, for few tiles, are transformed piece by piece, and stay in cache.
// Taps    A float plan also keeps its weights untransformed, for outliers.h. They follow the
//         others, as [panel][piece of FRESH_K_LANES][tap][K lane][PANEL].
#pragma once

#include "gemm/packing.h"
#include "winograd/transforms.h"

// Packs the nine taps, `tap_bytes` apart, for FRESH_K_LANES of a panel or all that are left.
OUTLINE void pack_taps(const struct run *run, ptrdiff_t panel, ptrdiff_t k_lane, char *to,
                       ptrdiff_t tap_bytes) {
    const struct winograd_job *job = run->job;
    const struct factors *f = &job->factors;
    const struct convolution *conv = &job->conv;
    const ptrdiff_t channel = panel * PANEL, first = k_lane << f->lane_type;
    const ptrdiff_t width = MIN(PANEL, conv->out_channels - channel);
    const ptrdiff_t count = MIN(FRESH_K_LANES << f->lane_type, conv->in_channels - first);
    char *const w =
        (char *)run->pointers[f->w_slot] + channel * conv->w_out_stride + first * conv->w_in_stride;
    if (width < PANEL) memset(to, 0, 9 * tap_bytes);
    for (int tap = 0; tap < 9; tap++) {
        char *const from = w + tap_offset(conv, (struct tap){{0, tap / 3, tap % 3}});
        pack_weights(
            f, to + tap * tap_bytes, 0,
            (struct block){from, f->w_element, width, count, conv->w_out_stride, conv->w_in_stride},
            channel);
    }
}

// Transforms the same piece.
OUTLINE void pack_k_lanes(const struct run *run, ptrdiff_t panel, ptrdiff_t k_lane, char *to,
                          ptrdiff_t weight_bytes) {
    enum { TAP_BYTES = (FRESH_K_LANES + 1) * PANEL_BYTES };
    const struct winograd_job *job = run->job;
    char taps[9 * TAP_BYTES] __attribute__((aligned(64)));
    pack_taps(run, panel, k_lane, taps, TAP_BYTES);
    transform_squares(OF_WEIGHTS, job->factors.lane_type, job->form,
                      (struct square){to, weights_along(job->form) * weight_bytes, weight_bytes}, 0,
                      (struct square){taps, 3 * TAP_BYTES, TAP_BYTES}, 0, 1,
                      2 * MIN(FRESH_K_LANES, job->k_lanes - k_lane));
}

// Where a piece of the untransformed taps starts, in a plan's packed weights.
INLINE ptrdiff_t taps_offset(const struct winograd_job *job, ptrdiff_t panel, ptrdiff_t k_lane) {
    const ptrdiff_t transformed = panel_count(&job->conv) * weight_count(job->form) * job->k_lanes;
    return (transformed + 9 * (panel * job->k_lanes + k_lane)) * PANEL_BYTES;
}

static void pack_winograd_task(const void *context, ptrdiff_t panel, int thread) {
    const struct run *run = context;
    const struct winograd_job *job = run->job;
    const ptrdiff_t bytes = job->k_lanes * PANEL_BYTES, first = panel - panel % TILE_PANELS;
    const ptrdiff_t together = MIN(TILE_PANELS, panel_count(&job->conv) - first);
    char *const to = run->workspace + (first * weight_count(job->form) + panel - first) * bytes;
    for (ptrdiff_t k_lane = 0; k_lane < job->k_lanes; k_lane += FRESH_K_LANES) {
        pack_k_lanes(run, panel, k_lane, to + k_lane * PANEL_BYTES, together * bytes);
        if (job->keeps_taps)
            pack_taps(run, panel, k_lane, run->workspace + taps_offset(job, panel, k_lane),
                      MIN(FRESH_K_LANES, job->k_lanes - k_lane) * PANEL_BYTES);
    }
}

static void pack_winograd(const void *winograd, const uintptr_t *pointers, char *packed) {
    const struct winograd_job *job = winograd;
    parallel_for(job->scratch.threads, panel_count(&job->conv), pack_winograd_task,
                 &(struct run){job, pointers, packed});
}
