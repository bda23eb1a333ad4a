// A convolution as an implicit GEMM: its arguments, and where its rows and taps lie.
//
// Rows are output pixels, columns are output channels, and the reduction runs over K tiles of input
// channels and over taps.
//
// Settings  DIMS: spatial axes, 0 if pixels are one flat run. VECTORS: 0, or out and z have
//         adjacent channels, aligned in groups of this many. CHANNELS_INNER: the reduction takes
//         all K tiles of a tap before the next. PIXELS_INNER: adjacent blocks differ in pixels, not
//         channels. PATCH_ROWS: 0, or the rows of a tile that is a rectangle of pixels, PATCH_WIDTH
//         wide, and not a run. UNGROUPED: there is one group.
#pragma once
#include "igemm/borders.cuh"
#include "common/operands.cuh"

struct ConvArguments {
  TensorMap maps[3];  // of x, of weights that are read in place, and of x's last tile
  Pixels x, z, out;
  const char *packed, *bias;
  const int *totals, *missing;
  char* partials;  // Stream-K's workspace
  u64 signal;
  i64 bias_stride;
  Divisor grid[3];  // positions along each axis, which may exceed the outputs; or patches
  Divisor patch[3], pixel_words;  // the inputs of a patch, and the 32-bit words of each
  Divisor column_tiles, lanes;
  Axis axes[3];
  int images, in_channels, out_channels, group_outputs, group_inputs;
  int row_tiles, k_tiles, taps, classes, constant;
  int x_stages, w_stages, x_stage_bytes, x_load_bytes;
  int tail_bytes;  // of a load for the last tile, or 0 if that is like the others
  int backwards;   // whether tiles are taken from the last to the first
  int pace;        // cycles between the loads that first fill x's ring
  EpilogueArguments epilogue;
  Pixels operands[MOST_OPERANDS];
  Bands bands;
};

#include "specialisation.cuh"

// Which tile of channels a block has, and its lane among the blocks that share that tile.
inline int column_of(const ConvArguments& a, u32 block, u32& lane) {
  const u32 inner = fast_divmod(block, PIXELS_INNER ? a.lanes : a.column_tiles);
  lane = PIXELS_INNER ? inner : block;
  return PIXELS_INNER ? block : inner;
}

constexpr bool ONE_BAND = UNGROUPED || WHOLE_COLUMNS || DEPTHWISE;

inline int first_output_of(const ConvArguments& a, int column) {
  return ONE_BAND ? column * COLUMNS : first_output_of(a.bands, column, COLUMNS);
}
inline int end_of_band(const ConvArguments& a, int column) {
  return ONE_BAND ? a.out_channels : end_of_band(a.bands, column, a.out_channels);
}

inline int first_input_of(const ConvArguments& a, int column) {
  return UNGROUPED ? 0
                   : first_input_of(first_output_of(a, column), a.group_outputs, a.group_inputs,
                                    per_chunk(SRC));
}

constexpr int PATCH_PIXELS = PATCH_ROWS ? PATCH_ROWS : 16;

struct Position {
  int image, along[3];
  bool exists;
};

inline Position position_of(const ConvArguments& a, u32 row) {
  Position p = {};
  p.exists = true;
  u32 within = 0;
  if (PATCH_ROWS) within = row % PATCH_PIXELS, row /= PATCH_PIXELS;
#pragma unroll
  for (int i = 0; i < DIMS; ++i) {
    p.along[i] = fast_divmod(row, a.grid[i]);
    if constexpr (PATCH_ROWS) {
      if (i == 0) p.along[i] = p.along[i] * PATCH_WIDTH + within % PATCH_WIDTH;
      if (i == 1) p.along[i] = p.along[i] * (PATCH_ROWS / PATCH_WIDTH) + within / PATCH_WIDTH;
    }
    p.exists &= p.along[i] < a.axes[i].outputs;
  }
  p.image = row;
  p.exists &= p.image < a.images;
  return p;
}

// ADJACENT says that channels are.
template <Type T, bool ADJACENT> inline i64 channel_offset(const Pixels& tensor, int channel) {
  return ADJACENT ? bytes_of(T, channel) : channel * tensor.channel_stride;
}

template <Type T, bool ADJACENT = VECTORS != 0>
inline char* address_of(const Pixels& tensor, const Position& p, int channel) {
  i64 offset = tensor.origin + p.image * tensor.image_stride;
#pragma unroll
  for (int i = 0; i < DIMS; ++i) offset += p.along[i] * tensor.strides[i];
  return tensor.base + offset + channel_offset<T, ADJACENT>(tensor, channel);
}

// Walks over the taps, innermost axis fastest, and starts again after the last.
struct Tap {
  int index[3] = {}, by[3] = {};  // by: how far it lies from the first

  // Passes all the taps on axes below FIRST. Gives whether those were the last.
  template <int FIRST = 0> bool advance(const ConvArguments& a) {
#pragma unroll
    for (int i = FIRST; i < DIMS; ++i) {
      by[i] += a.axes[i].dilation;
      if (++index[i] < a.axes[i].taps) return false;
      index[i] = by[i] = 0;
    }
    return true;
  }
};

// Walks over the reduction: a K tile and a tap at a time or, if WHOLE_K_TILES, all of a K tile's
// taps.
template <bool WHOLE_K_TILES> struct Walk {
  int k_tile = 0;
  Tap tap;

  Walk(const ConvArguments& a, u32 first) {
    if (WHOLE_K_TILES || !DIMS) k_tile = first;
    else if (first) {
      k_tile = CHANNELS_INNER ? first % a.k_tiles : first / a.taps;
      first = CHANNELS_INNER ? first / a.k_tiles : first % a.taps;
#pragma unroll
      for (int i = 0; i < DIMS; first /= a.axes[i++].taps)
        tap.index[i] = first % a.axes[i].taps, tap.by[i] = tap.index[i] * a.axes[i].dilation;
    }
  }

  void advance(const ConvArguments& a) {
    if (!CHANNELS_INNER) k_tile += WHOLE_K_TILES || tap.advance(a);
    else if (++k_tile == a.k_tiles) k_tile = 0, tap.advance(a);
  }
};
