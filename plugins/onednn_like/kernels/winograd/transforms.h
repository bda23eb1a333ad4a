// Winograd's transforms of inputs, weights and sums, on vectors of channels.
//
// At stride 2, the even inputs meet the outer taps by F(2,2), and the odd ones the middle tap:
//     y0 = (d0 - d2) g0 + d2 (g0 + g2) + d1 g1
//     y1 =                d2 (g0 + g2) + d3 g1 + (d4 - d2) g2
// That is five products for six. In the order of their points, the inputs are d0 - d2, d2, d1, d3
// and d4 - d2, and the weights are g0, g0 + g2, g1 twice, and g2.
//
// Integer F(4) interpolates at 0, 1, -1, -2, 1/2 and infinity. No three of those are equal modulo
// 2, so the sums come out 30 * 30 times too large, which has only two factors of 2. The odd part
// has an inverse modulo 2^32. Transformed inputs reach 100 * 255, and weights 225 * 128.
#pragma once

#include "isa.h"

// Float F(4) interpolates at 0, +-NEAR, +-FAR and infinity, which rounds better than the usual 1
// and 2.
#define NEAR 0.625f
#define FAR 1.5f
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)

INLINE int side_of(int form) { return form == F4 ? 4 : 2; }  // of a tile's outputs
INLINE int stride_of(int form) { return form == F2_STRIDED ? 2 : 1; }
INLINE int weights_along(int form) { return side_of(form) + 2; }  // once they are transformed
INLINE int weight_count(int form) { return weights_along(form) * weights_along(form); }

// Which of those weights a point meets.
INLINE int weight_at(int form, int down, int across) {
    if (form == F2_STRIDED) down -= down > 2, across -= across > 2;
    return down * weights_along(form) + across;
}

INLINE vint plus(int lane_type, vint a, vint b) {
    return lane_type == FLOATS ? add_sums(FLOATS, a, b) : (vint)((vwords)a + (vwords)b);
}
INLINE vint minus(int lane_type, vint a, vint b) {
    return lane_type == FLOATS ? (vint)((vfloat)a - (vfloat)b) : (vint)((vwords)a - (vwords)b);
}
INLINE vint scaled_add(float factor, vint a, vint b) {
    return (vint)multiply_add(splat(factor), (vfloat)a, (vfloat)b);
}
INLINE vint scaled(float factor, vint a) { return (vint)(factor * (vfloat)a); }

INLINE void transform_f4_words(vint *v) {
    const vwords d0 = (vwords)v[0], d1 = (vwords)v[1], d2 = (vwords)v[2], d3 = (vwords)v[3];
    const vwords odd = d3 - d1, even = (vwords)v[4] - d2;
    const vwords sum = even + odd, difference = even - odd;
    v[0] = (vint)(2 * (d0 - d2 + sum) + odd);
    v[1] = (vint)(2 * sum + 3 * (d3 + d2)), v[2] = (vint)(2 * difference + 3 * (d3 - d2));
    v[3] = (vint)(difference + even), v[4] = (vint)(sum + odd);
    v[5] = (vint)(2 * ((vwords)v[5] - d3 + difference) + even);
}

INLINE void transform_f4_word_weights(vint *v) {
    const vwords g0 = (vwords)v[0], g1 = (vwords)v[1], g2 = (vwords)v[2];
    v[0] = (vint)(15 * g0), v[1] = (vint)(5 * (g0 + g1 + g2)), v[2] = (vint)(5 * (g1 - g0 - g2));
    v[3] = (vint)(g0 - 2 * g1 + 4 * g2), v[4] = (vint)(-4 * g0 - 2 * g1 - g2);
    v[5] = (vint)(15 * g2);
}

INLINE void transform_f4_integer_sums(vint *v) {
    const vuint even = (vuint)v[1] + (vuint)v[2], odd = (vuint)v[1] - (vuint)v[2];
    const vuint two = (vuint)v[3], half = (vuint)v[4];  // at -2 and at 1/2
    v[0] = (vint)((vuint)v[0] + even + two + 8 * half);
    v[1] = (vint)(odd - 2 * two + 4 * half), v[2] = (vint)(even + 4 * two + 2 * half);
    v[3] = (vint)(odd - 8 * two + half + (vuint)v[5]);
}

