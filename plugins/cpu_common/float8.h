// FP8 values, widened to float32 and rounded back. Neither way makes a subnormal float32, which
// some CPUs take a hundred cycles for.
#pragma once

#include "vector.h"

struct float8_format {
    int mantissa_bits, bias;
    float least_normal, highest;
};

INLINE struct float8_format format_of(int element) {
    return element == E4M3 ? (struct float8_format){3, 7, 0x1p-6f, 448}
                           : (struct float8_format){2, 15, 0x1p-14f, 57344};
}

INLINE vfloat load_float8(const void *from, int element) {
    const struct float8_format f = format_of(element);
    const vint bits = load_i8(from);
    vfloat size = (vfloat)(((bits & 0x7F) << (23 - f.mantissa_bits)) + ((127 - f.bias) << 23));
    // A subnormal has no leading 1, and the exponent of the least normal value.
    size = choose(size < f.least_normal, size + size - f.least_normal, size);
    // The patterns above the highest value are NaN, or infinity if their mantissa is 0.
    size = (vfloat)((vint)size | ((size > f.highest) & 0x7F800000));
    return with_sign_of((vfloat)bits, size);
}

// Rounds to nearest even, and saturates. NaN survives.
INLINE void store_float8(void *to, int element, vfloat v) {
    const struct float8_format f = format_of(element);
    const int dropped = 23 - f.mantissa_bits;
    const vfloat size = clamp(magnitude(v), splat(0), splat(f.highest));
    const vuint bits = (vuint)size - ((127 - f.bias) << 23);
    const vuint normal = (bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
    // Beside this number, a float's last place is a subnormal FP8 value's.
    const vfloat anchor = splat(f.least_normal * (1 << dropped));
    const vuint subnormal = (vuint)(size + anchor) - (vuint)anchor;
    const vint narrow = choose_int(size < f.least_normal, (vint)subnormal, (vint)normal);
    store_8(to, ((narrow | (v != v)) & 0x7F) | (vint)((vuint)v >> 24 & 0x80));
}
