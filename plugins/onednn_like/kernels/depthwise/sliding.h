// The 3x3 depthwise convolution of 8-bit values, at stride 1 or 2, with nothing staged.
//
// A window slides along a line, for one panel of channels. Each input column is loaded once. Its
// top two values make a K lane, and its bottom value makes one with its left neighbour's, so nine
// taps take five multiplications. The outputs that the column also belongs to wait in registers.
//
// Bytes   With VNNI and symmetric weights, a whole column is one K lane, and nine taps take three.
// Order   Interleaving works within 16 bytes, so the two vectors of a panel hold its even and its
//         odd fours of channels. Packing the results back to int16 restores the order.
// Zero    x keeps its zero point, and padding reads as that. The bias takes it off again.
// Packed  [panel][SLIDING_K_LANES][PANEL]
#pragma once

#include "gemm/gather.h"
#include "gemm/microkernel.h"

enum { LEFT, MIDDLE, RIGHT, BOTTOM_LEFT, BOTTOM_REST, WEIGHT_SUM, SLIDING_K_LANES };

static_assert(SLIDING_K_LANES == 6, "depthwise.py sizes the packed weights");

// The last input that an axis of three taps reads.
INLINE ptrdiff_t last_input(const struct axis *a) { return input_at(a, a->outputs - 1, 2); }

INLINE void deal_fours(vint to[2], const void *panel) {
    const vint first = load_int(panel), second = load_int((const int32_t *)panel + LANES);
    vint even;
    UNROLLED_FOR (int i = 0; i < LANES; i++) even[i] = i + i / 4 * 4;
    to[0] = SHUFFLE(first, second, even);
    to[1] = SHUFFLE(first, second, even + 4);
}

// From nine taps of centred weights, in floats.
INLINE void pack_sliding(int lane_type, vint to[SLIDING_K_LANES][2], const float *taps) {
    vint w[9][2];
    for (int tap = 0; tap < 9; tap++) deal_fours(w[tap], taps + tap * PANEL);
    for (int j = 0; j < 2; j++) {
#define PAIR(low, high) (((low) & 0xFFFF) | (high) * 0x10000)
        to[WEIGHT_SUM][j] = splat_int(0);
        for (int tap = 0; tap < 9; tap++)
            to[WEIGHT_SUM][j] += w[tap][j] = nearest_int((vfloat)w[tap][j]);
        for (int column = LEFT; column <= RIGHT; column++) {
            const vint top = w[column][j], middle = w[3 + column][j], bottom = w[6 + column][j];
            to[column][j] = lane_type == BYTES ? PAIR((top & 0xFF) | middle * 0x100, bottom & 0xFF)
                                               : PAIR(top, middle);
        }
        to[BOTTOM_LEFT][j] = PAIR(0, w[6][j]);
        to[BOTTOM_REST][j] = PAIR(w[7][j], w[8][j]);
#undef PAIR
    }
}

struct window {
    vint w[WEIGHT_SUM][2];
    vint bias[2], scale[2], offset[2];
    vfloat highest;
    vwords zero_point, lowest, padding;

    const char *lines[3];  // the next input column
    ptrdiff_t steps[3];
    vwords bottom;           // of the last column
    vint next[2], after[2];  // the sums of the next two outputs

    // An output is finished over the two turns that follow its last tap. In one go, the chain of
    // dependent instructions would be longer than the CPU can overlap.
    vint sums[2];
    vwords levels;
    char *sums_out, *levels_out;
};

INLINE void drain(struct window *s) {
    store_word_bytes(s->levels_out,
                     (vwords)SIMD(max_epi16)((vbits)s->levels, (vbits)s->lowest) + s->zero_point);
    vint whole[2];
    UNROLLED_FOR (int j = 0; j < 2; j++)
        whole[j] = nearest_int(
            at_most(to_float(s->sums[j]) * (vfloat)s->scale[j] + (vfloat)s->offset[j], s->highest));
    s->levels = (vwords)SIMD(packs_epi32)((vbits)whole[0], (vbits)whole[1]);
    s->levels_out = s->sums_out;
}

