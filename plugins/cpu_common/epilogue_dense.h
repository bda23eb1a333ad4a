// A dense epilogue, in one pass from the sums to out, and what the other kinds share with it.
//
// Four vectors go through the post-ops together, so that choosing each one costs little, and the
// stores' cache misses overlap the arithmetic.
#pragma once

#include "activations.h"
#include "block.h"

// Outputs at `rows` positions, `step` apart, and `channels` consecutive channels.
struct patch {
    ptrdiff_t position, step, rows;
    ptrdiff_t channel, channels;
};

INLINE int present(const struct view *view) { return view->slot >= 0; }

// Where a row starts, under a dense epilogue.
INLINE char *simple_address(const struct view *view, const uintptr_t *pointers, ptrdiff_t position,
                            ptrdiff_t channel) {
    return (char *)pointers[view->slot] + position * view->strides[0] +
           channel * view->channel_stride;
}

// Each of the usual activations has a loop of its own, with no choice left inside it.
OUTLINE void apply_eltwise(const struct post_op *op, float sy, vfloat *t, int count) {
    const float alpha = op->alpha, beta = op->beta, inverse = 1 / sy;
#define APPLY(kind)                                           \
    for (int i = 0; i < count; i++)                           \
    t[i] = is_coarse(kind) ? eltwise(kind, t[i], alpha, beta) \
                           : eltwise(kind, t[i] * sy, alpha, beta) * inverse
    // clang-format off
#define CASE(kind) case kind: APPLY(kind); break;
    switch (op->kind) {
        CASE(OP_LEAKY_RELU) CASE(OP_HARDSWISH) CASE(OP_SIGMOID) CASE(OP_TANH)
        CASE(OP_COARSE_GELU) CASE(OP_COARSE_GELU_TANH) CASE(OP_COARSE_SILU)
        CASE(OP_MEDIUM_GELU) CASE(OP_MEDIUM_GELU_TANH)
        CASE(OP_FLOAT_SIGMOID) CASE(OP_FLOAT_SILU) CASE(OP_FLOAT_GELU) CASE(OP_FLOAT_GELU_TANH)
    default: APPLY(op->kind);
    }
// clang-format on
#undef CASE
#undef APPLY
}

#define EACH_OF_FOUR UNROLLED(4) for (int i = 0; i < 4; i++)

// Two rows of two vectors of a dense epilogue's operand. The rows may be the same, and the vectors
// may overlap.
struct corners {
    ptrdiff_t position, down, channel, across;
};

INLINE char *corner_at(const struct view *view, const uintptr_t *pointers, struct corners c,
                       int i) {
    return simple_address(view, pointers, c.position, c.channel) +
           i / 2 * c.down * view->strides[0] + i % 2 * c.across * view->channel_stride;
}

INLINE void load_corners(vfloat v[4], const struct view *view, const uintptr_t *pointers,
                         struct corners c, float scale) {
#define AT corner_at(view, pointers, c, i)
    if (view->element == I8) EACH_OF_FOUR v[i] = to_float(load_i8(AT) - view->zero_point);
    else if (view->element == U8) EACH_OF_FOUR v[i] = to_float(load_u8(AT) - view->zero_point);
    else if (view->channel_stride) EACH_OF_FOUR v[i] = load_float(AT);
    else EACH_OF_FOUR v[i] = (vfloat)splat_int(load_one(AT, I32));
#undef AT
    if (view->element != F32 || scale != 1) EACH_OF_FOUR v[i] *= scale;
}

// The usual post-ops stay in registers. Float outputs have a scale of 1, and skip it.
INLINE void apply_to_corners(vfloat t[4], const struct post_op *op, const uintptr_t *pointers,
                             struct corners c, int is_scaled, float sy, float inverse) {
    vfloat other[4];
#define APPLY(real)                              \
    if (is_scaled) EACH_OF_FOUR t[i] *= sy;      \
    EACH_OF_FOUR t[i] = real;                    \
    if (is_scaled) EACH_OF_FOUR t[i] *= inverse; \
    break
#define UNSCALED(kind) \
    case kind: EACH_OF_FOUR t[i] = eltwise(kind, t[i], op->alpha, op->beta); break
#define UNARY(kind) \
    case kind: APPLY(eltwise(kind, t[i], op->alpha, op->beta))
#define BINARY(kind)                                                   \
    load_corners(other, &op->operand, pointers, c, op->operand.scale); \
    APPLY(binary(kind, t[i], other[i]))
    switch (op->kind) {
        UNSCALED(OP_COARSE_GELU);
        UNSCALED(OP_COARSE_GELU_TANH);
        UNSCALED(OP_COARSE_SILU);
        UNSCALED(OP_FLOAT_SILU);
        UNSCALED(OP_FLOAT_GELU);
        UNSCALED(OP_FLOAT_GELU_TANH);
        UNARY(OP_HARDSWISH);
        UNARY(OP_LEAKY_RELU);
    case OP_CLIP: EACH_OF_FOUR t[i] = between(t[i], op->alpha / sy, op->beta / sy); break;
    case OP_ADD: BINARY(OP_ADD);
    case OP_SUB: BINARY(OP_SUB);
    case OP_MUL: BINARY(OP_MUL);
    default:
        if (op->kind > OP_ADD) {
            BINARY(op->kind);
        }
        vfloat in_memory[4];
        EACH_OF_FOUR in_memory[i] = t[i];
        apply_eltwise(op, sy, in_memory, 4);
        EACH_OF_FOUR t[i] = in_memory[i];
    }
#undef BINARY
#undef UNARY
#undef UNSCALED
#undef APPLY
}