// The true sums, from those that have been transformed both ways.
INLINE vint true_sums(int lane_type, int form, vint v) {
    const uint32_t inverse = 0x87654321;
    static_assert((uint32_t)(0x87654321u * 225) == 1, "of 15 * 15");
    if (lane_type == FLOATS) return v;
    return (form == F4 ? (vint)((vuint)v * inverse) : v) >> 2;
}

// The one-dimensional transforms, in place.
INLINE void transform_inputs(int lane_type, int form, vint *v) {
    const vint d0 = v[0], d1 = v[1], d2 = v[2], d3 = v[3];
    if (form == F2_STRIDED) {
        v[0] = minus(lane_type, d0, d2), v[1] = d2, v[2] = d1, v[4] = minus(lane_type, v[4], d2);
        return;
    }
    if (form == F2) {
        v[0] = minus(lane_type, d0, d2), v[1] = plus(lane_type, d1, d2);
        v[2] = minus(lane_type, d2, d1), v[3] = minus(lane_type, d3, d1);
        return;
    }
    if (lane_type != FLOATS) return transform_f4_words(v);
    const vint near_even = scaled_add(-FAR2, d2, v[4]), near_odd = scaled_add(-FAR2, d1, d3);
    const vint far_even = scaled_add(-NEAR2, d2, v[4]), far_odd = scaled_add(-NEAR2, d1, d3);
    v[0] = scaled_add(NEAR2 * FAR2, d0, scaled_add(-NEAR2, d2, near_even));
    v[5] = scaled_add(-NEAR2, near_odd, scaled_add(-FAR2, d3, v[5]));
    v[1] = scaled_add(NEAR, near_odd, near_even), v[2] = scaled_add(-NEAR, near_odd, near_even);
    v[3] = scaled_add(FAR, far_odd, far_even), v[4] = scaled_add(-FAR, far_odd, far_even);
}

INLINE void transform_weights(int lane_type, int form, vint *v) {
    const vint g0 = v[0], g1 = v[1], g2 = v[2];
    if (form == F2_STRIDED) {
        v[1] = plus(lane_type, g0, g2), v[2] = g1, v[3] = g2;
        UNROLLED_FOR (int i = 0; i < 4 && lane_type != FLOATS; i++)
            v[i] = plus(lane_type, v[i], v[i]);
        return;
    }
    if (form == F2) {
        const vint ends = plus(lane_type, g0, g2);
        v[1] = plus(lane_type, ends, g1), v[2] = minus(lane_type, ends, g1), v[3] = g2;
        if (lane_type == FLOATS) v[1] = scaled(0.5f, v[1]), v[2] = scaled(0.5f, v[2]);
        else v[0] = plus(lane_type, g0, g0), v[3] = plus(lane_type, g2, g2);
        return;
    }
    if (lane_type != FLOATS) return transform_f4_word_weights(v);
    const float near = 1 / (2 * NEAR2 * (NEAR2 - FAR2)), far = 1 / (2 * FAR2 * (FAR2 - NEAR2));
    const vint near_even = scaled_add(NEAR2, g2, g0), far_even = scaled_add(FAR2, g2, g0);
    v[0] = scaled(1 / (NEAR2 * FAR2), g0), v[5] = g2;
    v[1] = scaled(near, scaled_add(NEAR, g1, near_even));
    v[2] = scaled(near, scaled_add(-NEAR, g1, near_even));
    v[3] = scaled(far, scaled_add(FAR, g1, far_even));
    v[4] = scaled(far, scaled_add(-FAR, g1, far_even));
}

