// Forward convolution on Hopper, as an implicit GEMM fed by TMA and multiplied by wgmma.
//
// Block   Keeps one tile of COLUMNS output channels, and walks over tiles of ROWS pixels.
//         In its last warpgroup one warp loads x, one loads packed weights, and two warps fill
//         the channel table. CONSUMERS of CONSUMER_WARPGROUPS warpgroups take the pixel tiles in turn, so that
//         one consumer's epilogue overlaps the next consumer's products.
// wgmma   Its M is 64 pixels, and its N the block's channels. If PIXELS_ON_N, each warpgroup has 64
//         channels by all the pixels instead, so that a tile can have any multiple of 16.
// x       Channels last, 16-byte aligned. Each stage is K_TILE bytes of channels: for one tap or,
//         with HALO (stride 1), for all. Rows then count positions of the padded image, a stage
//         has extra rows, and a tap is just a later first row. Rows on padding are not stored.
//         TMA pads with 0. If PADS_STAGES, the table's warps write x's zero point over that.
//         Nibbles stay packed in the stage, and are widened in registers on their way to wgmma.
// w       A ring like x's or, if RESIDENT, loaded once. Constant weights load before the kernel
//         ahead has ended. They are packed or, if IN_PLACE, TMA permutes their rows as it loads.
// Cluster MULTICAST blocks with adjacent pixel tiles each load a share of the weights for all.
//         Or SPLIT blocks share one tile's loads, and the first adds their sums in a fixed order.
// Stream  With STREAM_K, the blocks of a column share all its loads evenly: see stream_k.cuh.
// Keeps   A stage is refilled only after every warp that reads it has released it. A consumer waits
//         on a stage only after the consumer before has, since a barrier remembers just one phase.
//         No warp waits for its cluster while another of the block needs it to go on: racecheck
//         holds every warp there until all have come.
#include "common/hopper.cuh"
#include "igemm/forward/stream_k.cuh"
#include "instructions.cuh"

constexpr int ROWS = ROW_STEP * ROW_BLOCKS * (PIXELS_ON_N ? 1 : CONSUMER_WARPGROUPS);
constexpr int CONSUMER_WARPS = 4 * CONSUMER_WARPGROUPS, MATH_WARPS = CONSUMERS * CONSUMER_WARPS;
constexpr int CLUSTER = MULTICAST * SPLIT, STEP_TAPS = STEP_WIDTH * STEP_HEIGHT;
constexpr int TAP_BYTES = COLUMNS * K_TILE, W_STAGE_BYTES = STEP_TAPS * TAP_BYTES;
constexpr int PARTIAL_BYTES = ROWS * COLUMNS * 4, X_K_TILE = is_nibble(SRC) ? K_TILE / 2 : K_TILE;
// Padding takes work off the warps that multiply, but delays each stage, which only narrow tiles repay.
// It would spoil the sums of x that a weights' zero point needs, since it covers whole K tiles.
constexpr bool PADS_STAGES = HALO && INTEGER_SUMS && COLUMNS <= 64 && !WEIGHT_ZERO;

inline int first_row_of(int warpgroup) { return PIXELS_ON_N ? 0 : warpgroup * 64 * ROW_BLOCKS; }
inline int first_column_of(int warpgroup) { return PIXELS_ON_N ? warpgroup * 64 : 0; }

// Shared memory holds this, the x stages, the weight stages, and the partial sums of a split.
struct Control {
  char ones[WEIGHT_ZERO ? 256 : 16];  // multiplied as weights, they give each row's sum of x
  ChannelTable table;
  u64 x_full[X_STAGES], x_empty[X_STAGES], w_full[W_STAGES], w_empty[RESIDENT ? 1 : W_STAGES];
  u64 x_padded[PADS_STAGES ? X_STAGES : 1], turn[CONSUMERS], table_ready, partials_ready;
};
static_assert(sizeof(Control) <= CONTROL_BYTES, "the host reserves too little shared memory");

struct Block {
  const ConvArguments& a;
  const TensorMap* maps;
  u32 x_ring, w_ring, partials;
  Control& control;
  int rank, column, first_tile, end_tile, tile_step;
  u32 lane;
  Loads share;  // of every tile or, with STREAM_K, of all the tiles as one range

