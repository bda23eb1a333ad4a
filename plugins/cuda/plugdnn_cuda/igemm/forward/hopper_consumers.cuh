// The warpgroups of hopper.cu that multiply the stages, and then run the epilogue.
#pragma once
#include "igemm/forward/hopper_block.cuh"

// The stages that the products in flight are reading, as their `empty` barriers, or 0.
struct Held {
  u32 x = 0, w = 0;

  void release(int lane) const {
    if (x && lane == 0) barrier_arrive(x);
    if (!RESIDENT && MULTICAST == 1 && w && lane == 0) barrier_arrive(w);
    if (MULTICAST > 1 && w && lane < MULTICAST) barrier_arrive_in(w, lane);
  }
};

inline void pin(WarpTile& tile) {
#pragma unroll
  for (int block = 0; block < ROW_BLOCKS; ++block) {
    pin(tile.sums[block]);
    if (WEIGHT_ZERO) pin(tile.x_sums[block]);
  }
}

// With PIXELS_ON_N, turns each 16 x 16 block of sums from wgmma's order into the epilogue's, or
// back.
inline void swap_axes(WarpTile& tile) {
#pragma unroll
  for (int block = 0; block < ROW_BLOCKS; ++block) {
    uint2(&pairs)[4] = reinterpret_cast<uint2(&)[4]>(tile.sums[block]);
    const uint2 turned[] = {transposed(pairs[0]), transposed(pairs[2]), transposed(pairs[1]),
                            transposed(pairs[3])};
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = turned[i];
  }
}

// The sums of one wgmma, if they are promoted to float32.
constexpr int WGMMA_BLOCKS = PIXELS_ON_N ? 1 : ROW_BLOCKS;
using PartialSums = Sum[is_float8(SRC) ? ROW_BLOCKS * WARP_SUMS / WGMMA_BLOCKS : 1];

// One step's products. In units of 16 bytes: where the warpgroup's first row and the weights start,
// and how far it is from one tap's rows to the next's, and from 8 rows to the next 8.
struct Step {
  static constexpr int SLICES = K_TILE / 32, PRODUCTS = STEP_TAPS * SLICES;
  // The next consumer needs about 200 cycles to start, which the products after this one cover.
  static constexpr int LAST_PRODUCTS =
      (400 + ROW_BLOCKS * WARP_COLUMNS - 1) / (ROW_BLOCKS * WARP_COLUMNS);
  // In FP8 it starts at once, so that each multiplies while the other promotes.
  static constexpr int HANDOVER =
      PRODUCTS > LAST_PRODUCTS && !is_float8(SRC) ? PRODUCTS - LAST_PRODUCTS : 0;
  u32 pixels, weights, across, down, group_step, ones, next_turn;
  bool accumulate, hands_over;

  u32 tap_offset(int i) const {
    return i / SLICES % STEP_WIDTH * across + i / SLICES / STEP_WIDTH * down;
  }
  u64 weights_of(int i) const {
    return matrix<K_TILE>(weights + i / SLICES * (TAP_BYTES / 16) + i % SLICES * 2);
  }
  u64 rows_of(int i, int block) const {
    return matrix<K_TILE>(pixels + tap_offset(i) + i % SLICES * 2 + block * 8 * group_step,
                          group_step);
  }
  void hand_over(int i) const {
    if (CONSUMERS > 1 && i == HANDOVER) barrier_arrive_if(next_turn, hands_over);
  }