INLINE void transform_sums(int lane_type, int form, vint *v) {
    const vint near_even = add_sums(lane_type, v[1], v[2]);
    if (form == F2_STRIDED) {
        v[0] = add_sums(lane_type, v[0], near_even);
        v[1] = add_sums(lane_type, add_sums(lane_type, v[1], v[3]), v[4]);
        return;
    }
    const vint near_odd =
        lane_type == FLOATS ? minus(FLOATS, v[1], v[2]) : (vint)((vuint)v[1] - (vuint)v[2]);
    if (form == F2) {
        v[0] = add_sums(lane_type, v[0], near_even), v[1] = add_sums(lane_type, near_odd, v[3]);
        return;
    }
    if (lane_type != FLOATS) return transform_f4_integer_sums(v);
    const vint far_even = plus(FLOATS, v[3], v[4]), far_odd = minus(FLOATS, v[3], v[4]);
    v[0] = plus(FLOATS, plus(FLOATS, v[0], near_even), far_even);
    v[1] = scaled_add(FAR, far_odd, scaled(NEAR, near_odd));
    v[2] = scaled_add(FAR2, far_even, scaled(NEAR2, near_even));
    v[3] = scaled_add(FAR2 * FAR, far_odd, scaled_add(NEAR2 * NEAR, near_odd, v[5]));
}

// A square of vectors in memory. Strides are in bytes.
struct square {
    char *data;
    ptrdiff_t down, across;
};

enum transform { OF_INPUTS, OF_WEIGHTS, OF_SUMS };

INLINE void transform_line(int what, int lane_type, int form, vint *v) {
    if (what == OF_INPUTS) transform_inputs(lane_type, form, v);
    else if (what == OF_WEIGHTS) transform_weights(lane_type, form, v);
    else transform_sums(lane_type, form, v);
}

INLINE void transform_square(int lane_type, int form, int what, struct square to,
                             struct square from) {
    const int before = what == OF_WEIGHTS ? 3 : form;
    const int after = what == OF_WEIGHTS ? weights_along(form)
                      : what == OF_SUMS  ? side_of(form)
                                         : form;
    vint line[6], halfway[6][6];
    UNROLLED_FOR (int i = 0; i < before; i++, from.data += from.down) {
        UNROLLED_FOR (int j = 0; j < before; j++) line[j] = load_int(from.data + j * from.across);
        transform_line(what, lane_type, form, line);
        UNROLLED_FOR (int j = 0; j < after; j++) halfway[j][i] = line[j];
    }
    UNROLLED_FOR (int j = 0; j < after; j++, to.data += to.across) {
        transform_line(what, lane_type, form, halfway[j]);
        UNROLLED_FOR (int i = 0; i < after; i++)
            store_int(to.data + i * to.down,
                      what == OF_SUMS ? true_sums(lane_type, form, halfway[j][i]) : halfway[j][i]);
    }
}

// Calls a function, whose first arguments are a lane type and a form, with those as constants.
#define SPECIALISED(function, lane_type, form, ...)                       \
    ((lane_type) == FLOATS ? IN_FORM(function, FLOATS, form, __VA_ARGS__) \
                           : IN_FORM(function, WORDS, form, __VA_ARGS__))
#define IN_FORM(function, lane_type, form, ...)            \
    ((form) == F4   ? function(lane_type, F4, __VA_ARGS__) \
     : (form) == F2 ? function(lane_type, F2, __VA_ARGS__) \
                    : function(lane_type, F2_STRIDED, __VA_ARGS__))

// Transforms `tiles` x `vectors` squares. The squares of one tile are a vector apart.
INLINE void transform_squares(int what, int lane_type, int form, struct square to,
                              ptrdiff_t to_tile, struct square from, ptrdiff_t from_tile, int tiles,
                              int vectors) {
    for (int tile = 0; tile < tiles; tile++)
        for (int v = 0; v < vectors; v++) {
            struct square target = to, source = from;
            target.data += tile * to_tile + v * sizeof(vint);
            source.data += tile * from_tile + v * sizeof(vint);
            SPECIALISED(transform_square, lane_type, form, what, target, source);
        }
}
