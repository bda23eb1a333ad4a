// The common epilogues, 16 lanes at a time and to the bit.
//
// The lanes are 16 channels (NHWC), 16 pixels (NCHW) or 4 of each (NCHW44). Only their scales
// differ, so one loop serves all three. A vector of z is read before its place in out is written.
#include "neon_epilogue.h"

#include "shared.h"

struct lanes {
    float32x4_t scale[4];
    float32x4_t bias[4];  // a float bias over out's scale, where there is one
};

// `count` vectors of 16 outputs, `step` elements apart in both z and out.
struct vectors {
    const int32_t *sums;
    const uint8_t *z;  // or NULL
    uint8_t *out;
    ptrdiff_t count, step;
};

void starting_sums(const struct call *call, const struct header *header, ptrdiff_t channel,
                   int channels, int32_t start[BLOCK]) {
    const struct view *bias = &call->job->bias;
    memset(start, 0, BLOCK * sizeof *start);
    if (present(bias)) {
        const char *from =
            (const char *)call->pointers[bias->slot] + channel * bias->channel_stride;
        if (channels == BLOCK && bias->channel_stride == 4) memcpy(start, from, 4 * BLOCK);
        else
            for (int c = 0; c < channels; c++)
                memcpy(start + c, from + c * bias->channel_stride, 4);
    }
    const uint32_t zero_point = signed_zero_point(call->job);
    UNROLLED_FOR (int c = 0; c < BLOCK; c += 4) {
        const uint32x4_t sums = (uint32x4_t)vld1q_s32(header->weight_sums + c);
        vst1q_s32(start + c, (int32x4_t)((uint32x4_t)vld1q_s32(start + c) - sums * zero_point));
    }
}

// t += float(z - zz) * (sz / sy)
INLINE void add_residual(float32x4_t t[4], const uint8_t *z, uint8_t flip, int8x16_t zero_point,
                         float ratio) {
    const int8x16_t levels = (int8x16_t)(vld1q_u8(z) ^ flip);
    const int16x8_t centred[2] = {vsubl_s8(vget_low_s8(levels), vget_low_s8(zero_point)),
                                  vsubl_high_s8(levels, zero_point)};
    UNROLLED_FOR (int h = 0; h < 2; h++) {
        t[2 * h] += vcvtq_f32_s32(vmovl_s16(vget_low_s16(centred[h]))) * ratio;
        t[2 * h + 1] += vcvtq_f32_s32(vmovl_high_s16(centred[h])) * ratio;
    }
}

INLINE int16x8_t nearest_levels(const float32x4_t t[2]) {
    return vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(t[0])), vcvtnq_s32_f32(t[1]));
}

enum narrowing { TO_INT8, TO_UINT8, WITHIN_BOUNDS };

