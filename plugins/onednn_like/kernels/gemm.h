// Convolution, its transpose and matmul, as an implicit GEMM: pixels x output channels.
//
// Task    block_rows pixels by block_panels panels. For each block of the sum, it gathers the
//         rows once, and multiplies them by each panel in turn.
// Packed  [matrix][block of the sum][panel][cell][PANEL], the order in which a task reads them.
//         With `halves`, they are as narrow as they came, and a panel is widened when it is needed.
// Keeps   Each output is summed by one thread, in an order that the thread count does not change.
#pragma once

#include "gather.h"
#include "narrow.h"

enum { PANELS_IN_A_PACK = 8 };

INLINE ptrdiff_t panel_count(const struct convolution *conv) {
    return ceil_div(conv->out_channels, PANEL);
}

INLINE ptrdiff_t panel_bytes(int cell, struct depth d) {
    return (d.segments * d.cells + (cell == BYTES)) * PANEL_BYTES;
}

// Where a block of the sum starts, in the packed weights.
INLINE ptrdiff_t packed_offset(int cell, const struct product *p, ptrdiff_t matrix, ptrdiff_t block,
                               struct depth d) {
    const ptrdiff_t before = d.segment * p->cells + d.cell + (cell == BYTES) * block;
    return p->packed_offset + matrix * p->matrix_bytes +
           before * panel_count(&p->conv) * PANEL_BYTES;
}

// The offsets of one turn of the outer loops, and how many turns there are.
INLINE struct repeat repeat_at(const struct gemm_job *job, ptrdiff_t index, int weights_only) {
    struct repeat sum = {.count = 1};
    for (int i = job->repeat_count - 1; i >= 0; i--) {
        const struct repeat *r = &job->repeats[i];
        if (weights_only && !r->matrix) continue;
        const ptrdiff_t n = take_digit(&index, r->count);
        sum = (struct repeat){sum.count * r->count, sum.x + n * r->x, sum.w + n * r->w,
                              sum.matrix + n * r->matrix, sum.position + n * r->position,
                              sum.channel + n * r->channel};
    }
    return sum;
}

OUTLINE void pack_panel(const struct run *run, const struct repeat *turn, struct depth d,
                        ptrdiff_t panel, char *to) {
    const struct factors *f = &((const struct gemm_job *)run->job)->factors;
    const struct product *p = run->part;
    const struct convolution *conv = &p->conv;
    const struct range channels = depth_channels(p, f->cell, d);
    const ptrdiff_t count = channels.end - channels.begin, first = panel * PANEL;
    const ptrdiff_t width = MIN(PANEL, conv->out_channels - first);
    const ptrdiff_t line = p->feed == FEED_LINES ? conv->axes[2].taps : 1;
    char *const w = (char *)run->at[f->w_slot] + turn->w + first * conv->w_out_stride +
                    channels.begin * conv->w_in_stride;
    char *const cells = to + (f->cell == BYTES) * PANEL_BYTES;

    if (width < PANEL && !p->narrow) memset(to, 0, panel_bytes(f->cell, d));
    struct tap tap = first_tap(p, d);
    for (ptrdiff_t segment = 0; segment < d.segments; segment++, next_tap(p, &tap))
        for (ptrdiff_t i = 0; i < line; i++) {
            struct block b = {w + tap_offset(conv, tap) + i * conv->axes[2].w_stride, f->w_element,
                              width, count, conv->w_out_stride, conv->w_in_stride};
            if (p->narrow)
                stage(f->cell, to + 4 * segment * d.cells, 4 * d.segments * d.cells, &b,
                      f->w_zero_points + turn->channel, 1);
            else
                pack_weights(f, cells + segment * d.cells * PANEL_BYTES, i * count, b,
                             turn->channel + first);
        }
    if (VNNI && f->cell == BYTES)
        for (int half = 0; half < 2; half++) {
            vint total = {0};
            for (ptrdiff_t k = 0; k < d.segments * d.cells; k++)
                total = accumulate(BYTES, total, splat_int(0x01010101),
                                   load_int(cells + k * PANEL_BYTES + half * sizeof(vint)));
            store_int(to + half * sizeof(vint), total);
        }
}