  u32 barrier(const u64* barriers, u32 index = 0) const { return shared_address(barriers) + 8 * index; }
  int loads_of_tile() const { return HALO ? a.k_tiles : a.k_tiles * a.taps; }
  int steps_of_load() const { return HALO ? u32(a.taps) / STEP_TAPS : 1; }
  bool has_borders() const { return INTEGER_SUMS && DIMS && a.epilogue.x_zero && a.classes > 1; }
  bool has(int tile) const { return STREAM_K ? tile > end_tile : tile < end_tile; }
  Loads loads_in(int tile) const { return STREAM_K ? share.within(tile, loads_of_tile()) : share; }
};

// The warps that multiply initialise the barriers, while the others work out their first loads.
inline void meet_after_setup() {
  meet<0, 32 * (MATH_WARPS + 2)>();
  if (MULTICAST > 1) wait_for_cluster();
}
constexpr int TABLE_MEETING = 1, TABLE_THREADS = 64;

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
    Walk<HALO> walk(a, loads.first);
#pragma unroll 1
    for (int load = loads.first; load < loads.end; ++load, walk.advance(a), x.advance(a.x_stages)) {
      if (paced_loads) {
        while (due - u32(clock()) - 1 < u32(a.pace)) {}  // A clock that jumps ends the wait.
        due += a.pace, --paced_loads;
      }
      const u32 full = b.barrier(b.control.x_full, x.stage);
      barrier_wait(b.barrier(b.control.x_empty, x.stage), x.parity ^ 1);
      const int channel = first_input + walk.k_tile * (X_K_TILE / size_of(SRC));
      if (!elect_one()) continue;
      barrier_expect(full, HALO ? a.x_load_bytes : ROWS * X_K_TILE);
      load_pixels<DIMS>(b.x_ring + x.stage * a.x_stage_bytes, b.maps, full, channel, corner.along, corner.image,
                        walk.tap.by);
    }
    if (!b.has(tile += b.tile_step)) return;
  }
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
                       (tap + t) * a.in_channels + k_tile * (K_TILE / size_of(SRC)), b.column * (COLUMNS / SPAN));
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
  const u32 word = is_nibble(SRC) ? (a.epilogue.x_zero & 15) * 0x11111111u : (a.epilogue.x_zero & 255) * 0x01010101u;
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
        for (int i = 0; i < DIMS; ++i) outside |= u32(p.along[i] - a.axes[i].before) >= a.axes[i].size;
        padding |= (outside && row < rows) << (first + n);
      }
    const Loads loads = b.loads_in(tile);
#pragma unroll 1
    for (int load = loads.first; load < loads.end; ++load, x.advance(a.x_stages)) {
      barrier_wait(b.barrier(b.control.x_full, x.stage), x.parity);
#pragma unroll 1
      for (u32 left = padding; left; left &= left - 1) {
        const u32 row = b.x_ring + x.stage * a.x_stage_bytes + (own + (__ffs(left) - 1) * TABLE_THREADS) * X_K_TILE;
#pragma unroll
        for (int byte = 0; byte < X_K_TILE; byte += 16)
          *static_cast<uint4*>(__cvta_shared_to_generic(swizzled(row + byte, X_K_TILE))) = {word, word, word, word};
      }
      publish_shared_memory();
      barrier_arrive(b.barrier(b.control.x_padded, x.stage));
    }
  }
}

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

// With PIXELS_ON_N, turns each 16 x 16 block of sums from wgmma's order into the epilogue's, or back.
inline void swap_axes(WarpTile& tile) {
#pragma unroll
  for (int block = 0; block < ROW_BLOCKS; ++block) {
    uint2 (&pairs)[4] = reinterpret_cast<uint2(&)[4]>(tile.sums[block]);
    const uint2 turned[] = {transposed(pairs[0]), transposed(pairs[2]), transposed(pairs[1]), transposed(pairs[3])};
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = turned[i];
  }
}

// One step's products. In units of 16 bytes: where the warpgroup's first row and the weights start,
// and how far it is from one tap's rows to the next's.
struct Step {
  static constexpr int SLICES = K_TILE / 32, PRODUCTS = STEP_TAPS * SLICES;
  // The next consumer needs about 200 cycles to start, which the products after this one cover.
  static constexpr int LAST_PRODUCTS = (400 + ROW_BLOCKS * WARP_COLUMNS - 1) / (ROW_BLOCKS * WARP_COLUMNS);
  static constexpr int HANDOVER = PRODUCTS > LAST_PRODUCTS ? PRODUCTS - LAST_PRODUCTS : 0;
  u32 pixels, weights, across, down, ones, next_turn;
  bool accumulate, hands_over;

