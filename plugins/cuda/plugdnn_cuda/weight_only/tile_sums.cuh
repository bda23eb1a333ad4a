// The end of a tile of wgmma.cu: its sums meet in shared memory, and go through the epilogue.
//
// Sums    Each block of a cluster finishes OWN_PAIRS pairs of rows. Every team of every block sends
//         it their sums, which it adds in a fixed order. They lie as [team][pair][warp][eight
//         outputs], each two rows by two outputs. If SUMS_IN_RING, they overwrite the stages.
// Thread  Keeps eight adjacent outputs, and takes a pair of rows at a time. OUT_RUNS and Z_RUNS say
//         that the eight move at once, as form_axb does for the tensor of a Binary post-op.
#pragma once
#include "common/epilogue_vector.cuh"
#include "common/hopper.cuh"
#include "weight_only/factors.cuh"
#include "weight_only/matrix.cuh"
#include "weight_only/panels.cuh"

constexpr int MOST_STAGES = 32;

struct WgmmaArguments {
  TensorMap map;  // of x
  Matrix bias, z, out, operands[MOST_OPERANDS];
  const char *packed, *factors;  // factors: by which each output's scales were divided
  EpilogueArguments epilogue;
  Divisor column_tiles;
  int rows, tile_rows, outputs, constant;
  u32 steps, stages;
};

constexpr int COLUMNS = ACROSS * PANEL, EIGHTS = COLUMNS / 8;
constexpr int THREADS = 128 * ACROSS * PARTS;  // that multiply
constexpr int OWN_PAIRS = (ROWS / 2 + SPLIT - 1) / SPLIT;
constexpr int PAIR_BYTES = 8 * COLUMNS, PITCH = PAIR_BYTES + 32;  // against bank conflicts

using Sums = float[ROWS / 2];

struct Exchange {
  u32 start, arrived, rank;

  void initialise() const {
    const int pairs = max(min(ROWS / 2 - int(rank) * OWN_PAIRS, OWN_PAIRS), 0);
    barrier_init(arrived, 1);
    barrier_expect(arrived, (SPLIT - 1) * PARTS * pairs * PAIR_BYTES);
  }

  void share(const Sums& sums, u32 warp, u32 lane) const {
    if (SPLIT > 1 && SUMS_IN_RING) arrive_in_cluster();
    if (SPLIT > 1) wait_for_cluster();
    else if (SUMS_IN_RING) meet<1, THREADS>();
    const u32 team = rank * PARTS + warp / 4 / ACROSS;
    const u32 first = start + team * OWN_PAIRS * PITCH +
                      16 * (warp % 4 * EIGHTS + warp / 4 % ACROSS * 8 + lane / 4);
#pragma unroll
    for (int i = 0; i < ROWS / 8; ++i) {
      const u32 pair = 4 * i + lane % 4, owner = (OWN_PAIRS % 4 ? pair : 4 * i) / OWN_PAIRS;
      const u32 to = first + (pair - owner * OWN_PAIRS) * PITCH;
      Bytes<16> four;
#pragma unroll
      for (int j = 0; j < 4; ++j) four.word[j] = __float_as_uint(sums[4 * i + j]);
      if (SPLIT == 1 || owner == rank) store_shared(to, four);
      else
        send(in_block(to, owner), in_block(arrived, owner), four.word[0], four.word[1],
             four.word[2], four.word[3]);
    }
    meet<1, THREADS>();
    if (SPLIT > 1) barrier_wait_for_others(arrived);
  }

  void add_up(float (&totals)[2][8], u32 pair, u32 eight) const {
#pragma unroll
    for (int team = 0; team < SPLIT * PARTS; ++team)
#pragma unroll
      for (int warp = 0; warp < 4; ++warp) {
        const Bytes<16> four =
            load_shared(start + (team * OWN_PAIRS + pair) * PITCH + 16 * (warp * EIGHTS + eight));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          float& total = totals[j % 2][2 * warp + j / 2];
          total = team ? total + __uint_as_float(four.word[j]) : __uint_as_float(four.word[j]);
        }
      }
  }
};

