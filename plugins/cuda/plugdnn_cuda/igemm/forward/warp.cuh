// A warp's products over one K tile, with mma.sync or on the dp4a and FFMA units.
//
// `Rows` is where x comes from. fragment(block, chunk) is mma's operand for 16 rows and 32 bytes,
// and chunk(row, chunk) is 16 bytes of one of the thread's own rows.
//
// Settings  FMA: the multiplier. DEPTHWISE: the K tile holds the tile's own channels, so only the
//         blocks on the diagonal of the weights are multiplied.
#pragma once
#include "common/ampere.cuh"
#include "igemm/forward/tile.cuh"
#include "instructions.cuh"

constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS, ROWS = 16 * ROW_BLOCKS * WARPS_DOWN,
              CHUNKS = K_TILE / 16;
static_assert(sizeof(ChannelTable) <= CONTROL_BYTES, "the host reserves too little shared memory");

// `tile` is the address of a row that is a multiple of 8.
inline u32 chunk_at(u32 tile, int row, int chunk) {
  return tile + swizzled(row * K_TILE + chunk * 16, K_TILE);
}

// Whether `count` chunks of x from `chunk` meet any weight that is not zero in this column's span.
constexpr bool meets(int chunk, int count, int column) {
  return !DEPTHWISE || (chunk * per_chunk(SRC) < column / SPAN * SPAN + SPAN &&
                        column / SPAN * SPAN < (chunk + count) * per_chunk(SRC));
}

template <class Tile, class Rows> inline void multiply(Tile& tile, const Rows& x, u32 w, int lane) {
  constexpr u32 ONES = 0x01010101;
  if constexpr (FMA == with_mma) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
      Bytes<16> pixels[ROW_BLOCKS];
#pragma unroll
      for (int block = 0; block < ROW_BLOCKS; ++block) {
        pixels[block] = x.fragment(block, chunk);
        if (SRC == tf32)
          for (u32& word : pixels[block].word) word = from_float<tf32>(__uint_as_float(word));
        if constexpr (WEIGHT_ZERO) row_sums(tile.x_sums[block], pixels[block].word, ONES, ONES);
      }
#pragma unroll
      for (int pair = 0; pair < WARP_COLUMNS / 16; ++pair) {
        if (!meets(chunk, 2, 16 * pair)) continue;
        const Bytes<16> b = load_matrices<false>(
            chunk_at(w, lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2) + pair * 16 * K_TILE);
#pragma unroll
        for (int block = 0; block < ROW_BLOCKS; ++block) {
          product(tile.sums[block] + 8 * pair, pixels[block].word, b.word[0], b.word[1]);
          product(tile.sums[block] + 8 * pair + 4, pixels[block].word, b.word[2], b.word[3]);
        }
      }
    }
  } else {
#pragma unroll(DEPTHWISE ? CHUNKS : 2)
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      Bytes<16> pixels[THREAD_ROWS];
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row) {
        pixels[row] = x.chunk(row, chunk);
        if constexpr (WEIGHT_ZERO)
          for (u32 word : pixels[row].word) row_sums(tile.x_sums[row / 2][row % 2 * 2], word, ONES);
      }
#pragma unroll
      for (int column = 0; column < WARP_COLUMNS / 4; ++column) {
        if (!meets(chunk, 1, 4 * column)) continue;
        const Bytes<16> b =
            load_shared(chunk_at(w, lane % 4 * 2 + column % 2, chunk) + column / 2 * 8 * K_TILE);
#pragma unroll
        for (int k = 0; k < 4; ++k)
#pragma unroll
          for (int row = 0; row < THREAD_ROWS; ++row)
            product(tile.sums[row / 2][column / 2 * 4 + row % 2 * 2 + column % 2],
                    pixels[row].word[k], b.word[k]);
      }
    }
  }
}
