// Geometry that the packing kernel and the convolution kernels must agree on.
#pragma once
#include "common/common.cuh"

enum Multiplier { with_wgmma, with_mma, with_wmma, with_dp4a, with_ffma };

// One spatial axis. Outputs in [inner_begin, inner_end) see no padding, and are of class 0.
// Each of the others is a class of its own.
struct Axis {
  int size, outputs, taps, stride, dilation, before, inner_begin, inner_end, classes;
};

inline int input_of(const Axis& axis, int output, int tap) {
  return output * axis.stride - axis.before + tap * axis.dilation;
}

// With no branch, so that a thread's rows are worked out together.
inline int class_of(const Axis& axis, int output) {
  const int kind = 1 + min(output, axis.inner_begin) + max(output - axis.inner_end, 0);
  return u32(output - axis.inner_begin) < u32(axis.inner_end - axis.inner_begin) ? 0 : kind;
}

// The output of a border class, or -1 for class 0.
inline int example_of(const Axis& axis, int kind) {
  return kind <= axis.inner_begin ? kind - 1 : kind - 1 - axis.inner_begin + axis.inner_end;
}

// Tiles of output channels start afresh with each band, which is all the channels or whole groups.
// A tile that ends with its band reads no inputs of the next group.
struct Bands {
  int outputs, tiles;  // of each
};

inline int first_output_of(const Bands& bands, int column, int columns) {
  return u32(column) / bands.tiles * bands.outputs + u32(column) % bands.tiles * columns;
}
inline int end_of_band(const Bands& bands, int column, int out_channels) {
  return min(int(u32(column) / bands.tiles + 1) * bands.outputs, out_channels);
}

// The first input channel that a tile of output channels reads, rounded down to 16 bytes.
inline int first_input_of(int first_output, int group_outputs, int group_inputs, int per_chunk) {
  return first_output / group_outputs * group_inputs / per_chunk * per_chunk;
}

// The row of a packed tile that makes a thread's accumulators `run` adjacent channels.
inline int packed_row_of(int channel, int run) {
  const int span = 4 * run, within = channel % span, lane = within / run, i = within % run;
  return channel - within + i / 2 * 8 + lane * 2 + i % 2;
}