// A patch of LANES to 2 * LANES channels.
INLINE void dense_rows(int to_levels, const struct epilogue *epilogue, const uintptr_t *pointers,
                       const int32_t *sums, ptrdiff_t pitch, struct patch p) {
    const struct view *const bias = &epilogue->bias, *const z = &epilogue->z;
    const float sy = epilogue->out.scale, inverse = 1 / sy, z_ratio = z->scale / sy;
    const int integer = epilogue->integer, is_signed = epilogue->out.element == I8;
    const int float_bias = present(bias) && bias->element == F32;
    const int clamps = to_levels || epilogue->post_op_count > epilogue->dense_op_count;
    const struct post_op *const ops = epilogue->post_ops, *end = ops + epilogue->dense_op_count;
    const ptrdiff_t across = p.channels - LANES, out_step = p.step * epilogue->out.strides[0];
    char *out = simple_address(&epilogue->out, pointers, p.position, p.channel);
    vfloat scales[2];
    vint biases[2] = {0};
    for (int j = 0; j < 2; j++) {
        scales[j] = load_float(epilogue->scales + p.channel + j * across);
        if (present(bias))
            biases[j] = load_int((int32_t *)pointers[bias->slot] + p.channel + j * across);
        if (float_bias && to_levels) biases[j] = (vint)((vfloat)biases[j] / sy);
    }
    for (; p.rows > 0;
         p.rows -= 2, p.position += 2 * p.step, sums += 2 * pitch, out += 2 * out_step) {
        const int has_two = p.rows > 1;
        const struct corners c = {p.position, has_two ? p.step : 0, p.channel, across};
        char *const lines[2] = {out, has_two ? out + out_step : out};
        vfloat t[4], other[4];
        EACH_OF_FOUR t[i] = load_float(sums + (i / 2 && has_two ? pitch : 0) + i % 2 * across);
        if (integer && !float_bias)
            EACH_OF_FOUR t[i] = (vfloat)wrapping_add((vint)t[i], biases[i % 2]);
        if (integer) EACH_OF_FOUR t[i] = to_float((vint)t[i]);
        if (integer || to_levels) EACH_OF_FOUR t[i] *= scales[i % 2];
        if (float_bias) EACH_OF_FOUR t[i] += (vfloat)biases[i % 2];
        if (present(z)) {
            load_corners(other, z, pointers, c, z_ratio);
            EACH_OF_FOUR t[i] += other[i];
        }
        for (const struct post_op *op = ops; op < end; op++)
            apply_to_corners(t, op, pointers, c, to_levels, sy, inverse);
        if (clamps) EACH_OF_FOUR t[i] = between(t[i], epilogue->lowest, epilogue->highest);
        if (!to_levels) {
            EACH_OF_FOUR store_float(lines[i / 2] + i % 2 * 4 * across, t[i]);
            continue;
        }
#pragma GCC unroll 2
        for (int i = 0; i < 2; i++) {
            char levels[2 * LANES];
            store_quantised(levels, t[2 * i], t[2 * i + 1], epilogue->out.zero_point, is_signed);
            if (across == LANES) {
                memcpy(lines[i], levels, 2 * LANES);
                continue;
            }
            memcpy(lines[i], levels, LANES);
            memcpy(lines[i] + across, levels + LANES, LANES);
        }
    }
}
#undef EACH_OF_FOUR

OUTLINE void dense_epilogue(const struct epilogue *epilogue, const uintptr_t *pointers,
                            const int32_t *sums, ptrdiff_t pitch, struct patch p) {
    if (epilogue->out.element == F32) dense_rows(0, epilogue, pointers, sums, pitch, p);
    else dense_rows(1, epilogue, pointers, sums, pitch, p);
}
