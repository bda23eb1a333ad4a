// The tensors of Binary post-ops, for the kernels that finish a run of outputs at a time.
//
// Operand k belongs to the k-th binary step. A kernel fetches it as its form allows, and hands the
// epilogue its dequantised values.
//
// Settings  OPERAND_FORMS: a List with each operand's OperandForm.
#pragma once

enum OperandForm {
  form_per_oc,     // the same in every pixel
  form_per_pixel,  // the same in every channel
  form_axb,        // adjacent channels, aligned like the output's vectors
  form_any
};

#include "common/epilogue.cuh"

constexpr int OPERANDS = OPERAND_FORMS::size;
constexpr int OPERAND_SLOTS = OPERANDS ? OPERANDS : 1;  // An array may not be empty.

struct Pixels {
  char* base;
  i64 origin, image_stride, channel_stride, strides[3];  // spatial axes are innermost first
};

constexpr int operands_before(int step) {
  return step ? operands_before(step - 1) + is_binary(POST_OPS::at(step - 1)) : 0;
}
constexpr int step_of_operand(int k, int step = 0) {
  return operands_before(step + 1) > k ? step : step_of_operand(k, step + 1);
}
constexpr int count_operands(OperandForm form, int end = OPERANDS) {
  return end ? count_operands(form, end - 1) + (OPERAND_FORMS::at(end - 1) == form) : 0;
}

template <int K> struct BinaryOperand {
  static constexpr int INDEX = K, STEP = step_of_operand(K);
  static constexpr Type TYPE = Type(OPERAND_TYPES::at(STEP));
  static constexpr OperandForm FORM = OperandForm(OPERAND_FORMS::at(K));
  static constexpr int PLACE = count_operands(FORM, K);  // among those of its form
};

// Calls job(BinaryOperand<k>()) for each.
template <int K = 0, class Job> inline void for_operands(Job job) {
  if constexpr (K < OPERANDS) job(BinaryOperand<K>()), for_operands<K + 1>(job);
}

// Each operand's values for N outputs.
template <int N> struct OperandValues {
  float of[OPERAND_SLOTS][N];
};
