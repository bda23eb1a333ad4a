// The transcendental activations, on vectors.
//
// The defined_, coarse_ and medium_ functions are for quantised outputs. Each repeats its
// definition in plugdnn.operators.transcendental. The fast_ ones are for float outputs.
#pragma once

#include "vector.h"

// a * b + c, always in one rounding.
#ifndef fused_multiply_add
INLINE vfloat fused_multiply_add(vfloat a, vfloat b, vfloat c) {
    EACH_LANE(i) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}
#endif

// a * b + c, in one rounding if that is the quicker.
#ifndef multiply_add
#define multiply_add(a, b, c) ((a) * (b) + (c))
#endif

// As with clamp, NaN in `v` survives.
#ifndef at_least
#define at_least(v, lowest) clamp(v, lowest, splat(INFINITY))
#define at_most(v, highest) clamp(v, splat(-INFINITY), highest)
#endif

INLINE vfloat between(vfloat v, float lowest, float highest) {
    return clamp(v, splat(lowest), splat(highest));
}

#define COEFFICIENTS(...) \
    (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float)
#define POLYNOMIAL(x, ...) horner(1, x, COEFFICIENTS(__VA_ARGS__))
#define FAST_POLYNOMIAL(x, ...) horner(0, x, COEFFICIENTS(__VA_ARGS__))

INLINE vfloat horner(int fused, vfloat x, const float *highest_first, int count) {
    vfloat sum = splat(highest_first[0]);
    UNROLLED(16) for (int i = 1; i < count; i++) {
        const vfloat next = splat(highest_first[i]);
        sum = fused ? fused_multiply_add(sum, x, next) : multiply_add(sum, x, next);
    }
    return sum;
}

INLINE vfloat squared(vfloat x) { return x * x; }
INLINE vfloat power_of_two(vint exponent) { return (vfloat)(((vuint)exponent + 127) << 23); }

// Splits x into n ln 2 + r, and returns e^r - 1.
INLINE vfloat reduced_expm1(vfloat x, vint *n) {
    *n = nearest_int(x * 1.44269504f);
    vfloat r = fused_multiply_add(to_float(*n), splat(-0.693359375f), x);
    r = fused_multiply_add(to_float(*n), splat(2.12194440e-4f), r);
    vfloat rest = POLYNOMIAL(r, 1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f);
    return fused_multiply_add(r * r, rest, r);
}