  template <class Tile> void from_shared_memory(Tile& tile) const {
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < PRODUCTS; ++i) {
      hand_over(i);
#pragma unroll
      for (int block = 0; block < WGMMA_BLOCKS; ++block) {
        const u64 rows = rows_of(i, block);
        if constexpr (PIXELS_ON_N)
          wgmma(reinterpret_cast<Sum(&)[sizeof(tile.sums) / 4]>(tile.sums), weights_of(i), rows,
                accumulate || i);
        else wgmma(tile.sums[block], rows, weights_of(i), accumulate || i);
        if constexpr (WEIGHT_ZERO)
          wgmma_row_sums(tile.x_sums[block], rows, matrix<32>(ones), accumulate || i);
      }
    }
    wgmma_commit();
  }

  // Blocks of rows take turns, so that they need only one set of partial sums between them.
  template <int N> void with_promotion(WarpTile& tile, Sum (&partial)[N]) const {
    // Products, of 32 terms each. With 6, a sum of positive terms would be off by more than 1e-3.
    constexpr int PERIOD = 4;
#pragma unroll
    for (int first = 0; first < PRODUCTS; first += PERIOD)
#pragma unroll
      for (int block = 0; block < WGMMA_BLOCKS; ++block) {
        wgmma_begin();
#pragma unroll
        for (int i = first; i < first + PERIOD && i < PRODUCTS; ++i) {
          if (block == 0) hand_over(i);
          if constexpr (PIXELS_ON_N) wgmma(partial, weights_of(i), rows_of(i, block), i > first);
          else wgmma(partial, rows_of(i, block), weights_of(i), i > first);
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(partial);
#pragma unroll
        for (int i = 0; i < N; ++i) tile.sums[block + i / WARP_SUMS][i % WARP_SUMS] += partial[i];
        pin(tile);
      }
  }

  // 32 bytes of a row make two slices, each with its even channels first, as the weights have them.
  template <class Tile> void from_nibbles(Tile& tile) const {
    constexpr u32 LOW = 0x0F0F0F0F, OFFSET = SRC == s4 ? 0x08080808 : 0;
    const u32 own = 16 * pixels + (threadIdx.x % 128 / 32 * 16 + threadIdx.x % 16) * X_K_TILE +
                    threadIdx.x % 32 / 16 * 16;
#pragma unroll
    for (int i = 0; i < PRODUCTS; i += 2) {
      Bytes<16> packed[ROW_BLOCKS];
#pragma unroll
      for (int block = 0; block < ROW_BLOCKS; ++block)
        packed[block] = load_matrices<false>(
            swizzled(own + 16 * (tap_offset(i) + i % SLICES), X_K_TILE) + block * 64 * X_K_TILE);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        int rows[ROW_BLOCKS][4];
#pragma unroll
        for (int block = 0; block < ROW_BLOCKS; ++block) {
#pragma unroll
          for (int j = 0; j < 4; ++j)
            rows[block][j] = (packed[block].word[2 * half + j % 2] >> j / 2 * 4 & LOW) ^ OFFSET;
          pin(rows[block]);
        }
        wgmma_begin();
        hand_over(i + half);
#pragma unroll
        for (int block = 0; block < ROW_BLOCKS; ++block)
          wgmma(tile.sums[block], rows[block], weights_of(i + half), accumulate || i + half);
        wgmma_commit();
        wgmma_wait<1>();  // The products before these have read their registers, which the next
                          // reuse.
      }
    }
  }
};

