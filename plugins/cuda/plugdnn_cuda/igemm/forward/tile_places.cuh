// Which outputs a thread has, and where they lie in a tensor.
//
// Sums lie as mma and wgmma have them: in each 16 x 8 block, lane l holds rows l / 4 and l / 4 + 8
// of columns 2 (l % 4) and the next.
//
// Settings  COLUMNS: output channels of a block. WARP_COLUMNS, ROW_BLOCKS, ROW_STEP: a warp has
//         ROW_BLOCKS blocks of 16 rows, ROW_STEP apart. WHOLE_COLUMNS: no tile has a channel tail.
#pragma once
#include "igemm/forward/gemm.cuh"
#include "common/epilogue_vector.cuh"

constexpr int WARP_SUMS = WARP_COLUMNS / 2, THREAD_ROWS = 2 * ROW_BLOCKS;
// Thanks to the packed order, a thread has RUN adjacent channels in every SPAN.
constexpr int LONGEST_RUN = WARP_COLUMNS / 4 & -(WARP_COLUMNS / 4);  // a power of two
constexpr int RUN = 16 / size_of(DST) < LONGEST_RUN ? 16 / size_of(DST) : LONGEST_RUN;
constexpr int SPAN = 4 * RUN, SPANS = WARP_COLUMNS / SPAN;
// The channels of one load or store.
constexpr int PIECE = VECTORS && VECTORS < RUN ? VECTORS : RUN;

struct TilePlaces {
  u32 first_row;  // this thread's, in the whole GEMM
  int first_channel, column;

  // Only groups need the block's `column`.
  TilePlaces(u32 warp_row, int warp_channel, int lane, int column = 0)
      : first_row(warp_row + lane / 4),
        first_channel(warp_channel + lane % 4 * RUN),
        column(column) {}

  Position position(const ConvArguments& a, int row) const {
    return position_of(a, first_row + row / 2 * ROW_STEP + row % 2 * 8);
  }

  // A value for each row. Neighbouring lanes have the same rows, so they share out the divisions.
  template <class T, class Of>
  void for_rows(const ConvArguments& a, T (&values)[THREAD_ROWS], Of of) const {
    constexpr int SHARERS = !DIMS ? 1 : THREAD_ROWS % 4 ? 2 : 4;
#pragma unroll
    for (int first = 0; first < THREAD_ROWS; first += SHARERS) {
      const T own = of(position(a, first + threadIdx.x % SHARERS));
#pragma unroll
      for (int i = 0; i < SHARERS; ++i)
        values[first + i] = SHARERS > 1 ? __shfl_sync(~0u, own, i, SHARERS) : own;
    }
  }

  // Where the thread's first channel lies in each row of a tensor.
  struct Places {
    char* at[THREAD_ROWS];
    bool exists[THREAD_ROWS];
  };
  template <Type T, bool ADJACENT = VECTORS != 0>
  Places places_in(const ConvArguments& a, const Pixels& tensor) const {
    Places places = {};
    if constexpr (T != none) {
      i64 offsets[THREAD_ROWS];
      for_rows(a, places.exists, [](const Position& p) { return p.exists; });
      for_rows(a, offsets,
               [&](const Position& p) { return address_of<T>(tensor, p, 0) - tensor.base; });
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row)
        places.at[row] =
            tensor.base + offsets[row] + channel_offset<T, ADJACENT>(tensor, first_channel);
    }
    return places;
  }

  int channels_left(const ConvArguments& a, int span) const {
    return WHOLE_COLUMNS ? RUN : end_of_band(a, column) - first_channel - span * SPAN;
  }
};