  u32 tap_offset(int i) const { return i / SLICES % STEP_WIDTH * across + i / SLICES / STEP_WIDTH * down; }
  u64 weights_of(int i) const { return matrix<K_TILE>(weights + i / SLICES * (TAP_BYTES / 16) + i % SLICES * 2); }
  void hand_over(int i) const {
    if (CONSUMERS > 1 && i == HANDOVER) barrier_arrive_if(next_turn, hands_over);
  }

  template <class Tile> void from_shared_memory(Tile& tile) const {
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < PRODUCTS; ++i) {
      hand_over(i);
#pragma unroll
      for (int block = 0; block < (PIXELS_ON_N ? 1 : ROW_BLOCKS); ++block) {
        const u64 rows = matrix<K_TILE>(pixels + tap_offset(i) + i % SLICES * 2 + block * (64 * K_TILE / 16));
        if constexpr (PIXELS_ON_N)
          wgmma(reinterpret_cast<Sum(&)[sizeof(tile.sums) / 4]>(tile.sums), weights_of(i), rows, accumulate || i);
        else wgmma(tile.sums[block], rows, weights_of(i), accumulate || i);
        if constexpr (WEIGHT_ZERO) wgmma_row_sums(tile.x_sums[block], rows, matrix<32>(ones), accumulate || i);
      }
    }
    wgmma_commit();
  }

  // 32 bytes of a row make two slices, each with its even channels first, as the weights have them.
  template <class Tile> void from_nibbles(Tile& tile) const {
    constexpr u32 LOW = 0x0F0F0F0F, OFFSET = SRC == s4 ? 0x08080808 : 0;
    const u32 own =
        16 * pixels + (threadIdx.x % 128 / 32 * 16 + threadIdx.x % 16) * X_K_TILE + threadIdx.x % 32 / 16 * 16;
#pragma unroll
    for (int i = 0; i < PRODUCTS; i += 2) {
      Bytes<16> packed[ROW_BLOCKS];
#pragma unroll
      for (int block = 0; block < ROW_BLOCKS; ++block)
        packed[block] =
            load_matrices<false>(swizzled(own + 16 * (tap_offset(i) + i % SLICES), X_K_TILE) + block * 64 * X_K_TILE);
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
        wgmma_wait<1>();  // The products before these have read their registers, which the next reuse.
      }
    }
  }
};