// Rounding is monotonic, so clamping the integers to rounded bounds is clamping t. Python has
// made sure that the scales are too small for t to overflow, and so it is never NaN.
INLINE void requantise(const struct job *job, const struct lanes *lanes, struct vectors v,
                       enum narrowing narrowing, bool has_z) {
    const struct view *z = &job->epilogue.z, *out = &job->epilogue.out;
    const struct lanes own = *lanes;
    const int16x8_t zero_point = vdupq_n_s16(out->zero_point);
    const int8x16_t zero_byte = vdupq_n_s8(out->zero_point);
    const int16x8_t lowest = vdupq_n_s16(vcvtns_s32_f32(job->lowest));
    const int16x8_t highest = vdupq_n_s16(vcvtns_s32_f32(job->highest));
    const uint8_t z_flip = sign_flip(z->element);
    const int8x16_t z_zero_point = vdupq_n_s8(z->zero_point - z_flip);
    const float ratio = z->scale / out->scale;

    const int32_t *sums = v.sums, *end = sums + v.count * BLOCK;
    do {
        const int32x4x4_t acc = TAKE(s32, 4, sums);
        float32x4_t t[4];
        UNROLLED_FOR (int q = 0; q < 4; q++) t[q] = vcvtq_f32_s32(acc.val[q]) * own.scale[q];
        if (has_z) add_residual(t, v.z, z_flip, z_zero_point, ratio), v.z += v.step;
        int16x8_t low = nearest_levels(t), high = nearest_levels(t + 2);
        if (narrowing == WITHIN_BOUNDS) {
            low = vminq_s16(vmaxq_s16(low, lowest), highest);
            high = vminq_s16(vmaxq_s16(high, lowest), highest);
            const int8x16_t bytes = vuzp1q_s8((int8x16_t)low, (int8x16_t)high);
            vst1q_s8((int8_t *)v.out, vaddq_s8(bytes, zero_byte));
        } else {
            low = vqaddq_s16(low, zero_point), high = vqaddq_s16(high, zero_point);
            if (narrowing == TO_UINT8) vst1q_u8(v.out, vqmovun_high_s16(vqmovun_s16(low), high));
            else vst1q_s8((int8_t *)v.out, vqmovn_high_s16(vqmovn_s16(low), high));
        }
        v.out += v.step;
    } while (sums != end);
}

static void epilogue_raw(const struct job *job, struct vectors v) {
    const int32x4_t lowest = vdupq_n_s32(job->epilogue.post_op_count ? 0 : INT32_MIN);
    for (int32_t *out = (int32_t *)v.out; v.count--; out += v.step, v.sums += BLOCK)
        UNROLLED_FOR (int c = 0; c < BLOCK; c += 4)
            vst1q_s32(out + c, vmaxq_s32(vld1q_s32(v.sums + c), lowest));
}

static void flexible_epilogue(const struct job *job, const struct lanes *lanes, struct vectors v) {
    const struct view *z = &job->epilogue.z, out = job->epilogue.out;
    const struct lanes own = *lanes;
    const bool has_bias = present(&job->epilogue.bias), hardswish = job->hardswish;
    const uint8_t z_flip = sign_flip(z->element);
    const int8x16_t z_zero_point = vdupq_n_s8(z->zero_point - z_flip);
    const float ratio = z->scale / out.scale, inverse = 1 / out.scale;
    const float32x4_t lowest = splat(job->lowest), highest = splat(job->highest);

    for (ptrdiff_t offset = 0; v.count--; offset += v.step, v.sums += BLOCK) {
        float32x4_t t[4];
        UNROLLED_FOR (int q = 0; q < 4; q++)
            t[q] = to_float(load_int(v.sums + 4 * q)) * own.scale[q];
        if (has_bias)
            UNROLLED_FOR (int q = 0; q < 4; q++) t[q] += own.bias[q];
        if (v.z) add_residual(t, v.z + offset, z_flip, z_zero_point, ratio);
        if (hardswish)
            UNROLLED_FOR (int q = 0; q < 4; q++)
                t[q] = eltwise(OP_HARDSWISH, t[q] * out.scale, 0, 0) * inverse;
        UNROLLED_FOR (int q = 0; q < 4; q++) t[q] = clamp(t[q], lowest, highest);
        if (out.element == F32) {
            UNROLLED_FOR (int q = 0; q < 4; q++) store_float((float *)v.out + offset + 4 * q, t[q]);
        } else {
            UNROLLED_FOR (int q = 0; q < 4; q += 2)
                store_quantised((char *)v.out + offset + 4 * q, t[q], t[q + 1], out.zero_point,
                                out.element == I8);
        }
    }
}

