// 3x3 convolution by Winograd's minimal filtering: F(2x2) at stride 1 or 2, and F(4x4) at stride
// 1, in float32 or exactly in int16.
//
// Task    block_tiles tiles by block_panels panels. It transforms the tiles' inputs once, into a
//         plane for each of the form^2 points. Then, panel by panel, it multiplies every
//         plane by its weights, and transforms the sums back while they are in cache.
// Edges   The last point along an axis, or two at stride 2, add only to a tile's last output. Tiles
//         that overhang the image skip them, which saves 12% to 19% of the products at 7x7.
// Needs   Integer sums wrap, and come out 4 times too large, so the true ones must be below 2^29.
#pragma once

#include "winograd/inputs.h"

// The convolution's outputs, counted in tiles.
INLINE struct convolution in_tiles(const struct winograd_job *job) {
    const int side = side_of(job->form);
    struct convolution tiled = job->conv;
    for (int a = 1; a < 3; a++) {
        tiled.axes[a].outputs = ceil_div(tiled.axes[a].outputs, side);
        tiled.axes[a].stride *= side;
        tiled.axes[a].position_stride *= side;
    }
    return tiled;
}

// A task's tiles are multiplied in this order, so that those which need a point are consecutive.
// Those that are summed directly need none.
enum tile_kind { PAST_RIGHT, INSIDE, PAST_BOTTOM, PAST_BOTH, DIRECT, TILE_KINDS };

struct tile_order {
    ptrdiff_t ends[TILE_KINDS];
};

// Writes each tile's place in that order: a counting sort, during which `ends` are the starts.
// Beforehand, `places` says whether each tile is summed directly.
INLINE struct tile_order order_tiles(const struct winograd_job *job,
                                     const struct convolution *tiled, ptrdiff_t first,
                                     ptrdiff_t tiles, ptrdiff_t *places) {
    const ptrdiff_t whole_lines = job->conv.axes[1].outputs / side_of(job->form),
                    whole_columns = job->conv.axes[2].outputs / side_of(job->form);
    struct tile_order order = {0};
    EACH_STRETCH (s, tiled, first, tiles)
        for (ptrdiff_t i = 0; i < s.count; i++) {
            const int right = s.index[2] + i >= whole_columns, bottom = s.index[1] >= whole_lines;
            if (places[s.row + i]) places[s.row + i] = DIRECT;
            else if (bottom) places[s.row + i] = right ? PAST_BOTH : PAST_BOTTOM;
            else places[s.row + i] = right ? PAST_RIGHT : INSIDE;
            for (int later = places[s.row + i] + 1; later < TILE_KINDS; later++)
                order.ends[later]++;
        }
    for (ptrdiff_t i = 0; i < tiles; i++) places[i] = order.ends[places[i]]++;
    return order;
}

INLINE struct range tiles_needing(const struct tile_order *order, int last_down, int last_across) {
    return (struct range){last_across ? order->ends[PAST_RIGHT] : 0,
                          order->ends[last_down     ? INSIDE
                                      : last_across ? PAST_BOTTOM
                                                    : PAST_BOTH]};
}

// Multiplies each plane by its weights. `m` is as for the first point, and all the tiles.
INLINE void multiply_points(const struct winograd_job *job, const struct tile_order *order,
                            struct panel_product m) {
    const struct panel_product start = m;
    const int form = job->form;
    const int edge = form - job->conv.axes[2].stride;  // the first point that an overhang skips
    for (int down = 0, point = 0; down < form; down++)
        for (int across = 0; across < form; across++, point++, m.offset += job->plane_bytes) {
            const struct range r = tiles_needing(order, down >= edge, across >= edge);
            const ptrdiff_t weight = weight_at(form, down, across) * m.panels;
            m.table = start.table + r.begin, m.rows = r.end - r.begin;
            m.sums = start.sums + r.begin * m.pitch + point * PANEL;
            m.panel = start.panel + weight * m.panel_gap;
            m.upcoming = m.panel + m.panels * m.panel_gap;
            if (m.rows) multiply_panels(job->factors.lane_type, &m);
        }
}

