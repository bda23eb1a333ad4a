// What both attention kernels share: their arguments, and which queries a block takes.
//
// Settings  MASK: its type, or none. CAUSAL.
#pragma once
#include "auxiliary/values.cuh"

struct Arguments {
  View<3> q, k, v, mask, out;  // by batch, head and row, with `step` along a row
  Divisor tiles, heads, heads_in_group;
  i64 queries, keys, head_size, value_size;
  float scale, unused;
};

inline float minus_infinity() { return __uint_as_float(0xFF800000); }

// A head's tiles are neighbours, so that they find its keys in the cache. The longest go first.
struct Block {
  u32 tile, head, group, batch;

  Block(const Arguments& a) {
    batch = blockIdx.x;
    tile = u32(a.tiles.size) - 1 - fast_divmod(batch, a.tiles);
    group = head = fast_divmod(batch, a.heads);
    fast_divmod(group, a.heads_in_group);
  }
  char* of_head(const View<3>& view) const {
    return view.base + batch * view.stride[0] + head * view.stride[1];
  }
  char* of_group(const View<3>& view) const {
    return view.base + batch * view.stride[0] + group * view.stride[1];
  }
};

inline float masked(float score, u32 mask) {
  if constexpr (is_float(MASK)) return score + as_float<MASK>(mask);
  else return mask ? score : minus_infinity();
}
