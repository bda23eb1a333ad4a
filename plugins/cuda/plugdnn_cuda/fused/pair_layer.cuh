// One of pair.cu's layers: its weights and constants in shared memory, and its epilogue.
// Each layer has a copy of this file, with its own settings, in a namespace.
//
// A thread has two rows, and 16 adjacent channels of each span of 64. The weights are permuted to
// suit: their outputs so that its sums are those channels, and their inputs so that 16 bytes of
// a row are its share of wgmma's A for two steps.
//
// Settings  INPUTS and OUTPUTS: channels, which tiles round up to spans. Every Binary operand is
//         the same in each pixel.
#pragma once
#include "common/epilogue_vector.cuh"
#include "instructions.cuh"

constexpr int INPUT_SPANS = (INPUTS + 63) / 64, SPANS = (OUTPUTS + 63) / 64, COLUMNS = 64 * SPANS;
using Residuals = Run<RESIDUAL, 16>;
using Outputs = Run<DST, 16>;

// A span of a thread's two rows, as wgmma's A for two steps.
struct Fragments {
  int steps[2][4];

  Fragments() = default;
  explicit Fragments(const Bytes<16> (&rows)[2]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) steps[i / 4][i % 4] = rows[i % 2].word[i / 2];
    pin(steps[0]), pin(steps[1]);
  }
};

// A thread's two rows of x.
struct Inputs {
  Bytes<16> spans[INPUT_SPANS][2];

  void load(const PairLayer& layer, const RowPair& rows, int own) {
#pragma unroll
    for (int span = 0; span < INPUT_SPANS; ++span)
#pragma unroll
      for (int i = 0; i < 2; ++i)  // Channels past the end have weights of 0.
        spans[span][i].load(address_of(layer.x, rows.read[i], min(64 * span + own, INPUTS - 16)));
  }

  void unpack(Fragments (&fragments)[INPUT_SPANS]) const {
#pragma unroll
    for (int span = 0; span < INPUT_SPANS; ++span) fragments[span] = Fragments(spans[span]);
  }
};

// Where a channel's constants lie: so that four threads' loads of four fall in different banks.
inline int slot_of(int channel) {
  return channel & ~60 | (channel & 48) >> 2 | (channel & 12) << 2;
}

struct __align__(128) Table {
  uint4 weights[4 * INPUT_SPANS][COLUMNS];  // by 16 bytes of the sum
  float multipliers[COLUMNS], float_biases[FLOAT_BIAS ? COLUMNS : 4];
  int integer_biases[COLUMNS];
  float operands[OPERAND_SLOTS][OPERANDS ? COLUMNS : 4];

  template <int THREADS> void load_weights(const PairLayer& layer) {
#pragma unroll 3
    for (int first = 0; first < INPUT_SPANS * COLUMNS; first += THREADS) {
      const u32 i = first + threadIdx.x, span = i / COLUMNS, column = i % COLUMNS;
      const int output = column & ~62 | (column & 6) << 3 | (column & 56) >> 2;
      Bytes<16> read[4] = {};
#pragma unroll
      for (int k = 0; k < 4; ++k)
        if (output < OUTPUTS && 64 * span + 16 * k < INPUTS)
          read[k].load(layer.w + output * INPUTS + 64 * span + 16 * k);
#pragma unroll
      for (int k = 0; k < 4; ++k)
        if (span < INPUT_SPANS)
          weights[4 * span + k][column] = {read[0].word[k], read[1].word[k], read[2].word[k],
                                           read[3].word[k]};
    }
  }

