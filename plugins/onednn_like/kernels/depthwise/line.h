// One line of a depthwise convolution's outputs, from lines of float32 pixels.
//
// Tile    PIXELS outputs of one line by PANEL channels. Taps that meet padding are skipped.
// Exact   Integers less their zero points are floats too: a product is below 2^16, so sums of
//         EXACT_TERMS are exact. Longer sums move to int32 as they go.
#pragma once

#include "gemm/microkernel.h"

enum { PIXELS = 4, WAITING = 12, EXACT_TERMS = 256, MOST_ADJACENT = 56 };

INLINE ptrdiff_t tap_count(const struct convolution *conv) {
    return conv->axes[0].taps * conv->axes[1].taps * conv->axes[2].taps * conv->in_channels;
}

// A line of x that the output line meets. `pixels` is where its pixel 0 is, or would be.
struct source_line {
    const char *pixels;
    ptrdiff_t weights;  // the offset of its taps within a panel
};

static_assert(sizeof(struct source_line) == 16, "depthwise.py sizes the table of lines");
static_assert(PIXELS == 4 && WAITING == 12, "depthwise.py sizes the waiting sums");

// A stretch of outputs, for a block of channels.
struct depthwise_line {
    const struct source_line *lines;
    ptrdiff_t line_count, pixel_bytes, panel_bytes;
    const char *weights;
    const struct axis *across;
    ptrdiff_t column;
    struct patch patch;
    int32_t *sums;  // of up to WAITING pixels, for EPILOGUE_LATER
};

#define EACH_OUTPUT                           \
    UNROLLED_FOR (int i = 0; i < PIXELS; i++) \
        UNROLLED_FOR (int j = 0; j < 2; j++)

// Up to three adjacent taps. Bit c of `present` says whether the c-th input from `x` exists.
INLINE void adjacent_taps(vfloat sums[][2], const char *x, ptrdiff_t pixel_bytes, const char *w,
                          int taps, int stride, uint64_t present) {
    vfloat weights[3][2];
    UNROLLED_FOR (int k = 0; k < 2 * taps; k++)
        weights[k / 2][k % 2] = load_float(w + k * sizeof(vfloat));
    UNROLLED_FOR (int c = 0; c < (PIXELS - 1) * stride + taps; c++, x += pixel_bytes) {
        if (!__builtin_expect(present >> c & 1, 1)) continue;
        UNROLLED_FOR (int j = 0; j < 2; j++) {
            const vfloat value = load_float(x + j * sizeof(vfloat));
            UNROLLED_FOR (int i = 0; i < PIXELS; i++)
                if (c - i * stride >= 0 && c - i * stride < taps)
                    sums[i][j] = (vfloat)accumulate(FLOATS, (vint)sums[i][j], (vint)value,
                                                    (vint)weights[c - i * stride][j]);
        }
    }
}

INLINE void many_adjacent_taps(vfloat sums[][2], const char *x, ptrdiff_t pixel_bytes,
                               const char *w, int taps, int stride, uint64_t present) {
    for (; taps >= 3; taps -= 3, x += 3 * pixel_bytes, w += 3 * PANEL_BYTES, present >>= 3)
        adjacent_taps(sums, x, pixel_bytes, w, 3, stride, present);
    if (taps == 2) adjacent_taps(sums, x, pixel_bytes, w, 2, stride, present);
    else if (taps) adjacent_taps(sums, x, pixel_bytes, w, 1, stride, present);
}

