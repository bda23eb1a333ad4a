// What the epilogue reads for each pixel: z, and the binary operands that vary with it.
//
// Settings  EARLY_RESIDUAL: those that vary in every output wait in registers during the main loop.
//         Otherwise they wait in L2.
#pragma once
#include "igemm/forward/channel_table.cuh"

using Residuals = Run<RESIDUAL, RUN>;

struct TileInputs : TilePlaces {
  // Runs of z, and of each binary operand in the first bytes of a RunRoom.
  using RunRoom = Bytes<OPERANDS ? 4 * RUN : 4>;
  static constexpr int EARLY_ROWS = EARLY_RESIDUAL ? THREAD_ROWS : 1,
                       EARLY_SPANS = EARLY_RESIDUAL ? SPANS : 1;
  Residuals z[EARLY_ROWS][EARLY_SPANS];
  RunRoom early_operands[OPERAND_SLOTS][EARLY_ROWS][EARLY_SPANS];
  float row_operands[OPERAND_SLOTS][THREAD_ROWS];

  using TilePlaces::TilePlaces;

  template <Type T, bool ADJACENT>
  Run<T, RUN> load_run(const ConvArguments& a, const Pixels& tensor, const char* from, bool exists,
                       int span) const {
    Run<T, RUN> values = {};
    const int left = exists ? channels_left(a, span) : 0;
    if constexpr (ADJACENT) {
#pragma unroll
      for (int i = 0; i < RUN; i += PIECE)
        if (i < left)
          values.template part<bytes_of(T, PIECE)>(i / PIECE).load(from +
                                                                   bytes_of(T, span * SPAN + i));
    } else {
#pragma unroll
      for (int i = 0; i < RUN; ++i)
        values.template put<T>(
            i, i < left ? load_bits<T>(from, (span * SPAN + i) * tensor.channel_stride) : 0);
    }
    return values;
  }

  // Starts a tensor on its way: into registers, by `keep`, if there is room, and else into L2.
  template <Type T, bool ADJACENT, class Keep>
  void request(const ConvArguments& a, const Pixels& tensor, Keep keep) const {
    const Places from = places_in<T, ADJACENT>(a, tensor);
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row)
#pragma unroll
      for (int span = 0; span < SPANS; ++span) {
        if constexpr (EARLY_RESIDUAL)
          keep(row, span, load_run<T, ADJACENT>(a, tensor, from.at[row], from.exists[row], span));
        else if (ADJACENT && from.exists[row] && channels_left(a, span) > 0)
          asm volatile("prefetch.global.L2 [%0];" ::"l"(from.at[row] + bytes_of(T, span * SPAN)));
      }
  }

  // z, and the binary operands that the channel table does not have.
  void request_residuals(const ConvArguments& a) {
    if constexpr (RESIDUAL != none)
      request<RESIDUAL, VECTORS != 0>(
          a, a.z, [&](int row, int span, Residuals run) { z[row][span] = run; });
    for_operands([&](auto operand) {
      using O = decltype(operand);
      const Pixels& tensor = a.operands[O::INDEX];
      if constexpr (O::FORM == form_per_pixel) {
        const Places from = places_in<O::TYPE, false>(a, tensor);
#pragma unroll
        for (int row = 0; row < THREAD_ROWS; ++row)
          row_operands[O::INDEX][row] =
              from.exists[row] ? operand_value<O::STEP>(Place{from.at[row], 0}, a.epilogue) : 0;
      } else if constexpr (O::FORM != form_per_oc)
        request<O::TYPE, O::FORM == form_axb>(a, tensor, [&](int row, int span, auto run) {
          early_operands[O::INDEX][row][span].take(run);
        });
    });
  }

  template <Type T>
  void prefetch(const ConvArguments& a, const Pixels& tensor, u32 rows_later, int lane) const {
    constexpr int LINES = (bytes_of(T, WARP_COLUMNS) + 127) / 128, PER_LINE = 8 * per_chunk(T);
    const Position p =
        position_of(a, first_row + rows_later + lane % 4 % 2 * 8 + lane % 4 / 2 * ROW_STEP);
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      const int channel = first_channel - lane % 4 * RUN + line * PER_LINE;
      if (p.exists && lane % 4 < THREAD_ROWS && channel < a.out_channels)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(address_of<T>(tensor, p, channel)));
    }
  }

  // Starts those of a tile that is this many rows later on their way into L2, a line for each lane.
  void prefetch_residuals(const ConvArguments& a, u32 rows_later, int lane) const {
    if constexpr (RESIDUAL != none && VECTORS) prefetch<RESIDUAL>(a, a.z, rows_later, lane);
    for_operands([&](auto operand) {
      using O = decltype(operand);
      if constexpr (O::FORM == form_axb)
        prefetch<O::TYPE>(a, a.operands[O::INDEX], rows_later, lane);
    });
  }

  OperandValues<RUN> operands_of(const ConvArguments& a, const SpanConstants& c,
                                 const RunRoom* runs, int row) const {
    OperandValues<RUN> values;
    for_operands([&](auto operand) {
      using O = decltype(operand);
#pragma unroll
      for (int i = 0; i < RUN; ++i)
        values.of[O::INDEX][i] = O::FORM == form_per_oc ? c.operands[O::PLACE][i]
                                 : O::FORM == form_per_pixel
                                     ? row_operands[O::INDEX][row]
                                     : operand_at<O>(runs[O::INDEX], i, a.epilogue);
    });
    return values;
  }
};
