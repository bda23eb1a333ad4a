// A depthwise filter's window over a tile of outputs, known at compile time.
//
// Output r and tap k meet position SHIFT + r * STRIDE + k * DILATION of the tile's input, in which
// UP - 1 zeros follow each value. UP is the stride of a transposed convolution. SHIFT makes the
// tile's input start on a value, and on a whole vector of them. Inputs from FIRST_SURE to END_SURE
// lie in the image for every tile, so they need no test.
#pragma once
#include "common/image.cuh"

template <class SETTING> struct Window {
  static constexpr int TAPS = SETTING::at(0), STRIDE = SETTING::at(1), UP = SETTING::at(2);
  static constexpr int DILATION = SETTING::at(3), SHIFT = SETTING::at(4), TILE = SETTING::at(5);
  static constexpr int FIRST_SURE = SETTING::at(6), END_SURE = SETTING::at(7);
  static constexpr int STEP = TILE * STRIDE / UP;  // inputs from one tile to the next
  static_assert(TILE * STRIDE % UP == 0, "every tile must start in the same phase");

  static constexpr int position(int output, int tap) {
    return SHIFT + output * STRIDE + tap * DILATION;
  }
  static constexpr int extent(int outputs) { return position(outputs - 1, TAPS - 1) / UP + 1; }
  static bool inside(int first, int input, int size) {
    return (input >= FIRST_SURE && input < END_SURE) || u32(first + input) < size;
  }
  // The input that they meet, or -1.
  static constexpr int input(int output, int tap) {
    return position(output, tap) % UP ? -1 : position(output, tap) / UP;
  }
  // The tap by which they meet, or -1. A loop that searched for it would be too long for NVRTC to
  // unroll.
  static constexpr int tap(int output, int input) {
    const int reach = input * UP - position(output, 0);
    return reach < 0 || reach % DILATION || reach / DILATION >= TAPS ? -1 : reach / DILATION;
  }
  // The inputs that a tile meets. A wide dilation leaves gaps, which would be slow to compile away.
  static constexpr bool GAPS = UP == 1 && DILATION > (TILE - 1) * STRIDE;
  static constexpr int inputs_met() { return GAPS ? TILE * TAPS : extent(TILE); }
  static constexpr int input_met(int i) { return GAPS ? input(i % TILE, i / TILE) : i; }
};

struct Tiling {
  Divisor tiles;
  int origin;  // the first tile's first input
};

// A tile's pixels in one row, with CHANNELS channels each, loaded RUN pixels at a time. Pixels that
// nothing reads cost nothing, since the compiler drops their loads. The stride is compiled in,
// which makes every address in the row an immediate offset.
template <Type T, class Across, int CHANNELS, int RUN, int PIXEL_STRIDE> struct PixelRow {
  static_assert(CHANNELS == 1 || RUN == 1, "a vector runs along the channels or along the row");
  static constexpr int PIECES = (Across::extent(Across::TILE) + RUN - 1) / RUN;
  static constexpr int PIECE_BYTES = CHANNELS * RUN * size_of(T);
  Bytes<PIECE_BYTES> pieces[PIECES];

  PixelRow(const Image& image, const char* plane, int y, int x, bool row_inside, u32 padding = 0) {
    const char* first = plane + pixel_offset(image, y, x);
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
#pragma unroll
      for (u32& word : pieces[i].word) word = padding;
      if (row_inside & Across::inside(x, i * RUN, image.width))
        pieces[i].load(first + i * RUN * i64(PIXEL_STRIDE));
    }
  }

  float at(int pixel, int channel) const {
    return as_float<T>(pieces[pixel / RUN].template get<T>(pixel % RUN + channel));
  }
};