// Any line of taps. `long_sums` receives integer sums before they outgrow a float.
INLINE void any_taps(vfloat sums[][2], const char *x, const struct depthwise_line *l, const char *w,
                     ptrdiff_t input, int count, vint (*long_sums)[2]) {
    const struct axis a = *l->across;
    const ptrdiff_t step = a.stride * l->pixel_bytes;
    const int inside = count == PIXELS && input >= 0 &&
                       input + (PIXELS - 1) * a.stride + (a.taps - 1) * a.dilation < a.inputs;
    for (ptrdiff_t first = 0; first < a.taps; first += EXACT_TERMS) {
        for (ptrdiff_t left = MIN(EXACT_TERMS, a.taps - first); left; left--) {
            const vfloat weights[2] = {load_float(w), load_float(w + sizeof(vfloat))};
#define ADD_PRODUCT \
    sums[i][j] = multiply_add(load_float(x + i * step + j * sizeof(vfloat)), weights[j], sums[i][j])
            if (inside) {
                EACH_OUTPUT
                    ADD_PRODUCT;
            } else {
                UNROLLED_FOR (int i = 0; i < PIXELS; i++)
                    if (i < count && (size_t)(input + i * a.stride) < (size_t)a.inputs)
                        UNROLLED_FOR (int j = 0; j < 2; j++) ADD_PRODUCT;
            }
#undef ADD_PRODUCT
            w += PANEL_BYTES, x += a.dilation * l->pixel_bytes, input += a.dilation;
        }
        if (long_sums)
            EACH_OUTPUT {
                long_sums[i][j] = wrapping_add(long_sums[i][j], nearest_int(sums[i][j]));
                sums[i][j] = splat(0);
            }
    }
}

enum epilogue_kind { EPILOGUE_LATER, EPILOGUE_FLOATS, EPILOGUE_LEVELS };

// Lines of adjacent taps, at stride 1 or 2, load each input once for three of them.
enum line_kind { ANY_TAPS, THREE_BY_1, THREE_BY_2, MANY_BY_1, MANY_BY_2 };

INLINE void depthwise_tiles(const struct run *run, const struct depthwise_line *l, int kind,
                            int epilogue_kind) {
    const int stride = kind >= MANY_BY_1 ? kind - THREE_BY_2 : kind;
    const int taps = kind >= MANY_BY_1 ? l->across->taps : 3;
    const struct epilogue *epilogue = &((const struct depthwise_job *)run->job)->epilogue;
    const struct axis *across = l->across;
    const struct patch p = l->patch;
    const int integer =
        epilogue_kind == EPILOGUE_LATER ? epilogue->integer : epilogue_kind == EPILOGUE_LEVELS;
    const int is_long = !stride && integer && l->line_count * across->taps > EXACT_TERMS;
    const ptrdiff_t pitch = round_up(p.channels, PANEL),
                    out_step = p.step * epilogue->out.strides[0];
    const vfloat lowest = splat(epilogue->lowest), highest = splat(epilogue->highest);
    const int zero_point = epilogue->out.zero_point, is_signed = epilogue->out.element == I8;
    const float *scales = epilogue->scales + p.channel;
    const int32_t *bias =
        present(&epilogue->bias) ? (int32_t *)run->pointers[epilogue->bias.slot] + p.channel : NULL;

    for (ptrdiff_t first = 0; first < p.rows; first += PIXELS) {
        const int count = MIN(PIXELS, p.rows - first);
        const ptrdiff_t input = input_at(across, l->column + first, 0);
        const struct range met = meeting(input, (count - 1) * stride + taps, 1, across->inputs);
        const uint64_t inputs = (1ul << met.end) - (1ul << met.begin);
        char *out =
            simple_address(&epilogue->out, run->pointers, p.position + first * p.step, p.channel);
        const char *w = l->weights;

        for (ptrdiff_t next = 0; next < p.channels; next += PANEL, w += l->panel_bytes) {
            const ptrdiff_t channel = panel_start(next, p.channels);
            vfloat sums[PIXELS][2];
            vint long_sums[PIXELS][2];
            EACH_OUTPUT
                sums[i][j] = epilogue_kind == EPILOGUE_FLOATS && bias
                                 ? load_float(bias + channel + j * LANES)
                                 : splat(0);
            if (is_long)
                EACH_OUTPUT
                    long_sums[i][j] = splat_int(0);
            for (const struct source_line *s = l->lines; s < l->lines + l->line_count; s++) {
                const char *x = s->pixels + input * l->pixel_bytes + 4 * channel;
                if (stride)
                    many_adjacent_taps(sums, x, l->pixel_bytes, w + s->weights, taps, stride,
                                       inputs);
                else any_taps(sums, x, l, w + s->weights, input, count, is_long ? long_sums : NULL);
            }
            if (integer)
                EACH_OUTPUT
                    sums[i][j] = (vfloat)nearest_int(sums[i][j]);
            if (is_long)
                EACH_OUTPUT
                    sums[i][j] = (vfloat)long_sums[i][j];
            if (epilogue_kind == EPILOGUE_LEVELS)
                UNROLLED_FOR (int j = 0; j < 2; j++) {
                    vint start;
                    vfloat offset;
                    load_bias(epilogue, run->pointers, p.channel + channel + j * LANES, &start,
                              &offset);
                    const vfloat scale = load_float(scales + channel + j * LANES);
                    UNROLLED_FOR (int i = 0; i < PIXELS; i++)
                        sums[i][j] =
                            to_float(wrapping_add((vint)sums[i][j], start)) * scale + offset;
                }
            if (epilogue_kind != EPILOGUE_LATER)
                EACH_OUTPUT
                    sums[i][j] = clamp(sums[i][j], lowest, highest);
            UNROLLED_FOR (int i = 0; i < PIXELS; i++) {
                char *to = epilogue_kind == EPILOGUE_LATER
                               ? (char *)(l->sums + (first % WAITING + i) * pitch + channel)
                               : out + i * out_step + channel * (integer ? 1 : 4);
                if (i >= count) break;
                if (epilogue_kind == EPILOGUE_LEVELS)
                    store_quantised(to, sums[i][0], sums[i][1], zero_point, is_signed);
                else
                    UNROLLED_FOR (int j = 0; j < 2; j++)
                        store_float(to + j * sizeof(vfloat), sums[i][j]);
            }
        }
        const ptrdiff_t waiting = first % WAITING + count;
        if (epilogue_kind == EPILOGUE_LATER && (waiting == WAITING || first + count == p.rows))
            apply_epilogue(epilogue, run->pointers, l->sums, pitch,
                           (struct patch){p.position + (first + count - waiting) * p.step, p.step,
                                          waiting, p.channel, p.channels});
    }
}
#undef EACH_OUTPUT

