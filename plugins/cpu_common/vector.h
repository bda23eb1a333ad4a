// Vectors of LANES 32-bit values, in the vector extensions of GCC and Clang.
//
// LANES is 4 unless the includer defines it. An includer may also bring its own version of any
// function under an #ifndef below, and define the macro of that name. Compile with
// -ffp-contract=off: the epilogue's results are defined with each operation rounded by itself.
#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

#ifndef LANES
#define LANES 4
#endif

#define VECTOR_OF(type) type __attribute__((vector_size(LANES * sizeof(type))))
typedef VECTOR_OF(float) vfloat;
typedef VECTOR_OF(int32_t) vint;
typedef VECTOR_OF(uint32_t) vuint;

#define EACH_LANE(i) for (int i = 0; i < LANES; i++)
#define CONVERT __builtin_convertvector

// Lane i of the result is lane order[i] of `first` followed by `second`. Keep `order` constant.
#ifdef __clang__
#define SHUFFLE(first, second, order)                                               \
    ({                                                                              \
        const __auto_type low_ = first;                                             \
        const __auto_type high_ = second;                                           \
        const __auto_type order_ = order;                                           \
        enum { COUNT_ = sizeof low_ / sizeof low_[0] };                             \
        __typeof__(low_ + high_) lanes_;                                            \
        _Pragma("unroll") for (int i_ = 0; i_ < COUNT_; i_++) {                     \
            lanes_[i_] = (order_[i_] < COUNT_ ? low_ : high_)[order_[i_] % COUNT_]; \
        }                                                                           \
        lanes_;                                                                     \
    })
#else
#define SHUFFLE __builtin_shuffle
#endif

INLINE vfloat splat(float value) { return value - (vfloat){0}; }
INLINE vint splat_int(int32_t value) { return value + (vint){0}; }
INLINE vfloat to_float(vint v) { return CONVERT(v, vfloat); }
INLINE vint wrapping_add(vint a, vint b) { return (vint)((vuint)a + (vuint)b); }
INLINE vint choose_int(vint mask, vint yes, vint no) { return (mask & yes) | (~mask & no); }
INLINE vfloat choose(vint mask, vfloat yes, vfloat no) {
    return (vfloat)choose_int(mask, (vint)yes, (vint)no);
}
INLINE vfloat magnitude(vfloat v) { return (vfloat)((vint)v & INT32_MAX); }
INLINE vfloat with_sign_of(vfloat sign, vfloat positive) {
    return (vfloat)((vint)positive | ((vint)sign & INT32_MIN));
}

INLINE vint load_int(const void *from) {
    vint v;
    memcpy(&v, from, sizeof v);
    return v;
}
INLINE vfloat load_float(const void *from) { return (vfloat)load_int(from); }
INLINE void store_int(void *to, vint v) { memcpy(to, &v, sizeof v); }
INLINE void store_float(void *to, vfloat v) { memcpy(to, &v, sizeof v); }

// The first bytes of a vector. Only with HAS_MASKS are they as quick as a whole one.
#ifndef HAS_MASKS
#define HAS_MASKS 0
#endif
#ifndef load_first
INLINE vint load_first(const void *from, ptrdiff_t bytes) {
    vint v = {0};
    memcpy(&v, from, bytes);
    return v;
}
INLINE void store_first(void *to, vint v, ptrdiff_t bytes) { memcpy(to, &v, bytes); }
#endif

// NaN in `v` survives.
#ifndef clamp
INLINE vfloat clamp(vfloat v, vfloat lowest, vfloat highest) {
    v = choose(v < lowest, lowest, v);
    return choose(v > highest, highest, v);
}
#endif

// Ties go to even. Adding 2^23 pushes the fraction out of a float.
INLINE vfloat round_even(vfloat v) {
    vfloat size = magnitude(v);
    return choose(size < 0x1p23f, with_sign_of(v, (size + 0x1p23f) - 0x1p23f), v);
}

// The nearest integers, ties to even, for magnitudes below 2^22.
#ifndef nearest_int
INLINE vint nearest_int(vfloat v) { return (vint)((vuint)(v + 0x1.8p23f) - 0x4B400000); }
#endif

