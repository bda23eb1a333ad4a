// The post-ops, on vectors. Those that are exact in plugdnn's definition are computed just as it
// writes them.
#pragma once

#include "transcendental.h"

// The coarse ones map levels of the output to levels, not real values to real values.
INLINE int is_coarse(int kind) { return kind >= OP_COARSE_GELU && kind <= OP_MEDIUM_GELU_TANH; }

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
    case OP_SQRT: EACH_LANE(i) x[i] = sqrtf(x[i]); return x;
    case OP_ELU: return choose(x > 0, x, a * defined_expm1(x));
    case OP_SIGMOID: return defined_sigmoid(x);
    case OP_SILU: return x * defined_sigmoid(a * x);
    case OP_GELU: return defined_gelu(x);
    case OP_GELU_TANH:
        return x * defined_sigmoid(x * POLYNOMIAL(x * x, 0.0713548163f, 1.59576912f));
    case OP_SOFTPLUS: return defined_softplus(x, a);
    case OP_MISH: return defined_mish(x);
    case OP_POW: return defined_pow(x, a, b);
    case OP_TANH: return defined_tanh(x);
    case OP_EXP: return defined_exp(x);
    case OP_LOG: return defined_log(x);
    case OP_COARSE_GELU: return coarse_gelu(x, a, 0.3738518f, 1.061598f);
    case OP_COARSE_GELU_TANH: return coarse_gelu(x, a, 0.3609569f, 1.05151f);
    case OP_COARSE_SILU: return coarse_silu(x, a);
    case OP_MEDIUM_GELU: return medium_gelu(x, a, 1.017245f, -1.341227f, -0.4982276f, 0.9162115f);
    case OP_MEDIUM_GELU_TANH:
        return medium_gelu(x, a, 0.8845504f, -1.276131f, -0.506417f, 0.9164871f);
    case OP_FLOAT_SIGMOID: return fast_falling_sigmoid(-LOG2_E * x, splat(1));
    case OP_FLOAT_SILU: return fast_falling_sigmoid(-LOG2_E * a * x, x);
    case OP_FLOAT_GELU: return fast_gelu(x);
    case OP_FLOAT_GELU_TANH:
        return fast_falling_sigmoid(
            x * FAST_POLYNOMIAL(x * x, -0.0713548163f * LOG2_E, -1.59576912f * LOG2_E), x);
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
