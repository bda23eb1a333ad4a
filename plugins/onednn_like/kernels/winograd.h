// 3x3 convolution at stride 1 by Winograd's minimal filtering: F(4x4) or F(2x2) in float32, and
// F(2x2) exactly in int16.
//
// Task    block_tiles tiles by block_panels panels. It transforms the tiles' inputs once, into a
//         plane for each of the (side + 2)^2 points. Then, panel by panel, it multiplies every
//         plane by its weights, and transforms the sums back while they are in cache.
// Packed  [panel][point][cell][PANEL], one sequential stream. Weights that come with the call, for
//         few tiles, are transformed piece by piece as they are needed, and never leave the cache.
// Needs   Integer weights are transformed by 2G, so sums come out 4 times too large: the true
//         sums must be below 2^29.
#pragma once

#include "gemm.h"

// F(4) interpolates at 0, +-NEAR, +-FAR and infinity, which rounds better than the usual 1 and 2.
#define NEAR 0.625f
#define FAR 1.5f
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)

INLINE vint plus(int cell, vint a, vint b) {
    return cell == FLOATS ? add_sums(FLOATS, a, b) : (vint)((vwords)a + (vwords)b);
}
INLINE vint minus(int cell, vint a, vint b) {
    return cell == FLOATS ? (vint)((vfloat)a - (vfloat)b) : (vint)((vwords)a - (vwords)b);
}
INLINE vint scaled_add(float factor, vint a, vint b) {
    return (vint)multiply_add(splat(factor), (vfloat)a, (vfloat)b);
}
INLINE vint scaled(float factor, vint a) { return (vint)(factor * (vfloat)a); }

// The one-dimensional transforms, in place.
INLINE void transform_inputs(int cell, int side, vint *v) {
    const vint d0 = v[0], d1 = v[1], d2 = v[2], d3 = v[3];
    if (side == 2) {
        v[0] = minus(cell, d0, d2), v[1] = plus(cell, d1, d2);
        v[2] = minus(cell, d2, d1), v[3] = minus(cell, d3, d1);
        return;
    }
    const vint near_even = scaled_add(-FAR2, d2, v[4]), near_odd = scaled_add(-FAR2, d1, d3);
    const vint far_even = scaled_add(-NEAR2, d2, v[4]), far_odd = scaled_add(-NEAR2, d1, d3);
    v[0] = scaled_add(NEAR2 * FAR2, d0, scaled_add(-NEAR2, d2, near_even));
    v[5] = scaled_add(-NEAR2, near_odd, scaled_add(-FAR2, d3, v[5]));
    v[1] = scaled_add(NEAR, near_odd, near_even), v[2] = scaled_add(-NEAR, near_odd, near_even);
    v[3] = scaled_add(FAR, far_odd, far_even), v[4] = scaled_add(-FAR, far_odd, far_even);
}

INLINE void transform_weights(int cell, int side, vint *v) {
    const vint g0 = v[0], g1 = v[1], g2 = v[2];
    if (side == 2) {
        const vint ends = plus(cell, g0, g2);
        v[1] = plus(cell, ends, g1), v[2] = minus(cell, ends, g1), v[3] = g2;
        if (cell == FLOATS) v[1] = scaled(0.5f, v[1]), v[2] = scaled(0.5f, v[2]);
        else v[0] = plus(cell, g0, g0), v[3] = plus(cell, g2, g2);
        return;
    }
    const float near = 1 / (2 * NEAR2 * (NEAR2 - FAR2)), far = 1 / (2 * FAR2 * (FAR2 - NEAR2));
    const vint near_even = scaled_add(NEAR2, g2, g0), far_even = scaled_add(FAR2, g2, g0);
    v[0] = scaled(1 / (NEAR2 * FAR2), g0), v[5] = g2;
    v[1] = scaled(near, scaled_add(NEAR, g1, near_even));
    v[2] = scaled(near, scaled_add(-NEAR, g1, near_even));
    v[3] = scaled(far, scaled_add(FAR, g1, far_even));
    v[4] = scaled(far, scaled_add(-FAR, g1, far_even));
}

