// The gradient of a depthwise convolution for its weights, with channels across the lanes.
//
// Task    block_panels panels of channels, over the whole batch, block_rows pixels at a time.
// Tile    Three taps of a line of the filter, by one panel.
// Input   Whole panels of channels-last float32 are read where they lie; the rest is staged.
// Sums    [panel][tap][PANEL], then the bias's [panel][PANEL]
#pragma once

#include "gemm/gradient.h"

// Whole panels of float32 pixels.
struct pixels {
    const char *first;
    ptrdiff_t step;
};

INLINE struct pixels as_pixels(struct block b, char *staged) {
    if (b.element == F32 && b.column_stride == 4 && b.columns % PANEL == 0)
        return (struct pixels){b.data, b.row_stride};
    const ptrdiff_t pitch = round_up(b.columns, PANEL);
    if (pitch != b.columns) memset(staged, 0, 4 * b.rows * pitch);
    load_block(staged, pitch, b);
    return (struct pixels){staged, 4 * pitch};
}

// `taps` taps, of which the first meets pixel `input` of x's `inputs` at the first of dy's `count`.
INLINE void add_tap_products(vfloat (*totals)[2], int taps, const struct axis *across,
                             struct pixels x, ptrdiff_t input, size_t inputs, struct pixels dy,
                             ptrdiff_t count) {
    const ptrdiff_t stride = across->stride, dilation = across->dilation;
    vfloat sums[3][2] = {0};
    for (x.first += input * x.step; count; count--, input += stride) {
        const vfloat slopes[2] = {load_float(dy.first), load_float(dy.first + sizeof(vfloat))};
        UNROLLED_FOR (int k = 0; k < taps; k++) {
            if (!__builtin_expect((size_t)(input + k * dilation) < inputs, 1)) continue;
            UNROLLED_FOR (int j = 0; j < 2; j++)
                sums[k][j] =
                    multiply_add(load_float(x.first + k * dilation * x.step + j * sizeof(vfloat)),
                                 slopes[j], sums[k][j]);
        }
        x.first += stride * x.step, dy.first += dy.step;
    }
    UNROLLED_FOR (int k = 0; k < taps; k++)
        UNROLLED_FOR (int j = 0; j < 2; j++) totals[k][j] += sums[k][j];
}

// One line of the filter, for every panel.
OUTLINE void add_line_products(const struct product *p, vfloat (*totals)[2], ptrdiff_t panels,
                               struct pixels x, ptrdiff_t input, ptrdiff_t inputs, struct pixels dy,
                               ptrdiff_t count) {
    const struct axis *across = &p->conv.axes[2];
    for (; panels; panels--, totals += p->segments, x.first += PANEL_BYTES, dy.first += PANEL_BYTES)
        for (ptrdiff_t tap = 0; tap < across->taps; tap += 3) {
            const ptrdiff_t first = input + tap * across->dilation, left = across->taps - tap;
            if (left >= 3) add_tap_products(totals + tap, 3, across, x, first, inputs, dy, count);
            else if (left == 2)
                add_tap_products(totals + tap, 2, across, x, first, inputs, dy, count);
            else add_tap_products(totals + tap, 1, across, x, first, inputs, dy, count);
        }
}

static void depthwise_gradient_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct gradient_job *job = run->job;
    const struct factors *f = &job->factors;
    const struct product *p = &job->product;
    const struct convolution *conv = &p->conv;
    const struct axis *across = &conv->axes[2];
    THREAD_SCRATCH(scratch, job->scratch, run->workspace, thread);
    const ptrdiff_t channel = task * p->block_panels * PANEL, pixels = pixel_count(conv);
    const ptrdiff_t width = MIN(p->block_panels * PANEL, job->groups.count - channel);
    const ptrdiff_t panels = ceil_div(width, PANEL);
    const char *const x = (const char *)run->pointers[0] + channel * job->groups.x;
    vfloat(*const sums)[2] = (vfloat(*)[2])(scratch + job->scratch.sums);
    vfloat *const totals = sums[panels * p->segments];
    memset(sums, 0, panels * (p->segments + 1) * PANEL_BYTES);

    for (ptrdiff_t pixel = 0; pixel < pixels; pixel += p->block_rows) {
        const ptrdiff_t rows = MIN(p->block_rows, pixels - pixel);
        EACH_STRETCH (s, conv, pixel, rows) {
            const struct pixels dy = as_pixels(dy_block(job, run->pointers, &s, channel, width),
                                               scratch + job->scratch.panel);
            if (present(&job->dbias)) add_columns(totals, dy.first, dy.step, s.count, width);
            const ptrdiff_t input = input_at(across, s.index[2], 0), left = MAX(0, input);
            const ptrdiff_t inputs =
                MIN(across->inputs,
                    input_at(across, s.index[2] + s.count - 1, across->taps - 1) + 1) -
                left;
            for (ptrdiff_t d = 0; d < conv->axes[0].taps && inputs > 0; d++)
                for (ptrdiff_t h = 0; h < conv->axes[1].taps; h++) {
                    const char *line = line_at(conv, x, &s, (struct tap){{d, h}});
                    if (!line) continue;
                    const struct block b = {(char *)line + left * across->x_stride,
                                            f->x_element,
                                            inputs,
                                            width,
                                            across->x_stride,
                                            job->groups.x};
                    add_line_products(p, sums + (d * conv->axes[1].taps + h) * across->taps, panels,
                                      as_pixels(b, scratch + job->scratch.staged), input - left,
                                      inputs, dy, s.count);
                }
        }
    }

    for (ptrdiff_t panel = 0; panel < panels; panel++) {
        char *const dw =
            (char *)run->pointers[f->w_slot] + (channel + panel * PANEL) * job->groups.w;
        for (ptrdiff_t line = 0; line * across->taps < p->segments; line++) {
            const struct tap tap = {{line / conv->axes[1].taps, line % conv->axes[1].taps}};
            store_block(
                (struct block){dw + tap_offset(conv, tap), f->w_element, across->taps,
                               MIN(PANEL, width - panel * PANEL), across->w_stride, job->groups.w},
                sums + panel * p->segments + line * across->taps, PANEL);
        }
    }
    if (present(&job->dbias)) store_bias_gradient(job, run->pointers, totals, channel, width);
}

static void run_depthwise_gradient(const void *gradient, const uintptr_t *pointers,
                                   char *workspace) {
    const struct gradient_job *job = gradient;
    parallel_for(job->scratch.threads,
                 ceil_div(job->groups.count, job->product.block_panels * PANEL),
                 depthwise_gradient_task, &(struct run){job, pointers, workspace});
}