struct Outputs {
  static constexpr bool HAS_FACTORS = HALF == f16;
  // The loads of a batch of pairs leave together, so that the thread waits only once for them.
  static constexpr int PAIR_STEP = THREADS / EIGHTS, INPUTS = (RESIDUAL != none) + OPERANDS;
  static constexpr int MOST_PAIRS = INPUTS == 1 ? 4 : INPUTS == 2 ? 2 : 1;
  static constexpr int BATCH_PAIRS =
      OWN_PAIRS > MOST_PAIRS* PAIR_STEP ? MOST_PAIRS : (OWN_PAIRS + PAIR_STEP - 1) / PAIR_STEP;
  int first, count;
  Bytes<32> factors;
  Bits<BIAS> biases[8];

  // These loads end while the tile is multiplied.
  Outputs(const WgmmaArguments& a, int first_of_tile)
      : first(first_of_tile + threadIdx.x % EIGHTS * 8), count(a.outputs - first) {
    if (HAS_FACTORS && count > 0) factors.load(a.factors + 4 * i64(first));
    if constexpr (FLOAT_BIAS) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        biases[i] = load_bits<BIAS>(element(a.bias, 0, min(first + i, a.outputs - 1)), 0);
    }
  }

  template <Type T, bool AT_ONCE> Run<T, 8> fetch(const Matrix& m, int row) const {
    Run<T, 8> run = {};
    if constexpr (T != none && AT_ONCE) run.load(element(m, row, first));
    else if constexpr (T != none) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        run.template put<T>(i, load_bits<T>(element(m, row, first + min(i, count - 1)), 0));
    }
    return run;
  }

  void store(const Matrix& m, int row, const Run<DST, 8>& run) const {
    if constexpr (OUT_RUNS) run.store(element(m, row, first));
    else {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (i < count) store_bits<DST>(element(m, row, first + i), run.get<DST>(i));
    }
  }

  void write(const WgmmaArguments& a, const Exchange& exchange, int first_of_tile) const {
    if (count <= 0) return;
    float multipliers[8], bias[8] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      multipliers[i] = SCALED ? multiplier_for(a.epilogue, 1) : 1;
      if constexpr (FLOAT_BIAS) bias[i] = scaled_bias(a.epilogue, biases[i]);
    }
    const int first_row = first_of_tile + 2 * exchange.rank * OWN_PAIRS;
    const int end_row = min(min(first_row + 2 * OWN_PAIRS, first_of_tile + a.tile_rows), a.rows);
#pragma unroll 1
    for (int start = threadIdx.x / EIGHTS; first_row + 2 * start < end_row;
         start += BATCH_PAIRS * PAIR_STEP) {
      auto row_of = [&](int r) { return first_row + 2 * (start + r / 2 * PAIR_STEP) + r % 2; };
      Run<RESIDUAL, 8> z[2 * BATCH_PAIRS];
      OperandValues<8> operands[2 * BATCH_PAIRS];
#pragma unroll
      for (int r = 0; r < 2 * BATCH_PAIRS; ++r) {
        const int row = min(row_of(r), end_row - 1);
        z[r] = fetch<RESIDUAL, Z_RUNS>(a.z, row);
        for_operands([&](auto operand) {
          using Operand = decltype(operand);
          const auto run =
              fetch<Operand::TYPE, Operand::FORM == form_axb>(a.operands[Operand::INDEX], row);
#pragma unroll
          for (int i = 0; i < 8; ++i)
            operands[r].of[Operand::INDEX][i] = operand_at<Operand>(run, i, a.epilogue);
        });
      }
      float totals[2][8];
#pragma unroll
      for (int r = 0; r < 2 * BATCH_PAIRS; ++r) {
        if (row_of(r) >= end_row) return;
        if (r % 2 == 0) exchange.add_up(totals, start + r / 2 * PAIR_STEP, threadIdx.x % EIGHTS);
#pragma unroll
        for (int i = 0; HAS_FACTORS && i < 8; ++i)
          totals[r % 2][i] = __fmul_rn(totals[r % 2][i], __uint_as_float(factors.word[i]));
        store(a.out, row_of(r),
              apply_epilogue_vector<8>(totals[r % 2], multipliers, bias, z[r], operands[r],
                                       a.epilogue));
      }
    }
  }
};
