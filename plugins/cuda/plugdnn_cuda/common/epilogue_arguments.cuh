// What the fused epilogue is given at run time.
#pragma once

constexpr int MOST_POST_OPS = 32, MOST_OPERANDS = 6;

struct EpilogueArguments {
  const float* weight_scales;  // one for each channel, or null for weight_scale
  const int* weight_zeros;
  float weight_scale, x_scale, out_scale, out_inverse, z_multiplier;
  int weight_zero, x_zero, out_zero, z_zero;
  // For clip these are already divided by out_scale. A binary step has its operand's scale and
  // zero point here, the latter as bits.
  float alpha[MOST_POST_OPS], beta[MOST_POST_OPS];
};
