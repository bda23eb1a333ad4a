// Keeping each float output to its own window, which Winograd's transforms by themselves do not.
//
// They mix all of a tile's inputs, so rounding error follows the tile's largest magnitude, and a
// NaN or infinity spoils the whole tile. A tile in which some window is far below that magnitude,
// as beside a mask or a no-data pixel, is therefore summed directly.
//
// Inputs  Such a tile's pixels take the place of its transformed points, which are as many.
// Keeps   The choice follows from the tile's own pixels, so the thread count has no say in it.
#pragma once

#include "gemm/microkernel.h"
#include "winograd/weights.h"

// Magnitudes are compared by their bits, in which NaN is the largest.
enum {
    WIDEST_RANGE = 4 << 23,       // A window may lie below the tile by a factor of 2^4.
    TOO_LARGE = (127 + 64) << 23  // From 2^64 on, the transforms might overflow.
};

// The largest magnitudes, still spread over a vector's lanes, in each pixel at a tile's centre and
// in the rest of it. The centre is four pixels with F4, and else one. Every window holds one of
// them, so if they are all large enough, there is no need to look at the windows.
struct peaks {
    vint rest, centre[2][2];
};

INLINE int centre_start(int form) { return form == F2 ? 1 : 2; }
INLINE int centre_side(int form) { return form == F4 ? 2 : 1; }

INLINE vint magnitude_bits(vint values) { return values & INT32_MAX; }

// Takes in a vector of the tile's pixel at this row and column, which are constants.
INLINE void raise_peaks(struct peaks *peaks, int form, int row, int column, vint values) {
    const int i = row - centre_start(form), j = column - centre_start(form);
    const int is_central = MIN(i, j) >= 0 && MAX(i, j) < centre_side(form);
    vint *peak = is_central ? &peaks->centre[i][j] : &peaks->rest;
    *peak = larger_int(*peak, magnitude_bits(values));
}

// Whether a pixel of x, which may be padding, has a magnitude above `least`.
INLINE int pixel_exceeds(const struct winograd_job *job, const char *line, ptrdiff_t column,
                         int32_t least) {
    enum { AT_ONCE = 32 };
    const struct convolution *conv = &job->conv;
    if (!line || !within(&conv->axes[2], column)) return 0;
    char *const pixel = (char *)line + column * conv->axes[2].x_stride;
    for (ptrdiff_t first = 0; first < conv->in_channels; first += AT_ONCE) {
        vint values[AT_ONCE / LANES] = {0};
        load_block(
            values, 0,
            (struct block){pixel + first * conv->x_channel_stride, job->factors.x_element, 1,
                           MIN(AT_ONCE, conv->in_channels - first), 0, conv->x_channel_stride});
        for (int v = 0; v < AT_ONCE / LANES; v++)
            if (any_lane(magnitude_bits(values[v]) > least)) return 1;
    }
    return 0;
}

// Whether one of the tile's windows, `height` by `width`, has no magnitude above `least`.
OUTLINE int has_faint_window(const struct run *run, const struct stretch *s, ptrdiff_t index,
                             int height, int width, int32_t least) {
    const struct winograd_job *job = run->job;
    const struct convolution *tiled = run->part;
    const int stride = stride_of(job->form);
    const ptrdiff_t left = input_at(&tiled->axes[2], s->index[2] + index, 0);
    uint64_t seen = 0, large = 0;  // by pixel, eight bits for each row
    for (int top = 0; top < height * stride; top += stride)
        for (int first = 0; first < width * stride; first += stride) {
            const uint64_t window = UINT64_C(0x070707) << (8 * top + first);
            while (!(large & window)) {
                if (!(window & ~seen)) return 1;
                // The last pixel that is left also serves the most windows to come.
                const int pixel = 63 - __builtin_clzll(window & ~seen);
                const char *line =
                    line_at(tiled, (const char *)run->pointers[0], s, (struct tap){{0, pixel / 8}});
                seen |= UINT64_C(1) << pixel;
                large |= (uint64_t)pixel_exceeds(job, line, left + pixel % 8, least) << pixel;
            }
        }
    return 0;
}

