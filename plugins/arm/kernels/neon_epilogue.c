// The common epilogues, 16 lanes at a time and to the bit.
//
// The lanes are 16 channels (NHWC), 16 pixels (NCHW) or 4 of each (NCHW44). Only their scales
// differ, so one loop serves all three. A vector of z is read before its place in out is written.
#include "neon_epilogue.h"

#include "shared.h"

// `count` vectors of 16 outputs, so many bytes apart in z and in out.
struct vectors {
    const int32_t *sums;
    const uint8_t *z;  // or NULL
    uint8_t *out;
    ptrdiff_t count, z_step, out_step;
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

INLINE void requantise(const struct call *call, const struct lanes *lanes, struct vectors v,
                       enum narrowing narrowing, bool has_bias, bool has_z) {
    const struct view *z = &call->job->epilogue.z;
    const struct lanes own = *lanes;
    const struct requantiser to = call->requantiser;
    const uint8_t z_flip = sign_flip(z->element);
    const int8x16_t z_zero_point = vdupq_n_s8(z->zero_point - z_flip);
    const float ratio = z->scale / call->job->epilogue.out.scale;

    const int32_t *sums = v.sums, *end = sums + v.count * BLOCK;
    do {
        const int32x4x4_t acc = TAKE(s32, 4, sums);
        float32x4_t t[4];
        UNROLLED_FOR (int q = 0; q < 4; q++) t[q] = vcvtq_f32_s32(acc.val[q]) * own.scale[q];
        if (has_bias)
            UNROLLED_FOR (int q = 0; q < 4; q++) t[q] += own.bias[q];
        if (has_z) add_residual(t, v.z, z_flip, z_zero_point, ratio), v.z += v.z_step;
        put_strided(&v.out, v.out_step, narrowed(t, 4, &to, narrowing), 4);
    } while (sums != end);
}

INLINE void requantise_any(const struct call *call, const struct lanes *lanes,
                           const struct vectors *v, bool has_bias) {
    if (v->z)
        WITH_NARROWING(call->requantiser, requantise(call, lanes, *v, narrowing, has_bias, true))
    else WITH_NARROWING(call->requantiser, requantise(call, lanes, *v, narrowing, has_bias, false))
}

static void epilogue_raw(const struct job *job, struct vectors v) {
    const int32x4_t lowest = vdupq_n_s32(job->epilogue.post_op_count ? 0 : INT32_MIN);
    for (; v.count--; v.out += v.out_step, v.sums += BLOCK)
        UNROLLED_FOR (int c = 0; c < BLOCK; c += 4)
            vst1q_s32((int32_t *)v.out + c, vmaxq_s32(vld1q_s32(v.sums + c), lowest));
}

static void flexible_epilogue(const struct job *job, const struct lanes *lanes, struct vectors v) {
    const struct view *z = &job->epilogue.z, out = job->epilogue.out;
    const struct lanes own = *lanes;
    const bool has_bias = present(&job->epilogue.bias), hardswish = job->hardswish;
    const uint8_t z_flip = sign_flip(z->element);
    const int8x16_t z_zero_point = vdupq_n_s8(z->zero_point - z_flip);
    const float ratio = z->scale / out.scale, inverse = 1 / out.scale;
    const float32x4_t lowest = splat(job->lowest), highest = splat(job->highest);

    for (; v.count--; v.out += v.out_step, v.sums += BLOCK) {
        float32x4_t t[4];
        UNROLLED_FOR (int q = 0; q < 4; q++)
            t[q] = to_float(load_int(v.sums + 4 * q)) * own.scale[q];
        if (has_bias)
            UNROLLED_FOR (int q = 0; q < 4; q++) t[q] += own.bias[q];
        if (v.z) add_residual(t, v.z, z_flip, z_zero_point, ratio), v.z += v.z_step;
        if (hardswish)
            UNROLLED_FOR (int q = 0; q < 4; q++)
                t[q] = eltwise(OP_HARDSWISH, t[q] * out.scale, 0, 0) * inverse;
        UNROLLED_FOR (int q = 0; q < 4; q++) t[q] = clamp(t[q], lowest, highest);
        if (out.element == F32) {
            UNROLLED_FOR (int q = 0; q < 4; q++) store_float((float *)v.out + 4 * q, t[q]);
        } else {
            UNROLLED_FOR (int q = 0; q < 4; q += 2)
                store_quantised((char *)v.out + 4 * q, t[q], t[q + 1], out.zero_point,
                                out.element == I8);
        }
    }
}

INLINE void epilogue_floats(const struct job *job, const struct lanes *lanes, struct vectors v,
                            bool has_z) {
    const float32x4_t lowest = splat(job->lowest), highest = splat(job->highest);
    const float *sums = (const float *)v.sums, *end = sums + v.count * BLOCK;
    float32x4_t bias[4];  // Adding -0 changes nothing, not even the sign of a zero.
    UNROLLED_FOR (int q = 0; q < 4; q++)
        bias[q] = present(&job->epilogue.bias) ? lanes->bias[q] : vdupq_n_f32(-0.0f);
    for (; sums != end; v.out += v.out_step, v.z += has_z * v.z_step) {
        const float32x4x4_t acc = TAKE(f32, 4, sums);
        float32x4_t t[4];
        UNROLLED_FOR (int q = 0; q < 4; q++) t[q] = acc.val[q] + bias[q];
        if (has_z)
            UNROLLED_FOR (int q = 0; q < 4; q++) t[q] += vld1q_f32((const float *)v.z + 4 * q);
        UNROLLED_FOR (int q = 0; q < 4; q++) t[q] = clamp(t[q], lowest, highest);
        UNROLLED_FOR (int q = 0; q < 4; q++) vst1q_f32((float *)v.out + 4 * q, t[q]);
    }
}

static void epilogue_vectors(const struct call *call, const struct lanes *lanes,
                             const struct vectors *v) {
    const struct job *job = call->job;
    const int element = job->epilogue.out.element;
    if (job->epilogue_kind == EPILOGUE_REQUANTISE) {
        if (call->requantiser.has_bias) requantise_any(call, lanes, v, true);
        else requantise_any(call, lanes, v, false);
    } else if (job->epilogue_kind == EPILOGUE_FLOAT) {
        if (v->z) epilogue_floats(job, lanes, *v, true);
        else epilogue_floats(job, lanes, *v, false);
    } else if (element == I32) {
        epilogue_raw(job, *v);
    } else {
        flexible_epilogue(job, lanes, *v);
    }
}

INLINE struct vectors vectors_at(const struct call *call, const int32_t *sums, ptrdiff_t element,
                                 ptrdiff_t count) {
    const struct view *z = &call->job->epilogue.z, *out = &call->job->epilogue.out;
    const uint8_t *first_z =
        present(z) ? (const uint8_t *)call->pointers[z->slot] + element * size_of(z->element)
                   : NULL;
    uint8_t *first_out = (uint8_t *)call->pointers[out->slot] + element * size_of(out->element);
    return (struct vectors){sums,
                            first_z,
                            first_out,
                            count,
                            BLOCK * size_of(z->element),
                            BLOCK * size_of(out->element)};
}

// A run's outputs, which adjoin in memory. What is left after the whole vectors goes by a copy.
INLINE void epilogue_adjoining(const struct call *call, const int32_t *sums, const struct run *run,
                               enum layout layout) {
    const struct job *job = call->job;
    const ptrdiff_t depth = layout == NCHW44 ? 4 : 1, count = run->pixels * depth;
    const ptrdiff_t plane = run->image * job->groups * job->out_channels + run->channel;
    const ptrdiff_t first = plane * out_pixels(job) + run->pixel * depth;
    struct lanes lanes;
    set_lanes(&lanes, call, run->channel, layout, 4);
    const struct vectors whole = vectors_at(call, sums, first, count / BLOCK);
    if (whole.count) epilogue_vectors(call, &lanes, &whole);

