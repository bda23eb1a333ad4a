// Transforming the inputs of a task's tiles into planes, one for each point of a tile.
#pragma once

#include "winograd/outliers.h"

// Raises the peaks of a tile by `vectors` of each of its staged pixels.
INLINE struct peaks with_staged(struct peaks peaks, int form, struct square pixels, int vectors) {
    for (int v = 0; v < vectors; v++, pixels.data += sizeof(vint)) {
        UNROLLED_FOR (int i = 0; i < form; i++) {
            UNROLLED_FOR (int j = 0; j < form; j++) {
                raise_peaks(&peaks, form, i, j,
                            load_int(pixels.data + i * pixels.down + j * pixels.across));
            }
        }
    }
    return peaks;
}

// Stages a stretch of tiles a strip at a time, padded and converted, and transforms it. `is_direct`
// receives, for each of the task's tiles, whether it has an outlier.
INLINE void transform_staged(int lane_type, int form, const struct run *run,
                             const struct stretch *s, char *strip, char *planes,
                             ptrdiff_t *is_direct) {
    const struct winograd_job *job = run->job;
    const struct convolution *tiled = run->part;
    const char *const x = (const char *)run->pointers[0];
    enum { PIXEL = 4 * STRIP_K_LANES, LINE = (4 * STRIP_TILES + 2) * PIXEL };
    const int step = side_of(form) * stride_of(form), most = 4 * STRIP_TILES / step;
    struct peaks peaks[2 * STRIP_TILES];
    for (ptrdiff_t tile = 0; tile < s->count; tile += most) {
        const ptrdiff_t tiles = MIN(most, s->count - tile), pixels = (tiles - 1) * step + form;
        if (lane_type == FLOATS) memset(peaks, 0, tiles * sizeof *peaks);
        for (ptrdiff_t k_lane = 0; k_lane < job->k_lanes; k_lane += STRIP_K_LANES) {
            const ptrdiff_t first = k_lane << lane_type;
            const ptrdiff_t channels = MIN(STRIP_K_LANES << lane_type, tiled->in_channels - first);
            const int vectors = ceil_div(MIN(STRIP_K_LANES, job->k_lanes - k_lane), LANES);
            for (int row = 0; row < form; row++)
                stage_pixels(
                    &job->factors, tiled, strip + row * LINE, PIXEL,
                    line_at(tiled, x + first * tiled->x_channel_stride, s, (struct tap){{0, row}}),
                    input_at(&tiled->axes[2], s->index[2] + tile, 0), 1, pixels, channels);
            char *to = planes + (s->row + tile) * job->row_bytes + 4 * k_lane;
            transform_squares(OF_INPUTS, lane_type, form,
                              (struct square){to, form * job->plane_bytes, job->plane_bytes},
                              job->row_bytes, (struct square){strip, LINE, PIXEL}, step * PIXEL,
                              tiles, vectors);
            // Lanes past the last channel hold zeros, or earlier channels of the same pixel.
            for (int i = 0; i < tiles && lane_type == FLOATS; i++)
                peaks[i] =
                    with_staged(peaks[i], form,
                                (struct square){strip + i * step * PIXEL, LINE, PIXEL}, vectors);
        }
        for (int i = 0; i < tiles; i++)
            is_direct[s->row + tile + i] =
                lane_type == FLOATS && has_outlier(run, form, s, tile + i, peaks[i]);
    }
}

// The same for channels-last floats, which are read where they lie.
INLINE void transform_in_place(int form, const struct run *run, const struct stretch *s,
                               char *planes, ptrdiff_t *is_direct) {
    const struct winograd_job *job = run->job;
    const struct convolution *tiled = run->part;
    const char *const x = (const char *)run->pointers[0];
    const struct axis *across = &tiled->axes[2];
    const ptrdiff_t plane = job->plane_bytes, bytes = 4 * job->k_lanes;
    const char *lines[6], *pixels[6][6];
    for (int i = 0; i < form; i++) lines[i] = line_at(tiled, x, s, (struct tap){{0, i}});
    for (ptrdiff_t tile = 0; tile < s->count; tile++) {
        for (int j = 0; j < form; j++) {
            const ptrdiff_t input = input_at(across, s->index[2] + tile, j);
            UNROLLED_FOR (int i = 0; i < form; i++) {
                const int is_inside = lines[i] && within(across, input);
                pixels[i][j] = is_inside ? lines[i] + input * across->x_stride : zeros;
            }
        }
        struct peaks peaks = {0};
        for (ptrdiff_t k = 0; k < bytes; k += sizeof(vint)) {
            vint line[6], halfway[6][6];
            char *to = planes + (s->row + tile) * job->row_bytes + k;
            UNROLLED_FOR (int j = 0; j < form; j++) {
                UNROLLED_FOR (int i = 0; i < form; i++) {
                    line[i] = load_int(pixels[i][j] + k);
                    raise_peaks(&peaks, form, i, j, line[i]);
                }
                PIN_VECTOR(peaks.rest);  // Or GCC spills the inputs, and finds their peak last.
                transform_inputs(FLOATS, form, line);
                UNROLLED_FOR (int i = 0; i < form; i++) halfway[i][j] = line[i];
            }
            UNROLLED_FOR (int i = 0; i < form; i++) {
                transform_inputs(FLOATS, form, halfway[i]);
                UNROLLED_FOR (int j = 0; j < form; j++, to += plane) {
                    store_int(to, halfway[i][j]);
                    __asm__("" : "+r"(to));  // One pointer, not an offset for each plane.
                }
            }
        }
        is_direct[s->row + tile] = has_outlier(run, form, s, tile, peaks);
    }
}

// Fills the planes for `count` tiles from `first`, and notes which of them are summed directly.
OUTLINE void transform_tiles(const struct run *run, ptrdiff_t first, ptrdiff_t count, char *strip,
                             char *planes, ptrdiff_t *is_direct) {
    const struct winograd_job *job = run->job;
    const struct factors *f = &job->factors;
    const struct convolution *tiled = run->part;
    const char *const x = (const char *)run->pointers[0];
    const int form = job->form, has_whole_vectors = job->k_lanes % LANES == 0;
    const int in_place = f->x_element == F32 && tiled->x_channel_stride == 4 && has_whole_vectors;
    // Lanes past the last channel are transformed too, and must not be slow subnormals.
    if (!has_whole_vectors) memset(strip, 0, 6 * (4 * STRIP_TILES + 2) * 4 * STRIP_K_LANES);
    EACH_STRETCH (s, tiled, first, count) {
        if (!in_place)
            SPECIALISED(transform_staged, f->lane_type, form, run, &s, strip, planes, is_direct);
        else if (form == F4) transform_in_place(F4, run, &s, planes, is_direct);
        else if (form == F2) transform_in_place(F2, run, &s, planes, is_direct);
        else transform_in_place(F2_STRIDED, run, &s, planes, is_direct);
        for (ptrdiff_t i = 0; i < s.count; i++)
            if (is_direct[s.row + i]) stage_tile(job, tiled, x, &s, i, planes);
    }
}
