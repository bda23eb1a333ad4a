// How implicit GEMM lays a filter's window out along the depth of its matrices.
//
// A segment is as much of the window as is contiguous in x: a row of the filter, or with groups or
// dilation a single tap. Each is padded with zeros to 8 bytes, so that 3 channels under a 7x7
// filter take 24 bytes a row and not 56. Gaps between x's pixels do not change that layout, since
// weights that were packed once serve any strides.
#pragma once

#include "igemm/gemm.h"
#include "family.h"

struct segments {
    ptrdiff_t taps, bytes, padded;  // of one
    ptrdiff_t count, depth;         // of all
};

INLINE struct segments segments_of(const struct job *job) {
    const ptrdiff_t tap_bytes = job->in_channels * item_bytes(job);
    // Taps of whole steps lie alike in A, whether they make one segment or many.
    const bool joins =
        job->groups == 1 && job->width.dilation == 1 && (tap_bytes % STEP || has_dense_pixels(job));
    const ptrdiff_t taps = joins ? job->width.kernel : 1;
    const ptrdiff_t bytes = taps * tap_bytes, padded = round_up(bytes, STEP);
    const ptrdiff_t count = taps_of(job) / taps;
    return (struct segments){taps, bytes, padded, count, count * padded};
}

// A unit of packed weights is one panel of B. They are ordered by matrix, group and panel.
INLINE ptrdiff_t panels_of(const struct job *job) { return ceil_div(job->out_channels, BLOCK); }

void pack_panel(const struct job *job, const uint8_t *w, ptrdiff_t unit, struct header *header,
                void *to);

// A shallow block has more rows, in the same memory.
enum { BLOCK_ROWS = 8 * TILE_ROWS, BLOCK_DEPTH = 512, MOST_ROWS = 4 * BLOCK_ROWS };

// Where the windows of a block of consecutive outputs lie in x, for one group.
struct windows {
    const struct job *job;
    struct segments segments;
    const uint8_t *x;       // the first image, at the group's first channel
    ptrdiff_t rows, depth;  // All but the last part that is gathered have this depth.
    // Integer weights of zero cancel whatever fills up a segment, so whole steps may be read from
    // this many bytes of `x`. It is 0 where the filling must be zeros.
    ptrdiff_t readable;
    bool is_matrix;  // The windows are whole tiles of consecutive pixels. Only offsets[0] is set.
    ptrdiff_t offsets[MOST_ROWS];         // of the first tap, which may lie in the padding
    bool crosses[MOST_ROWS / TILE_ROWS];  // Some window of this tile reaches into the padding.
    struct {
        ptrdiff_t z, y, x;
    } corners[MOST_ROWS];  // unless no window of the job does
};

// `first` counts outputs over all images.
void locate_windows(struct windows *windows, ptrdiff_t first);

// Packs `depth` bytes of each window, from `from` on, as A. Unsigned bytes become signed.
void gather_windows(const struct windows *windows, ptrdiff_t from, ptrdiff_t depth, uint8_t *a);
