// From sums to stored outputs, to the bit, as plugdnn.operators.arithmetic defines it.
//
// A kernel leaves a patch of sums in cache and calls apply_epilogue. A `simple` epilogue may
// instead take two vectors at a time in registers, with simple_channels and simple_epilogue.
// Each element of z is read just before that element of out is written, so they may be one array.
#pragma once

#include "epilogue_usual.h"

enum { EPILOGUE_TILE = 1024, EPILOGUE_WIDTH = 64 };

static_assert(EPILOGUE_WIDTH <= 64 && 2 * LANES <= 64, "epilogue.py pads the scales by 64 values");

// All that a simple epilogue needs for 2 * LANES channels, all of which must exist.
struct simple_channels {
    vfloat scale[2], lowest, highest, z_scale;
    vint bias[2], z_zero_point;
    int float_bias, z_element, zero_point, element;
};

INLINE struct simple_channels simple_channels(const struct epilogue *epilogue,
                                              const uintptr_t *pointers, ptrdiff_t channel) {
    struct simple_channels s = {
        .lowest = splat(epilogue->lowest),
        .highest = splat(epilogue->highest),
        .z_scale = splat(epilogue->z.scale / epilogue->out.scale),
        .z_zero_point = splat_int(epilogue->z.zero_point),
        .z_element = epilogue->z.element,
        .float_bias = present(&epilogue->bias) && epilogue->bias.element == F32,
        .zero_point = epilogue->out.zero_point,
        .element = epilogue->out.element};
    for (int half = 0; half < 2; half++, channel += LANES) {
        s.scale[half] = load_float(epilogue->scales + channel);
        if (present(&epilogue->bias))
            s.bias[half] = load_int((int32_t *)pointers[epilogue->bias.slot] + channel);
        if (s.float_bias && s.element != F32)
            s.bias[half] = (vint)((vfloat)s.bias[half] / epilogue->out.scale);
    }
    return s;
}

// The sums are float bits unless `integer`. `z` is NULL if there is none.
INLINE void simple_epilogue(const struct simple_channels *s, int integer, vint first, vint second,
                            const char *z, char *out) {
    vfloat t[2];
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++) {
        vint sums = half ? second : first;
        if (integer && !s->float_bias) sums = wrapping_add(sums, s->bias[half]);
        t[half] = (integer ? to_float(sums) : (vfloat)sums) * s->scale[half];
        if (s->float_bias) t[half] += (vfloat)s->bias[half];
        if (z && s->z_element == F32) {
            t[half] += load_float(z + half * sizeof(vfloat)) * s->z_scale;
        } else if (z) {
            vint levels =
                s->z_element == I8 ? load_i8(z + half * LANES) : load_u8(z + half * LANES);
            t[half] += to_float(levels - s->z_zero_point) * s->z_scale;
        }
        t[half] = clamp(t[half], s->lowest, s->highest);
    }
    if (s->element != F32) return store_quantised(out, t[0], t[1], s->zero_point, s->element == I8);
    store_float(out, t[0]);
    store_float(out + sizeof(vfloat), t[1]);
}

// The part of an operand that a patch covers. The patch must lie along the last position axis.
INLINE struct block block_of(const struct epilogue *epilogue, const struct view *view,
                             const uintptr_t *pointers, struct patch p) {
    char *data = (char *)pointers[view->slot] + p.channel * view->channel_stride;
    for (int axis = epilogue->rank - 1; axis > 0; p.position /= epilogue->sizes[axis--])
        data += p.position % epilogue->sizes[axis] * view->strides[axis];
    return (struct block){
        data + p.position * view->strides[0],       view->element,       p.rows, p.channels,
        p.step * view->strides[epilogue->rank - 1], view->channel_stride};
}

INLINE vfloat centred(vint stored, const struct view *view) {
    return is_float(view->element) ? (vfloat)stored : to_float(stored - view->zero_point);
}

INLINE int varies_by_position(const struct epilogue *epilogue, const struct view *view) {
    for (int axis = 0; axis < epilogue->rank; axis++)
        if (view->strides[axis]) return 1;
    return 0;
}

