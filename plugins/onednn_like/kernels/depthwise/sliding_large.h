// The 5x5 and 7x7 depthwise convolutions of channels-last float32, at stride 1.
//
// A window slides along a band of output lines, for one vector of channels. Each input column is
// loaded once, and meets every tap. The sums of the outputs under way fill the registers, so the
// weights come from L1, and each serves all of the band's lines.
//
// Task    A band of one image, for a block of channels. Bands differ by at most a line.
// Band    At most 4 lines of 5x5 or 3 of 7x7 with 32 registers, and 2 lines of 5x5 with 16.
// Needs   Half a filter of padding to the left and right, and lines of at least taps - 1 pixels.
// Packed  as depthwise/depthwise.h has them
#pragma once

#include "depthwise/ring.h"

enum { MOST_LARGE_TAPS = 7, MOST_LARGE_LINES = 4 };

struct large_band {
    // For each line and column of the filter, the sum of the output whose next tap that is.
    vint sums[MOST_LARGE_LINES][MOST_LARGE_TAPS];
    vint start;
    // The next input column. Lines of padding stay where they are.
    const char *x[MOST_LARGE_LINES + MOST_LARGE_TAPS - 1];
    ptrdiff_t x_steps[MOST_LARGE_LINES + MOST_LARGE_TAPS - 1];
    const char *w;
    char *out;
};

// Where a band's results go, and the bounds that they are clamped to on the way.
struct band_target {
    vfloat lowest, highest;
    const float *bias;
    char *out;
    ptrdiff_t step, line_bytes;
};

#define EACH_LINE UNROLLED_FOR (int line = 0; line < lines; line++)

// Takes in one input column, as the filter's columns from `first` up to `end`.
INLINE void take_column(struct large_band *b, int taps, int lines, int first, int end) {
    vint x[MOST_LARGE_LINES + MOST_LARGE_TAPS - 1];
    b->w = hidden(b->w);
    UNROLLED_FOR (int i = 0; i < lines + taps - 1; i++) {
        x[i] = load_int(b->x[i]);
        b->x[i] += b->x_steps[i];
        // The next channels, of the lines that the band above did not read.
        if (i >= taps - 1) prefetch(b->x[i] + 64);
        const int row = i - (lines - 1);
        UNROLLED_FOR (int column = 0; column < taps; column++) {
            if (row < 0 || column < first || column >= end) continue;
            const vint w = load_int(b->w + (row * taps + column) * PANEL_BYTES);
            EACH_LINE
                b->sums[line][column] = accumulate(FLOATS, b->sums[line][column], x[row + line], w);
        }
    }
}

// Moves on by a column. If `stores`, the outputs that have met their last tap exist.
INLINE void move_band(struct large_band *b, const struct band_target *to, int taps, int lines,
                      int stores) {
    EACH_LINE {
        if (stores)
            store_float(b->out + line * to->line_bytes,
                        clamp((vfloat)b->sums[line][taps - 1], to->lowest, to->highest));
        UNROLLED_FOR (int column = taps - 1; column > 0; column--)
            b->sums[line][column] = b->sums[line][column - 1];
        b->sums[line][0] = b->start;
    }
    if (stores) b->out += to->step;
}

// One vector of channels of the band from `first`.
INLINE void slide_large_band(int taps, int lines, const struct convolution *conv, const char *x,
                             const char *w, ptrdiff_t first, const struct band_target *to) {
    const struct axis *down = &conv->axes[1], *across = down + 1;
    const int half = taps / 2;
    struct large_band b = {
        .start = to->bias ? load_int(to->bias) : splat_int(0), .w = w, .out = to->out};
    UNROLLED_FOR (int i = 0; i < lines + taps - 1; i++) {
        const ptrdiff_t input = first - down->before + i;
        b.x[i] = within(down, input) ? x + input * down->x_stride : zeros;
        b.x_steps[i] = within(down, input) * across->x_stride;
    }
    EACH_LINE
        UNROLLED_FOR (int column = 0; column < taps; column++) b.sums[line][column] = b.start;

    UNROLLED_FOR (int i = 0; i < half; i++) {
        take_column(&b, taps, lines, 0, half + 1 + i);
        move_band(&b, to, taps, lines, 0);
    }
    for (ptrdiff_t left = across->inputs - 2 * half; left > 0; left--) {
        take_column(&b, taps, lines, 0, taps);
        move_band(&b, to, taps, lines, 1);
    }
    UNROLLED_FOR (int i = 0; i < 2 * half; i++) {
        if (i < half) take_column(&b, taps, lines, 1 + i, taps);
        move_band(&b, to, taps, lines, 1);
    }
}
#undef EACH_LINE

