// The gradient of a convolution for its weights, as a GEMM whose sum runs over the pixels.
//
// Task    one block of (tap, input channel) by block_panels panels of output channels. For each
//         block of pixels it gathers x just as the forward pass does, and reads that by columns.
// Keeps   One thread sums each weight over the whole batch, so results are reproducible.
#pragma once

#include "depthwise.h"

INLINE void store_bias_gradient(const struct gradient_job *job, const uintptr_t *at, void *sums,
                                ptrdiff_t channel, ptrdiff_t count) {
    const struct view *dbias = &job->dbias;
    store_block((struct block){(char *)at[dbias->slot] + channel * dbias->channel_stride,
                               dbias->element, 1, count, 0, dbias->channel_stride}, sums, 0);
}

static void weight_gradient_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct gradient_job *job = run->job;
    const struct factors *f = &job->factors;
    const struct product *p = &job->product;
    const struct convolution *conv = &p->conv;
    THREAD_SCRATCH(scratch, job->scratch, run->workspace, thread);
    char *const staged = scratch + job->scratch.staged, *const packed = scratch + job->scratch.panel;
    const char **table = (const char **)(scratch + job->scratch.table);
    const char **unused = (const char **)(scratch + job->scratch.positions);

    const ptrdiff_t block = take_digit(&task, depth_blocks(p));
    const ptrdiff_t width = p->block_panels * PANEL;
    const ptrdiff_t first = take_digit(&task, ceil_div(conv->out_channels, width)) * width;
    const ptrdiff_t channels = MIN(width, conv->out_channels - first), panels = ceil_div(channels, PANEL);
    const ptrdiff_t channel = task * job->groups.channel + first;
    const struct depth d = depth_block(p, block);
    const ptrdiff_t rows = d.segments * d.cells, pixels = pixel_count(conv);
    const int sums_dy = block == 0 && present(&job->dbias);
    int32_t *const sums = (int32_t *)(scratch + job->scratch.sums);
    vfloat *const totals = (vfloat *)(sums + panels * rows * PANEL);

    memset(totals, 0, panels * PANEL_BYTES);
    for (ptrdiff_t row = 0; row < rows; row++) table[row] = staged + 4 * row;
    struct panel_product m = {table, rows, 1, .step = staged_stride(d), .pitch = PANEL};
    for (ptrdiff_t pixel = 0; pixel < pixels; pixel += p->block_rows) {
        m.cells = MIN(p->block_rows, pixels - pixel);
        m.resume = pixel > 0;
        gather(f, p, (const char *)run->at[0] + task * job->groups.x, pixel, m.cells, d, unused, staged);
        for (ptrdiff_t panel = 0; panel < panels; panel++) {
            const ptrdiff_t count = MIN(PANEL, channels - panel * PANEL);
            char *dy = (char *)run->at[1] + (channel + panel * PANEL) * job->dy_channel_stride;
            if (count < PANEL) memset(packed, 0, m.cells * PANEL_BYTES);
            EACH_STRETCH(s, conv, pixel, m.cells)
                load_block(packed + s.row * PANEL_BYTES, PANEL,
                           (struct block){dy + position_of(conv, &s), f->x_element, s.count, count,
                                          conv->axes[2].position_stride, job->dy_channel_stride});
            for (int half = 0; sums_dy && half < 2; half++) {
                vfloat total = {0};
                for (ptrdiff_t k = 0; k < m.cells; k++) total += ((vfloat *)packed)[2 * k + half];
                totals[2 * panel + half] += total;
            }
            m.panel = m.upcoming = packed;
            m.sums = sums + panel * rows * PANEL;
            multiply_floats(&m);
        }
    }

    char *const dw = (char *)run->at[f->w_slot] + task * job->groups.w + d.cell * conv->w_in_stride;
    for (ptrdiff_t panel = 0; panel < panels; panel++) {
        struct tap tap = first_tap(p, d);
        for (ptrdiff_t segment = 0; segment < d.segments; segment++, next_tap(p, &tap))
            store_block((struct block){dw + tap_offset(conv, tap) + (first + panel * PANEL) * conv->w_out_stride,
                                       f->w_element, d.cells, MIN(PANEL, channels - panel * PANEL),
                                       conv->w_in_stride, conv->w_out_stride},
                        sums + (panel * rows + segment * d.cells) * PANEL, PANEL);
    }
    if (sums_dy) store_bias_gradient(job, run->at, totals, channel, channels);
}

