// The dense epilogues that networks mostly have: a bias, a residual, at most one activation, a gain
// for each channel, and a clamp.
//
// Each activation has a loop of its own, with all its constants in registers. A group of vectors
// goes through each stage together, because one vector's chain of operations is too long for the
// CPU to overlap with the next one's.
#pragma once

#include "epilogue_dense.h"

enum { NO_ACTIVATION = OP_CLIP, USUAL_GROUP = LANES == 16 ? 8 : 4 };

#ifndef store_first_levels
#define store_first_levels memcpy
#endif

// For two vectors of channels, which may overlap, or for one, which may be partial.
struct usual_epilogue {
    vint start[2];
    vfloat scale[2], offset[2], gain[2];
    vfloat lowest, highest;
    float sy, inverse, z_ratio, alpha, beta;
    int integer, has_start, has_gain, clamps, z_element, z_zero_point, zero_point, is_signed;
    ptrdiff_t channels, across, pitch, z_step, z_across, out_step;
};

INLINE vint load_channels(const void *from, int element, int width, ptrdiff_t channels) {
    if (width == 2) return load_wide(from, element);
    const vint first = load_first(from, channels * size_of(element));
    return load_wide((const char *)&first, element);
}

#define EACH UNROLLED(8) for (int i = 0; i < rows * width; i++)
#define ROW (i / width)
#define HALF (i % width)

INLINE void store_usual(const struct usual_epilogue *u, int to_levels, int width, int rows,
                        const vfloat *t, char *out) {
    if (!to_levels) {
        EACH {
            char *const to = out + ROW * u->out_step + HALF * 4 * u->across;
            if (width == 2) store_float(to, t[i]);
            else store_first(to, (vint)t[i], 4 * u->channels);
        }
        return;
    }
    char levels[USUAL_GROUP][LANES];
    EACH if (i % 2 == 0) {
        const vfloat next = t[MIN(i + 1, rows * width - 1)];
        store_quantised(levels[i], t[i], next, u->zero_point, u->is_signed);
    }
    if (width == 1) {
        EACH store_first_levels(out + i * u->out_step, levels[i], u->channels);
    } else if (u->across == LANES) {
        EACH if (!HALF) memcpy(out + ROW * u->out_step, levels[i], 2 * LANES);
    } else {
        EACH memcpy(out + ROW * u->out_step + HALF * u->across, levels[i], LANES);
    }
}

INLINE void usual_group(const struct usual_epilogue *u, int kind, int to_levels, int width,
                        int rows, const int32_t *sums, const char *z, char *out) {
    vfloat t[USUAL_GROUP];
#define LOAD(from, element) load_channels(from, element, width, u->channels)
    EACH t[i] = (vfloat)LOAD(sums + ROW * u->pitch + HALF * u->across, I32);
    if (u->has_start) EACH t[i] = (vfloat)wrapping_add((vint)t[i], u->start[HALF]);
    if (u->integer) EACH t[i] = to_float((vint)t[i]);
    if (u->integer || to_levels) EACH t[i] *= u->scale[HALF];
    if (!u->has_start) EACH t[i] += u->offset[HALF];
#define Z(element) LOAD(z + ROW * u->z_step + HALF * u->z_across, element)
    if (!z) {
    } else if (u->z_element == F32) EACH t[i] += (vfloat)Z(F32) * u->z_ratio;
    else if (u->z_element == I8) EACH t[i] += to_float(Z(I8) - u->z_zero_point) * u->z_ratio;
    else EACH t[i] += to_float(Z(U8) - u->z_zero_point) * u->z_ratio;
#undef Z
#undef LOAD
    if (kind != NO_ACTIVATION) {
        const int is_scaled = to_levels && !is_coarse(kind);
        if (is_scaled) EACH t[i] *= u->sy;
        EACH t[i] = eltwise(kind, t[i], u->alpha, u->beta);
        if (is_scaled) EACH t[i] *= u->inverse;
    }
    if (u->has_gain)
        EACH t[i] = to_levels ? t[i] * u->sy * u->gain[HALF] * u->inverse : t[i] * u->gain[HALF];
    if (to_levels || u->clamps) EACH t[i] = clamp(t[i], u->lowest, u->highest);
    store_usual(u, to_levels, width, rows, t, out);
}
#undef EACH
#undef ROW
#undef HALF

// The last of a dense epilogue's post-ops, if that multiplies by a float for each channel.
INLINE const struct view *gain_of(const struct epilogue *epilogue) {
    if (!epilogue->dense_op_count) return NULL;
    const struct post_op *last = epilogue->post_ops + epilogue->dense_op_count - 1;
    const struct view *view = &last->operand;
    const int is_gain = last->kind == OP_MUL && view->element == F32 && view->scale == 1 &&
                        view->channel_stride && !view->strides[0];
    return is_gain ? view : NULL;
}

