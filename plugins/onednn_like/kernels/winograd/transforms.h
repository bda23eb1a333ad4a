// Winograd's transforms of inputs, weights and sums, on vectors of channels.
//
// At stride 2, the even inputs meet the outer taps by F(2,2), and the odd ones the middle tap:
//     y0 = (d0 - d2) g0 + d2 (g0 + g2) + d1 g1
//     y1 =                d2 (g0 + g2) + d3 g1 + (d4 - d2) g2
// That is five products for six. In the order of their points, the inputs are d0 - d2, d2, d1, d3
// and d4 - d2, and the weights are g0, g0 + g2, g1 twice, and g2.
#pragma once

#include "isa.h"

// F(4) interpolates at 0, +-NEAR, +-FAR and infinity, which rounds better than the usual 1 and 2.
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
                      what == OF_SUMS && lane_type != FLOATS ? halfway[j][i] >> 2 : halfway[j][i]);
    }
}

// Calls a function, whose first arguments are a lane type and a form, with those as constants.
#define SPECIALISED(function, lane_type, form, ...)                                    \
    ((lane_type) != FLOATS ? ((form) == F2 ? function(WORDS, F2, __VA_ARGS__)          \
                                           : function(WORDS, F2_STRIDED, __VA_ARGS__)) \
     : (form) == F4        ? function(FLOATS, F4, __VA_ARGS__)                         \
     : (form) == F2        ? function(FLOATS, F2, __VA_ARGS__)                         \
                           : function(FLOATS, F2_STRIDED, __VA_ARGS__))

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