// Transforms a stretch of one panel's sums, and sends each line of outputs through an output op.
INLINE void epilogue_tiles(int lane_type, int form, const struct winograd_job *job,
                           const struct convolution *tiled, const struct stretch *s,
                           const char *sums, const ptrdiff_t *places, const struct output_op *o) {
    const struct axis *down = &job->conv.axes[1], *across = &job->conv.axes[2];
    const int points = form, side = side_of(form),
              destination = lane_type == FLOATS ? TO_FLOATS : TO_LEVELS;
    const int height = MIN(side, down->outputs - s->index[1] * side);
    const ptrdiff_t stride = job->epilogue.out.strides[0], step = across->position_stride * stride;
    ptrdiff_t corner = position_of(tiled, s) * stride, width = across->outputs - s->index[2] * side;
    for (ptrdiff_t t = s->row; t < s->row + s->count; t++, corner += side * step, width -= side) {
        const vint(*tile)[2] = (const vint(*)[2])sums + places[t] * (points * points + 1);
        vint line[6], halfway[4][2][6];
        tile_sums results;
        ptrdiff_t offsets[4];
        for (int j = 0; j < points; j++)
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                UNROLLED_FOR (int i = 0; i < points; i++) line[i] = tile[i * points + j][half];
                transform_sums(lane_type, form, line);
                UNROLLED_FOR (int i = 0; i < side; i++) halfway[i][half][j] = line[i];
            }
        for (int i = 0; i < height; i++) {
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                UNROLLED_FOR (int j = 0; j < points; j++) line[j] = halfway[i][half][j];
                transform_sums(lane_type, form, line);
                UNROLLED_FOR (int j = 0; j < side; j++)
                    results[0][j][half] =
                        add_sums(lane_type, true_sums(lane_type, form, line[j]), o->bias[0][half]);
            }
            UNROLLED_FOR (int j = 0; j < side; j++)
                offsets[j] = corner + i * down->position_stride * stride + j * step;
            if (width >= side) epilogue_in_registers(destination, o, offsets, 1, side, results);
            else
                UNROLLED_FOR (int j = 0; j < side - 1; j++) {
                    tile_sums one = {{{results[0][j][0], results[0][j][1]}}};
                    if (j < width) epilogue_in_registers(destination, o, offsets + j, 1, 1, one);
                }
        }
    }
}

// The same for any epilogue. The sums are [place][point][PANEL].
OUTLINE void epilogue_stretch(const struct run *run, const struct convolution *tiled,
                              const struct stretch *s, char *sums, const ptrdiff_t *places,
                              char *pixels, ptrdiff_t channel) {
    const struct winograd_job *job = run->job;
    const struct axis *down = &job->conv.axes[1], *across = &job->conv.axes[2];
    const int points = job->form, side = side_of(job->form);
    const ptrdiff_t tile_bytes = (points * points + 1) * PANEL_BYTES,
                    line = s->count * side * PANEL_BYTES;
    for (ptrdiff_t t = 0; t < s->count; t++) {
        const struct square to = {pixels + t * side * PANEL_BYTES, line, PANEL_BYTES};
        const struct square from = {sums + places[s->row + t] * tile_bytes, points * PANEL_BYTES,
                                    PANEL_BYTES};
        transform_squares(OF_SUMS, job->factors.lane_type, job->form, to, 0, from, 0, 1, 2);
    }
    struct patch p = {position_of(tiled, s), across->position_stride,
                      MIN(s->count * side, across->outputs - s->index[2] * side), channel,
                      MIN(PANEL, tiled->out_channels - channel)};
    for (int row = 0; row < MIN(side, down->outputs - s->index[1] * side); row++) {
        apply_epilogue(&job->epilogue, run->pointers, pixels + row * line, PANEL, p);
        p.position += down->position_stride;
    }
}

// Stores one panel of a stretch of tiles. Those from place `direct` on were summed directly.
INLINE void store_tiles(const struct run *run, struct stretch s, int32_t *sums,
                        const ptrdiff_t *places, ptrdiff_t direct, char *strip, ptrdiff_t channel,
                        const struct output_op *o) {
    const struct winograd_job *job = run->job;
    const struct convolution *tiled = run->part;
    const ptrdiff_t end = s.row + s.count, pitch = (job->form * job->form + 1) * PANEL;
    for (; s.row < end; s.row += s.count, s.index[2] += s.count) {
        s.count = 1;
        if (places[s.row] >= direct) {
            store_direct_tile(run, &s, sums + places[s.row] * pitch, channel);
            continue;
        }
        while (s.row + s.count < end && places[s.row + s.count] < direct) s.count++;
        if (!o) epilogue_stretch(run, tiled, &s, (char *)sums, places, strip, channel);
        else
            SPECIALISED(epilogue_tiles, job->factors.lane_type, job->form, job, tiled, &s,
                        (char *)sums, places, o);
    }
}

