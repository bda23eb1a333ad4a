// The 3x3 depthwise convolution of channels-last float32, at stride 1 or 2.
//
// A window slides along a band of output lines, for one vector of channels, whose nine weights stay
// in registers. At stride 1, a band of four loads each input 1.5 times, and one of two loads it
// twice. The tile of depthwise/line.h loads it 4.5 times, and so waits on L2.
//
// Band    four lines with 32 registers, and two with 16.
// Packed  as depthwise/depthwise.h has them
#pragma once

#include "depthwise/sliding.h"

enum { BAND = LANES == 16 ? 4 : 2 };

struct band {
    vfloat w[3][3], bias, lowest, highest;
    vfloat next[BAND], after[BAND];  // the sums of each line's next two outputs

    // The next input column. Its top and bottom may be padding, and then stay where they are.
    const char *top, *second, *bottom;
    ptrdiff_t top_step, step, bottom_step, line_bytes;
    char *out;
    ptrdiff_t out_step, out_line_bytes;
};

#define EACH_LINE UNROLLED_FOR (int line = 0; line < lines; line++)

// Takes in one input column, as the taps of each column of the filter that `roles` has a bit for.
INLINE void slide_band(struct band *b, int lines, int stride, int inside, int roles) {
    const int last = (lines - 1) * stride + 2;
    vfloat sums[3][BAND];
    EACH_LINE {
        sums[LEFT][line] = b->bias;
        sums[MIDDLE][line] = b->after[line];
        sums[RIGHT][line] = b->next[line];
    }
    if (inside)
        UNROLLED_FOR (int i = 0; i <= last; i++) {
            const char *between = b->second + (i - 1) * b->line_bytes;
            const vfloat x = load_float(i == 0 ? b->top : i == last ? b->bottom : between);
            EACH_LINE
                UNROLLED_FOR (int column = LEFT; column <= RIGHT; column++) {
                    const int tap = i - line * stride;
                    if (tap >= 0 && tap < 3 && roles >> column & 1)
                        sums[column][line] = multiply_add(x, b->w[tap][column], sums[column][line]);
                }
        }
    b->top += b->top_step, b->second += b->step, b->bottom += b->bottom_step;
    EACH_LINE {
        if (roles & 1 << LEFT) b->after[line] = sums[LEFT][line];
        if (roles & 1 << MIDDLE) b->next[line] = sums[MIDDLE][line];
        if (roles & 1 << RIGHT)
            store_float(b->out + line * b->out_line_bytes,
                        clamp(sums[RIGHT][line], b->lowest, b->highest));
    }
    if (roles & 1 << RIGHT) b->out += b->out_step;
}
#undef EACH_LINE

// `lines` whole lines from `first`, for every vector of channels.
INLINE void slide_bands(const struct run *run, struct stretch first, int lines, int stride) {
    const struct depthwise_job *job = run->job;
    const struct epilogue *epilogue = &job->epilogue;
    const struct convolution *conv = run->part;
    const struct axis across = conv->axes[2], down = conv->axes[1];
    const ptrdiff_t top = input_at(&down, first.index[1], 0), last = (lines - 1) * stride + 2;
    const char *const x = (const char *)run->pointers[0] + first.image * conv->x_batch_stride +
                          top * down.x_stride - across.before * across.x_stride;
    char *const out = simple_address(&epilogue->out, run->pointers, position_of(conv, &first), 0);
    const int has_top = within(&down, top), has_bottom = within(&down, top + last);
    const int ends_inside = within(&across, last_input(&across));
    const int full = 1 << LEFT | (stride == 1) << MIDDLE | 1 << RIGHT;
    struct band b = {.lowest = splat(epilogue->lowest),
                     .highest = splat(epilogue->highest),
                     .top_step = has_top * across.x_stride,
                     .step = across.x_stride,
                     .bottom_step = has_bottom * across.x_stride,
                     .line_bytes = down.x_stride,
                     .out_step = across.position_stride * epilogue->out.strides[0],
                     .out_line_bytes = down.position_stride * epilogue->out.strides[0]};

    for (ptrdiff_t next = 0; next < job->channels; next += LANES) {
        const ptrdiff_t channel = MIN(next, job->channels - LANES), panel = next / PANEL;
        const float *w = (const float *)run->packed + panel * 9 * PANEL + channel -
                         panel_start(panel * PANEL, job->channels);
        UNROLLED_FOR (int tap = 0; tap < 9; tap++)
            b.w[tap / 3][tap % 3] = load_float(w + tap * PANEL);
        if (present(&epilogue->bias))
            b.bias = load_float((float *)run->pointers[epilogue->bias.slot] + channel);
        b.top = has_top ? x + 4 * channel : zeros;
        b.second = x + 4 * channel + down.x_stride;
        b.bottom = has_bottom ? x + 4 * channel + last * down.x_stride : zeros;
        b.out = out + 4 * channel;

        slide_band(&b, lines, stride, across.before <= 0, 1 << LEFT);
        if (stride == 1) slide_band(&b, lines, stride, 1, 1 << LEFT | 1 << MIDDLE);
        for (ptrdiff_t left = across.outputs - 1; left > 0; left--) {
            if (stride == 2) slide_band(&b, lines, stride, 1, 1 << MIDDLE);
            slide_band(&b, lines, stride, 1, full);
        }
        if (stride == 2) slide_band(&b, lines, stride, 1, 1 << MIDDLE);
        slide_band(&b, lines, stride, ends_inside, 1 << RIGHT);
    }
}

INLINE void slide_some_lines(const struct run *run, struct stretch s, int stride) {
    if (s.count >= BAND) slide_bands(run, s, BAND, stride);
    else if (BAND > 3 && s.count == 3) slide_bands(run, s, 3, stride);
    else if (BAND > 2 && s.count == 2) slide_bands(run, s, 2, stride);
    else slide_bands(run, s, 1, stride);
}

// Pixels that are a multiple of a large power of two apart crowd into a few of the caches' sets.
// With AVX2 a vector is half a cache line, so a band must also stay in L1 for the other half.
INLINE int band_suits_caches(const struct axis *across) {
    enum { L1_BYTES = 32 << 10 };
    const ptrdiff_t pixel_room = MAX(64, across->x_stride & -across->x_stride);
    if (across->x_stride % 2048 == 0) return 0;
    return LANES == 16 || (BAND + 2) * across->inputs * pixel_room <= L1_BYTES;
}

INLINE int can_slide_floats(const struct depthwise_job *job, const struct convolution *conv) {
    const struct axis *down = &conv->axes[1], *across = &conv->axes[2];
    return LANES > 4 && job->sliding_rows && !job->staged && band_suits_caches(across) &&
           destination_of(&job->epilogue) == TO_FLOATS && !present(&job->epilogue.z) &&
           down->stride == across->stride && down->dilation == 1 && has_thin_padding(down) &&
           has_thin_padding(across);
}

static void sliding_floats_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct convolution *conv = run->part;
    struct stretch s = sliding_lines(run, task);
    for (; s.count > 0; s.count -= BAND, s.index[1] += BAND)
        if (conv->axes[2].stride == 1) slide_some_lines(run, s, 1);
        else slide_some_lines(run, s, 2);
}
