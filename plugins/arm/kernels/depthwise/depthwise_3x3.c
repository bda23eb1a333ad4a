// Channels-last int8 depthwise convolution with a 3x3 filter, at any stride and dilation.
//
// It reads x where it lies, so unlike depthwise/depthwise.c it spends nothing on pixels that a
// stride or a dilation steps over, or on the padding round a small image.
//
// Stretch  Outputs of a row whose taps all meet x or the padding alike. Each tap has a pointer, a
//          padded one into a buffer of zx, and one offset walks through channels and then pixels.
// Needs    At least 16 channels, and weights without a zero point. The last unit of 16 channels
//          overlaps the one before it, and only its own are stored.
#include "neon_epilogue.h"

enum { TAPS = 9, MOST_UNITS = 16, MOST_SUMS = 512, PADDING_BYTES = 4096 };

// What a unit needs, in the order in which the kernels load it.
struct unit {
    int32_t start[BLOCK];
    int8_t weights[TAPS][BLOCK];  // For SDOT, the first 8 taps are two interleaved groups of 4.
    struct lanes lanes;
};

struct stretch {
    const uint8_t *taps[TAPS];
    const struct unit *units, *end;
    ptrdiff_t pixels, x_step;
    uint8_t *out;  // bytes, or sums as [units][pixels][16]
    ptrdiff_t unit_step, out_step;
    const struct requantiser *requantiser;  // NULL for sums
};

// Plain NEON adds two taps in int16, unless both have a weight of -128.
enum method { SDOT, SMLAL, SMULL };

// Products of the low or high 8 bytes. Around the intrinsics, GCC copies a low half out first.
INLINE int16x8_t multiply_half(int8x16_t a, int8x16_t b, bool high) {
    int16x8_t products;
    if (high) return vmull_high_s8(a, b);
    __asm__("smull %0.8h, %1.8b, %2.8b" : "=w"(products) : "w"(a), "w"(b));
    return products;
}