// Adds `steps` steps' products to a tile's sums, or replaces them. Near the end, it gives the next
// consumer its turn.
template <class Tile>
inline void multiply(const Block& b, Tile& tile, Cursor& x, Cursor& w, int steps, u32 warpgroup,
                     bool accumulate, bool weights_arrived, int lane, u32 next_turn) {
  const ConvArguments& a = b.a;
  const Divisor* const staged = BOX ? a.patch : a.grid;  // a stage's positions along each axis
  const u32 group_step = (BOX ? u32(staged[0].size) : 8) * (X_K_TILE / 16);
  const u32 x_start = b.x_ring + first_row_of(warpgroup) / 8 * group_step * 16;
  const u32 x_first = is_nibble(SRC) ? x_start / 16 : matrix_start(x_start);
  const u32 w_first = matrix_start(b.w_ring + first_column_of(warpgroup) * K_TILE);
  const u32 ones = matrix_start(shared_address(b.control.ones));
  const u32 across = a.axes[0].dilation * (X_K_TILE / 16),
            down = a.axes[1].dilation * u32(staged[0].size) * (X_K_TILE / 16);
  const u32 x_ready =
      b.barrier(PADS_STAGES && b.has_borders() ? b.control.x_padded : b.control.x_full);
  Held held;
  Tap tap;
  bool x_arrived = false;
  PartialSums partial = {};
  pin(tile);
#pragma unroll 1
  do {
    const u32 shift =
        HALO ? (tap.by[2] * u32(staged[1].size) + tap.by[1]) * u32(staged[0].size) + tap.by[0] : 0;
    const Step step = {x_first + x.stage * (u32(a.x_stage_bytes) / 16) + shift * (X_K_TILE / 16),
                       w_first + w.stage * (W_STAGE_BYTES / 16),
                       across,
                       down,
                       group_step,
                       ones,
                       next_turn,
                       accumulate,
                       steps == 1 && lane == 0};
    if (!weights_arrived)
      barrier_wait(b.barrier(b.control.w_full, w.stage), RESIDENT ? 0 : w.parity);
    if (!x_arrived) barrier_wait(x_ready + 8 * x.stage, x.parity);
    if (COPIES_X && !x_arrived) publish_shared_memory();
    if constexpr (is_nibble(SRC)) step.from_nibbles(tile);
    else if constexpr (is_float8(SRC)) step.with_promotion(tile, partial);
    else step.from_shared_memory(tile);
    accumulate = true;
    if (held.x | held.w) {
      wgmma_wait<1>();
      held.release(lane);
    }
    x_arrived = HALO && !tap.advance<(STEP_WIDTH > 1) + (STEP_HEIGHT > 1)>(a);
    held.x = x_arrived ? 0 : b.barrier(b.control.x_empty, x.stage);
    held.w = RESIDENT ? 0 : b.barrier(b.control.w_empty, w.stage);
    if constexpr (is_float8(SRC)) held.release(lane), held = {};  // No product is in flight.
    if (!x_arrived) x.advance(a.x_stages);
    w.advance(a.w_stages);
  } while (--steps);
  wgmma_wait<0>();
  held.release(lane);
  pin(tile);
}

// Gathers a split tile's sums in the first block. Gives whether this is that block.
inline bool gather_partials(const Block& b, WarpTile& tile) {
  const u32 mine = b.partials + 16 * threadIdx.x, ready = b.barrier(&b.control.partials_ready);
  constexpr int PITCH = 16 * 32 * CONSUMER_WARPS, VECTORS_EACH = ROW_BLOCKS * WARP_SUMS / 4;
  auto bits = [&](int i) -> u32& {
    return reinterpret_cast<u32&>(tile.sums[i / WARP_SUMS][i % WARP_SUMS]);
  };
  wait_for_cluster();
  if (b.rank) {
    const u32 to = in_block(mine + (b.rank - 1) * PARTIAL_BYTES, 0), barrier = in_block(ready, 0);
#pragma unroll
    for (int v = 0; v < VECTORS_EACH; ++v)
      send(to + v * PITCH, barrier, bits(4 * v), bits(4 * v + 1), bits(4 * v + 2), bits(4 * v + 3));
    return false;
  }
  barrier_wait_for_others(ready);
#pragma unroll
  for (int other = 0; other < SPLIT - 1; ++other)
#pragma unroll
    for (int v = 0; v < VECTORS_EACH; ++v) {
      struct __align__(16) Four {
        Sum of[4];
      };
      const Four part = *static_cast<const Four*>(
          __cvta_shared_to_generic(mine + other * PARTIAL_BYTES + v * PITCH));
#pragma unroll
      for (int i = 0; i < 4; ++i) tile.sums[4 * v / WARP_SUMS][4 * v % WARP_SUMS + i] += part.of[i];
    }
  return true;
}

