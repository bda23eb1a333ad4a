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

  void load(const Operands& io, int channel) { fetch(io, channel), divide(io); }

  // A division has a branch, which later loads cannot pass. So `divide` may come long after this.
  void fetch(const Operands& io, int channel) {
    if constexpr (SCALED) multiplier = weight_scale(io.epilogue, channel);
    if constexpr (FLOAT_BIAS)
      float_bias = as_float<BIAS>(load_bits<BIAS>(io.bias, channel * io.bias_stride));
    if constexpr (INTEGER_BIAS)
      integer_bias = as_integer<BIAS>(load_bits<BIAS>(io.bias, channel * io.bias_stride));
  }

  void divide(const Operands& io) {
    if constexpr (SCALED) multiplier = multiplier_for(io.epilogue, multiplier);
    if constexpr (FLOAT_BIAS && !is_float(DST))
      float_bias = __fdiv_rn(float_bias, io.epilogue.out_scale);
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