// Quantises whole pairs of vectors straight into contiguous rows.
INLINE void store_levels(struct block b, const vfloat *t, int zero_point) {
    const vfloat lowest = splat(lowest_of(b.element) - zero_point);
    const vfloat highest = splat(highest_of(b.element) - zero_point);
    for (; b.rows; b.rows--, b.data += b.row_stride)
        for (ptrdiff_t c = 0; c < b.columns; c += 2 * LANES, t += 2)
            store_quantised(b.data + c, clamp(t[0], lowest, highest), clamp(t[1], lowest, highest),
                            zero_point, b.element == I8);
}

// Finishes a patch of at most EPILOGUE_TILE values in `t`, which has rows of `width` vectors. The
// sums are in `t` already, or else in rows of `sums_pitch` values that are whole vectors.
OUTLINE void epilogue_tile(const struct epilogue *epilogue, const uintptr_t *pointers,
                           const int32_t *sums, ptrdiff_t sums_pitch, vfloat *t, int width,
                           struct patch p) {
    vint other[EPILOGUE_TILE / LANES], *whole = (vint *)t;
    const int count = p.rows * width, pitch = width * LANES;
    const struct view *bias = &epilogue->bias, *z = &epilogue->z, *out = &epilogue->out;
    const float sy = out->scale, inverse = 1 / sy;
#define EACH for (int i = 0; i < count; i++)
#define EACH_IN_COLUMN for (int i = v; i < count; i += width, from += sums_pitch)
#define LOAD_OTHER(view) load_block(other, pitch, block_of(epilogue, view, pointers, p))

    if (p.channels != pitch) EACH other[i] = (vint){0};
    const int integer_bias = present(bias) && !is_float(bias->element);
    const int float_bias = present(bias) && !integer_bias;
    const int full_bias = present(bias) && varies_by_position(epilogue, bias);
    if (present(bias)) {
        struct block b = block_of(epilogue, bias, pointers, p);
        b.rows = full_bias ? b.rows : 1;
        load_block(other, pitch, b);
    }
    for (int v = 0; v < width; v++) {
        const int32_t *from = sums + v * LANES;
        const vfloat scale = load_float(epilogue->scales + p.channel + v * LANES);
        // Adding -0 changes no float.
        const vfloat real = float_bias && !full_bias ? (vfloat)other[v] / sy : splat(-0.0f);
        const vint added = integer_bias && !full_bias ? other[v] : splat_int(0);
        if (!epilogue->integer) {
            EACH_IN_COLUMN t[i] = load_float(from) * scale + real;
        } else if (out->element != I32 && !(integer_bias && full_bias)) {
            EACH_IN_COLUMN t[i] = to_float(wrapping_add(load_int(from), added)) * scale + real;
        } else {
            EACH_IN_COLUMN {
                const vint sum = wrapping_add(load_int(from), full_bias ? other[i] : added);
                if (out->element != I32) t[i] = to_float(sum) * scale;
                else whole[i] = epilogue->post_op_count ? sum & (sum > 0) : sum;
            }
        }
    }
    if (out->element == I32) return store_block(block_of(epilogue, out, pointers, p), t, pitch);
    if (float_bias && full_bias) EACH t[i] += (vfloat)other[i] / sy;
    if (present(z)) {
        const float ratio = z->scale / sy;
        LOAD_OTHER(z);
        EACH t[i] += centred(other[i], z) * ratio;
    }
    for (int step = 0; step < epilogue->post_op_count; step++) {
        const struct post_op *op = &epilogue->post_ops[step];
        const int kind = op->kind;
        const float alpha = op->alpha, beta = op->beta, scale = op->operand.scale;
        if (kind == OP_CLIP) {
            EACH t[i] = between(t[i], alpha / sy, beta / sy);
        } else if (kind < OP_ADD) {
            apply_eltwise(op, sy, t, count);
        } else {
            LOAD_OTHER(&op->operand);
            EACH t[i] = binary(kind, t[i] * sy, centred(other[i], &op->operand) * scale) * inverse;
        }
    }
    const struct block to = block_of(epilogue, out, pointers, p);
    if (!is_float(to.element)) {
        if (to.column_stride == 1 && to.columns % (2 * LANES) == 0)
            return store_levels(to, t, out->zero_point);
        if (to.row_stride == 1 && to.columns % (2 * LANES) == 0 && suits_transpose_8bits(&to)) {
            const struct block rows = {(char *)other, to.element, to.rows, to.columns, pitch, 1};
            store_levels(rows, t, out->zero_point);
            return transpose_8bits(to.data, to.column_stride, rows.data, pitch, to.rows,
                                   to.columns);
        }
        const vint zero_point = splat_int(out->zero_point);
        EACH whole[i] = quantise(t[i], zero_point, to.element);
    }
    store_block(to, t, pitch);
#undef EACH_IN_COLUMN
#undef EACH
#undef LOAD_OTHER
}