static void winograd_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct winograd_job *job = run->job;
    const struct convolution *tiled = run->part;
    THREAD_SCRATCH(scratch, job->scratch, run->workspace, thread);
    char *const planes = scratch + job->scratch.staged, *const strip = scratch + job->scratch.panel;
    int32_t *const sums = (int32_t *)(scratch + job->scratch.sums);

    const ptrdiff_t total = pixel_count(tiled), panels = panel_count(tiled);
    const ptrdiff_t tile = take_digit(&task, ceil_div(total, job->block_tiles)) * job->block_tiles;
    const ptrdiff_t tiles = MIN(job->block_tiles, total - tile), first = task * job->block_panels;
    const int form = job->form, points = form * form;

    const char **table = (const char **)(scratch + job->scratch.table);
    ptrdiff_t *const places = (ptrdiff_t *)(scratch + job->scratch.positions);
    transform_tiles(run, tile, tiles, strip, planes, places);
    const struct tile_order order = order_tiles(job, tiled, tile, tiles, places);
    const ptrdiff_t direct = order.ends[PAST_BOTH];
    const ptrdiff_t end = MIN(first + job->block_panels, panels), pitch = (points + 1) * PANEL;
    const ptrdiff_t depth = run->packed ? job->k_lanes : FRESH_K_LANES;
    const ptrdiff_t bytes = (depth + !run->packed) * PANEL_BYTES;
    struct panel_product m = {table,
                              .segments = 1,
                              .panel_gap = bytes,
                              .sums_gap = tiles * pitch,
                              .upcoming_share = PANEL_BYTES,
                              .sums = sums,
                              .pitch = pitch};
    for (ptrdiff_t i = 0; i < tiles; i++) {
        table[places[i]] = planes + i * job->row_bytes;
        // The sums of skipped points are transformed too, and must not be slow subnormals.
        if (places[i] < order.ends[PAST_RIGHT] || places[i] >= order.ends[INSIDE])
            for (int n = 0; n < MIN(TILE_PANELS, end - first); n++)
                memset(sums + n * m.sums_gap + places[i] * pitch, 0, 4 * pitch);
    }
    struct output_op output_op = output_op_of(&job->epilogue, NULL);
    char *const fresh = scratch + job->scratch.fresh;
    for (ptrdiff_t panel = first; panel < end; panel += m.panels) {
        m.panels = MIN(TILE_PANELS, end - panel);
        for (ptrdiff_t k_lane = 0; direct && k_lane < job->k_lanes; k_lane += depth) {
            m.k_lanes = MIN(depth, job->k_lanes - k_lane);
            for (int n = 0; !run->packed && n < m.panels; n++)
                pack_k_lanes(run, panel + n, k_lane, fresh + n * bytes, m.panels * bytes);
            m.panel = run->packed ? run->packed + panel * weight_count(form) * bytes : fresh;
            m.offset = 4 * k_lane;
            m.resume = k_lane > 0;
            multiply_points(job, &order, m);
        }
        for (int n = 0; n < m.panels; n++) {
            const ptrdiff_t channel = (panel + n) * PANEL;
            int32_t *const own = sums + n * m.sums_gap;
            if (direct < tiles)
                sum_directly(run, panel + n, table + direct, tiles - direct, own + direct * pitch,
                             pitch);
            const int simple =
                destination_of(&job->epilogue) != TO_SUMS && channel + PANEL <= tiled->out_channels;
            if (simple) select_channels(&output_op, &job->epilogue, run->pointers, channel, 1);
            EACH_STRETCH (s, tiled, tile, tiles) {
                store_tiles(run, s, own, places, direct, strip, channel,
                            simple ? &output_op : NULL);
            }
        }
    }
}

static void run_winograd(const void *winograd, const uintptr_t *pointers, char *workspace) {
    const struct winograd_job *job = winograd;
    struct winograd_job careful;
    if (has_nan_bias(&job->epilogue, pointers))
        careful = *job, careful.epilogue.simple = 0, job = &careful;
    const struct convolution tiled = in_tiles(job);
    const char *packed =
        packed_weights(&job->factors, &job->scratch, pack_winograd, job, pointers, workspace);
    const ptrdiff_t tasks = ceil_div(pixel_count(&tiled), job->block_tiles) *
                            ceil_div(panel_count(&tiled), job->block_panels);
    parallel_for(job->scratch.threads, tasks, winograd_task,
                 &(struct run){job, pointers, workspace, packed, &tiled});
}