// Whether tile `index` of a stretch must be summed directly. Windows past the image do not count.
INLINE int has_outlier(const struct run *run, int form, const struct stretch *s, ptrdiff_t index,
                       struct peaks peaks) {
    const struct winograd_job *job = run->job;
    const int side = side_of(form), count = centre_side(form) * centre_side(form);
    vint all = peaks.rest;
    UNROLLED_FOR (int n = 0; n < count; n++) all = larger_int(all, peaks.centre[n / 2][n % 2]);
    const int32_t largest = largest_lane(all), least = MAX(largest - WIDEST_RANGE, 0);
    if (largest == 0 || largest >= TOO_LARGE) return largest != 0;

    const int height = MIN(side, job->conv.axes[1].outputs - s->index[1] * side);
    const int width = MIN(side, job->conv.axes[2].outputs - (s->index[2] + index) * side);
    UNROLLED_FOR (int n = 0; n < count; n++) {
        // Only the last window along an axis needs the centre's second pixel.
        const int is_needed = (n / 2 == 0 || height == side) && (n % 2 == 0 || width == side);
        if (!any_lane(peaks.centre[n / 2][n % 2] > least) && is_needed)
            return has_faint_window(run, s, index, height, width, least);
    }
    return 0;
}

// Puts the pixels of a stretch's tile `index` into the planes.
OUTLINE void stage_tile(const struct winograd_job *job, const struct convolution *tiled,
                        const char *x, const struct stretch *s, ptrdiff_t index, char *planes) {
    char *const to = planes + (s->row + index) * job->row_bytes;
    const ptrdiff_t left = input_at(&tiled->axes[2], s->index[2] + index, 0);
    for (int row = 0; row < job->form; row++)
        stage_pixels(&job->factors, tiled, to + row * job->form * job->plane_bytes,
                     job->plane_bytes, line_at(tiled, x, s, (struct tap){{0, row}}), left, 1,
                     job->form, tiled->in_channels);
}

// Sums one panel directly, for the tiles whose first pixels `corners` points to. Each tile's sums
// are [line][column][PANEL], and `pitch` values after those of the last.
OUTLINE void sum_directly(const struct run *run, ptrdiff_t panel, const char *const *corners,
                          ptrdiff_t tiles, int32_t *sums, ptrdiff_t pitch) {
    const struct winograd_job *job = run->job;
    const int side = side_of(job->form), stride = stride_of(job->form), outputs = side * side;
    char fresh[9 * FRESH_K_LANES * PANEL_BYTES] __attribute__((aligned(64)));
    const char *table[9 * 16];
    for (int tap = 0; tap < 9; tap++)
        for (int output = 0; output < outputs; output++) {
            const int row = output / side * stride + tap / 3;
            const int column = output % side * stride + tap % 3;
            table[tap * outputs + output] =
                corners[0] + (row * job->form + column) * job->plane_bytes;
        }
    struct panel_product m = {table, outputs, .segments = 9, .panels = 1, .pitch = PANEL};
    for (ptrdiff_t k_lane = 0; k_lane < job->k_lanes; k_lane += FRESH_K_LANES) {
        m.k_lanes = MIN(FRESH_K_LANES, job->k_lanes - k_lane);
        m.resume = k_lane > 0;
        if (!job->keeps_taps) pack_taps(run, panel, k_lane, fresh, m.k_lanes * PANEL_BYTES);
        m.panel = job->keeps_taps ? run->packed + taps_offset(job, panel, k_lane) : fresh;
        m.upcoming = m.panel;
        for (ptrdiff_t tile = 0; tile < tiles; tile++) {
            m.offset = corners[tile] - corners[0] + 4 * k_lane;
            m.sums = sums + tile * pitch;
            multiply_panels(FLOATS, &m);
        }
    }
}

// Applies the epilogue to those sums, for a stretch of one tile.
OUTLINE void store_direct_tile(const struct run *run, const struct stretch *s, const int32_t *sums,
                               ptrdiff_t channel) {
    const struct winograd_job *job = run->job;
    const struct axis *down = &job->conv.axes[1], *across = &job->conv.axes[2];
    const int side = side_of(job->form);
    struct patch p = {position_of(run->part, s), across->position_stride,
                      MIN(side, across->outputs - s->index[2] * side), channel,
                      MIN(PANEL, job->conv.out_channels - channel)};
    for (int row = 0; row < MIN(side, down->outputs - s->index[1] * side); row++) {
        apply_epilogue(&job->epilogue, run->pointers, sums + row * side * PANEL, PANEL, p);
        p.position += down->position_stride;
    }
}