    const ptrdiff_t done = whole.count * BLOCK, left = count - done;
    if (!left) return;
    const struct vectors rest = vectors_at(call, sums + done, first + done, 1);
    uint8_t z[BLOCK] = {0};
    int32_t out[BLOCK];
    if (rest.z) memcpy(z, rest.z, left);
    epilogue_vectors(call, &lanes,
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

// Channels-last outputs at `rows` positions of out, `step` apart.
static void epilogue_rows(const struct call *call, const int32_t *sums, struct patch p) {
    const struct epilogue *epilogue = &call->job->epilogue;
    if (p.channels < BLOCK || call->job->epilogue_kind == EPILOGUE_GENERAL)
        return apply_epilogue(epilogue, call->pointers, sums, BLOCK, p);
    const struct view *z = &epilogue->z, *out = &epilogue->out;
    const struct vectors all = {
        sums,
        present(z) ? (uint8_t *)simple_address(z, call->pointers, p.position, p.channel) : NULL,
        (uint8_t *)simple_address(out, call->pointers, p.position, p.channel),
        p.rows,
        p.step * z->strides[0],
        p.step * out->strides[0]};
    struct lanes lanes;
    set_lanes(&lanes, call, p.channel, NHWC, 4);
    epilogue_vectors(call, &lanes, &all);
}

// A phase's outputs are evenly spaced in out only within a line.
static void epilogue_spread(const struct call *call, const int32_t *sums, struct patch all) {
    const struct job *job = call->job;
    const struct spread *s = job->spreads;
    ptrdiff_t line = all.position / job->width.out, column = all.position % job->width.out;
    for (ptrdiff_t done = 0; done < all.rows; line++, column = 0) {
        const ptrdiff_t plane = line / job->height.out, image = plane / job->depth.out;
        const ptrdiff_t z = s[0].first + plane % job->depth.out * s[0].step;
        const ptrdiff_t y = s[1].first + line % job->height.out * s[1].step;
        const ptrdiff_t x = s[2].first + column * s[2].step;
        const struct patch p = {((image * s[0].size + z) * s[1].size + y) * s[2].size + x,
                                s[2].step, MIN(all.rows - done, job->width.out - column),
                                all.channel, all.channels};
        epilogue_rows(call, sums + done * BLOCK, p);
        done += p.rows;
    }
}

void epilogue_channels(const struct call *call, const int32_t *sums, const struct run *run,
                       int channels) {
    const struct job *job = call->job;
    const struct patch patch = {run->image * out_pixels(job) + run->pixel, 1, run->pixels,
                                run->channel, channels};
    if (job->spreads) epilogue_spread(call, sums, patch);
    else if (job->layout == NHWC) epilogue_rows(call, sums, patch);
    else if (job->layout == NCHW && job->epilogue_kind == EPILOGUE_GENERAL)
        shared_epilogue(call, sums, BLOCK, run, channels);
    else epilogue_regrouped(call, sums, *run, channels);
}

const job_runner RUN_EPILOGUE = run_epilogue;
