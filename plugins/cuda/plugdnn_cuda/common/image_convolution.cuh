// What the convolutions over Images have in common: their operands, and each channel's constants.
#pragma once
#include "common/epilogue_vector.cuh"
#include "common/image.cuh"

struct Operands {
  Image x, z, out;
  Pixels operands[MOST_OPERANDS];
  const char *w, *bias;  // w is packed, unless the kernel reads it in place
  i64 bias_stride;
  int out_channels;
  EpilogueArguments epilogue;
};

struct ChannelConstants {
  float multiplier = 1, float_bias = 0;
  int integer_bias = 0;

  void load(const Operands& io, int channel) {
    if constexpr (SCALED) multiplier = multiplier_of(io.epilogue, channel);
    if constexpr (FLOAT_BIAS)
      float_bias = scaled_bias(io.epilogue, load_bits<BIAS>(io.bias, channel * io.bias_stride));
    if constexpr (INTEGER_BIAS)
      integer_bias = as_integer<BIAS>(load_bits<BIAS>(io.bias, channel * io.bias_stride));
  }
};

// N outputs that are adjacent in memory. They have CHANNELS constants: one each, or one for all.
template <int N, int CHANNELS>
inline Run<DST, N> apply_channel_epilogues(const Sum* sums, const ChannelConstants* constants,
                                           const Run<RESIDUAL, N>& z,
                                           const OperandValues<N>& operands,
                                           const EpilogueArguments& epilogue) {
  Sum totals[N];
  float multipliers[N], biases[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const ChannelConstants& c = constants[i % CHANNELS];
    totals[i] = sums[i], multipliers[i] = c.multiplier, biases[i] = c.float_bias;
    if (INTEGER_SUMS) totals[i] += c.integer_bias;
  }
  return apply_epilogue_vector<N>(totals, multipliers, biases, z, operands, epilogue);
}