// Adds `steps` steps' products to a tile's sums, or replaces them. Near the end, it gives the next consumer its turn.
template <class Tile>
inline void multiply(const Block& b, Tile& tile, Cursor& x, Cursor& w, int steps, u32 warpgroup, bool accumulate,
                     bool weights_arrived, int lane, u32 next_turn) {
  const ConvArguments& a = b.a;
  const u32 x_start = b.x_ring + first_row_of(warpgroup) * X_K_TILE;
  const u32 x_first = is_nibble(SRC) ? x_start / 16 : matrix_start(x_start);
  const u32 w_first = matrix_start(b.w_ring + first_column_of(warpgroup) * K_TILE);
  const u32 ones = matrix_start(shared_address(b.control.ones));
  const u32 across = a.axes[0].dilation * (X_K_TILE / 16),
            down = a.axes[1].dilation * u32(a.grid[0].size) * (X_K_TILE / 16);
  const u32 x_ready = b.barrier(PADS_STAGES && b.has_borders() ? b.control.x_padded : b.control.x_full);
  Held held;
  Tap tap;
  bool x_arrived = false;
  pin(tile);
#pragma unroll 1
  do {
    const u32 shift = HALO ? (tap.by[2] * u32(a.grid[1].size) + tap.by[1]) * u32(a.grid[0].size) + tap.by[0] : 0;
    const Step step = {x_first + x.stage * (u32(a.x_stage_bytes) / 16) + shift * (X_K_TILE / 16),
                       w_first + w.stage * (W_STAGE_BYTES / 16),
                       across,
                       down,
                       ones,
                       next_turn,
                       accumulate,
                       steps == 1 && lane == 0};
    if (!weights_arrived) barrier_wait(b.barrier(b.control.w_full, w.stage), RESIDENT ? 0 : w.parity);
    if (!x_arrived) barrier_wait(x_ready + 8 * x.stage, x.parity);
    if constexpr (is_nibble(SRC)) step.from_nibbles(tile);
    else step.from_shared_memory(tile);
    accumulate = true;
    if (held.x | held.w) {
      wgmma_wait<1>();
      held.release(lane);
    }
    x_arrived = HALO && !tap.advance<(STEP_WIDTH > 1) + (STEP_HEIGHT > 1)>(a);
    held.x = x_arrived ? 0 : b.barrier(b.control.x_empty, x.stage);
    held.w = RESIDENT ? 0 : b.barrier(b.control.w_empty, w.stage);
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
  auto bits = [&](int i) -> u32& { return reinterpret_cast<u32&>(tile.sums[i / WARP_SUMS][i % WARP_SUMS]); };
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
      struct __align__(16) Four { Sum of[4]; };
      const Four part = *static_cast<const Four*>(__cvta_shared_to_generic(mine + other * PARTIAL_BYTES + v * PITCH));
#pragma unroll
      for (int i = 0; i < 4; ++i) tile.sums[4 * v / WARP_SUMS][4 * v % WARP_SUMS + i] += part.of[i];
    }
  return true;
}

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
    x = Cursor::after(consumer * loads, a.x_stages), x_others = Cursor::after((CONSUMERS - 1) * loads, a.x_stages);
    if (!RESIDENT)
      w = Cursor::after(consumer * steps, a.w_stages), w_others = Cursor::after((CONSUMERS - 1) * steps, a.w_stages);
  }
  ThreadConstants constants(b.control.table, first_column, lane);
  if (!a.constant) wait_for_earlier_kernels();

  const u32 next_turn = b.barrier(b.control.turn, (consumer + 1) % CONSUMERS);
  u32 round = 0;
  for (int index = b.first_tile + consumer * b.tile_step; b.has(index); index += CONSUMERS * b.tile_step, ++round) {
    const Loads part = b.loads_in(index);
    const bool finishes = STREAM_K ? part.end == b.loads_of_tile() : SPLIT == 1 || !b.rank;
    // With no taps, as in some phases of a transposed convolution, nothing else would clear the sums.
    const bool at_borders = !PADS_STAGES && b.has_borders() && finishes, preset = at_borders || (TRANSPOSED && !a.taps);
    WarpTile tile(u32(index) * ROWS + first_row, b.column * COLUMNS + first_column, lane);
    if (at_borders) tile.start_at_borders(a);
    else if (preset) tile.clear();
    if (PIXELS_ON_N && at_borders) swap_axes(tile);
    if (round == 0) wait_for_earlier_kernels();
    if (finishes) tile.request_residuals(a);
    if (!STREAM_K && SPLIT == 1 && b.has(index + CONSUMERS * b.tile_step) && own_rows < ROWS)
      tile.prefetch_residuals(a, CONSUMERS * b.tile_step * ROWS + own_rows, lane);
    if (round == 0) barrier_wait(b.barrier(&b.control.table_ready), 0), constants.hold();

    if (!TRANSPOSED || a.taps) {
      if (CONSUMERS > 1) barrier_wait(b.barrier(b.control.turn, consumer), (round ^ (consumer == 0)) & 1);
      multiply(b, tile, x, w, (part.end - part.first) * b.steps_of_load(), warpgroup, preset, RESIDENT && round, lane,
               next_turn);
      if (CONSUMERS > 1) x.skip(x_others, a.x_stages), w.skip(w_others, a.w_stages);
    }
    if constexpr (SPLIT > 1)
      if (!gather_partials(b, tile)) return;
    if constexpr (STREAM_K) {
      const Exchange<CONSUMER_WARPS> exchange = {a, b.column, warp, lane};
      if (!finishes) exchange.give(tile, b.lane);
      else if (part.first) exchange.take(tile, b.lane, index * b.loads_of_tile(), a.row_tiles * b.loads_of_tile());
    }
    if (!finishes) continue;
    if (PIXELS_ON_N) swap_axes(tile);
    tile.write(a, constants);
  }
}