INLINE void usual_rows(int kind, int to_levels, int width, const struct epilogue *epilogue,
                       const uintptr_t *pointers, const int32_t *sums, ptrdiff_t pitch,
                       struct patch p) {
    const struct view *const bias = &epilogue->bias, *const gain = gain_of(epilogue);
    const float sy = epilogue->out.scale;
    const ptrdiff_t across = width == 2 ? p.channels - LANES : 0;
    struct usual_epilogue u = {.lowest = splat(epilogue->lowest),
                               .highest = splat(epilogue->highest),
                               .sy = sy,
                               .inverse = 1 / sy,
                               .z_ratio = epilogue->z.scale / sy,
                               .integer = epilogue->integer,
                               .has_start = present(bias) && bias->element == I32,
                               .has_gain = gain != NULL,
                               .clamps = epilogue->post_op_count > epilogue->dense_op_count,
                               .z_element = epilogue->z.element,
                               .z_zero_point = epilogue->z.zero_point,
                               .zero_point = epilogue->out.zero_point,
                               .is_signed = epilogue->out.element == I8,
                               .channels = p.channels,
                               .across = across,
                               .pitch = pitch,
                               .z_step = p.step * epilogue->z.strides[0],
                               .z_across = across * epilogue->z.channel_stride,
                               .out_step = p.step * epilogue->out.strides[0]};
    if (kind != NO_ACTIVATION)
        u.alpha = epilogue->post_ops->alpha, u.beta = epilogue->post_ops->beta;
#pragma GCC unroll 2
    for (int j = 0; j < width; j++) {
        const ptrdiff_t channel = p.channel + j * across;
#define OF(view) load_channels(simple_address(view, pointers, 0, channel), I32, width, p.channels)
        u.scale[j] = load_float(epilogue->scales + channel);
        u.start[j] = present(bias) ? OF(bias) : (vint)splat(-0.0f);  // Adding -0 changes no float.
        u.offset[j] = to_levels ? (vfloat)u.start[j] / sy : (vfloat)u.start[j];
        if (gain) u.gain[j] = (vfloat)OF(gain);
#undef OF
    }
    char *out = simple_address(&epilogue->out, pointers, p.position, p.channel);
    const char *z = NULL;
    if (present(&epilogue->z)) z = simple_address(&epilogue->z, pointers, p.position, p.channel);
#define GROUPS_OF(count)                                              \
    for (; p.rows >= count; p.rows -= count) {                        \
        usual_group(&u, kind, to_levels, width, count, sums, z, out); \
        sums += count * pitch, out += count * u.out_step;             \
        if (z) z += count * u.z_step;                                 \
    }
    GROUPS_OF(USUAL_GROUP / width)
    GROUPS_OF(1)
#undef GROUPS_OF
}

// Takes up to 2 * LANES channels, and at least LANES unless HAS_MASKS.
typedef void (*usual_function)(const struct epilogue *, const uintptr_t *pointers,
                               const int32_t *sums, ptrdiff_t pitch, const struct patch *);

// clang-format off
#define FOR_USUAL(f)                                                                        \
    f(NO_ACTIVATION, 0) f(OP_HARDSWISH, 0) f(OP_FLOAT_SILU, 0) f(OP_FLOAT_GELU, 0)          \
    f(OP_FLOAT_GELU_TANH, 0)                                                                \
    f(NO_ACTIVATION, 1) f(OP_HARDSWISH, 1) f(OP_COARSE_SILU, 1) f(OP_COARSE_GELU, 1)        \
    f(OP_COARSE_GELU_TANH, 1) f(OP_MEDIUM_GELU, 1)
// clang-format on
#define DEFINE_USUAL(kind, to_levels)                                                      \
    static void usual_##kind##_##to_levels(const struct epilogue *epilogue,                \
                                           const uintptr_t *pointers, const int32_t *sums, \
                                           ptrdiff_t pitch, const struct patch *p) {       \
        if (HAS_MASKS && p->channels <= LANES)                                             \
            usual_rows(kind, to_levels, 1, epilogue, pointers, sums, pitch, *p);           \
        else usual_rows(kind, to_levels, 2, epilogue, pointers, sums, pitch, *p);          \
    }
FOR_USUAL(DEFINE_USUAL)
#undef DEFINE_USUAL

// NULL if the epilogue is not one of these.
INLINE usual_function usual_function_for(const struct epilogue *epilogue) {
#define NAME_USUAL(kind, to_levels) [to_levels][kind] = usual_##kind##_##to_levels,
    static const usual_function functions[2][OP_ADD] = {FOR_USUAL(NAME_USUAL)};
#undef NAME_USUAL
    const int to_levels = epilogue->out.element != F32;
    if (!epilogue->dense) return NULL;
    const int count = epilogue->dense_op_count - (gain_of(epilogue) != NULL);
    if (!count) return functions[to_levels][NO_ACTIVATION];
    const int kind = epilogue->post_ops->kind;
    return count == 1 && kind != OP_CLIP && kind < OP_ADD ? functions[to_levels][kind] : NULL;
}
#undef FOR_USUAL