INLINE void transform_sums(int cell, int side, vint *v) {
    const vint near_even = add_sums(cell, v[1], v[2]);
    const vint near_odd = cell == FLOATS ? minus(FLOATS, v[1], v[2]) : (vint)((vuint)v[1] - (vuint)v[2]);
    if (side == 2) {
        v[0] = add_sums(cell, v[0], near_even), v[1] = add_sums(cell, near_odd, v[3]);
        return;
    }
    const vint far_even = plus(FLOATS, v[3], v[4]), far_odd = minus(FLOATS, v[3], v[4]);
    v[0] = plus(FLOATS, plus(FLOATS, v[0], near_even), far_even);
    v[1] = scaled_add(FAR, far_odd, scaled(NEAR, near_odd));
    v[2] = scaled_add(FAR2, far_even, scaled(NEAR2, near_even));
    v[3] = scaled_add(FAR2 * FAR, far_odd, scaled_add(NEAR2 * NEAR, near_odd, v[5]));
}

// A square of vectors in memory. Strides are in bytes.
struct square {
    char *data;
    ptrdiff_t down, across;
};

enum transform { OF_INPUTS, OF_WEIGHTS, OF_SUMS };

INLINE void transform_line(int what, int cell, int side, vint *v) {
    if (what == OF_INPUTS) transform_inputs(cell, side, v);
    else if (what == OF_WEIGHTS) transform_weights(cell, side, v);
    else transform_sums(cell, side, v);
}

INLINE void transform_square(int what, int cell, int side, struct square to, struct square from) {
    const int before = what == OF_WEIGHTS ? 3 : side + 2, after = what == OF_SUMS ? side : side + 2;
    vint line[6], halfway[6][6];
    UNROLLED for (int i = 0; i < before; i++, from.data += from.down) {
        UNROLLED for (int j = 0; j < before; j++) line[j] = load_int(from.data + j * from.across);
        transform_line(what, cell, side, line);
        UNROLLED for (int j = 0; j < after; j++) halfway[j][i] = line[j];
    }
    UNROLLED for (int j = 0; j < after; j++, to.data += to.across) {
        transform_line(what, cell, side, halfway[j]);
        UNROLLED for (int i = 0; i < after; i++)
            store_int(to.data + i * to.down,
                      what == OF_SUMS && cell != FLOATS ? halfway[j][i] >> 2 : halfway[j][i]);
    }
}

// Transforms `tiles` x `vectors` squares. The squares of one tile are a vector apart.
INLINE void transform_squares(int what, int cell, int side, struct square to, ptrdiff_t to_tile,
                              struct square from, ptrdiff_t from_tile, int tiles, int vectors) {
    for (int tile = 0; tile < tiles; tile++)
        for (int v = 0; v < vectors; v++) {
            struct square target = to, source = from;
            target.data += tile * to_tile + v * sizeof(vint);
            source.data += tile * from_tile + v * sizeof(vint);
            if (cell != FLOATS) transform_square(what, WORDS, 2, target, source);
            else if (side == 2) transform_square(what, FLOATS, 2, target, source);
            else transform_square(what, FLOATS, 4, target, source);
        }
}

// Transforms FRESH_CELLS of a panel from `cell`, or all that are left.
OUTLINE void pack_cells(const struct run *run, ptrdiff_t panel, ptrdiff_t cell, char *to,
                        ptrdiff_t point_bytes) {
    enum { TAP_BYTES = (FRESH_CELLS + 1) * PANEL_BYTES };
    const struct winograd_job *job = run->job;
    const struct factors *f = &job->factors;
    const struct convolution *conv = &job->conv;
    const ptrdiff_t width = MIN(PANEL, conv->out_channels - panel * PANEL), first = cell << f->cell;
    const ptrdiff_t count = MIN(FRESH_CELLS << f->cell, conv->in_channels - first);
    char *w = (char *)run->at[f->w_slot] + panel * PANEL * conv->w_out_stride + first * conv->w_in_stride;
    char taps[9][TAP_BYTES] __attribute__((aligned(64)));
    if (width < PANEL) memset(taps, 0, sizeof taps);
    for (int tap = 0; tap < 9; tap++)
        pack_weights(f, taps[tap], 0,
                     (struct block){w + tap_offset(conv, (struct tap){{0, tap / 3, tap % 3}}),
                                    f->w_element, width, count, conv->w_out_stride, conv->w_in_stride},
                     panel * PANEL);
    transform_squares(OF_WEIGHTS, f->cell, job->side,
                      (struct square){to, (job->side + 2) * point_bytes, point_bytes}, 0,
                      (struct square){taps[0], 3 * TAP_BYTES, TAP_BYTES}, 0, 1,
                      2 * MIN(FRESH_CELLS, job->cells - cell));
}