  // Once the weights are there.
  template <int THREADS> void fill_constants(const PairLayer& layer) {
    const EpilogueArguments& e = layer.epilogue;
    share_out<THREADS>(COLUMNS, [&](int i) {
      const int channel = min(i, OUTPUTS - 1), column = i & ~62 | (i & 48) >> 3 | (i & 14) << 2;
      int integer_bias = 0, total = 0, slot = slot_of(i);
      Bits<BIAS> bias = 0;
      if constexpr (BIAS != none) bias = load_bits<BIAS>(layer.bias, channel * layer.bias_stride);
      if constexpr (INTEGER_BIAS) integer_bias = as_integer<BIAS>(bias);
      if constexpr (FLOAT_BIAS) float_biases[slot] = scaled_bias(e, bias);
      for_operands([&](auto operand) {
        using O = decltype(operand);
        const Place place = {layer.operands[O::INDEX], channel * layer.operand_strides[O::INDEX]};
        operands[O::INDEX][slot] = operand_value<O::STEP>(place, e);
      });
      multipliers[slot] = multiplier_of(e, channel);
#pragma unroll 1
      for (int k = 0; k < (e.x_zero ? 4 * INPUT_SPANS : 0); ++k) {
        const uint4 w = weights[k][column];
        for (u32 word : Bytes<16>{w.x, w.y, w.z, w.w}.word)
          total = dot_bytes<WEI, u8>(word, ones(4), total);
      }
      integer_biases[slot] = integer_bias - e.x_zero * total;
    });
  }

  // Adds one span of inputs to the sums of the columns from `first_column` on.
  template <int N>
  void multiply(int (&sums)[N], const Fragments& x, int span, int first_column,
                bool accumulates) const {
    constexpr u64 STEPS = u64(COLUMNS) << 16 | u64(8) << 32;  // along the sum, and to 8 columns on
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const u32 start = (shared_address(weights) & 0x3FFFF) / 16;
      wgmma(sums, x.steps[k], STEPS + (start + (4 * span + 2 * k) * COLUMNS + first_column),
            accumulates || k);
    }
  }

  // Starts the whole sums of one span of outputs.
  template <int N> void start(int (&sums)[N], const Fragments (&x)[INPUT_SPANS], int span) const {
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < INPUT_SPANS; ++k) multiply(sums, x[k], k, 64 * span, k);
    wgmma_commit();
  }

  // `sums` are one span's, and `channel` is the thread's first in it.
  void finish(const PairLayer& layer, const int* sums, int channel, Residuals (&z)[2],
              Outputs (&outputs)[2]) const {
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) {
      auto four = [&](const auto* table) {
        return *reinterpret_cast<const Bytes<16>*>(table + slot_of(channel) + 16 * piece);
      };
      const Bytes<16> scales = four(multipliers), integers = four(integer_biases);
      const Bytes<16> floats = FLOAT_BIAS ? four(float_biases) : scales;
      OperandValues<4> values;
      for_operands([&](auto operand) {
        constexpr int K = decltype(operand)::INDEX;
        const Bytes<16> read = four(operands[K]);
        for (int i = 0; i < 4; ++i) values.of[K][i] = __uint_as_float(read.word[i]);
      });
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        int totals[4];
        float multiplier[4], bias[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          totals[i] = sums[8 * piece + i / 2 * 4 + 2 * row + i % 2] + int(integers.word[i]);
          multiplier[i] = __uint_as_float(scales.word[i]),
          bias[i] = __uint_as_float(floats.word[i]);
        }
        outputs[row].part<bytes_of(DST, 4)>(piece) = apply_epilogue_vector<4>(
            totals, multiplier, bias, z[row].part<bytes_of(RESIDUAL, 4)>(piece), values,
            layer.epilogue);
      }
    }
  }
};

inline void load_residuals(const PairLayer& layer, const RowPair& rows, int channel,
                           Residuals (&z)[2]) {
#pragma unroll
  for (int i = 0; i < 2; ++i)
    if (RESIDUAL != none && channel < OUTPUTS)
      z[i].load(address_of(layer.z, rows.read[i], bytes_of(RESIDUAL, channel)));
}

inline void store(const PairLayer& layer, const RowPair& rows, const bool (&is_wanted)[2],
                  int channel, const Outputs (&outputs)[2]) {
#pragma unroll
  for (int i = 0; i < 2; ++i)
    if (is_wanted[i] && (OUTPUTS % 64 == 0 || channel < OUTPUTS))
      outputs[i].store(address_of(layer.out, rows.read[i], bytes_of(DST, channel)));
}