INLINE int16x8_t multiply_add_half(int16x8_t sums, int8x16_t a, int8x16_t b, bool high) {
    if (high) return vmlal_high_s8(sums, a, b);
    __asm__("smlal %0.8h, %1.8b, %2.8b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
}

INLINE void add_widened(int32x4_t acc[4], const int8x16_t *x, const int8x16_t *w, int taps) {
    UNROLLED_FOR (int h = 0; h < 2; h++) {
        int16x8_t products = multiply_half(x[0], w[0], h);
        if (taps == 2) products = multiply_add_half(products, x[1], w[1], h);
        acc[2 * h] = vaddw_s16(acc[2 * h], vget_low_s16(products));
        acc[2 * h + 1] = vaddw_high_s16(acc[2 * h + 1], products);
    }
}

INLINE void smlal_four(int32x4_t acc[4], const int8x16_t x[4], const int8x16_t w[4]) {
    UNROLLED_FOR (int t = 0; t < 4; t += 2) add_widened(acc, x + t, w + t, 2);
}

INLINE void smull_four(int32x4_t acc[4], const int8x16_t x[4], const int8x16_t w[4]) {
    UNROLLED_FOR (int t = 0; t < 4; t++) add_widened(acc, x + t, w + t, 1);
}

DOTPROD INLINE void sdot_four(int32x4_t acc[4], const int8x16_t x[4], const int8x16_t w[4]) {
    int8x16_t columns[4];
    interleave_bytes(columns, x);
    UNROLLED_FOR (int q = 0; q < 4; q++) acc[q] = vdotq_s32(acc[q], columns[q], w[q]);
}

typedef void (*four_taps)(int32x4_t acc[4], const int8x16_t x[4], const int8x16_t w[4]);

INLINE void convolve(struct stretch s, four_taps add_four, uint8_t flip, bool requantises,
                     bool has_bias, enum narrowing narrowing) {
    const struct requantiser own = requantises ? *s.requantiser : (struct requantiser){0};
    for (ptrdiff_t corner = 0; s.pixels--; corner += s.x_step, s.out += s.out_step) {
        const int8_t *next = (const int8_t *)s.units;
        uint8_t *out = s.out;
        ptrdiff_t offset = corner;
        do {
            OPAQUE(offset);
            int32x4_t acc[4];
            int8x16_t x[TAPS];
            UNROLLED_FOR (int q = 0; q < 4; q++) acc[q] = (int32x4_t)vld1q_s8(next + 16 * q);
            TOGETHER(acc[0], acc[1]);
            TOGETHER(acc[2], acc[3]);
            next += sizeof s.units->start;
            OPAQUE(next);
            UNROLLED_FOR (int t = 0; t < TAPS; t++)
                x[t] = (int8x16_t)(vld1q_u8(s.taps[t] + offset) ^ flip);
            UNROLLED_FOR (int t = 0; t < 8; t += 4) {
                const int8x16x4_t w = TAKE(s8, 4, next);
                add_four(acc, x + t, w.val);
            }
            const int8x16_t last = vld1q_s8(next);
            next += 16;
            OPAQUE(next);
            add_widened(acc, x + 8, &last, 1);
            if (requantises) {
                const int8x16x4_t scales = TAKE(s8, 4, next);
                float32x4_t t[4];
                UNROLLED_FOR (int q = 0; q < 4; q++)
                    t[q] = vcvtq_f32_s32(acc[q]) * (float32x4_t)scales.val[q];
                if (has_bias) {
                    const int8x16x4_t bias = TAKE(s8, 4, next);
                    UNROLLED_FOR (int q = 0; q < 4; q++) t[q] += (float32x4_t)bias.val[q];
                } else {
                    next += sizeof s.units->lanes.bias;
                }
                put_strided(&out, BLOCK, narrowed(t, 4, &own, narrowing), 4);
            } else {
                UNROLLED_FOR (int q = 0; q < 4; q++) vst1q_s32((int32_t *)out + 4 * q, acc[q]);
                next += sizeof s.units->lanes, out += s.unit_step;
            }
            offset += BLOCK;
        } while (next != (const int8_t *)s.end);
    }
}

#define KERNEL(name, add_four, flip)                                                  \
    static void name(const struct stretch *s) {                                       \
        const struct requantiser *r = s->requantiser;                                 \
        if (!r) convolve(*s, add_four, flip, false, false, TO_INT8);                  \
        else if (r->has_bias)                                                         \
            WITH_NARROWING(*r, convolve(*s, add_four, flip, true, true, narrowing))   \
        else WITH_NARROWING(*r, convolve(*s, add_four, flip, true, false, narrowing)) \
    }
// clang-format off
DOTPROD KERNEL(sdot_signed, sdot_four, 0)
DOTPROD KERNEL(sdot_unsigned, sdot_four, 0x80)
KERNEL(smlal_signed, smlal_four, 0)
KERNEL(smlal_unsigned, smlal_four, 0x80)
KERNEL(smull_signed, smull_four, 0)
KERNEL(smull_unsigned, smull_four, 0x80)

static void (*const KERNELS[][2])(const struct stretch *) = {
    [SDOT] = {sdot_signed, sdot_unsigned},
    [SMLAL] = {smlal_signed, smlal_unsigned},
    [SMULL] = {smull_signed, smull_unsigned},
};
// clang-format on

INLINE ptrdiff_t first_channel(const struct job *job, ptrdiff_t unit) {
    return MIN(unit * BLOCK, job->groups - BLOCK);
}

static void pack(const struct job *job, const uint8_t *w, ptrdiff_t unit, struct header *header,
                 void *to) {
    int8_t weights[TAPS][BLOCK];
    for (int c = 0; c < BLOCK; c++)
        for (int t = 0; t < TAPS; t++) {
            weights[t][c] =
                take_weight(job, w, first_channel(job, unit) + c, 0, t, header->weight_sums + c);
            header->overflows |= t % 2 && MAX(weights[t - 1][c], weights[t][c]) == INT8_MIN;
        }
    memcpy(to, weights, sizeof weights);
    if (job->arithmetic != ARM_DOTPROD) return;
    for (int t = 0; t < 8; t += 4) {
        const int8x16x4_t rows = vld1q_s8_x4(weights[t]);
        vst4q_s8((int8_t *)to + t * BLOCK, rows);
    }
}

// A task has a span of consecutive outputs of one image, and a chunk of units.
struct schedule {
    const struct call *call;
    ptrdiff_t span, spans, units, chunks;  // A last unit that overlaps is a chunk of its own.
    struct span inside[3];                 // the outputs of a row for which each tap reads x
};

// Points the taps of a stretch that starts at this output, and cuts it short where they change.
INLINE void aim(const struct schedule *s, struct stretch *stretch, const uint8_t *image,
                ptrdiff_t row, ptrdiff_t column, const uint8_t *padding) {
    const struct job *job = s->call->job;
    const struct axis *height = &job->height, *width = &job->width;
    const ptrdiff_t top = row * height->stride - height->before;
    const ptrdiff_t left = column * width->stride - width->before;
    ptrdiff_t end = MIN(column + stretch->pixels, width->out);
    bool is_padded = false;
    UNROLLED_FOR (int k = 0; k < 3; k++) {
        const struct span inside = s->inside[k];
        if (column < inside.end) end = MIN(end, column < inside.begin ? inside.begin : inside.end);
        UNROLLED_FOR (int j = 0; j < 3; j++) {
            const ptrdiff_t y = top + j * height->dilation, x = left + k * width->dilation;
            const bool reads_x = is_within(y, height->in) && is_within(x, width->in);
            stretch->taps[3 * j + k] =
                reads_x ? image + (y * width->in + x) * job->x_pitch : padding;
            is_padded |= !reads_x;
        }
    }
    stretch->pixels = end - column;
    if (is_padded) stretch->pixels = MIN(stretch->pixels, PADDING_BYTES / stretch->x_step + 1);
}

// Fills in `count` units, and gives the method that their weights allow.
static enum method load_units(const struct call *call, ptrdiff_t first, ptrdiff_t count,
                              struct unit *units) {
    const struct job *job = call->job;
    bool overflows = false;
    for (ptrdiff_t i = 0; i < count; i++) {
        const struct header *header = header_of(call, first + i);
        const ptrdiff_t channel = first_channel(job, first + i);
        starting_sums(call, header, channel, BLOCK, units[i].start);
        memcpy(units[i].weights, weights_of(header), sizeof units->weights);
        if (requantises_in_kernel(job)) set_lanes(&units[i].lanes, call, channel, NHWC, 4);
        overflows |= header->overflows;
    }
    return job->arithmetic == ARM_DOTPROD ? SDOT : overflows ? SMULL : SMLAL;
}

static void run_task(const void *context, ptrdiff_t task, int thread) {
    const struct schedule *s = context;
    const struct call *call = s->call;
    const struct job *job = call->job;
    const ptrdiff_t whole = job->groups / BLOCK, first = MIN(task % s->chunks * s->units, whole);
    const ptrdiff_t count = first < whole ? MIN(s->units, whole - first) : 1;
    const ptrdiff_t channel = first_channel(job, first), skip = first * BLOCK - channel;
    struct run run = {task / s->chunks / s->spans, task / s->chunks % s->spans * s->span, 0,
                      first * BLOCK};
    run.pixels = MIN(s->span, out_pixels(job) - run.pixel);

    struct unit units[MOST_UNITS];
    int32_t sums[(MOST_SUMS + 1) * BLOCK];  // The epilogue may load whole vectors after `skip`.
    uint8_t padding[PADDING_BYTES + MOST_UNITS * BLOCK];
    memset(padding, job->x_zero_point, sizeof padding);
    const enum method method = load_units(call, first, count, units);
    struct stretch stretch = {.units = units,
                              .end = units + count,
                              .x_step = MIN(job->width.stride, job->width.in) * job->x_pitch,
                              .out = (uint8_t *)sums,
                              .unit_step = s->span * BLOCK * sizeof *sums,
                              .out_step = BLOCK * sizeof *sums};
    if (requantises_in_kernel(job) && !skip) {
        const struct byte_rows bytes = byte_rows_of(call, &run, NULL);
        stretch.out = bytes.out, stretch.out_step = bytes.pitch;
        stretch.requantiser = bytes.requantiser;
    }

    const uint8_t *image =
        call->x + run.image * job->height.in * job->width.in * job->x_pitch + channel;
    for (ptrdiff_t pixel = run.pixel, end = pixel + run.pixels; pixel < end;) {
        stretch.pixels = end - pixel;
        aim(s, &stretch, image, pixel / job->width.out, pixel % job->width.out, padding);
        KERNELS[method][job->x_element == U8](&stretch);
        pixel += stretch.pixels, stretch.out += stretch.pixels * stretch.out_step;
    }
    if (stretch.requantiser) return;
    for (ptrdiff_t i = 0; i < count; i++, run.channel += BLOCK)
        epilogue_channels(call, sums + i * s->span * BLOCK + skip, &run, BLOCK - skip);
}

static void run(const struct call *call) {
    const struct job *job = call->job;
    const bool requantises = requantises_in_kernel(job);
    const ptrdiff_t whole = job->groups / BLOCK, pixels = out_pixels(job);
    struct schedule s = {call,
                         .units = even_part(whole, requantises ? MOST_UNITS : MOST_UNITS / 2, 1)};
    s.chunks = ceil_div(whole, s.units) + (job->groups % BLOCK > 0);
    const ptrdiff_t share = ceil_div(pixels, splits_for(job, job->images * s.chunks, pixels));
    s.span = even_part(pixels, MIN(share, requantises ? MOST_SUMS : MOST_SUMS / s.units), 1);
    s.spans = ceil_div(pixels, s.span);
    for (int k = 0; k < 3; k++) s.inside[k] = outputs_inside(&job->width, k);
    parallel_for(job->threads, job->images * s.spans * s.chunks, run_task, &s);
}

static ptrdiff_t units(const struct job *job) { return ceil_div(job->groups, BLOCK); }
static ptrdiff_t weight_bytes(const struct job *job) { return TAPS * BLOCK; }

const struct family *const DEPTHWISE_3X3 = &(struct family){units, weight_bytes, pack, NULL, run};