// A warp initialises barriers one at a time, so they share them out.
inline void initialise(const Block& b, int warp) {
  Control& c = b.control;
  if (elect_one()) {
    if (warp == 2 || (warp == 3 && IN_PLACE)) prefetch_map(b.maps + warp % 2);
#pragma unroll 1
    for (int i = warp; i < b.a.x_stages; i += MATH_WARPS) {
      barrier_init(b.barrier(c.x_full, i), 1), barrier_init(b.barrier(c.x_empty, i), CONSUMER_WARPS);
      if (PADS_STAGES && b.has_borders()) barrier_init(b.barrier(c.x_padded, i), TABLE_THREADS);
    }
#pragma unroll 1
    for (int i = MATH_WARPS - 1 - warp; i < b.a.w_stages; i += MATH_WARPS) {
      barrier_init(b.barrier(c.w_full, i), 1);
      if (!RESIDENT) barrier_init(b.barrier(c.w_empty, i), CONSUMER_WARPS * MULTICAST);
    }
    if (CONSUMERS > 1 && warp < CONSUMERS) barrier_init(b.barrier(c.turn, warp), CONSUMER_WARPS);
    if (warp == 0) barrier_init(b.barrier(&c.table_ready), TABLE_THREADS);
    if (warp == 1 && SPLIT > 1) {
      barrier_init(b.barrier(&c.partials_ready), 1);
      barrier_expect(b.barrier(&c.partials_ready), (SPLIT - 1) * PARTIAL_BYTES);
    }
  }
  if (WEIGHT_ZERO && threadIdx.x < 64) reinterpret_cast<u32*>(c.ones)[threadIdx.x] = 0x01010101;
  publish_shared_memory();
  if (CLUSTER > 1) publish_barriers_to_cluster(), arrive_in_cluster();
  arrive<TABLE_MEETING, TABLE_THREADS + 32 * MATH_WARPS>();
  meet_after_setup();
}

inline void fill_table(const Block& b) {
  if (!b.a.constant) wait_for_earlier_kernels();
  b.control.table.fill<TABLE_THREADS>(b.a, b.column * COLUMNS);
  meet<TABLE_MEETING, TABLE_THREADS + 32 * MATH_WARPS>();
  barrier_arrive(b.barrier(&b.control.table_ready));
  if (MULTICAST > 1) wait_for_cluster();
  if (PADS_STAGES && b.has_borders()) pad_stages(b);
}

extern "C" __global__ REGISTER_LIMIT void convolve(const __grid_constant__ ConvArguments given) {
  Sizes<ConvArguments> a = specialised(given);
  extern __shared__ __align__(1024) char shared[];
  const u32 x_bytes = a.x_stages * a.x_stage_bytes, ring_bytes = x_bytes + a.w_stages * W_STAGE_BYTES;
  const u32 rings = shared_address(shared) + CONTROL_BYTES;
  Block b = {a, given.maps, rings, rings + x_bytes, rings + ring_bytes, *reinterpret_cast<Control*>(shared)};
  b.rank = blockIdx.x % CLUSTER;
  b.column = column_of(a, blockIdx.x / CLUSTER, b.lane);
  if constexpr (STREAM_K) {
    b.share = Loads::share(a.row_tiles * b.loads_of_tile(), b.lane, a.lanes.size);
    b.first_tile = (b.share.end - 1) / b.loads_of_tile(), b.end_tile = b.share.first / b.loads_of_tile() - 1,
    b.tile_step = -1;
  } else {
    const int mate = MULTICAST > 1 ? b.rank : 0;
    b.share = Loads::share(b.loads_of_tile(), SPLIT > 1 ? b.rank : 0, SPLIT);
    b.first_tile = b.lane * MULTICAST + mate, b.end_tile = a.row_tiles + mate,
    b.tile_step = u32(a.lanes.size) * MULTICAST;
  }
  // The shuffle tells the compiler that the warp's number is uniform.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

  if (warp >= MATH_WARPS) {
    if constexpr (LOADER_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(LOADER_REGISTERS));
    if (CLUSTER > 1) arrive_in_cluster();
    if (warp == MATH_WARPS) load_x(b);
    else if (warp == MATH_WARPS + 1) load_weights(b);
    else fill_table(b);
    if (SPLIT > 1) __syncwarp(), wait_for_cluster();
  } else {
    initialise(b, warp);
    if constexpr (LOADER_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(REGISTERS));
    compute(b, warp, lane);
  }
}
