// The post-ops, on vectors. Those that are exact in plugdnn's definition are computed just as it
// writes them; the transcendental ones are good to a few units in the last place.
#pragma once

#include "vector.h"

#define POLYNOMIAL(x, ...) \
    horner(x, (const float[]){__VA_ARGS__}, sizeof((const float[]){__VA_ARGS__}) / sizeof(float))

// a * b + c, in one rounding if the includer has that. Only transcendental functions use it.
#ifndef multiply_add
#define multiply_add(a, b, c) ((a) * (b) + (c))
#endif

INLINE vfloat horner(vfloat x, const float *highest_first, int count) {
    vfloat sum = splat(highest_first[0]);
#pragma GCC unroll 16
    for (int i = 1; i < count; i++) sum = multiply_add(sum, x, splat(highest_first[i]));
    return sum;
}

INLINE vfloat between(vfloat v, float lowest, float highest) {
    return clamp(v, splat(lowest), splat(highest));
}

INLINE vfloat power_of_two(vint exponent) { return (vfloat)(((vuint)exponent + 127) << 23); }

// Splits x into n ln 2 + r, and returns e^r - 1.
INLINE vfloat reduced_expm1(vfloat x, vint *n) {
    *n = nearest_int(x * 1.44269504f);
    vfloat r = multiply_add(to_float(*n), splat(-0.693359375f), x);
    r = multiply_add(to_float(*n), splat(2.12194440e-4f), r);
    vfloat rest = POLYNOMIAL(r, 1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f);
    return multiply_add(r * r, rest, r);
}

INLINE vfloat exponential(vfloat x) {
    vint n;
    vfloat fraction = reduced_expm1(between(x, -105, 89), &n) + 1;
    // Two factors reach both the subnormals and infinity.
    return fraction * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

// e^x - 1, for x <= 0.
INLINE vfloat exponential_less_one(vfloat x) {
    vint n;
    vfloat fraction = reduced_expm1(between(x, -30, 0), &n), scale = power_of_two(n);
    return fraction * scale + (scale - 1);
}

// ln(1 + u), for u from 0 to 1, as 2 atanh(u / (2 + u)).
INLINE vfloat log_one_plus(vfloat u) {
    vfloat s = u / (2 + u);
    return s * POLYNOMIAL(s * s, 2 / 13.f, 2 / 11.f, 2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f, 2);
}

INLINE vfloat sigmoid(vfloat x) { return 1 / (1 + exponential(-x)); }

// The polynomial is a least-squares fit of erfc(z) e^(z z) / t, for z up to 12.
INLINE vfloat normal_distribution(vfloat x) {
    vfloat z = magnitude(x) * 0.707106781f, t = 2 / (2 + z);
    vfloat beyond = 0.5f * t * exponential(-0.5f * x * x) *
                    POLYNOMIAL(t, 0.00745960796f, -0.0975202806f, 0.369762653f, -0.593314699f,
                               0.359681608f, -0.0666704529f, 0.215176136f, 0.240724049f,
                               0.282626054f, 0.282075299f);
    return choose(x > 0, 1 - beyond, beyond);
}

INLINE vfloat eltwise(int kind, vfloat x, float a, float b) {
    switch (kind) {
    case OP_LEAKY_RELU: return choose(x > 0, x, a * x);
    case OP_HARDSWISH: return (x * between(x + 3, 0, 6)) * (1.0f / 6);
    case OP_SCALED_HARDSWISH: return x * between(a * x + b, 0, 1);
    case OP_HARDSIGMOID: return between(a * x + b, 0, 1);
    case OP_LINEAR: return a * x + b;
    case OP_ROUND: return round_even(x);
    case OP_ABS: return magnitude(x);
    case OP_SQUARE: return x * x;
    case OP_ELU: return choose(x > 0, x, a * exponential_less_one(x));
    case OP_SIGMOID: return sigmoid(x);
    case OP_SILU: return x * sigmoid(a * x);
    case OP_GELU: return x * normal_distribution(x);
    case OP_GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case OP_EXP: return exponential(x);
    case OP_SOFTPLUS:
        x = a * x;
        return (between(x, 0, INFINITY) + log_one_plus(exponential(-magnitude(x)))) / a;
    case OP_MISH: {
        vfloat e = exponential(between(x, -INFINITY, 20)), n = e * (e + 2);
        return x * (n / (n + 2));
    }
    case OP_TANH: {
        vfloat e = exponential_less_one(-2 * magnitude(x));
        return with_sign_of(x, magnitude(e / (e + 2)));
    }
    case OP_SQRT: EACH_LANE(i) x[i] = sqrtf(x[i]); return x;
    case OP_LOG: EACH_LANE(i) x[i] = logf(x[i]); return x;
    default: EACH_LANE(i) x[i] = isnan(x[i]) ? x[i] : a * pow(x[i], b); return x;
    }
}

INLINE vfloat truth(vint mask) { return (vfloat)(mask & (vint)splat(1)); }

INLINE vfloat binary(int kind, vfloat x, vfloat y) {
    switch (kind) {
    case OP_ADD: return x + y;
    case OP_SUB: return x - y;
    case OP_MUL: return x * y;
    case OP_DIV: return x / y;
    case OP_MIN: return choose((x < y) | (x != x), x, y);
    case OP_MAX: return choose((x > y) | (x != x), x, y);
    case OP_PRELU: return choose(x > 0, x, y * x);
    case OP_GE: return truth(x >= y);
    case OP_GT: return truth(x > y);
    case OP_LE: return truth(x <= y);
    case OP_LT: return truth(x < y);
    case OP_EQ: return truth(x == y);
    default: return truth(x != y);
    }
}
