// Pooling and resizing give each thread one output pixel's vector of channels.
//
// Settings  SRC: x's type. VECTOR, and ACCESSES for x and the output. ORDER: the axes N, C and
//           space by number, in the order that threads take them. MOVES: nothing is converted.
#pragma once
#include "auxiliary/values.cuh"

constexpr int AXES = ORDER::size, DIMS = AXES - 2;
constexpr Access FROM = Access(ACCESSES::at(0)), TO = Access(ACCESSES::at(1));
using Pixel = Vector<SRC, VECTOR, FROM>;
using Coordinate = either<WIDE, i64, int>;

struct Images {
  View<AXES> x, out;
  Divisor extents[AXES];  // of the output, with its channels in vectors
  i64 threads;

  Position<AXES> position() const {
    Position<AXES> at;
    Index rest = global_thread();
#pragma unroll
    for (int i = 0; i < AXES - 1; ++i)
      at.digit[ORDER::at(i)] = fast_divmod(rest, extents[ORDER::at(i)]);
    at.digit[ORDER::at(AXES - 1)] = rest;
    return at;
  }
  // The first pixel of x in this image and these channels.
  const char* origin(const Position<AXES>& at) const {
    return x.base + i64(at.digit[0]) * x.stride[0] + i64(at.digit[1]) * x.stride[1];
  }
};