INLINE vint interleave(int high, vwords a, vwords b) {
    return (vint)(high ? SIMD(unpackhi_epi16)((vbits)a, (vbits)b)
                       : SIMD(unpacklo_epi16)((vbits)a, (vbits)b));
}

INLINE vint add_k_lanes(int lane_type, vint sum, vint x, vint w) {
    if (VNNI) return accumulate(lane_type, sum, x, w);
    return wrapping_add(sum, (vint)SIMD(madd_epi16)((vbits)x, (vbits)w));
}

// Takes in one input column, as the taps of each column of the filter that `roles` has a bit for.
INLINE void slide(struct window *s, int lane_type, int element, int inside, int roles, char *out) {
    vwords x[3];
    UNROLLED_FOR (int i = 0; i < 3; i++) {
        x[i] = inside ? load_words(s->lines[i], lane_type == BYTES ? U8 : element) : s->padding;
        s->lines[i] += s->steps[i];
    }
    if (lane_type == BYTES) {
        const vwords flip = (int16_t)(element == I8 ? 0x8080 : 0) + (vwords){0};
        x[0] = (x[0] | x[1] << 8) ^ flip, x[1] = x[2] ^ flip;
    }
    if (roles & 1 << RIGHT) drain(s), s->sums_out = out;
    UNROLLED_FOR (int j = 0; j < 2; j++) {
        const vint top = interleave(j, x[0], x[1]), bottom = interleave(j, s->bottom, x[2]);
#define ADD(sum, column) add_k_lanes(lane_type, sum, top, s->w[column][j])
#define ADD_BOTTOM(sum, taps) \
    (lane_type == BYTES ? sum : add_k_lanes(lane_type, sum, bottom, s->w[taps][j]))
        if (roles & 1 << RIGHT) s->sums[j] = ADD_BOTTOM(ADD(s->next[j], RIGHT), BOTTOM_REST);
        if (roles & 1 << MIDDLE) s->next[j] = ADD(s->after[j], MIDDLE);
        if (roles & 1 << LEFT) s->after[j] = ADD_BOTTOM(ADD(s->bias[j], LEFT), BOTTOM_LEFT);
#undef ADD_BOTTOM
#undef ADD
    }
    s->bottom = x[2];
}

// Only the first and last input columns of a line may be padding.
INLINE void slide_line(struct window *s, int lane_type, int element, int stride,
                       const struct axis *across, char *out, ptrdiff_t out_step) {
    const int full = 1 << LEFT | (stride == 1) << MIDDLE | 1 << RIGHT;
    slide(s, lane_type, element, across->before <= 0, 1 << LEFT, NULL);
    if (stride == 1) slide(s, lane_type, element, 1, 1 << LEFT | 1 << MIDDLE, NULL);
    for (ptrdiff_t left = across->outputs - 1; left > 0; left--, out += out_step) {
        if (stride == 2) slide(s, lane_type, element, 1, 1 << MIDDLE, NULL);
        slide(s, lane_type, element, 1, full, out);
    }
    if (stride == 2) slide(s, lane_type, element, 1, 1 << MIDDLE, NULL);
    slide(s, lane_type, element, within(across, last_input(across)), 1 << RIGHT, out);
}

