// The weight gradient's arguments, shared by the kernel that multiplies and the one that adds up.
//
// As a GEMM, rows are dy's channels, columns are (tap, channel of x), and the sum runs over pixels.
// A tile of rows has `width` channels of x for each tap: those of its groups, in whole chunks.
// The pixels are cut into ranges, one for each block of `splits` clusters. With more than one, each
// cluster has its own float32 result in the workspace.
//
// Settings  SRC, DST: the types of x and dy, and of the result. DIMS: spatial axes, or 0 for a flat
//         run.
#pragma once
#include "igemm/borders.cuh"
#include "settings.cuh"

struct Image {
  const char* base;
  i64 image_stride, strides[3];  // spatial axes are innermost first
};

struct GradientArguments {
  TensorMap maps[2];  // of x and dy
  Image x, dy;
  float *partials, *bias_partials;  // [split][row][column], and [split][row]
  char *out, *dbias;
  i64 origin, out_stride, in_stride, tap_strides[3];  // of out
  Divisor grid[3], filter[3], width, column_tiles, row_tiles,
      quads;  // quads: a row's columns, in fours
  Axis axes[3];
  int pixels, steps, splits, split_lanes, taps, tile_rows, rows, columns;
  int in_channels, out_channels, group_inputs, group_outputs;
};

// Four adjacent columns of one row, and where they belong in the result.
struct Quad {
  using Result = Bytes<4 * size_of(DST)>;
  int row, input;  // input: the first one's channel within the row's group
  u32 tap;

  Quad(const GradientArguments& a, int row, int tile_row, u32 column) : row(row), tap(column) {
    input = fast_divmod(tap, a.width);
    if (a.group_outputs == a.out_channels) return;
    input += first_input_of(tile_row, a.group_outputs, a.group_inputs, per_chunk(SRC)) -
             row / a.group_outputs * a.group_inputs;
  }

  // Columns of other groups, and padding, belong nowhere.
  bool is_wanted(const GradientArguments& a) const {
    return row < a.out_channels && tap < a.taps && input > -4 && input < a.group_inputs;
  }

  char* address(const GradientArguments& a) const {
    char* to = a.out + a.origin + row * a.out_stride + input * a.in_stride;
    u32 rest = tap;
#pragma unroll
    for (int i = 0; i < DIMS; ++i) to += fast_divmod(rest, a.filter[i]) * a.tap_strides[i];
    return to;
  }

  bool is_vector(const GradientArguments& a, const char* to) const {
    return input >= 0 && input + 4 <= a.group_inputs && a.in_stride == size_of(DST) &&
           u64(to) % sizeof(Result) == 0;
  }

  static Result rounded(const float4& sums) {
    const float values[] = {sums.x, sums.y, sums.z, sums.w};
    Result bits;
#pragma unroll
    for (int i = 0; i < 4; ++i) bits.put<DST>(i, from_float<DST>(values[i]));
    return bits;
  }

  void store(const GradientArguments& a, const float4& sums) const {
    char* const to = address(a);
    const Result bits = rounded(sums);
    if (is_vector(a, to)) return bits.store(to);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (u32(input + i) < a.group_inputs) store_bits<DST>(to + i * a.in_stride, bits.get<DST>(i));
  }
};

inline void add(float4& sums, const float4& part) {
  sums.x += part.x, sums.y += part.y, sums.z += part.z, sums.w += part.w;
}
