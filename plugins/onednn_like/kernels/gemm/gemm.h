// Convolution, its transpose and matmul, as an implicit GEMM: pixels x output channels.
//
// Task    block_rows pixels by block_panels panels. For each block of the sum, it gathers the
//         rows once, and multiplies them by the panels in turn.
// Keeps   Each output is summed by one thread, in an order that the thread count does not change.
#pragma once

#include "gemm/bytes.h"
#include "gemm/live_taps.h"
#include "gemm/narrow.h"
#include "gemm/packing.h"

// Applies the epilogue to a block of rows, in runs of evenly spaced positions.
INLINE void epilogue_rows(const struct epilogue *epilogue, const uintptr_t *pointers,
                          const int32_t *sums, ptrdiff_t pitch, const ptrdiff_t *positions,
                          int is_one_run, struct patch all) {
    struct patch p = all;
    for (ptrdiff_t row = 0; row < all.rows; row += p.rows) {
        p.position = positions[row];
        for (p.rows = is_one_run ? all.rows : 1; row + p.rows < all.rows; p.rows++)
            if (positions[row + p.rows] != p.position + p.rows * p.step) break;
        apply_epilogue(epilogue, pointers, sums + row * pitch, pitch, p);
    }
}

static void gemm_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct gemm_job *job = run->job;
    const struct factors *f = &job->factors;
    const struct epilogue *epilogue = &job->epilogue;
    const struct product *p = run->part;
    const struct convolution *conv = &p->conv;
    THREAD_SCRATCH(scratch, job->scratch, run->workspace, thread);

    const ptrdiff_t pixels = pixel_count(conv), panels = panel_count(conv),
                    blocks = depth_blocks(p);
    const ptrdiff_t pixel = take_digit(&task, ceil_div(pixels, p->block_rows)) * p->block_rows;
    const ptrdiff_t first = take_digit(&task, ceil_div(panels, p->block_panels)) * p->block_panels;
    const ptrdiff_t rows = MIN(p->block_rows, pixels - pixel),
                    end = MIN(first + p->block_panels, panels);
    const ptrdiff_t step = conv->axes[2].position_stride;
    const struct repeat turn = repeat_at(job, task, 0);

    const char **table = (const char **)(scratch + job->scratch.table);
    ptrdiff_t *positions = (ptrdiff_t *)(scratch + job->scratch.positions);
    ptrdiff_t *offsets = positions + rows;
    int32_t *const sums = (int32_t *)(scratch + job->scratch.sums);
    char *const fresh = scratch + job->scratch.panel;
    const ptrdiff_t out_stride = epilogue->out.strides[0];
    int is_one_run = 1;
    EACH_STRETCH (s, conv, pixel, rows) {
        const ptrdiff_t position = turn.position + position_of(conv, &s);
        count_up(positions + s.row, position, step, s.count);
        count_up(offsets + s.row, position * out_stride, step * out_stride, s.count);
        is_one_run &= position == positions[0] + s.row * step;
    }

    const int destination = destination_of(epilogue);
    struct output_op output_op = output_op_of(epilogue, offsets);
    struct panel_product m = {table,
                              rows,
                              .x_zero = x_zero(f),
                              .upcoming_share = PANEL_BYTES,
                              .pitch = PANEL,
                              .sums_gap = round_up(rows, 2) * PANEL};
    // In place of weights, it may fetch the next task's outputs or inputs.
    const char *const x = (const char *)run->pointers[0] + turn.x, *next_rows = NULL;
    const int fetches_out = p->fetches_out && destination == TO_FLOATS &&
                            step * out_stride == (end - first) * PANEL_BYTES;
    output_op.is_fetched = fetches_out && pixel;
    if ((fetches_out || p->fetches_x) && pixel + rows < pixels) {
        const ptrdiff_t row_bytes = fetches_out ? step * out_stride : conv->axes[2].x_stride;
        next_rows = fetches_out ? simple_address(&epilogue->out, run->pointers, positions[0], 0)
                                : x + pixel * row_bytes;
        next_rows += rows * row_bytes;
        m.upcoming_share = ceil_div(rows * row_bytes, (end - first) * p->segments * p->k_lanes);
    }
    char *const staged = scratch + job->scratch.staged;
    // A transposed convolution's phase may have no taps, and gemm/bytes.h needs at least one.
    const int screens = SCREENS && f->lane_type == BYTES && p->segments;
    // The gaps that pad its segments would otherwise fail the screening.
    if (screens && p->feed == FEED_STAGED && 4 * p->k_lanes > conv->in_channels)
        memset(staged, x_zero(f), rows * staged_stride(depth_block(p, 0)));
    const int skips = p->segments > p->block_segments;
    const struct live_taps live = skips ? live_taps(p, pixel, rows) : (struct live_taps){0};
    for (ptrdiff_t block = 0; block < blocks; block++, m.resume = 1) {
        if (skips) block = live_block(p, &live, block);
        const struct depth d = depth_block(p, block);
        const ptrdiff_t bytes = m.panel_gap = panel_bytes(f->lane_type, p, d);
        const ptrdiff_t start = packed_offset(f->lane_type, p, turn.matrix, block, d);
        m.segments = gather(f, p, x, pixel, rows, d, table, staged, staged_stride(d));
        m.k_lanes = p->feed == FEED_STAGED ? d.segments * d.k_lanes : d.k_lanes;
#if SCREENS
        struct screened screened;
        if (screens)
            screened = screen(f, p, d, limits_of(p, run->packed, turn.matrix), table, rows,
                              scratch + job->scratch.fresh);
#endif
        const int last = block == blocks - 1;
        const ptrdiff_t whole = last && destination != TO_SUMS ? conv->out_channels / PANEL : 0;
        for (ptrdiff_t panel = first; panel < end; panel += m.panels) {
            // Whole panels go through the output op, and share no tile with one that does not.
            m.output_op = panel < whole ? &output_op : NULL;
            m.panels = MIN(TILE_PANELS, (m.output_op ? MIN(whole, end) : end) - panel);
            const ptrdiff_t channel = panel * PANEL, left = conv->out_channels - channel;
            m.is_half = left <= LANES;
            if (run->packed && !p->narrow && left <= PANEL + LANES) m.panels = 1;
            const ptrdiff_t after = panel + m.panels;
            if (run->packed) {
                const ptrdiff_t next = after < end ? after : !last * panels + first;
                m.panel = run->packed + ((start + panel * bytes) >> job->halves);
                m.upcoming = run->packed + ((start + next * bytes) >> job->halves);
                if (job->halves) {
                    load_block(fresh, 0,
                               (struct block){(char *)m.panel, f->w_element, 1,
                                              m.panels * bytes / 4, 0, 2});
                    m.panel = fresh;
                }
            } else {
                const ptrdiff_t place = (panel - first) % p->packed_together;
                if (!place)
                    pack_panels(run, &turn, d, panel, MIN(end, panel + p->packed_together), fresh);
                m.panel = m.upcoming = fresh + place * bytes;
            }
            m.sums = sums + (blocks > 1) * (panel - first) * m.sums_gap;
            if (m.output_op)
                select_channels(&output_op, epilogue, run->pointers, turn.channel + channel,
                                m.panels);
            output_op.ahead = PANEL_BYTES;
            if (after == end)
                output_op.ahead = rows * step * out_stride - (panel - first) * PANEL_BYTES;
            if (next_rows)
                m.upcoming =
                    next_rows + (panel - first) * m.segments * m.k_lanes * m.upcoming_share;
            if (p->narrow) multiply_narrow(f->lane_type, &m, conv->out_channels);
#if SCREENS
            else if (screens) multiply_screened(&screened, &m, (vint *)fresh);
#endif
            else multiply_panels(f->lane_type, &m);
            if (!last || m.output_op) continue;
            for (ptrdiff_t n = 0, own = channel; n < m.panels; n++, own += PANEL)
                epilogue_rows(epilogue, run->pointers, m.sums + n * m.sums_gap, PANEL, positions,
                              is_one_run,
                              (struct patch){0, step, rows, turn.channel + own,
                                             MIN(PANEL, conv->out_channels - own)});
        }
    }
}

