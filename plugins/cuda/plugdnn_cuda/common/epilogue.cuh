// The fused epilogue: from one accumulator to one output, to the bit that every device gives.
// Each float operation is an intrinsic that rounds by itself, so that none is contracted.
//
// The including kernel's settings define SRC, DST, BIAS and RESIDUAL (types, or none),
// POST_OPS (a List of PostOp) and OPERAND_TYPES (a List with each binary step's Type).
#pragma once
#include "common/activations.cuh"
#include "common/epilogue_arguments.cuh"
#include "settings.cuh"

constexpr bool INTEGER_SUMS = holds_integers(SRC);
constexpr bool INTEGER_BIAS = BIAS != none && !is_float(BIAS), FLOAT_BIAS = is_float(BIAS);
constexpr bool SCALED = !is_float(SRC) || !is_float(DST);
using Sum = either<INTEGER_SUMS, int, float>;

inline float weight_scale(const EpilogueArguments& epilogue, i64 channel) {
  return epilogue.weight_scales ? epilogue.weight_scales[channel] : epilogue.weight_scale;
}
inline int weight_zero(const EpilogueArguments& epilogue, i64 channel) {
  return epilogue.weight_zeros ? epilogue.weight_zeros[channel] : epilogue.weight_zero;
}
inline float multiplier_for(const EpilogueArguments& epilogue, float weight_scale) {
  return __fdiv_rn(__fmul_rn(epilogue.x_scale, weight_scale), epilogue.out_scale);
}
inline float multiplier_of(const EpilogueArguments& epilogue, i64 channel) {
  return multiplier_for(epilogue, weight_scale(epilogue, channel));
}
inline float scaled_bias(const EpilogueArguments& epilogue, Bits<BIAS> bits) {
  return is_float(DST) ? as_float<BIAS>(bits) : __fdiv_rn(as_float<BIAS>(bits), epilogue.out_scale);
}

struct Place {
  const char* base;
  i64 offset;
};

// The operand of binary step STEP, dequantised: from memory, or as it is if that has been done.
template <int STEP> inline float operand_value(Place place, const EpilogueArguments& epilogue) {
  constexpr Type T = Type(OPERAND_TYPES::at(STEP));
  const float value =
      centred<T>(load_bits<T>(place.base, place.offset), __float_as_int(epilogue.beta[STEP]));
  return is_float(T) ? value : __fmul_rn(value, epilogue.alpha[STEP]);
}
template <int STEP> inline float operand_value(float value, const EpilogueArguments&) {
  return value;
}

// Steps FIRST to END of the post-ops. `operand_of(step)` gives a binary step's Place or value.
template <int FIRST, int END, class Operands>
inline float apply_post_ops(float t, const EpilogueArguments& epilogue, Operands operand_of) {
  if constexpr (FIRST >= END) return t;
  else {
    constexpr int OP = POST_OPS::at(FIRST);
    float a = epilogue.alpha[FIRST];
    const float b = epilogue.beta[FIRST];
    // ReLU's alpha is 0 too, but ptxas cannot see that: see round_to_bytes.
    if constexpr (OP == op_relu) t = larger(t, is_float(DST) ? 0 : a);
    else if constexpr (OP == op_clip || is_coarse(OP)) t = evaluate<OP, DST>(t, a, b);
    else {
      if constexpr (is_binary(OP)) a = operand_value<FIRST>(operand_of(Int<FIRST>()), epilogue);
      if (!is_float(DST)) t = __fmul_rn(t, epilogue.out_scale);
      t = evaluate<OP, DST>(t, a, b);
      if (!is_float(DST)) t = __fmul_rn(t, epilogue.out_inverse);
    }
    return apply_post_ops<FIRST + 1, END>(t, epilogue, operand_of);
  }
}

// The value before the post-ops. `sum` includes any integer bias, and z is centred.
inline float before_post_ops(Sum sum, float multiplier, float bias, float z,
                             const EpilogueArguments& epilogue) {
  float t = sum;
  if (SCALED) t = __fmul_rn(t, multiplier);
  if (FLOAT_BIAS) t = __fadd_rn(t, bias);
  if (RESIDUAL == none) return t;
  return __fadd_rn(t,
                   is_float(RESIDUAL) && is_float(DST) ? z : __fmul_rn(z, epilogue.z_multiplier));
}

template <class Operands>
inline Bits<DST> apply_epilogue(Sum sum, float multiplier, float bias, float z,
                                const EpilogueArguments& epilogue, Operands operand_of) {
  if constexpr (DST == s32) return POST_OPS::size ? max(int(sum), 0) : int(sum);
  else {
    float t = before_post_ops(sum, multiplier, bias, z, epilogue);
    t = apply_post_ops<0, POST_OPS::size>(t, epilogue, operand_of);
    if constexpr (is_float(DST)) return from_float<DST>(t);
    else return round_to<DST>(t, epilogue.out_zero);
  }
}
