// The epilogue's constants for each output channel, on their way from memory to registers.
//
// Settings  HELD_TABLES: how many of them wait in registers during the main loop. WEIGHT_ZERO: the
//         weights' zero point may be other than 0.
#pragma once
#include "igemm/forward/tile_places.cuh"

constexpr int CHANNEL_OPERANDS = count_operands(form_per_oc);

// The epilogue's constants for a block's columns, in shared memory. They depend on x's scale and
// zero point, which may change from call to call, so each block works them out. Within a span the
// four lanes' values alternate in fours, so that reading them causes no bank conflict.
struct __align__(16) ChannelTable {
  float multiplier[COLUMNS];
  float floats[1 + CHANNEL_OPERANDS][COLUMNS];  // the float bias, then binary operands
  int integer_bias[COLUMNS], weight_zero[COLUMNS];

  template <int THREADS> void fill(const ConvArguments& a, int first_channel) {
    constexpr int EACH = (COLUMNS + THREADS - 1) / THREADS;
    // All loads leave before the first is used: behind a ring of stages, each trip takes a
    // microsecond.
    struct {
      Bits<BIAS> bias;
      int total, zero;
      float scale, operands[OPERAND_SLOTS];
    } loaded[EACH] = {};
#pragma unroll
    for (int n = 0; n < EACH; ++n) {
      const int i = n * THREADS + threadIdx.x % THREADS;
      const int channel =
          min(first_channel + i / SPAN * SPAN + i % 16 / 4 * RUN + i % SPAN / 16 * 4 + i % 4,
              a.out_channels - 1);
      if constexpr (BIAS != none) loaded[n].bias = load_bits<BIAS>(a.bias, channel * a.bias_stride);
      if constexpr (INTEGER_SUMS) loaded[n].total = a.totals[channel];
      if constexpr (SCALED) loaded[n].scale = weight_scale(a.epilogue, channel);
      if constexpr (WEIGHT_ZERO) loaded[n].zero = ::weight_zero(a.epilogue, channel);
      for_operands([&](auto operand) {
        using O = decltype(operand);
        const Pixels& tensor = a.operands[O::INDEX];
        if constexpr (O::FORM == form_per_oc)
          loaded[n].operands[O::PLACE] = operand_value<O::STEP>(
              Place{tensor.base, channel * tensor.channel_stride}, a.epilogue);
      });
    }
    // Signed nibbles are widened with 8 added, which is cheaper than extending their signs.
    const int x_origin = a.epilogue.x_zero + (SRC == s4 ? 8 : 0);
#pragma unroll
    for (int n = 0; n < EACH; ++n) {
      const int i = n * THREADS + threadIdx.x % THREADS;
      if (COLUMNS % THREADS && i >= COLUMNS) break;
      if constexpr (INTEGER_SUMS)
        integer_bias[i] =
            (INTEGER_BIAS ? as_integer<BIAS>(loaded[n].bias) : 0) - x_origin * loaded[n].total;
      if constexpr (SCALED) multiplier[i] = multiplier_for(a.epilogue, loaded[n].scale);
      if constexpr (FLOAT_BIAS) floats[0][i] = scaled_bias(a.epilogue, loaded[n].bias);
      if constexpr (WEIGHT_ZERO) weight_zero[i] = loaded[n].zero;
#pragma unroll
      for (int k = 0; k < CHANNEL_OPERANDS; ++k) floats[1 + k][i] = loaded[n].operands[k];
    }
  }
};

// One span of the table, as one thread needs it.
struct SpanConstants {
  __align__(16) float multiplier[RUN], float_bias[RUN], operands[OPERAND_SLOTS][RUN];
  __align__(16) int integer_bias[RUN], weight_zero[RUN];

  // Loads those that stay in registers from tile to tile (the first HELD_TABLES), or the others.
  template <bool HELD> void load(const ChannelTable& table, int first_slot) {
    int count = 0;
    auto load_if = [&](bool used, void* to, const void* from) {
      if (!used || (count++ < HELD_TABLES) != HELD) return;
#pragma unroll
      for (int i = 0; i < RUN / 4; ++i)
        static_cast<Bytes<16>*>(to)[i] =
            static_cast<const Bytes<16>*>(from)[first_slot / 4 + 4 * i];
    };
    load_if(SCALED, multiplier, table.multiplier);
    load_if(INTEGER_SUMS, integer_bias, table.integer_bias);
    load_if(FLOAT_BIAS, float_bias, table.floats[0]);
    load_if(WEIGHT_ZERO, weight_zero, table.weight_zero);
#pragma unroll
    for (int k = 0; k < CHANNEL_OPERANDS; ++k) load_if(true, operands[k], table.floats[1 + k]);
  }
};

struct ThreadConstants {
  const ChannelTable& table;
  int first_slot;
  SpanConstants held[SPANS];

  ThreadConstants(const ChannelTable& table, int warp_column, int lane)
      : table(table), first_slot(warp_column + lane % 4 * 4) {}

  void hold() {
#pragma unroll
    for (int span = 0; span < SPANS; ++span) held[span].load<true>(table, first_slot + span * SPAN);
  }
  SpanConstants of(int span) const {
    SpanConstants all = held[span];
    all.load<false>(table, first_slot + span * SPAN);
    return all;
  }
};