// Packs whole panels whose output channels are contiguous, a few lines at a time across them all.
// One panel by itself would take a single cache line from each page.
INLINE void pack_across(const struct run *run, const struct repeat *turn, struct depth d,
                        int element, ptrdiff_t panel, ptrdiff_t count, char *to) {
    enum { LINES = 8 };
    const struct factors *f = &((const struct gemm_job *)run->job)->factors;
    const struct product *p = run->part;
    const int cell = is_float(element) ? FLOATS : WORDS, size = PANEL * size_of(element);
    const ptrdiff_t bytes = panel_bytes(cell, d), stride = p->conv.w_in_stride,
                    step = stride * (1 << cell);
    const char *const w = (char *)run->at[f->w_slot] + turn->w + panel * size + d.cell * step;
    struct tap tap = first_tap(p, d);
    for (ptrdiff_t segment = 0; segment < d.segments; segment++, next_tap(p, &tap))
        for (ptrdiff_t top = 0; top < d.cells; top += LINES)
            for (ptrdiff_t i = 0; i < count; i++) {
                const char *from = w + tap_offset(&p->conv, tap) + top * step + i * size;
                char *row = to + i * bytes + (segment * d.cells + top) * PANEL_BYTES;
                const int32_t *zero_points = f->w_zero_points + turn->channel + (panel + i) * PANEL;
                vint cells[2], shifts[2];
                UNROLLED for (int j = 0; j < 2 && cell == WORDS; j++)
                    shifts[j] = (load_int(zero_points + j * LANES) & 0xFFFF) * 0x10001;
                for (int left = MIN(LINES, d.cells - top); left;
                     left--, from += step, row += PANEL_BYTES) {
                    prefetch(from + LINES * step);
                    load_cell_row(cells, from, stride, element);
                    UNROLLED for (int j = 0; j < 2; j++) {
                        if (cell == WORDS) cells[j] = (vint)((vwords)cells[j] - (vwords)shifts[j]);
                        store_int(row + j * sizeof(vint), cells[j]);
                    }
                }
            }
}

OUTLINE void pack_panels(const struct run *run, const struct repeat *turn, struct depth d,
                         ptrdiff_t panel, ptrdiff_t end, char *to) {
    const struct factors *f = &((const struct gemm_job *)run->job)->factors;
    const struct product *p = run->part;
    const struct convolution *conv = &p->conv;
    const int across = conv->w_out_stride == size_of(f->w_element) && p->feed != FEED_LINES &&
                       (f->cell == FLOATS || (f->cell == WORDS && conv->in_channels % 2 == 0));
    const ptrdiff_t whole = across ? MIN(end, conv->out_channels / PANEL) - panel : 0;
    if (whole) switch (f->w_element) {
#define CASE(element) case element: pack_across(run, turn, d, element, panel, whole, to); break;
        CASE(F32) CASE(F16) CASE(BF16) CASE(I8) CASE(U8)
#undef CASE
    }
    for (ptrdiff_t i = whole; panel + i < end; i++)
        pack_panel(run, turn, d, panel + i, to + i * panel_bytes(f->cell, d));
}

static void pack_gemm_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct gemm_job *job = run->job;
    const struct product *p = run->part;
    const int cell = job->factors.cell;
    const ptrdiff_t panels = panel_count(&p->conv), block = take_digit(&task, depth_blocks(p));
    const ptrdiff_t panel =
        take_digit(&task, ceil_div(panels, PANELS_IN_A_PACK)) * PANELS_IN_A_PACK;
    const struct repeat turn = repeat_at(job, task, 1);
    const struct depth d = depth_block(p, block);
    pack_panels(run, &turn, d, panel, MIN(panels, panel + PANELS_IN_A_PACK),
                run->workspace + packed_offset(cell, p, turn.matrix, block, d) +
                    panel * panel_bytes(cell, d));
}

static void pack_gemm(const void *gemm, const uintptr_t *at, char *packed) {
    const struct gemm_job *job = gemm;
    for (const struct product *p = job->products; p < job->products + job->product_count; p++) {
        const ptrdiff_t tasks = depth_blocks(p) * ceil_div(panel_count(&p->conv), PANELS_IN_A_PACK);
        parallel_for(job->scratch.threads, repeat_at(job, 0, 1).count * tasks, pack_gemm_task,
                     &(struct run){job, at, packed, NULL, p});
    }
}

// Applies the tail to a block of rows, in runs of evenly spaced positions.
INLINE void finish_rows(const struct tail *tail, const uintptr_t *at, const int32_t *sums,
                        ptrdiff_t pitch, const ptrdiff_t *positions, struct patch all) {
    struct patch p = all;
    for (ptrdiff_t row = 0; row < all.rows; row += p.rows) {
        p.position = positions[row];
        for (p.rows = 1; row + p.rows < all.rows; p.rows++)
            if (positions[row + p.rows] != p.position + p.rows * p.step) break;
        apply_tail(tail, at, sums + row * pitch, pitch, p);
    }
}

