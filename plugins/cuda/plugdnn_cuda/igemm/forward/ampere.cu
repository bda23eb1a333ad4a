// Forward convolution on any GPU, as an implicit GEMM fed by cp.async.
//
// Block   One tile of ROWS pixels by COLUMNS channels, in WARPS_DOWN x WARPS_ACROSS warps. All of
//         them load, STAGES - 1 steps ahead, and all multiply: with mma.sync, wmma, dp4a or FFMA.
//         On Turing, which has no cp.async, a step's loads wait in registers during the products.
// x       Channels last, aligned to X_PIECE bytes. A stage is K_TILE bytes of channels for one tap,
//         swizzled like the packed weights. Padding and the channel tail are filled with zeros.
// Keeps   A stage is refilled only after the barrier that follows its last use.
#include "igemm/forward/warp.cuh"

// wmma cannot read a swizzle, so its rows are spaced out instead.
constexpr int PITCH = FMA == with_wmma ? K_TILE + 16 : K_TILE,
              STAGE_BYTES = (ROWS + COLUMNS) * PITCH;
constexpr int ROWS_AT_ONCE = THREADS / CHUNKS,
              LOADED_ROWS = (ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
constexpr int X_BYTES = ROWS * K_TILE, W_BYTES = COLUMNS * K_TILE;
constexpr int LOADED_FILTERS = (COLUMNS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;

// Where a byte of a swizzled tile lies in a stage.
inline u32 staged(u32 offset) {
  return FMA == with_wmma ? swizzled(offset, K_TILE) + offset / K_TILE * 16 : offset;
}

// A thread copies the same chunk of a few rows in every step.
struct Loader {
  const char *pixels[LOADED_ROWS], *weights;
  int corners[LOADED_ROWS][3], first_byte;
  Walk<false> walk;
  Prefetch<LOADED_ROWS> x;
  Prefetch<LOADED_FILTERS> w;

  // The offset of a thread's i-th chunk in a tile of BYTES bytes, and whether it has that chunk.
  static u32 place(int i) { return 16 * (threadIdx.x + i * THREADS); }
  template <int BYTES> static bool has(int i) {
    return BYTES % (16 * THREADS) == 0 || place(i) < BYTES;
  }

  Loader(const ConvArguments& a, u32 first_row, int column) : walk(a, 0) {
    first_byte = first_input_of(a, column) * size_of(SRC) + threadIdx.x % CHUNKS * 16;
    weights = a.packed + i64(column) * a.k_tiles * a.taps * W_BYTES + 16 * threadIdx.x;
#pragma unroll
    for (int row = 0; row < LOADED_ROWS; ++row) {
      // Rows past the end read the last image, and are not stored.
      const Position p = position_of(a, first_row + threadIdx.x / CHUNKS + row * ROWS_AT_ONCE);
      pixels[row] = a.x.base + min(p.image, a.images - 1) * a.x.image_stride;
#pragma unroll
      for (int i = 0; i < DIMS; ++i) {
        corners[row][i] = input_of(a.axes[i], p.along[i], 0);
        pixels[row] += corners[row][i] * a.x.strides[i];
      }
    }
  }

  void load(const ConvArguments& a, u32 stage) {
    const Tap& tap = walk.tap;
    const int channel_byte = first_byte + walk.k_tile * K_TILE;
    const int bytes = min(max(a.in_channels * size_of(SRC) - channel_byte, 0), 16);
    i64 offset = channel_byte;
#pragma unroll
    for (int i = 0; i < DIMS; ++i) offset += tap.by[i] * a.x.strides[i];
#pragma unroll
    for (int row = 0; row < LOADED_ROWS; ++row) {
      bool inside = bytes;
#pragma unroll
      for (int i = 0; i < DIMS; ++i) inside &= u32(corners[row][i] + tap.by[i]) < a.axes[i].size;
      if (has<X_BYTES>(row))
        x.start<X_PIECE>(row, stage + staged(swizzled(place(row), K_TILE)),
                         inside ? pixels[row] + offset : a.x.base, inside ? bytes : 0);
    }
#pragma unroll
    for (int done = 0; done < W_BYTES; done += 16 * THREADS)
      if (W_BYTES % (16 * THREADS) == 0 || done + 16 * threadIdx.x < W_BYTES)
        w.start(done / (16 * THREADS), stage + ROWS * PITCH + staged(done + 16 * threadIdx.x),
                weights + done, 16);
    weights += W_BYTES;
    walk.advance(a);
  }

  void finish(u32 stage) const {
#pragma unroll
    for (int row = 0; row < LOADED_ROWS; ++row)
      if (has<X_BYTES>(row)) x.finish(row, stage + staged(swizzled(place(row), K_TILE)));
#pragma unroll
    for (int i = 0; i < LOADED_FILTERS; ++i)
      if (has<W_BYTES>(i)) w.finish(i, stage + ROWS * PITCH + staged(place(i)));
  }
};

struct StagedRows {
  u32 first;
  int lane;

  Bytes<16> fragment(int block, int chunk) const {
    return load_matrices<false>(chunk_at(first, lane % 16, chunk + lane / 16) +
                                block * 16 * K_TILE);
  }
  Bytes<16> chunk(int row, int chunk) const {
    return load_shared(chunk_at(first, lane / 4, chunk) + row * 8 * K_TILE);
  }
};

// wmma does not say which lane holds which sum, so its sums reach the tile through shared memory.
template <class Value> struct Fragments {
  Value sums[ROW_BLOCKS][WARP_COLUMNS / 16][8] = {};

  void multiply(u32 x, u32 w) {
    constexpr int DEPTH = SRC == tf32 ? 8 : 16;
#pragma unroll
    for (int byte = 0; byte < K_TILE; byte += DEPTH * size_of(SRC)) {
      u32 pixels[ROW_BLOCKS][8], weights[8];
#pragma unroll
      for (int block = 0; block < ROW_BLOCKS; ++block) {
        load_a(pixels[block], x + block * 16 * PITCH + byte, PITCH / size_of(SRC));
        if (SRC == tf32)
          for (int i = 0; i < 4; ++i)
            pixels[block][i] = from_float<tf32>(__uint_as_float(pixels[block][i]));
      }
#pragma unroll
      for (int pair = 0; pair < WARP_COLUMNS / 16; ++pair) {
        load_b(weights, w + pair * 16 * PITCH + byte, PITCH / size_of(SRC));
#pragma unroll
        for (int block = 0; block < ROW_BLOCKS; ++block)
          product(sums[block][pair], pixels[block], weights);
      }
    }
  }

  void add_to(WarpTile& tile, Value* scratch, int lane) const {
#pragma unroll
    for (int i = 0; i < ROW_BLOCKS * WARP_COLUMNS / 16; ++i) {
      const int block = i % ROW_BLOCKS, pair = i / ROW_BLOCKS;
      store_sums(shared_address(scratch), sums[block][pair]);
      __syncwarp();
#pragma unroll
      for (int j = 0; j < 8; ++j)
        tile.sums[block][8 * pair + j] +=
            scratch[(lane / 4 + j / 2 % 2 * 8) * 16 + j / 4 * 8 + lane % 4 * 2 + j % 2];
      __syncwarp();
    }
  }
};

template <class Value> inline void run(const ConvArguments& a) {
  extern __shared__ __align__(1024) char shared[];
  ChannelTable& table = *reinterpret_cast<ChannelTable*>(shared);
  const u32 ring = shared_address(shared) + CONTROL_BYTES;
  u32 row_tile;
  const int column = column_of(a, blockIdx.x, row_tile), steps = a.k_tiles * a.taps;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int warp_row = warp / WARPS_ACROSS * 16 * ROW_BLOCKS,
            warp_column = warp % WARPS_ACROSS * WARP_COLUMNS;
  Loader loader(a, row_tile * ROWS, column);
  wait_for_earlier_kernels();
  let_next_kernel_start();
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) {
    if (step < steps)
      loader.load(a, ring + step * STAGE_BYTES), loader.finish(ring + step * STAGE_BYTES);
    commit_copies();
  }
  table.fill<THREADS>(a, first_output_of(a, column));

  WarpTile tile(row_tile * ROWS + warp_row, first_output_of(a, column) + warp_column, lane, column);
  Fragments<Value> fragments;
  if (FMA != with_wmma) tile.start(a);
  tile.request_residuals(a);
  u32 stage = 0, vacant = STAGES - 1;
#pragma unroll 1
  for (int step = 0; step < steps;
       ++step, vacant = stage, stage = stage + 1 < STAGES ? stage + 1 : 0) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    if (step + STAGES - 1 < steps) loader.load(a, ring + vacant * STAGE_BYTES);
    commit_copies();
    const u32 x = ring + stage * STAGE_BYTES + warp_row * PITCH,
              w = ring + stage * STAGE_BYTES + (ROWS + warp_column) * PITCH;
    if constexpr (FMA == with_wmma) fragments.multiply(x, w);
    else multiply(tile, StagedRows{x, lane}, w, lane);
    if (!ASYNC_COPIES && step + STAGES - 1 < steps) loader.finish(ring + vacant * STAGE_BYTES);
  }
  if (TRANSPOSED && !steps) __syncthreads();  // for the table
  if constexpr (FMA == with_wmma) {
    tile.start(a);
    fragments.add_to(tile, reinterpret_cast<Value*>(shared + CONTROL_BYTES) - 256 * (warp + 1),
                     lane);
  }
  if (FMA == with_wmma && STAGED_STORES)
    __syncthreads();  // The two divide the scratch differently.
  tile.write(a, ThreadConstants(table, warp_column, lane));
}

extern "C" __global__ __maxnreg__(REGISTERS) void convolve(
    const __grid_constant__ ConvArguments given) {
  run<Sum>(specialised(given));
}
