// The gradient of a convolution for its weights, as a GEMM whose sum runs over the pixels.
//
// Task    block_panels panels of output channels, by one block of (tap, input channel). For each
//         block of pixels it stages dy, and gathers x just as the forward pass does. Both become
//         matrices with a line of COLUMN_STEP bytes for each pixel.
// Keeps   One thread sums each weight over the whole batch, so results are reproducible.
#pragma once

#include "gemm/microkernel.h"
#include "gemm/packing.h"

INLINE void store_bias_gradient(const struct gradient_job *job, const uintptr_t *pointers,
                                void *sums, ptrdiff_t channel, ptrdiff_t count) {
    const struct view *dbias = &job->dbias;
    store_block((struct block){(char *)pointers[dbias->slot] + channel * dbias->channel_stride,
                               dbias->element, 1, count, 0, dbias->channel_stride},
                sums, 0);
}

INLINE struct block dy_block(const struct gradient_job *job, const uintptr_t *pointers,
                             const struct stretch *s, ptrdiff_t channel, ptrdiff_t channels) {
    const struct convolution *conv = &job->product.conv;
    return (struct block){
        (char *)pointers[1] + channel * job->dy_channel_stride + position_of(conv, s),
        job->factors.x_element,
        s->count,
        channels,
        conv->axes[2].position_stride,
        job->dy_channel_stride};
}

// Copies the rows that a table names into a matrix.
INLINE void copy_rows(char *to, const char *const *table, ptrdiff_t rows, struct depth d) {
    const ptrdiff_t bytes = 4 * d.k_lanes, last = bytes - sizeof(vint);
    for (ptrdiff_t segment = 0; segment < d.segments; segment++, to += bytes)
        for (char *row = to; row < to + rows * COLUMN_STEP; row += COLUMN_STEP, table++) {
            const char *from = *table;
            if (last < 0) memcpy(row, from, bytes);
            else
                for (ptrdiff_t k = 0; k < bytes; k += sizeof(vint))
                    store_int(row + MIN(k, last), load_int(from + MIN(k, last)));
        }
}

INLINE void add_columns(vfloat *totals, const char *matrix, ptrdiff_t step, ptrdiff_t rows,
                        ptrdiff_t columns) {
    for (ptrdiff_t v = 0; v * LANES < columns; v++) {
        vfloat total = {0};
        for (ptrdiff_t row = 0; row < rows; row++)
            total += load_float(matrix + row * step + v * sizeof(vfloat));
        totals[v] += total;
    }
}

// Stores sums that have a row for each output channel.
INLINE void store_weights(const struct gradient_job *job, char *dw, struct depth d, int32_t *sums,
                          ptrdiff_t pitch, ptrdiff_t channels) {
    const struct product *p = &job->product;
    const struct convolution *conv = &p->conv;
    const ptrdiff_t line = p->feed == FEED_LINES ? conv->axes[2].taps : 1, count = d.k_lanes / line;
    struct tap tap = first_tap(p, d);
    for (ptrdiff_t segment = 0; segment < d.segments; segment++, next_tap(p, &tap))
        for (ptrdiff_t i = 0; i < line; i++, sums += count)
            store_block((struct block){dw + tap_offset(conv, tap) + i * conv->axes[2].w_stride,
                                       job->factors.w_element, channels, count, conv->w_out_stride,
                                       conv->w_in_stride},
                        sums, pitch);
}

