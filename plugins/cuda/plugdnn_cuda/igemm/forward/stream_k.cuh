// Stream-K that is reproducible and keeps the fused epilogue.
//
// Work    The loads of all a column's tiles form one range, cut evenly over its lanes of blocks. A
//         block takes its tiles last first. So the only tile that it leaves unfinished comes first,
//         and the only one that others began comes last, when their sums are ready.
// Sums    The block with a tile's last load adds the others' sums in a fixed order, and runs the
//         epilogue. It waits only for blocks of lower index, which GPUs start earlier, though CUDA
//         does not promise it. CUB's scans rely on the same.
// Flags   The workspace may hold anything, so "ready" is the launch's random 64-bit signal, and the
//         reader wipes it. Nothing needs zeroing beforehand.
#pragma once
#include "igemm/forward/tile.cuh"

struct Loads {
  int first, end;

  static Loads share(u32 total, u32 part, u32 parts) {
    const u32 each = total / parts, rest = total % parts, first = part * each + min(part, rest);
    return {int(first), int(first + each + (part < rest))};
  }
  Loads within(int tile, int loads_of_tile) const {
    return {max(first - tile * loads_of_tile, 0), min(end - tile * loads_of_tile, loads_of_tile)};
  }
};

// Each warp has a flag and its sums in the workspace, and deals with the same warp of other blocks.
template <int WARPS> struct Exchange {
  static constexpr int VECTORS_EACH = ROW_BLOCKS * WARP_SUMS / 4, FLAG_BYTES = 128;
  using Four = either<INTEGER_SUMS, int4, float4>;
  const ConvArguments& a;
  int column, warp, lane;

  char* slot(u32 block_lane) const {
    const u32 block = block_lane * u32(a.column_tiles.size) + column;
    return a.partials + i64(block * WARPS + warp) * (FLAG_BYTES + VECTORS_EACH * 32 * 16);
  }

  void give(const WarpTile& tile, u32 block_lane) const {
    char* const flag = slot(block_lane);
#pragma unroll
    for (int v = 0; v < VECTORS_EACH; ++v) {
      const Sum* sums = tile.sums[4 * v / WARP_SUMS] + 4 * v % WARP_SUMS;
      __stcg(reinterpret_cast<Four*>(flag + FLAG_BYTES) + 32 * v + lane,
             Four{sums[0], sums[1], sums[2], sums[3]});
    }
    __syncwarp();
    if (lane == 0)
      asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(a.signal) : "memory");
  }

  void take(WarpTile& tile, u32 block_lane, int tile_start, int total) const {
    do {
      char* const flag = slot(--block_lane);
      u64 seen;
      do asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
      while (seen != a.signal);
#pragma unroll
      for (int v = 0; v < VECTORS_EACH; ++v) {
        const Four part = __ldcg(reinterpret_cast<const Four*>(flag + FLAG_BYTES) + 32 * v + lane);
        Sum* sums = tile.sums[4 * v / WARP_SUMS] + 4 * v % WARP_SUMS;
        sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
      }
      __syncwarp();
      if (lane == 0) *reinterpret_cast<u64*>(flag) = 0;
    } while (Loads::share(total, block_lane, a.lanes.size).first > tile_start);
  }
};