// A task's lines, for every panel of channels.
INLINE void slide_lines(const struct run *run, struct stretch first, int lane_type, int element,
                        int stride) {
    const struct depthwise_job *job = run->job;
    const struct epilogue *epilogue = &job->epilogue;
    const struct convolution *conv = run->part;
    const struct axis across = conv->axes[2], down = conv->axes[1];
    const ptrdiff_t out_stride = epilogue->out.strides[0];
    const int zero = job->factors.x_zero_point;
    const int x_zero_level = lane_type == BYTES ? x_zero(&job->factors) : zero;
    const char *const x = (const char *)run->pointers[0] + first.image * conv->x_batch_stride -
                          across.before * across.x_stride;
    const vint(*w)[2] = (const vint(*)[2])run->packed;
    char padding[PANEL], unwanted[PANEL];
    memset(padding, zero, PANEL);
    struct window s = {.highest = splat(epilogue->highest),
                       .padding = load_words(padding, lane_type == BYTES ? U8 : element),
                       .zero_point = (int16_t)epilogue->out.zero_point + (vwords){0},
                       .lowest = (int16_t)nearest_int(splat(epilogue->lowest))[0] + (vwords){0}};

    for (ptrdiff_t next = 0; next < job->channels; next += PANEL, w += SLIDING_K_LANES) {
        const ptrdiff_t channel = panel_start(next, job->channels);
        UNROLLED_FOR (int i = 0; i < 2 * WEIGHT_SUM; i++) s.w[i / 2][i % 2] = w[i / 2][i % 2];
        s.sums_out = s.levels_out = unwanted;
        vint starts[2];
        vfloat offsets[2];
        UNROLLED_FOR (int j = 0; j < 2; j++)
            load_bias(epilogue, run->pointers, channel + j * LANES, starts + j, offsets + j);
        deal_fours(s.bias, starts);
        deal_fours(s.offset, offsets);
        UNROLLED_FOR (int j = 0; j < 2; j++)
            s.bias[j] = wrapping_add(s.bias[j], w[WEIGHT_SUM][j] * -x_zero_level);
        deal_fours(s.scale, epilogue->scales + channel);
        char *out =
            simple_address(&epilogue->out, run->pointers, position_of(conv, &first), channel);
        for (ptrdiff_t line = first.index[1]; line < first.index[1] + first.count;
             line++, out += down.position_stride * out_stride) {
            UNROLLED_FOR (int i = 0; i < 3; i++) {
                const ptrdiff_t input = input_at(&down, line, i);
                s.lines[i] = within(&down, input) ? x + input * down.x_stride + channel : padding;
                s.steps[i] = within(&down, input) ? across.x_stride : 0;
            }
            slide_line(&s, lane_type, element, stride, &across, out,
                       across.position_stride * out_stride);
        }
        drain(&s);
        drain(&s);
    }
}

// Only a line's first and last inputs may be padding.
INLINE int has_thin_padding(const struct axis *axis) {
    return axis->before <= 1 && last_input(axis) <= axis->inputs;
}

// Python gives `sliding_rows` if the filter suits. This says whether all the rest does.
INLINE int can_slide_levels(const struct depthwise_job *job, const struct convolution *conv) {
    return job->sliding_rows && job->channels >= PANEL && conv->x_channel_stride == 1 &&
           destination_of(&job->epilogue) == TO_LEVELS && !present(&job->epilogue.z) &&
           has_thin_padding(&conv->axes[2]);
}

// The lines of a task, in one image, are `count` from this stretch's.
INLINE struct stretch sliding_lines(const struct run *run, ptrdiff_t task) {
    const struct depthwise_job *job = run->job;
    const ptrdiff_t lines = job->phases->axes[1].outputs, most = job->sliding_rows;
    const ptrdiff_t first = take_digit(&task, ceil_div(lines, most)) * most;
    return (struct stretch){task, {0, first}, .count = MIN(most, lines - first)};
}

INLINE void slide_at_stride(const struct run *run, struct stretch first, int lane_type,
                            int element) {
    const struct convolution *conv = run->part;
    if (conv->axes[2].stride == 1) slide_lines(run, first, lane_type, element, 1);
    else slide_lines(run, first, lane_type, element, 2);
}

static void sliding_levels_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct factors *f = &((const struct depthwise_job *)run->job)->factors;
    const struct stretch first = sliding_lines(run, task);
    if (VNNI && f->lane_type == BYTES) {
        if (f->x_element == I8) slide_at_stride(run, first, BYTES, I8);
        else slide_at_stride(run, first, BYTES, U8);
    } else if (f->x_element == I8) slide_at_stride(run, first, WORDS, I8);
    else slide_at_stride(run, first, WORDS, U8);
}