// Any epilogue. The sums are `source`, an operand, or else lie at `sums` in rows of `pitch` values.
OUTLINE void general_epilogue(const struct epilogue *epilogue, const uintptr_t *pointers,
                              const struct view *source, const int32_t *sums, ptrdiff_t pitch,
                              struct patch all) {
    vfloat t[EPILOGUE_TILE / LANES];
    const ptrdiff_t line = epilogue->sizes[epilogue->rank - 1];
    for (ptrdiff_t c = 0; c < all.channels; c += EPILOGUE_WIDTH) {
        struct patch p = {.step = all.step,
                          .channel = all.channel + c,
                          .channels = MIN(EPILOGUE_WIDTH, all.channels - c)};
        const int width = ceil_div(p.channels, LANES);
        for (ptrdiff_t r = 0; r < all.rows; r += p.rows) {
            p.position = all.position + r * all.step;
            p.rows = MIN(all.rows - r, EPILOGUE_TILE / LANES / width);
            if (epilogue->rank > 1 && p.rows > 1)
                p.rows = MIN(p.rows, ceil_div(line - p.position % line, p.step));
            if (!source && p.channels % LANES == 0) {
                epilogue_tile(epilogue, pointers, sums + r * pitch + c, pitch, t, width, p);
                continue;
            }
            if (p.channels % LANES) memset(t, 0, p.rows * width * sizeof(vfloat));
            load_block(t, width * LANES,
                       source ? block_of(epilogue, source, pointers, p)
                              : (struct block){(char *)(sums + r * pitch + c), I32, p.rows,
                                               p.channels, 4 * pitch, 4});
            epilogue_tile(epilogue, pointers, (int32_t *)t, width * LANES, t, width, p);
        }
    }
}

INLINE void simple_epilogue_rows(const struct epilogue *epilogue, const uintptr_t *pointers,
                                 const int32_t *sums, ptrdiff_t pitch, struct patch p, int integer,
                                 int has_z) {
    const struct simple_channels s = simple_channels(epilogue, pointers, p.channel);
    const ptrdiff_t out_step = p.step * epilogue->out.strides[0],
                    z_step = p.step * epilogue->z.strides[0];
    char *out = simple_address(&epilogue->out, pointers, p.position, p.channel);
    const char *z = has_z ? simple_address(&epilogue->z, pointers, p.position, p.channel) : NULL;
    for (ptrdiff_t r = 0; r < p.rows; r++, sums += pitch)
        simple_epilogue(&s, integer, load_int(sums), load_int(sums + LANES),
                        has_z ? z + r * z_step : NULL, out + r * out_step);
}

// Finishes a patch whose sums, int32 or float, lie in rows of `pitch` values. They are only read.
OUTLINE void apply_epilogue(const struct epilogue *epilogue, const uintptr_t *pointers,
                            const void *patch_sums, ptrdiff_t pitch, struct patch p) {
    const int32_t *sums = patch_sums;
    // This has the least to set up, which matters for Winograd's short rows.
    for (; epilogue->simple && p.channels >= 2 * LANES; sums += 2 * LANES) {
        if (!epilogue->integer)
            simple_epilogue_rows(epilogue, pointers, sums, pitch, p, 0, present(&epilogue->z));
        else if (present(&epilogue->z))
            simple_epilogue_rows(epilogue, pointers, sums, pitch, p, 1, 1);
        else simple_epilogue_rows(epilogue, pointers, sums, pitch, p, 1, 0);
        p.channel += 2 * LANES;
        p.channels -= 2 * LANES;
    }
    if (!p.channels) return;
    const usual_function usual = usual_function_for(epilogue);
    while (epilogue->dense && p.channels >= (usual && HAS_MASKS ? 1 : LANES)) {
        struct patch part = p;
        part.channels = MIN(p.channels, 2 * LANES);
        if (usual) usual(epilogue, pointers, sums, pitch, &part);
        else dense_epilogue(epilogue, pointers, sums, pitch, part);
        sums += part.channels, p.channel += part.channels, p.channels -= part.channels;
    }
    if (p.channels) general_epilogue(epilogue, pointers, NULL, sums, pitch, p);
}