INLINE void epilogue_floats(const struct job *job, const struct lanes *lanes, struct vectors v,
                            bool has_z) {
    const float32x4_t lowest = splat(job->lowest), highest = splat(job->highest);
    const float *sums = (const float *)v.sums, *end = sums + v.count * BLOCK,
                *z = (const float *)v.z;
    float32x4_t bias[4];  // Adding -0 changes nothing, not even the sign of a zero.
    UNROLLED_FOR (int q = 0; q < 4; q++)
        bias[q] = present(&job->epilogue.bias) ? lanes->bias[q] : vdupq_n_f32(-0.0f);
    for (float *out = (float *)v.out; sums != end; out += v.step, z += has_z * v.step) {
        const float32x4x4_t acc = TAKE(f32, 4, sums);
        float32x4_t t[4];
        UNROLLED_FOR (int q = 0; q < 4; q++) t[q] = acc.val[q] + bias[q];
        if (has_z)
            UNROLLED_FOR (int q = 0; q < 4; q++) t[q] += vld1q_f32(z + 4 * q);
        UNROLLED_FOR (int q = 0; q < 4; q++) t[q] = clamp(t[q], lowest, highest);
        UNROLLED_FOR (int q = 0; q < 4; q++) vst1q_f32(out + 4 * q, t[q]);
    }
}

static void epilogue_vectors(const struct job *job, const struct lanes *lanes,
                             const struct vectors *v) {
    const int element = job->epilogue.out.element;
    if (job->epilogue_kind == EPILOGUE_SATURATE) {
        if (element == I8) requantise(job, lanes, *v, TO_INT8, false);
        else requantise(job, lanes, *v, TO_UINT8, false);
    } else if (job->epilogue_kind == EPILOGUE_CLAMP) {
        if (v->z) requantise(job, lanes, *v, WITHIN_BOUNDS, true);
        else requantise(job, lanes, *v, WITHIN_BOUNDS, false);
    } else if (job->epilogue_kind == EPILOGUE_FLOAT) {
        if (v->z) epilogue_floats(job, lanes, *v, true);
        else epilogue_floats(job, lanes, *v, false);
    } else if (element == I32) {
        epilogue_raw(job, *v);
    } else {
        flexible_epilogue(job, lanes, *v);
    }
}

// Four lanes from a channel's value on, or four times that value.
INLINE float32x4_t four_of(const float *values, bool repeated) {
    return repeated ? vld1q_dup_f32(values) : vld1q_f32(values);
}

INLINE void set_lanes(struct lanes *lanes, const struct call *call, ptrdiff_t channel,
                      enum layout layout) {
    const struct epilogue *epilogue = &call->job->epilogue;
    const int step = layout == NHWC ? 4 : 0;
    UNROLLED_FOR (int q = 0; q < 4; q++)
        lanes->scale[q] = four_of(epilogue->scales + channel + q * step, layout == NCHW);
    if (!present(&epilogue->bias)) return;
    const float *bias = (const float *)call->pointers[epilogue->bias.slot] + channel;
    UNROLLED_FOR (int q = 0; q < 4; q++)
        lanes->bias[q] = four_of(bias + q * step, layout == NCHW) / epilogue->out.scale;
}

INLINE struct vectors vectors_at(const struct call *call, const int32_t *sums, ptrdiff_t element,
                                 ptrdiff_t count, ptrdiff_t step) {
    const struct view *z = &call->job->epilogue.z, *out = &call->job->epilogue.out;
    const uint8_t *first_z =
        present(z) ? (const uint8_t *)call->pointers[z->slot] + element * size_of(z->element)
                   : NULL;
    uint8_t *first_out = (uint8_t *)call->pointers[out->slot] + element * size_of(out->element);
    return (struct vectors){sums, first_z, first_out, count, step};
}

