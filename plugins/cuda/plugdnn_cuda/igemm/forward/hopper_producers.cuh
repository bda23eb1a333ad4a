// The warps of hopper.cu that fill the stages: with x, with weights, and with x's zero point.
#pragma once
#include "igemm/forward/hopper_block.cuh"

// Where a tile's loads of x start.
struct Corner {
  int image, along[3] = {};

  Corner(const ConvArguments& a, int tile) {
    // A block that only keeps its cluster company loads a real tile, and stores nothing.
    const Position p = position_of(a, min(tile, a.row_tiles - 1) * ROWS);
    image = p.image;
#pragma unroll
    for (int i = 0; i < DIMS; ++i) along[i] = input_of(a.axes[i], p.along[i], 0);
  }
};

inline void load_x(const Block& b) {
  const ConvArguments& a = b.a;
  // The map counts nibbles as bytes.
  constexpr int PACKING = is_nibble(SRC) ? 2 : 1;
  const int first_input = first_input_of(a, b.column) / PACKING;
  Cursor x;
  int tile = b.first_tile;
  Corner corner(a, tile);
  pin(corner.image), pin(corner.along);
  meet_after_setup();
  wait_for_earlier_kernels(), let_next_kernel_start();
  u32 due = clock(), paced_loads = HALO || RESIDENT || !a.pace ? 0 : a.x_stages;
  for (;; corner = Corner(a, tile)) {
    const Loads loads = b.loads_in(tile);
    const bool is_tail = !BOX && a.tail_bytes && tile >= a.row_tiles - 1;
    const TensorMap* const map = b.maps + 2 * is_tail;
    const u32 bytes = is_tail ? a.tail_bytes : HALO ? a.x_load_bytes : ROWS * X_K_TILE;
    Walk<HALO> walk(a, loads.first);
#pragma unroll 1
    for (int load = loads.first; load < loads.end; ++load, walk.advance(a), x.advance(a.x_stages)) {
      if (paced_loads) {
        while (due - u32(clock()) - 1 < u32(a.pace)) {
        }  // A clock that jumps ends the wait.
        due += a.pace, --paced_loads;
      }
      const u32 full = b.barrier(b.control.x_full, x.stage);
      barrier_wait(b.barrier(b.control.x_empty, x.stage), x.parity ^ 1);
      const int channel = first_input + walk.k_tile * (X_K_TILE / size_of(SRC));
      if (!elect_one()) continue;
      barrier_expect(full, bytes);
      const u32 stage = b.x_ring + x.stage * a.x_stage_bytes;
      if constexpr (BOX) load_box<DIMS>(stage, map, full, channel, corner.along, corner.image);
      else load_pixels<DIMS>(stage, map, full, channel, corner.along, corner.image, walk.tap.by);
    }
    if (!b.has(tile += b.tile_step)) return;
  }
}

// A warp copies 32 rows of a K tile, a few at a time. Each lane brings the pixel of one of them.
struct RowCopier {
  static constexpr int BYTES = X_PIECE > 4 ? 8 : 4, PIECES = K_TILE / BYTES;
  static constexpr int AT_ONCE = 32 / PIECES, BATCH = 4;
  int lane, byte, bytes;
  Bytes<BYTES> padding;

  RowCopier(const ConvArguments& a, int lane, int first_byte)
      : lane(lane),
        byte(first_byte + lane % PIECES * BYTES),
        bytes(min(max(a.in_channels * size_of(SRC) - byte, 0), BYTES)) {
    const u32 zero_points = INTEGER_SUMS ? (a.epilogue.x_zero & 255) * 0x01010101u : 0;
    // Past the last channel it is 0, which adds nothing to a row's sum of x.
#pragma unroll
    for (u32& word : padding.word) word = __funnelshift_lc(zero_points, 0, 8 * bytes);
  }