static void pack_winograd_task(const void *context, ptrdiff_t panel, int thread) {
    const struct run *run = context;
    const struct winograd_job *job = run->job;
    const ptrdiff_t points = (job->side + 2) * (job->side + 2), bytes = job->cells * PANEL_BYTES;
    for (ptrdiff_t cell = 0; cell < job->cells; cell += FRESH_CELLS)
        pack_cells(run, panel, cell, run->workspace + panel * points * bytes + cell * PANEL_BYTES, bytes);
}

static void pack_winograd(const void *winograd, const uintptr_t *at, char *packed) {
    const struct winograd_job *job = winograd;
    parallel_for(job->scratch.threads, panel_count(&job->conv), pack_winograd_task,
                 &(struct run){job, at, packed});
}

// The convolution's outputs, counted in tiles.
INLINE struct convolution in_tiles(const struct winograd_job *job) {
    struct convolution tiled = job->conv;
    for (int a = 1; a < 3; a++) {
        tiled.axes[a].outputs = ceil_div(tiled.axes[a].outputs, job->side);
        tiled.axes[a].stride = job->side;
        tiled.axes[a].position_stride *= job->side;
    }
    return tiled;
}

// Stages a stretch of tiles a strip at a time, padded and converted, and transforms it.
OUTLINE void transform_stretch(const struct winograd_job *job, const struct convolution *tiled,
                               const char *x, const struct stretch *s, char *strip, char *planes) {
    enum { PIXEL = 4 * STRIP_CELLS, LINE = (4 * STRIP_TILES + 2) * PIXEL };
    const struct factors *f = &job->factors;
    const int side = job->side, points = side + 2, most = 4 * STRIP_TILES / side;
    for (ptrdiff_t tile = 0; tile < s->count; tile += most)
        for (ptrdiff_t cell = 0; cell < job->cells; cell += STRIP_CELLS) {
            const ptrdiff_t tiles = MIN(most, s->count - tile), first = cell << f->cell;
            const ptrdiff_t channels = MIN(STRIP_CELLS << f->cell, tiled->in_channels - first);
            for (int row = 0; row < points; row++)
                stage_pixels(f, tiled, strip + row * LINE, PIXEL,
                             line_at(tiled, x + first * tiled->x_channel_stride, s, (struct tap){{0, row}}),
                             input_at(&tiled->axes[2], s->index[2] + tile, 0), 1, tiles * side + 2,
                             channels);
            char *to = planes + (s->row + tile) * job->row_bytes + 4 * cell;
            transform_squares(OF_INPUTS, f->cell, side,
                              (struct square){to, points * job->plane_bytes, job->plane_bytes},
                              job->row_bytes, (struct square){strip, LINE, PIXEL}, side * PIXEL, tiles,
                              ceil_div(MIN(STRIP_CELLS, job->cells - cell), LANES));
        }
}

