// The activations and binary operations, on one float. This file needs no settings.
//
// Each float operation with defined bits is an intrinsic that rounds by itself, so that none is
// contracted. Float outputs take their transcendental functions from the special function unit.
#pragma once
#include "common/transcendental.cuh"
#include "post_ops.cuh"  // enum PostOp and is_binary, generated from the core's lists

// These map levels of the output to levels, not real values to real values.
constexpr bool is_coarse(int op) { return op >= op_coarse_gelu && op <= op_medium_gelu_tanh; }

constexpr float LOG2_E = 1.44269504f;

inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The sigmoid of -x ln 2.
inline float fast_falling_sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(x)); }

// The polynomials are fits of the normal distribution's log2 at -|x|, and fall for ever. Up to
// |x| = 5.5, the result's relative error is under 5e-4 for 16 bits, and under 1e-5 for 32.
template <Type OUT> inline float fast_gelu(float x) {
  const float beyond = fast_exp2(
      size_of(OUT) <= 2
          ? polynomial(fabsf(x), -0.000267167389f, 0.00533683764f, -0.046832927f, -0.465411335f,
                       -1.14893729f, -1.00011108f)
          : polynomial(fabsf(x), -1.7932656e-06f, 6.09000254e-05f, -0.000925993175f, 0.00849360126f,
                       -0.053937486f, -0.45848093f, -1.15124662f, -0.999995497f));
  return x * (x > 0 ? 1 - beyond : beyond);
}

inline float fast_mish(float x) {
  const float e = fast_exp2(fminf(x, 10) * LOG2_E), n = e * (e + 2);
  return x > 10 ? x : x * (n * fast_reciprocal(n + 2));
}

inline float affine(float x, float a, float b) { return __fadd_rn(__fmul_rn(a, x), b); }

// OUT is the type of the kernel's output: with an integer type, every result has defined bits.
// For a binary step, `a` is the other operand.
template <int OP, Type OUT> inline float evaluate(float x, float a, float b) {
  if constexpr (!holds_integers(OUT)) switch (OP) {
    case op_sigmoid: return fast_falling_sigmoid(-LOG2_E * x);
    case op_silu: return x * fast_falling_sigmoid(-LOG2_E * a * x);
    case op_gelu: return fast_gelu<OUT>(x);
    case op_gelu_tanh:
      return x *
             fast_falling_sigmoid(x * fmaf(x * x, -0.0713548163f * LOG2_E, -1.59576912f * LOG2_E));
    case op_mish: return fast_mish(x);
    case op_pow: return x != x ? x : a * powf(x, b);
    case op_tanh: return tanhf(x);
    case op_exp: return expf(x);
    }
  switch (OP) {
  case op_relu: return larger(x, 0);
  case op_clip: return clamp(x, a, b);
  case op_leaky_relu:
  case op_prelu: return x > 0 ? x : __fmul_rn(a, x);
  case op_hardswish: return __fmul_rn(__fmul_rn(x, clamp(__fadd_rn(x, 3), 0, 6)), 1.0f / 6);
  case op_scaled_hardswish: return __fmul_rn(x, clamp(affine(x, a, b), 0, 1));
  case op_hardsigmoid: return clamp(affine(x, a, b), 0, 1);
  case op_linear: return affine(x, a, b);
  case op_round: return rintf(x);
  case op_abs: return fabsf(x);
  case op_sqrt: return __fsqrt_rn(x);
  case op_square: return __fmul_rn(x, x);
  case op_elu: return x > 0 ? x : __fmul_rn(a, defined_expm1(x));
  case op_sigmoid: return defined_sigmoid(x);
  case op_silu: return __fmul_rn(x, defined_sigmoid(__fmul_rn(a, x)));
  case op_gelu: return defined_gelu(x);
  case op_gelu_tanh: return defined_gelu_tanh(x);
  case op_softplus: return defined_softplus(x, a);
  case op_mish: return defined_mish(x);
  case op_pow: return defined_pow(x, a, b);
  case op_tanh: return defined_tanh(x);
  case op_exp: return defined_exp(x);
  case op_log: return defined_log(x);
  case op_coarse_gelu: return coarse_gelu(x, a, 0.3738518f, 1.061598f);
  case op_coarse_gelu_tanh: return coarse_gelu(x, a, 0.3609569f, 1.05151f);
  case op_coarse_silu: return coarse_silu(x, a);
  case op_medium_gelu: return medium_gelu(x, a, 1.017245f, -1.341227f, -0.4982276f, 0.9162115f);
  case op_medium_gelu_tanh:
    return medium_gelu(x, a, 0.8845504f, -1.276131f, -0.506417f, 0.9164871f);
  case op_add: return __fadd_rn(x, a);
  case op_sub: return __fsub_rn(x, a);
  case op_mul: return __fmul_rn(x, a);
  case op_div: return __fdiv_rn(x, a);
  case op_min: return smaller(x, a);
  case op_max: return larger(x, a);
  case op_ge: return x >= a;
  case op_gt: return x > a;
  case op_le: return x <= a;
  case op_lt: return x < a;
  case op_eq: return x == a;
  case op_ne: return x != a;
  default: __trap(); return x;
  }
}
