// Writing a depthwise convolution's outputs.
//
// Settings  CHANNELS: how many a thread computes, all adjacent in memory. OUT_RUN: pixels in one
//         store. OUT_STRIDE: bytes from one pixel to the next.
#pragma once
#include "common/image_convolution.cuh"
#include "depthwise/window.cuh"

using Down = Window<DOWN>;
using Across = Window<ACROSS>;

// The outermost axis of a 3-D convolution.
struct Depth {
  Divisor outputs;
  int size, taps, stride, dilation, before;
};

struct DepthwiseArguments {
  Operands io;
  Tiling down, across;
  Depth depth;
  Divisor multiplier;
  Divisor inner,
      outer;  // groups of channels that threads or blocks go through before, and after, the tiles
  Divisor loaded_rows, loaded_runs;  // the most that a block copies to shared memory
  u32 count;
  int group_inputs;
};

// Where a block's outputs start, if it has this many channels of one image.
struct BlockTile {
  u32 image = blockIdx.x, channel;
  int y, x;

  BlockTile(const DepthwiseArguments& a, int channels) {
    const u32 inner = fast_divmod(image, a.inner);
    x = fast_divmod(image, a.across.tiles) * Across::TILE;
    y = fast_divmod(image, a.down.tiles) * Down::TILE;
    channel = (fast_divmod(image, a.outer) * u32(a.inner.size) + inner) * channels;
  }
};

struct Writer {
  const Operands& io;
  ChannelConstants constants[CHANNELS];
  const char* z;
  char* out;
  const char* planes[OPERAND_SLOTS];
  OperandValues<CHANNELS> per_channel;

  // If it is `deferred`, the kernel calls `divide` before it writes.
  Writer(const Operands& io, u32 image, u32 channel, u32 slice = 0, bool deferred = false)
      : io(io),
        z(plane_of<RESIDUAL>(io.z, image, channel) + slice * io.z.slice_stride),
        out(plane_of<DST>(io.out, image, channel) + slice * io.out.slice_stride) {
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) constants[c].fetch(io, channel + c);
    for_operands([&](auto operand) {
      using O = decltype(operand);
      const Pixels& tensor = io.operands[O::INDEX];
      planes[O::INDEX] = tensor.base + image * tensor.image_stride +
                         channel * tensor.channel_stride + slice * tensor.strides[2];
      if constexpr (O::FORM == form_per_oc) load_operand<O>(per_channel.of[O::INDEX], 0, 0);
    });
    if (!deferred) divide();
  }

  void divide() {
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) constants[c].divide(io);
  }

  // The thread's channels of one pixel.
  template <class O> void load_operand(float* values, int y, int x) const {
    const Pixels& tensor = io.operands[O::INDEX];
    const char* const pixel = planes[O::INDEX] + y * tensor.strides[1] + x * tensor.strides[0];
    Run<O::TYPE, CHANNELS> run;
    if constexpr (O::FORM == form_axb) run.load(pixel);
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
      const Place place = {pixel, O::FORM == form_per_pixel ? 0 : c * tensor.channel_stride};
      if constexpr (O::FORM == form_axb) values[c] = operand_at<O>(run, c, io.epilogue);
      else values[c] = operand_value<O::STEP>(place, io.epilogue);
    }
  }

  // For N outputs of a row, from x on. Those past its end repeat the last pixel.
  template <int N> OperandValues<N> operands_at(int y, int x) const {
    OperandValues<N> values;
    for_operands([&](auto operand) {
      using O = decltype(operand);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        float* const value = values.of[O::INDEX] + j;
        if constexpr (O::FORM == form_per_oc) *value = per_channel.of[O::INDEX][j % CHANNELS];
        else if (j % CHANNELS == 0)
          load_operand<O>(value, y, min(x + j / CHANNELS, io.out.width - 1));
      }
    });
    return values;
  }

  // COUNT pixels of a row, from x on. If WHOLE, they all exist.
  template <int COUNT, bool WHOLE = false>
  void write(const Sum (&sums)[COUNT][CHANNELS], int y, int x) const {
    constexpr int N = OUT_RUN * CHANNELS;
    if (y >= io.out.height) return;
    // z may be the output, so the compiler would not move these loads ahead of the stores.
    Run<RESIDUAL, N> residuals[COUNT / OUT_RUN] = {};
    if constexpr (RESIDUAL != none) {
#pragma unroll
      for (int i = 0; i < COUNT; i += OUT_RUN)
        if (x + i < io.out.width)
          residuals[i / OUT_RUN].load(z + pixel_offset(io.z, y, x) + i * i64(io.z.column_stride));
    }
    char* const first = out + pixel_offset(io.out, y, x);
    // Bytes are far cheaper to round four at a time, even if they are then stored apart.
    constexpr int RUNS = size_of(DST) == 1 && N < 4 ? 4 / N : 1;
#pragma unroll
    for (int i = 0; i < COUNT; i += RUNS * OUT_RUN) {
      Sum run[RUNS * N];
      Run<RESIDUAL, RUNS * N> residual = {};
      if constexpr (RUNS == 1) residual = residuals[i / OUT_RUN];
#pragma unroll
      for (int j = 0; j < RUNS * N; ++j) {
        const int pixel = min(i + j / CHANNELS, COUNT - 1);
        run[j] = sums[pixel][j % CHANNELS];
        if (RUNS > 1)
          residual.template put<RESIDUAL>(j,
                                          residuals[pixel / OUT_RUN].template get<RESIDUAL>(j % N));
      }
      auto outputs = apply_channel_epilogues<RUNS * N, CHANNELS>(
          run, constants, residual, operands_at<RUNS * N>(y, x + i), io.epilogue);
#pragma unroll
      for (int pixel = i; pixel < min(i + RUNS * OUT_RUN, COUNT); pixel += OUT_RUN) {
        if (WHOLE || x + pixel < io.out.width)
          outputs.template part<N * size_of(DST)>(0).store(first + pixel * i64(OUT_STRIDE));
        outputs.word[0] >>= 8 * N % 32;
      }
    }
  }
};