OUTLINE void slide_large(int lines, const struct convolution *conv, const char *x, const char *w,
                         ptrdiff_t first, const struct band_target *to) {
#define CASE(filter, band)                             \
    if (conv->axes[2].taps == filter && lines == band) \
    return slide_large_band(filter, band, conv, x, w, first, to)
#if LANES == 16
    CASE(5, 4);
    CASE(5, 3);
    CASE(7, 3);
    CASE(7, 2);
#elif LANES == 8
    CASE(5, 2);
    CASE(5, 1);
#endif
#undef CASE
}

INLINE int finishes_in_registers(const struct depthwise_job *job) {
    return destination_of(&job->epilogue) == TO_FLOATS && !present(&job->epilogue.z);
}

INLINE int can_slide_large(const struct depthwise_job *job) {
    return job->large_bands && (job->holds_band || finishes_in_registers(job));
}

static void sliding_large_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct depthwise_job *job = run->job;
    const struct epilogue *epilogue = &job->epilogue;
    const struct convolution *conv = job->phases;
    const struct axis *down = &conv->axes[1], *across = down + 1;
    THREAD_SCRATCH(scratch, job->scratch, run->workspace, thread);
    const ptrdiff_t first =
        take_digit(&task, ceil_div(job->channels, job->block_channels)) * job->block_channels;
    const ptrdiff_t band = take_digit(&task, job->large_bands);
    struct stretch s = {.image = task, .count = across->outputs};
    s.index[1] = band * down->outputs / job->large_bands;
    const int lines = (band + 1) * down->outputs / job->large_bands - s.index[1];
    const char *const x = (const char *)run->pointers[0] + s.image * conv->x_batch_stride;
    char *const sums = scratch + job->scratch.sums;

    const int in_registers = finishes_in_registers(job);
    const ptrdiff_t pixel_bytes = epilogue->out.strides[0];
    struct band_target to = {splat(-INFINITY), splat(INFINITY),      NULL, NULL,
                             PANEL_BYTES,      s.count * PANEL_BYTES};
    if (in_registers)
        to = (struct band_target){splat(epilogue->lowest),
                                  splat(epilogue->highest),
                                  NULL,
                                  NULL,
                                  across->position_stride * pixel_bytes,
                                  down->position_stride * pixel_bytes};

    for (ptrdiff_t next = first; next < MIN(first + job->block_channels, job->channels);
         next += PANEL) {
        // The last panel ends with the last channel, and so may start with some that are done.
        const ptrdiff_t start = panel_start(next, job->channels), done = next - start;
        const char *const w = run->packed + 4 * next * down->taps * across->taps;
        for (ptrdiff_t c = done / LANES * LANES; c < PANEL; c += LANES) {
            to.out = in_registers ? simple_address(&epilogue->out, run->pointers,
                                                   position_of(conv, &s), start + c)
                                  : sums + 4 * c;
            if (in_registers && present(&epilogue->bias))
                to.bias = (const float *)run->pointers[epilogue->bias.slot] + start + c;
            slide_large(lines, conv, x + 4 * (start + c), w + 4 * c, s.index[1], &to);
        }
        if (!in_registers)
            finish_lines(run, s, lines, s.count, (int32_t *)sums + done, next, PANEL - done);
    }
}

INLINE void run_sliding_large(const struct run *run) {
    const struct depthwise_job *job = run->job;
    const ptrdiff_t blocks = ceil_div(job->channels, job->block_channels);
    parallel_for(job->scratch.threads, job->phases->batch * job->large_bands * blocks,
                 sliding_large_task, run);
}