static void weight_gradient_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct gradient_job *job = run->job;
    const struct factors *f = &job->factors;
    const struct product *p = &job->product;
    const struct convolution *conv = &p->conv;
    THREAD_SCRATCH(scratch, job->scratch, run->workspace, thread);
    char *const dy = scratch + job->scratch.staged, *const x = scratch + job->scratch.panel;
    const char **columns = (const char **)(scratch + job->scratch.table);
    const char **rows = (const char **)(scratch + job->scratch.positions);

    const ptrdiff_t block = take_digit(&task, depth_blocks(p)), width = p->block_panels * PANEL;
    const ptrdiff_t first = take_digit(&task, ceil_div(conv->out_channels, width)) * width;
    const ptrdiff_t channels = MIN(width, conv->out_channels - first);
    const ptrdiff_t channel = task * job->groups.channel + first, pixels = pixel_count(conv);
    const struct depth d = depth_block(p, block);
    const ptrdiff_t used = d.segments * d.k_lanes, pitch = round_up(used, MAX(PANEL, 16)) | 16;
    const char *const source = (const char *)run->pointers[0] + task * job->groups.x;
    const int sums_dy = block == 0 && present(&job->dbias);
    vfloat *const totals = (vfloat *)(scratch + job->scratch.sums);
    int32_t *const sums = (int32_t *)totals + width;

    memset(totals, 0, 4 * width);
    ptrdiff_t *const offsets = (ptrdiff_t *)(columns + channels);
    for (ptrdiff_t c = 0; c < channels; c++)
        columns[c] = dy + 4 * c, offsets[c] = c * conv->w_out_stride;
    // Lanes past the last column are multiplied too, and must not be slow subnormals.
    if (used % PANEL) memset(x, 0, p->block_rows * COLUMN_STEP);
    if (channels % LANES) memset(dy, 0, p->block_rows * COLUMN_STEP);

    char *const dw = (char *)run->pointers[f->w_slot] + task * job->groups.w +
                     first * conv->w_out_stride + d.k_lane * conv->w_in_stride;
    const int direct = f->w_element == F32 && conv->w_in_stride == 4 && d.k_lanes % PANEL == 0 &&
                       p->feed != FEED_LINES;
    struct output_op output_op = {.offsets = offsets};
    struct panel_product m = {columns,           channels,      1, .panel_gap = PANEL_BYTES,
                              .sums_gap = PANEL, .pitch = pitch};
    const ptrdiff_t pixel_bytes = conv->axes[2].x_stride;
    if (p->fetches_x) m.upcoming_share = pixel_bytes / ceil_div(used, PANEL);
    for (ptrdiff_t pixel = 0; pixel < pixels; pixel += p->block_rows) {
        m.k_lanes = MIN(p->block_rows, pixels - pixel);
        m.resume = pixel > 0;
        gather(f, p, source, pixel, m.k_lanes, d, rows, p->feed == FEED_LINES ? dy : x,
               COLUMN_STEP);
        if (p->feed == FEED_LINES) copy_rows(x, rows, m.k_lanes, d);
        EACH_STRETCH (s, conv, pixel, m.k_lanes)
            load_block(dy + s.row * COLUMN_STEP, COLUMN_STEP / 4,
                       dy_block(job, run->pointers, &s, channel, channels));
        if (sums_dy) add_columns(totals, dy, COLUMN_STEP, m.k_lanes, channels);
        m.output_op = direct && pixel + m.k_lanes == pixels ? &output_op : NULL;
        struct tap tap = first_tap(p, d);
        for (ptrdiff_t column = 0; column < used; column += m.panels * PANEL) {
            if (column && column % d.k_lanes == 0) next_tap(p, &tap);
            output_op.out = dw + tap_offset(conv, tap) + 4 * (column % d.k_lanes);
            // An output op's panels are adjacent, so they must belong to one tap.
            const ptrdiff_t left = m.output_op ? d.k_lanes - column % d.k_lanes : used - column;
            m.panels = MIN(TILE_PANELS, ceil_div(left, PANEL));
            m.panel = x + 4 * column;
            if (p->fetches_x)
                m.upcoming = source + (pixel + m.k_lanes) * pixel_bytes +
                             column / PANEL * m.k_lanes * m.upcoming_share;
            m.sums = sums + column;
            multiply_columns(&m);
        }
    }
    if (!direct) store_weights(job, dw, d, sums, pitch, channels);
    if (sums_dy) store_bias_gradient(job, run->pointers, totals, channel, channels);
}

static void run_weight_gradient(const void *gradient, const uintptr_t *pointers, char *workspace) {
    const struct gradient_job *job = gradient;
    const struct product *p = &job->product;
    const ptrdiff_t tasks = depth_blocks(p) * ceil_div(panel_count(&p->conv), p->block_panels);
    parallel_for(job->scratch.threads, job->groups.count * tasks, weight_gradient_task,
                 &(struct run){job, pointers, workspace});
}