  void copy(u32 stage, const char* own, bool is_row, bool inside) const {
    const u32 rows = __ballot_sync(~0u, is_row), pixels = __ballot_sync(~0u, is_row & inside);
    const u32 copied = (bytes ? pixels : 0) >> lane / PIECES,
              padded = rows >> lane / PIECES & ~copied;
    auto place = [&](int i) { return stage + swizzled((32 * i + lane) * BYTES, K_TILE); };
#pragma unroll
    for (int first = 0; first < PIECES; first += BATCH) {
      const char* from[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        from[i] = byte + reinterpret_cast<const char*>(
                             __shfl_sync(~0u, u64(own), (first + i) * AT_ONCE + lane / PIECES));
#pragma unroll
      for (int i = first; i < first + BATCH; ++i) {
        const bool wanted = copied >> i * AT_ONCE & 1;
        if constexpr (X_PIECE >= 4) copy_piece_if<BYTES>(place(i), from[i - first], wanted);
        else if (wanted)
          store_shared(place(i), Bytes<4>{fetch_chunk<X_PIECE>(from[i - first], bytes).word[0]});
      }
    }
#pragma unroll
    for (int i = 0; i < PIECES; ++i)
      if (padded >> i * AT_ONCE & 1) store_shared(place(i), padding);
  }
};

// In place of load_x.
inline void copy_x(const Block& b, int warp, int lane) {
  const ConvArguments& a = b.a;
  const int first_byte = first_input_of(a, b.column) * size_of(SRC);
  const u32 rows = HALO ? u32(a.x_load_bytes) / K_TILE : ROWS;
  wait_for_earlier_kernels(), let_next_kernel_start();
  Cursor x;
  for (int tile = b.first_tile; b.has(tile); tile += b.tile_step) {
    const Loads loads = b.loads_in(tile);
    Walk<HALO> walk(a, loads.first);
#pragma unroll 1
    for (int load = loads.first; load < loads.end; ++load, walk.advance(a), x.advance(a.x_stages)) {
      const RowCopier copier(a, lane, first_byte + walk.k_tile * K_TILE);
      barrier_wait(b.barrier(b.control.x_empty, x.stage), x.parity ^ 1);
#pragma unroll 1
      for (u32 first = 32 * warp; first < rows; first += 32 * COPYING_WARPS) {
        const Position p = position_of(a, u32(tile) * ROWS + first + lane);
        const char* pixel = a.x.base + u32(p.image) * a.x.image_stride;
        bool inside = p.image < a.images;
#pragma unroll
        for (int i = 0; i < DIMS; ++i) {
          const u32 at = input_of(a.axes[i], p.along[i], 0) + walk.tap.by[i];
          inside &= at < a.axes[i].size;
          pixel += at * a.x.strides[i];
        }
        copier.copy(b.x_ring + x.stage * a.x_stage_bytes + first * K_TILE, pixel,
                    first + lane < rows, inside);
      }
      const u32 full = b.barrier(b.control.x_full, x.stage);
      barrier_arrive_after_copies(full);
      __syncwarp();
      barrier_arrive_if(full, lane == 0);  // for the plain stores
    }
  }
  commit_copies(), wait_for_copies<0>();
}

inline void load_weights(const Block& b) {
  const ConvArguments& a = b.a;
  constexpr int SHARE = W_STAGE_BYTES / MULTICAST;
  const int share = MULTICAST > 1 ? b.rank * SHARE : 0;
  const char* const first = a.packed + i64(b.column) * a.k_tiles * a.taps * TAP_BYTES + share;
  meet_after_setup();
  if (!a.constant) wait_for_earlier_kernels();
  Cursor w;
  for (int tile = b.first_tile; b.has(tile); tile += b.tile_step) {
    const Loads loads = b.loads_in(tile);
#pragma unroll 1
    for (int step = loads.first * b.steps_of_load(); step < loads.end * b.steps_of_load();
         ++step, w.advance(a.w_stages)) {
      const u32 full = b.barrier(b.control.w_full, w.stage);
      if (!RESIDENT) barrier_wait(b.barrier(b.control.w_empty, w.stage), w.parity ^ 1);
      if (!elect_one()) continue;
      barrier_expect(full, W_STAGE_BYTES);
      const u32 stage = b.w_ring + w.stage * W_STAGE_BYTES;
      if constexpr (IN_PLACE) {
        const u32 index = step * STEP_TAPS, taps = DIMS ? a.taps : 1;
        const u32 k_tile = CHANNELS_INNER ? index % a.k_tiles : index / taps,
                  tap = CHANNELS_INNER ? index / a.k_tiles : index % taps;
#pragma unroll
        for (int t = 0; t < STEP_TAPS; ++t)
          load_filters(stage + t * TAP_BYTES, b.maps + 1, full,
                       (tap + t) * a.in_channels + k_tile * (K_TILE / size_of(SRC)),
                       b.column * (COLUMNS / SPAN));
      } else load_bytes<MULTICAST>(stage + share, first + i64(step) * W_STAGE_BYTES, SHARE, full);
    }
    if (RESIDENT) return;
  }
  // The block must outlive the last arrivals from the others.
  if (MULTICAST > 1)
    for (int i = 0; i < a.w_stages; ++i, w.advance(a.w_stages))
      barrier_wait(b.barrier(b.control.w_empty, w.stage), w.parity ^ 1);
}

// A thread looks after every 64th row of a stage.
inline void pad_stages(const Block& b) {
  const ConvArguments& a = b.a;
  const u32 word = is_nibble(SRC) ? (a.epilogue.x_zero & 15) * 0x11111111u
                                  : (a.epilogue.x_zero & 255) * 0x01010101u;
  const u32 own = threadIdx.x % TABLE_THREADS, rows = u32(a.x_load_bytes) / X_K_TILE;
  Cursor x;
  for (int tile = b.first_tile; b.has(tile); tile += b.tile_step) {
    u32 padding = 0;  // a bit for each of those rows
#pragma unroll 1
    for (u32 first = 0; first * TABLE_THREADS < rows; first += 4)
#pragma unroll
      for (u32 n = 0; n < 4; ++n) {  // Their divisions overlap.
        const u32 row = own + (first + n) * TABLE_THREADS;
        const Position p = position_of(a, u32(tile) * ROWS + row);
        bool outside = false;
#pragma unroll
        for (int i = 0; i < DIMS; ++i)
          outside |= u32(p.along[i] - a.axes[i].before) >= a.axes[i].size;
        padding |= (outside && row < rows) << (first + n);
      }
    const Loads loads = b.loads_in(tile);
#pragma unroll 1
    for (int load = loads.first; load < loads.end; ++load, x.advance(a.x_stages)) {
      barrier_wait(b.barrier(b.control.x_full, x.stage), x.parity);
#pragma unroll 1
      for (u32 left = padding; left; left &= left - 1) {
        const u32 row = b.x_ring + x.stage * a.x_stage_bytes +
                        (own + (__ffs(left) - 1) * TABLE_THREADS) * X_K_TILE;
#pragma unroll
        for (int byte = 0; byte < X_K_TILE; byte += 16)
          *static_cast<uint4*>(__cvta_shared_to_generic(swizzled(row + byte, X_K_TILE))) = {
              word, word, word, word};
      }
      publish_shared_memory();
      barrier_arrive(b.barrier(b.control.x_padded, x.stage));
    }
  }
}
