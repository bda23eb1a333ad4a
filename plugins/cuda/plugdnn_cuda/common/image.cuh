// A batch of images whose channels lie in blocks. NCHW has blocks of one, and NHWC has one block.
#pragma once
#include "common/common.cuh"

struct Image {
  char* base;
  i64 image_stride, block_stride, slice_stride;
  Divisor block;
  int row_stride, column_stride, height, width;
};

// The first pixel of a channel.
template <Type T> inline char* plane_of(const Image& t, u32 image, u32 channel) {
  const u32 lane = fast_divmod(channel, t.block);
  return t.base + image * t.image_stride + channel * t.block_stride +
         (is_nibble(T) ? lane / 2 : lane * size_of(T));
}

inline i64 pixel_offset(const Image& t, int y, int x) {
  return i64(y) * t.row_stride + i64(x) * t.column_stride;
}

// Four products of bytes, each signed or not as its type is.
template <Type A, Type B> inline int dot_bytes(u32 a, u32 b, int sum) {
  if constexpr (A == s8 && B == s8)
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  else if constexpr (A == s8) asm("dp4a.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  else if constexpr (B == s8) asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  else asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

// Which of 32 channels lies in this row of a tile of weights, and the other way round. It makes the
// eight columns that a thread has in four mma results adjacent channels.
constexpr int channel_at(int row) { return row & ~30 | (row & 6) << 2 | (row & 24) >> 2; }

// A 1 in each of the first `count` bytes.
constexpr u32 ones(int count) {
  return count >= 4 ? 0x01010101 : count <= 0 ? 0 : 0x01010101 >> 8 * (4 - count);
}