// Transforms a stretch of one panel's sums, [tile][point][PANEL], and applies the tail.
OUTLINE void finish_stretch(const struct run *run, const struct convolution *tiled,
                            const struct stretch *s, char *sums, char *pixels, ptrdiff_t channel) {
    const struct winograd_job *job = run->job;
    const struct axis *down = &job->conv.axes[1], *across = &job->conv.axes[2];
    const int side = job->side, points = side + 2;
    const ptrdiff_t tile_bytes = (points * points + 1) * PANEL_BYTES, line = s->count * side * PANEL_BYTES;
    transform_squares(OF_SUMS, job->factors.cell, side, (struct square){pixels, line, PANEL_BYTES},
                      side * PANEL_BYTES,
                      (struct square){sums + s->row * tile_bytes, points * PANEL_BYTES, PANEL_BYTES},
                      tile_bytes, s->count, 2);
    struct patch p = {position_of(tiled, s), across->position_stride,
                      MIN(s->count * side, across->outputs - s->index[2] * side), channel,
                      MIN(PANEL, tiled->out_channels - channel)};
    for (int row = 0; row < MIN(side, down->outputs - s->index[1] * side); row++) {
        apply_tail(&job->tail, run->at, pixels + row * line, PANEL, p);
        p.position += down->position_stride;
    }
}

static void winograd_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct winograd_job *job = run->job;
    const struct convolution *tiled = run->part;
    THREAD_SCRATCH(scratch, job->scratch, run->workspace, thread);
    char *const planes = scratch + job->scratch.staged, *const sums = scratch + job->scratch.sums;
    char *const strip = scratch + job->scratch.panel;

    const ptrdiff_t total = pixel_count(tiled), panels = panel_count(tiled);
    const ptrdiff_t tile = take_digit(&task, ceil_div(total, job->block_tiles)) * job->block_tiles;
    const ptrdiff_t tiles = MIN(job->block_tiles, total - tile), first = task * job->block_panels;
    const ptrdiff_t points = (job->side + 2) * (job->side + 2);

    // Lanes past the last channel are transformed too, and must not be slow subnormals.
    if (job->cells % LANES) memset(strip, 0, 6 * (4 * STRIP_TILES + 2) * 4 * STRIP_CELLS);
    EACH_STRETCH(s, tiled, tile, tiles)
        transform_stretch(job, tiled, (const char *)run->at[0], &s, strip, planes);

    const char **table = (const char **)(scratch + job->scratch.table);
    for (ptrdiff_t i = 0; i < tiles; i++) table[i] = planes + i * job->row_bytes;
    struct panel_product m = {table, tiles, 1, .pitch = (points + 1) * PANEL};
    const ptrdiff_t depth = run->packed ? job->cells : FRESH_CELLS;
    const ptrdiff_t bytes = (depth + !run->packed) * PANEL_BYTES;
    char *const fresh = scratch + job->scratch.fresh;
    for (ptrdiff_t panel = first; panel < MIN(first + job->block_panels, panels); panel++) {
        for (ptrdiff_t cell = 0; cell < job->cells; cell += depth) {
            if (!run->packed) pack_cells(run, panel, cell, fresh, bytes);
            m.upcoming = run->packed ? run->packed + panel * points * bytes : fresh;
            m.cells = MIN(depth, job->cells - cell);
            m.resume = cell > 0;
            for (ptrdiff_t point = 0; point < points; point++) {
                m.offset = point * job->plane_bytes + 4 * cell;
                m.sums = (int32_t *)sums + point * PANEL;
                m.panel = m.upcoming;
                m.upcoming += bytes;
                multiply_panel(job->factors.cell, &m);
            }
        }
        EACH_STRETCH(s, tiled, tile, tiles) finish_stretch(run, tiled, &s, sums, strip, panel * PANEL);
    }
}

static void run_winograd(const void *winograd, const uintptr_t *at, char *workspace) {
    const struct winograd_job *job = winograd;
    const struct convolution tiled = in_tiles(job);
    const char *packed = packed_weights(&job->factors, &job->scratch, pack_winograd, job, at, workspace);
    const ptrdiff_t tasks = ceil_div(pixel_count(&tiled), job->block_tiles) *
                            ceil_div(panel_count(&tiled), job->block_panels);
    parallel_for(job->scratch.threads, tasks, winograd_task,
                 &(struct run){job, at, workspace, packed, &tiled});
}
