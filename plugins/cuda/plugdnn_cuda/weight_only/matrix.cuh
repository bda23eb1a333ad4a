// A matrix with any strides, in bytes.
#pragma once
#include "common/common.cuh"

struct Matrix {
  char* base;
  i64 row_stride, column_stride;
};

inline char* element(const Matrix& m, i64 row, i64 column) {
  return m.base + row * m.row_stride + column * m.column_stride;
}