// Promotion only ever adds. And CUDA 12's ptxas runs the wgmmas one at a time if their sums may be
// undefined.
constexpr bool CLEARS_ALWAYS = is_float8(SRC) || __CUDACC_VER_MAJOR__ < 13;

inline void compute(const Block& b, int warp, int lane) {
  const ConvArguments& a = b.a;
  const int consumer = warp / CONSUMER_WARPS, warpgroup = warp % CONSUMER_WARPS / 4;
  const int first_row = first_row_of(warpgroup) + (PIXELS_ON_N ? 0 : warp % 4 * 16);
  const int first_column = first_column_of(warpgroup) + (PIXELS_ON_N ? warp % 4 * 16 : 0);
  // A warp prefetches 32 rows. Those that have the same rows take different ones.
  const int own_rows = PIXELS_ON_N ? warp % 4 * 32 : 0;
  const int loads = b.share.end - b.share.first, steps = loads * b.steps_of_load();
  Cursor x, w, x_others, w_others;
  if (CONSUMERS > 1) {
    x = Cursor::after(consumer * loads, a.x_stages),
    x_others = Cursor::after((CONSUMERS - 1) * loads, a.x_stages);
    if (!RESIDENT)
      w = Cursor::after(consumer * steps, a.w_stages),
      w_others = Cursor::after((CONSUMERS - 1) * steps, a.w_stages);
  }
  ThreadConstants constants(b.control.table, first_column, lane);
  if (!a.constant) wait_for_earlier_kernels();

  const u32 next_turn = b.barrier(b.control.turn, (consumer + 1) % CONSUMERS);
  u32 round = 0;
  for (int index = b.first_tile + consumer * b.tile_step; b.has(index);
       index += CONSUMERS * b.tile_step, ++round) {
    const Loads part = b.loads_in(index);
    const bool finishes = STREAM_K ? part.end == b.loads_of_tile() : SPLIT == 1 || !b.rank;
    // With no taps, as in some phases of a transposed convolution, nothing else would clear the
    // sums.
    const bool at_borders = !PADS_STAGES && b.has_borders() && finishes,
               preset = at_borders || (TRANSPOSED && !a.taps);
    WarpTile tile(u32(index) * ROWS + first_row, first_output_of(a, b.column) + first_column, lane,
                  b.column);
    if (at_borders) tile.start_at_borders(a);
    else if (preset || CLEARS_ALWAYS) tile.clear();
    if (PIXELS_ON_N && at_borders) swap_axes(tile);
    if (round == 0) wait_for_earlier_kernels();
    if (finishes) tile.request_residuals(a);
    if (!STREAM_K && SPLIT == 1 && b.has(index + CONSUMERS * b.tile_step) && own_rows < ROWS)
      tile.prefetch_residuals(a, CONSUMERS * b.tile_step * ROWS + own_rows, lane);
    if (round == 0) barrier_wait(b.barrier(&b.control.table_ready), 0), constants.hold();

    if (!TRANSPOSED || a.taps) {
      if (CONSUMERS > 1)
        barrier_wait(b.barrier(b.control.turn, consumer), (round ^ (consumer == 0)) & 1);
      multiply(b, tile, x, w, (part.end - part.first) * b.steps_of_load(), warpgroup, preset,
               RESIDENT && round, lane, next_turn);
      if (CONSUMERS > 1) x.skip(x_others, a.x_stages), w.skip(w_others, a.w_stages);
    }
    if constexpr (SPLIT > 1)
      if (!gather_partials(b, tile)) return;
    if constexpr (STREAM_K) {
      const Exchange<CONSUMER_WARPS> exchange = {a, b.column, warp, lane};
      if (!finishes) exchange.give(tile, b.lane);
      else if (part.first)
        exchange.take(tile, b.lane, index * b.loads_of_tile(), a.row_tiles * b.loads_of_tile());
    }
    if (!finishes) continue;
    if (PIXELS_ON_N) swap_axes(tile);
    tile.write(a, constants);
  }
}
