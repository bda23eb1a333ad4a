// What the warps of a block of hopper.cu share: its sizes, its barriers and its range of tiles.
#pragma once
#include "common/hopper.cuh"
#include "igemm/forward/stream_k.cuh"
#include "instructions.cuh"

constexpr int ROWS = ROW_STEP * ROW_BLOCKS * (PIXELS_ON_N ? 1 : CONSUMER_WARPGROUPS);
constexpr int CONSUMER_WARPS = 4 * CONSUMER_WARPGROUPS, MATH_WARPS = CONSUMERS * CONSUMER_WARPS;
constexpr int CLUSTER = MULTICAST * SPLIT, STEP_TAPS = STEP_WIDTH * STEP_HEIGHT;
constexpr int TAP_BYTES = COLUMNS * K_TILE, W_STAGE_BYTES = STEP_TAPS * TAP_BYTES;
constexpr int PARTIAL_BYTES = ROWS * COLUMNS * 4, X_K_TILE = is_nibble(SRC) ? K_TILE / 2 : K_TILE;
constexpr bool COPIES_X = X_PIECE < 16;
constexpr int COPYING_WARPS = RESIDENT ? 4 : 3;  // The last is the one that loads weights.
// Padding takes work off the warps that multiply, but delays each stage, which only narrow tiles
// repay. It would spoil the sums of x that a weights' zero point needs, since it covers whole K
// tiles.
constexpr bool PADS_STAGES =
    HALO && !BOX && !COPIES_X && INTEGER_SUMS && COLUMNS <= 64 && !WEIGHT_ZERO;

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

  u32 barrier(const u64* barriers, u32 index = 0) const {
    return shared_address(barriers) + 8 * index;
  }
  int loads_of_tile() const { return HALO ? a.k_tiles : a.k_tiles * a.taps; }
  int steps_of_load() const { return HALO ? u32(a.taps) / STEP_TAPS : 1; }
  bool has_borders() const {
    return !COPIES_X && INTEGER_SUMS && DIMS && a.epilogue.x_zero && a.classes > 1;
  }
  bool has(int tile) const { return STREAM_K ? tile > end_tile : u32(tile) < end_tile; }
  Loads loads_in(int tile) const { return STREAM_K ? share.within(tile, loads_of_tile()) : share; }
};

// The warps that multiply initialise the barriers, while the others work out their first loads.
inline void meet_after_setup() {
  meet<0, 32 * (MATH_WARPS + 2)>();
  if (MULTICAST > 1) wait_for_cluster();
}
constexpr int TABLE_MEETING = 1, TABLE_THREADS = 64;