INLINE vfloat defined_exp(vfloat x) {
    vint n;
    vfloat fraction = reduced_expm1(between(x, -105, 89), &n) + 1;
    // Two factors reach both the subnormals and infinity.
    return fraction * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

// For x <= 0.
INLINE vfloat defined_expm1(vfloat x) {
    vint n;
    vfloat fraction = reduced_expm1(between(x, -30, 0), &n), scale = power_of_two(n);
    return fraction * scale + (scale - 1);
}

// For u from -0.3 to 1.
INLINE vfloat defined_log1p(vfloat u) {
    vfloat s = u * (1 / (2 + u));
    return s * POLYNOMIAL(s * s, 2 / 13.f, 2 / 11.f, 2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f, 2);
}

INLINE vfloat defined_log(vfloat x) {
    const vint is_subnormal = x < 0x1p-126f;
    const vuint bits = (vuint)choose(is_subnormal, x * 0x1p23f, x);
    const vint n = (vint)(bits - (vuint)splat(0.707106781f)) >> 23;
    const vfloat fraction = (vfloat)(bits - ((vuint)n << 23));
    const vfloat usual = fused_multiply_add(to_float(n - (is_subnormal & 23)), splat(0.693147181f),
                                            defined_log1p(fraction - 1));
    const vfloat special = choose(x == 0, splat(-INFINITY), choose(x < 0, splat(NAN), x));
    return choose((x > 0) & (x < INFINITY), usual, special);
}

INLINE vfloat defined_pow(vfloat x, float a, float b) {
    const vfloat factor = splat(fabsf(a));
    const vfloat usual =
        defined_exp(fused_multiply_add(splat(b), defined_log(magnitude(x)), defined_log(factor)));
    const vfloat size = b == 0 ? factor : choose(magnitude(x) == 1, factor, usual);
    const vint is_whole = round_even(splat(b)) == b;
    const vint is_odd = is_whole & (round_even(splat(b / 2)) != b / 2);
    const vfloat result = with_sign_of((vfloat)((vint)splat(a) ^ ((vint)x & is_odd)), size);
    return choose((x != x) | ((x < 0) & (x > -INFINITY) & ~is_whole), splat(NAN), result);
}

INLINE vfloat defined_sigmoid(vfloat x) {
    const vfloat e = defined_exp(-magnitude(x));
    return choose(x > 0, splat(1), e) * (1 / (1 + e));
}

INLINE vfloat defined_gelu(vfloat x) {
    const vfloat size = at_most(magnitude(x), splat(16));
    const vfloat t = 1 / POLYNOMIAL(size, 0.353553391f, 1);
    const vfloat fit =
        POLYNOMIAL(t, 0.00745960796f, -0.0975202806f, 0.369762653f, -0.593314699f, 0.359681608f,
                   -0.0666704529f, 0.215176136f, 0.240724049f, 0.282626054f, 0.282075299f);
    const vfloat beyond = (0.5f * t * fit) * defined_exp(-0.5f * size * size);
    return x * choose(x > 0, 1 - beyond, beyond);
}

INLINE vfloat defined_softplus(vfloat x, float a) {
    x = a * x;
    return (at_least(x, splat(0)) + defined_log1p(defined_exp(-magnitude(x)))) * (1 / a);
}

INLINE vfloat defined_mish(vfloat x) {
    const vfloat e = defined_exp(at_most(x, splat(10))), n = e * (e + 2);
    return choose(x > 10, x, x * (n * (1 / (n + 2))));
}

INLINE vfloat defined_tanh(vfloat x) {
    const vfloat e = defined_expm1(-2 * magnitude(x));
    return with_sign_of(x, magnitude(e * (1 / (e + 2))));
}

// t g(t), where g(t) + g(-t) = 1 and g(-|t|) = tail * tail_factor.
INLINE vfloat gated(vfloat t, vfloat tail, vfloat tail_factor) {
    const vfloat excess = fused_multiply_add(-tail, tail_factor, splat(0.5f));
    return fused_multiply_add(magnitude(t), excess, 0.5f * t);
}

INLINE vfloat coarse_gelu(vfloat t, float slope, float shift, float top) {
    const vfloat v = POLYNOMIAL(magnitude(t), slope, shift);
    const vfloat parabola = fused_multiply_add(-v, v, splat(top));
    const vfloat fourth = squared(squared(at_least(parabola, splat(0))));
    return gated(t, fourth, fourth);
}

INLINE vfloat medium_gelu(vfloat t, float slope, float c3, float c2, float c1, float c0) {
    const vfloat u = at_most(magnitude(t) * slope, splat(1));
    const vfloat fourth = squared(squared(POLYNOMIAL(u, c3, c2, c1, c0)));
    return gated(t, fourth, fourth);
}

INLINE vfloat coarse_silu(vfloat t, float slope) {
    const vfloat line = POLYNOMIAL(magnitude(t), -slope, 1);
    const vfloat eighth = squared(squared(squared(at_least(line, splat(0)))));
    return gated(t, eighth, POLYNOMIAL(eighth, -0.4762484f, 0.913352f, 0.05721806f));
}

#define LOG2_E 1.44269504f

// 2^x + c, for x up to 128. The power is good to 3e-7, 0 below -126.5, and infinite from 127.5.
INLINE vfloat fast_exp2_plus(vfloat x, float c) {
    const float shifter = 0x1.8p23f + 127;  // It rounds x, and leaves its exponent in the low bits.
    x = at_least(x, splat(-127));
    const vfloat shifted = x + shifter;
    const vfloat fraction = FAST_POLYNOMIAL(x - (shifted - shifter), 0.00132647818f, 0.00967153236f,
                                            0.055507338f, 0.240222418f, 0.693146977f, 1);
    return multiply_add((vfloat)((vuint)shifted << 23), fraction, splat(c));
}

// e^x for x <= 0, good to 3e-7. It is exactly 0 below -88, and NaN for NaN. This is fast_exp2 in
// two instructions fewer, which shows in attention.
INLINE vfloat decay(vfloat x) {
    const float magic = 0x1.8p23f + 127;  // Adding it leaves the biased exponent in the low bits.
    const vfloat t = at_least(x * 1.44269504f, splat(-127)), whole = t + magic,
                 r = t - (whole - magic);
    vfloat p = multiply_add(r, splat(1.32647272e-3f), splat(9.67151263e-3f));
    p = multiply_add(p, r, splat(5.55073374e-2f));
    p = multiply_add(p, r, splat(2.40222421e-1f));
    p = multiply_add(p, r, splat(6.93146978e-1f));
    return multiply_add(p, r, splat(1)) * (vfloat)((vuint)whole << 23);
}

// `factor` times the sigmoid of -x ln 2.
INLINE vfloat fast_falling_sigmoid(vfloat x, vfloat factor) {
    return factor / fast_exp2_plus(at_most(x, splat(128)), 1);
}

// The polynomial is a fit of the normal distribution's log2 at -|x|, and falls for ever. Up to
// |x| = 5.5, the result's relative error is under 1e-5.
INLINE vfloat fast_gelu(vfloat x) {
    const vfloat exponent =
        FAST_POLYNOMIAL(magnitude(x), -1.7932656e-06f, 6.09000254e-05f, -0.000925993175f,
                        0.00849360126f, -0.053937486f, -0.45848093f, -1.15124662f, -0.999995497f);
    const vfloat step = (vfloat)((x > 0) & (vint)splat(1));
    return magnitude(x) * (step - fast_exp2_plus(exponent, 0));
}