static void run_weight_gradient(const void *gradient, const uintptr_t *at, char *workspace) {
    const struct gradient_job *job = gradient;
    const struct product *p = &job->product;
    const ptrdiff_t tasks = depth_blocks(p) * ceil_div(panel_count(&p->conv), p->block_panels);
    parallel_for(job->scratch.threads, job->groups.count * tasks, weight_gradient_task,
                 &(struct run){job, at, workspace});
}

// Adds the products of `count` pixels of a panel to `total`. Without x, it adds dy itself.
INLINE void add_pixel_products(vfloat *total, const char *x, ptrdiff_t x_step, const char *dy,
                               ptrdiff_t count) {
    enum { CHAINS = 4 };
    vfloat sums[CHAINS][2] = {0};
    for (; count > 0; count -= CHAINS)
        UNROLLED for (int i = 0; i < CHAINS; i++, x += x_step, dy += PANEL_BYTES)
            UNROLLED for (int j = 0; j < 2; j++)
                if (i < count)
                    sums[i][j] = multiply_add(x_step ? load_float(x + j * sizeof(vfloat)) : splat(1),
                                              load_float(dy + j * sizeof(vfloat)), sums[i][j]);
    UNROLLED for (int j = 0; j < 2; j++) total[j] += (sums[0][j] + sums[1][j]) + (sums[2][j] + sums[3][j]);
}

// A task has one panel of channels. It stages block_rows pixels of dy and of each line of x.
static void depthwise_gradient_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct gradient_job *job = run->job;
    const struct factors *f = &job->factors;
    const struct product *p = &job->product;
    const struct convolution *conv = &p->conv;
    const struct axis *across = &conv->axes[2];
    THREAD_SCRATCH(scratch, job->scratch, run->workspace, thread);
    char *const x = scratch + job->scratch.staged, *const dy = scratch + job->scratch.panel;
    vfloat *const sums = (vfloat *)(scratch + job->scratch.sums), *const totals = sums + 2 * p->segments;
    const ptrdiff_t channel = task * PANEL, width = MIN(PANEL, job->groups.count - channel);
    const ptrdiff_t pixels = pixel_count(conv);
    memset(scratch, 0, job->scratch.bytes);

    for (ptrdiff_t pixel = 0; pixel < pixels; pixel += p->block_rows) {
        const ptrdiff_t rows = MIN(p->block_rows, pixels - pixel);
        EACH_STRETCH(s, conv, pixel, rows) {
            char *from = (char *)run->at[1] + channel * job->dy_channel_stride + position_of(conv, &s);
            load_block(dy, PANEL, (struct block){from, f->x_element, s.count, width,
                                                 across->position_stride, job->dy_channel_stride});
            add_pixel_products(totals, NULL, 0, dy, s.count);
            struct tap tap = {0};
            for (ptrdiff_t segment = 0; segment < p->segments; segment++, next_tap(p, &tap)) {
                const char *line = line_at(conv, (char *)run->at[0] + channel * job->groups.x, &s, tap);
                if (!line) continue;
                if (tap.index[2] == 0)
                    stage_pixels(f, conv, x, PANEL_BYTES, line, input_at(across, s.index[2], 0), 1,
                                 (s.count - 1) * across->stride + (across->taps - 1) * across->dilation + 1,
                                 width);
                add_pixel_products(sums + 2 * segment, x + tap.index[2] * across->dilation * PANEL_BYTES,
                                   across->stride * PANEL_BYTES, dy, s.count);
            }
        }
    }

    struct tap tap = {0};
    for (ptrdiff_t segment = 0; segment < p->segments; segment++, next_tap(p, &tap)) {
        char *dw = (char *)run->at[f->w_slot] + channel * job->groups.w + tap_offset(conv, tap);
        store_block((struct block){dw, f->w_element, 1, width, 0, job->groups.w}, sums + 2 * segment, 0);
    }
    if (present(&job->dbias)) store_bias_gradient(job, run->at, totals, channel, width);
}

static void run_depthwise_gradient(const void *gradient, const uintptr_t *at, char *workspace) {
    const struct gradient_job *job = gradient;
    parallel_for(job->scratch.threads, ceil_div(job->groups.count, PANEL), depthwise_gradient_task,
                 &(struct run){job, at, workspace});
}