static void gemm_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct gemm_job *job = run->job;
    const struct factors *f = &job->factors;
    const struct tail *tail = &job->tail;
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
    const ptrdiff_t out_stride = tail->out.strides[0];
    EACH_STRETCH(s, conv, pixel, rows) {
        const ptrdiff_t position = turn.position + position_of(conv, &s);
        count_up(positions + s.row, position, step, s.count);
        count_up(offsets + s.row, position * out_stride, step * out_stride, s.count);
    }

    const int ending = ending_of(tail);
    struct outlet outlet = outlet_of(tail, offsets);
    struct panel_product m = {table, rows, .x_zero = x_zero(f), .upcoming_share = PANEL_BYTES,
                              .pitch = PANEL};
    const char *const x = (const char *)run->at[0] + turn.x, *next_x = NULL;
    if (p->fetches_x && pixel + rows < pixels) {
        const struct axis *line = &conv->axes[2];
        next_x = x + (pixel + rows) * line->x_stride;
        m.upcoming_share = ceil_div(rows * line->x_stride, (end - first) * p->cells);
    }
    for (ptrdiff_t block = 0; block < blocks; block++) {
        const struct depth d = depth_block(p, block);
        const ptrdiff_t bytes = panel_bytes(f->cell, d);
        const ptrdiff_t start = packed_offset(f->cell, p, turn.matrix, block, d);
        m.segments = gather(f, p, x, pixel, rows, d, table,
                            scratch + job->scratch.staged, staged_stride(d));
        m.cells = p->feed == FEED_STAGED ? d.segments * d.cells : d.cells;
        m.resume = block > 0;
        for (ptrdiff_t panel = first; panel < end; panel++) {
            const ptrdiff_t channel = turn.channel + panel * PANEL;
            const ptrdiff_t width = MIN(PANEL, conv->out_channels - panel * PANEL);
            const int last = block == blocks - 1;
            char *const fresh = scratch + job->scratch.panel;
            if (run->packed) {
                const ptrdiff_t next = panel + 1 < end ? panel + 1 : !last * panels + first;
                m.panel = run->packed + ((start + panel * bytes) >> job->halves);
                m.upcoming = run->packed + ((start + next * bytes) >> job->halves);
                if (job->halves) {
                    load_block(fresh, 0,
                               (struct block){(char *)m.panel, f->w_element, 1, bytes / 4, 0, 2});
                    m.panel = fresh;
                }
            } else {
                const ptrdiff_t place = (panel - first) % p->packed_together;
                if (!place)
                    pack_panels(run, &turn, d, panel, MIN(end, panel + p->packed_together), fresh);
                m.panel = m.upcoming = fresh + place * bytes;
            }
            m.sums = (int32_t *)(scratch + job->scratch.sums) +
                     (blocks > 1) * (panel - first) * rows * PANEL;
            m.outlet = last && width == PANEL && ending != TO_SUMS ? &outlet : NULL;
            if (m.outlet) aim(&outlet, tail, run->at, channel);
            outlet.ahead = PANEL_BYTES;
            if (panel + 1 == end)
                outlet.ahead = rows * step * out_stride - (panel - first) * PANEL_BYTES;
            if (next_x) m.upcoming = next_x + (panel - first) * m.cells * m.upcoming_share;
            if (p->narrow) multiply_narrow(f->cell, &m, width);
            else multiply_panel(f->cell, &m);
            if (last && !m.outlet)
                finish_rows(tail, run->at, m.sums, PANEL, positions,
                            (struct patch){0, step, rows, channel, width});
        }
    }
}

// The weights as a run finds them: packed already, packed now into the workspace, or NULL.
INLINE const char *packed_weights(const struct factors *f, const struct scratch *scratch,
                                  job_runner pack, const void *job, const uintptr_t *at,
                                  char *workspace) {
    if (f->packed || !scratch->shared) return f->packed;
    pack(job, at, cache_aligned(workspace));
    return cache_aligned(workspace);
}

static void run_gemm(const void *gemm, const uintptr_t *at, char *workspace) {
    const struct gemm_job *job = gemm;
    const char *packed =
        packed_weights(&job->factors, &job->scratch, pack_gemm, job, at, workspace);
    for (const struct product *p = job->products; p < job->products + job->product_count; p++) {
        const ptrdiff_t tasks = ceil_div(pixel_count(&p->conv), p->block_rows) *
                                ceil_div(panel_count(&p->conv), p->block_panels);
        parallel_for(job->scratch.threads, repeat_at(job, 0, 0).count * tasks, gemm_task,
                     &(struct run){job, at, workspace, packed, p});
    }
}