static void pack_gemm(const void *gemm, const uintptr_t *pointers, char *packed) {
    const struct gemm_job *job = gemm;
    for (const struct product *p = job->products; p < job->products + job->product_count; p++) {
        const ptrdiff_t tasks = depth_blocks(p) * ceil_div(panel_count(&p->conv), PANELS_IN_A_PACK);
        parallel_for(job->scratch.threads, repeat_at(job, 0, 1).count * tasks, pack_gemm_task,
                     &(struct run){job, pointers, packed, NULL, p});
#if SCREENS
        if (job->factors.lane_type == BYTES)
            parallel_for(job->scratch.threads, repeat_at(job, 0, 1).count * depth_blocks(p),
                         find_limits_task, &(struct run){job, pointers, packed, NULL, p});
#endif
    }
}

static void run_gemm(const void *gemm, const uintptr_t *pointers, char *workspace) {
    const struct gemm_job *job = gemm;
    struct gemm_job careful;
    if (has_nan_bias(&job->epilogue, pointers))
        careful = *job, careful.epilogue.simple = 0, job = &careful;
    const char *packed =
        packed_weights(&job->factors, &job->scratch, pack_gemm, job, pointers, workspace);
    for (const struct product *p = job->products; p < job->products + job->product_count; p++) {
        const ptrdiff_t tasks = ceil_div(pixel_count(&p->conv), p->block_rows) *
                                ceil_div(panel_count(&p->conv), p->block_panels);
        parallel_for(job->scratch.threads, repeat_at(job, 0, 0).count * tasks, gemm_task,
                     &(struct run){job, pointers, workspace, packed, p});
    }
}