// A run's outputs, which adjoin in memory. What is left after the whole vectors goes by a copy.
INLINE void epilogue_adjoining(const struct call *call, const int32_t *sums, const struct run *run,
                               enum layout layout) {
    const struct job *job = call->job;
    const ptrdiff_t depth = layout == NCHW44 ? 4 : 1, count = run->pixels * depth;
    const ptrdiff_t plane = run->image * job->groups * job->out_channels + run->channel;
    const ptrdiff_t first = plane * out_pixels(job) + run->pixel * depth;
    struct lanes lanes;
    set_lanes(&lanes, call, run->channel, layout);
    const struct vectors whole = vectors_at(call, sums, first, count / BLOCK, BLOCK);
    if (whole.count) epilogue_vectors(job, &lanes, &whole);

    const ptrdiff_t done = whole.count * BLOCK, left = count - done;
    if (!left) return;
    const struct vectors rest = vectors_at(call, sums + done, first + done, 1, BLOCK);
    uint8_t z[BLOCK] = {0};
    int32_t out[BLOCK];
    if (rest.z) memcpy(z, rest.z, left);
    epilogue_vectors(job, &lanes,
                     &(struct vectors){rest.sums, rest.z ? z : NULL, (uint8_t *)out, 1});
    memcpy(rest.out, out, left * size_of(job->epilogue.out.element));
}

static void shared_epilogue(const struct call *call, const int32_t *sums, ptrdiff_t pitch,
                            const struct run *run, int channels) {
    const struct job *job = call->job;
    const struct patch patch = {run->image * out_pixels(job) + run->pixel, 1, run->pixels,
                                run->channel, channels};
    uintptr_t pointers[job->slots];
    for (int slot = 0; slot < job->slots; slot++)
        pointers[slot] = call->pointers[slot] + run->channel / 4 * job->block_skips[slot];
    apply_epilogue(&job->epilogue, pointers, sums, pitch, patch);
}

void epilogue_plane(const struct call *call, const int32_t *sums, const struct run *run) {
    if (call->job->epilogue_kind == EPILOGUE_GENERAL) shared_epilogue(call, sums, 1, run, 1);
    else epilogue_adjoining(call, sums, run, NCHW);
}

void epilogue_quads(const struct call *call, const int32_t *sums, const struct run *run) {
    if (call->job->epilogue_kind == EPILOGUE_GENERAL) shared_epilogue(call, sums, 4, run, 4);
    else epilogue_adjoining(call, sums, run, NCHW44);
}

static void epilogue_regrouped(const struct call *call, const int32_t *sums, struct run run,
                               int channels) {
    int32_t transposed[BLOCK * MOST_COLUMNS];
    if (call->job->layout == NCHW) {
        transpose(transposed, 4 * MOST_COLUMNS, sums, 4 * BLOCK, run.pixels, channels);
        for (int c = 0; c < channels; c++, run.channel++)
            epilogue_plane(call, transposed + c * MOST_COLUMNS, &run);
        return;
    }
    for (int c = 0; c < channels; c += 4, run.channel += 4) {
        for (ptrdiff_t p = 0; p < run.pixels; p++)
            vst1q_s32(transposed + 4 * p, vld1q_s32(sums + p * BLOCK + c));
        epilogue_quads(call, transposed, &run);
    }
}

void epilogue_channels(const struct call *call, const int32_t *sums, const struct run *run,
                       int channels) {
    const struct job *job = call->job;
    const bool is_general = job->epilogue_kind == EPILOGUE_GENERAL;
    if (job->layout == NHWC && channels == BLOCK && !is_general) {
        const ptrdiff_t step = job->groups * job->out_channels;
        const ptrdiff_t first = (run->image * out_pixels(job) + run->pixel) * step + run->channel;
        const struct vectors all = vectors_at(call, sums, first, run->pixels, step);
        struct lanes lanes;
        set_lanes(&lanes, call, run->channel, NHWC);
        epilogue_vectors(job, &lanes, &all);
    } else if (job->layout == NHWC || (job->layout == NCHW && is_general)) {
        shared_epilogue(call, sums, BLOCK, run, channels);
    } else {
        epilogue_regrouped(call, sums, *run, channels);
    }
}

const job_runner RUN_EPILOGUE = run_epilogue;