// These widen or narrow LANES elements. Narrowing takes values that are in range.
#define DEFINE_LOAD(name, type)               \
    INLINE vint name(const void *from) {      \
        VECTOR_OF(type) narrow;               \
        memcpy(&narrow, from, sizeof narrow); \
        return CONVERT(narrow, vint);         \
    }
#define DEFINE_STORE(name, type)                              \
    INLINE void name(void *to, vint v) {                      \
        VECTOR_OF(type) narrow = CONVERT(v, VECTOR_OF(type)); \
        memcpy(to, &narrow, sizeof narrow);                   \
    }
#ifndef load_i8
DEFINE_LOAD(load_i8, int8_t)
#endif
#ifndef load_u8
DEFINE_LOAD(load_u8, uint8_t)
#endif
#ifndef load_u16
DEFINE_LOAD(load_u16, uint16_t)
#endif
#ifndef store_8
DEFINE_STORE(store_8, uint8_t)
#endif
#ifndef store_16
DEFINE_STORE(store_16, uint16_t)
#endif

// Two vectors as 2 * LANES bytes: round(t) + zero_point, for t within the range, or NaN.
#ifndef store_quantised
INLINE void store_quantised(char *to, vfloat first, vfloat second, int zero_point, int is_signed) {
    vint lowest = splat_int(is_signed ? INT8_MIN : 0), zero = splat_int(zero_point);
    for (int half = 0; half < 2; half++) {
        vfloat t = half ? second : first;
        store_8(to + half * LANES, choose_int(t == t, wrapping_add(nearest_int(t), zero), lowest));
    }
}
#endif

#ifndef load_f16
INLINE vfloat load_f16(const void *from) {
    vuint half = (vuint)load_u16(from), shifted = (half & 0x7FFF) << 13;
    // Multiplying corrects the exponent's bias, and normalises subnormals.
    vfloat finite = (vfloat)shifted * 0x1p112f;
    vfloat size = choose(shifted >= 0x7C00 << 13, (vfloat)(shifted | 0x7F800000), finite);
    return with_sign_of((vfloat)(half << 16), size);
}
#endif

#ifndef store_f16
INLINE void store_f16(void *to, vfloat v) {
    vfloat size = magnitude(v);
    vuint bits = (vuint)size;
    vuint normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    // Beside 0.5, a float's last place is a subnormal half's.
    vuint subnormal = (vuint)(size + 0.5f) - (vuint)splat(0.5f);
    vint half = choose_int(size < 0x1p-14f, (vint)subnormal, (vint)normal);
    half = choose_int(size >= 65520.0f, splat_int(0x7C00), half);
    half = choose_int(v != v, splat_int(0x7E00), half);
    store_16(to, half | (vint)((vuint)v >> 16 & 0x8000));
}
#endif

INLINE vfloat load_bf16(const void *from) { return (vfloat)((vuint)load_u16(from) << 16); }

INLINE void store_bf16(void *to, vfloat v) {
    vuint bits = (vuint)v, rounded = bits + 0x7FFF + (bits >> 16 & 1);
    store_16(to, choose_int(v != v, (vint)(bits >> 16 | 0x40), (vint)(rounded >> 16)));
}

// Transposes a square of TRANSPOSE_SIDE 32-bit values. Strides are in bytes.
#ifndef TRANSPOSE_SIDE
#define TRANSPOSE_SIDE 4
INLINE void transpose_square(char *to, ptrdiff_t to_stride, const char *from, ptrdiff_t stride) {
    typedef int32_t four __attribute__((vector_size(16)));
    four rows[4];
    for (int i = 0; i < 4; i++) memcpy(&rows[i], from + i * stride, sizeof(four));
    for (int pass = 0; pass < 2; pass++) {
        four a = rows[0], b = rows[1], c = rows[2], d = rows[3];
        rows[0] = (four){a[0], c[0], a[1], c[1]};
        rows[1] = (four){a[2], c[2], a[3], c[3]};
        rows[2] = (four){b[0], d[0], b[1], d[1]};
        rows[3] = (four){b[2], d[2], b[3], d[3]};
    }
    for (int i = 0; i < 4; i++) memcpy(to + i * to_stride, &rows[i], sizeof(four));
}
#endif