typedef void (*line_kernel)(const struct run *, const struct depthwise_line *);

#define DEFINE_LINE(kind, epilogue_kind)                                        \
    static void line_##kind##_##epilogue_kind(const struct run *run,            \
                                              const struct depthwise_line *l) { \
        depthwise_tiles(run, l, kind, epilogue_kind);                           \
    }
#define FOR_KIND(f, kind) f(kind, EPILOGUE_LATER) f(kind, EPILOGUE_FLOATS) f(kind, EPILOGUE_LEVELS)
// clang-format off
#define FOR_LINES(f)                                                              \
    FOR_KIND(f, ANY_TAPS) FOR_KIND(f, THREE_BY_1) FOR_KIND(f, THREE_BY_2) \
    FOR_KIND(f, MANY_BY_1) FOR_KIND(f, MANY_BY_2)
// clang-format on
#define NAME_LINE(kind, epilogue_kind) line_##kind##_##epilogue_kind,
FOR_LINES(DEFINE_LINE)

INLINE line_kernel line_kernel_for(const struct epilogue *epilogue, const struct convolution *conv,
                                   ptrdiff_t channels) {
    static const line_kernel kernels[] = {FOR_LINES(NAME_LINE)};
    const struct axis *across = &conv->axes[2];
    const int adjacent = across->taps <= MOST_ADJACENT && across->dilation == 1 &&
                         across->stride <= 2 &&
                         (!epilogue->integer || tap_count(conv) <= EXACT_TERMS);
    const int kind =
        !adjacent ? ANY_TAPS : (across->taps == 3 ? THREE_BY_1 : MANY_BY_1) + across->stride - 1;
    const int destination =
        present(&epilogue->z) || channels < PANEL ? TO_SUMS : destination_of(epilogue);
    const int epilogue_kind = destination == TO_FLOATS   ? EPILOGUE_FLOATS
                              : destination == TO_LEVELS ? EPILOGUE_LEVELS
                                                         : EPILOGUE_LATER;
    return kernels[3 * kind + epilogue_kind];
}
