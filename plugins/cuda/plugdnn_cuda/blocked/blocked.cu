// Convolution as an implicit GEMM, natively on NCHW4, CHWN4, NCHW32, 4-bit NCHW8 and float32 NCHW.
//
// Block   ROWS pixels by COLUMNS channels, in warps of WARP_ROWS x WARP_COLUMNS. All warps load
//         with cp.async, STAGES - 1 steps ahead, and all multiply (see engines.cuh).
// Sum     Runs over groups of GROUP bytes of channels, then the taps, then the bytes of the group.
//         A step takes CHUNKS times 16 bytes of it. x moves in pieces of X_PIECE bytes.
// Pixels  Follow memory: along rows or, if BATCH_FIRST, along the batch. If UNROLLED, a tile is
//         IMAGES images by WIDTH columns, and a step loads the columns under one filter row once.
// w       With W_PIECE 4, words at any strides. With 16, packed as [block][chunk][32 channels][16
//         bytes].
// Zero points  Padding is filled with x's. If X_ZERO, a block sums its weights, and if w has a
//         zero point its pixels, to correct the sums. MASKED then clears x's padding lanes.
// Keeps   A stage is refilled only after the barrier that follows its last use.
// Settings  POINTWISE: 1x1 with no padding. OUT_RUN: channels in a store. RAGGED: a run may end in
//         padding.
enum Engine { by_threads, by_mma, by_wmma };

#include "blocked/engines.cuh"

constexpr int THREADS = 32 * (ROWS / WARP_ROWS) * (COLUMNS / WARP_COLUMNS);
constexpr int X_CHUNKS = UNROLLED ? 1 : CHUNKS, PIECES = 16 * X_CHUNKS / X_PIECE,
              ROWS_AT_ONCE = THREADS / PIECES;
constexpr int LOADED_ROWS =
    UNROLLED ? ((WIDTH - 1) * STRIDE + (CHUNKS - 1) * DILATION + 1) * IMAGES : ROWS;
constexpr int X_BYTES = UNROLLED ? 16 * LOADED_ROWS : CHUNKS * X_PITCH,
              STAGE_BYTES = X_BYTES + CHUNKS * W_PITCH;
constexpr int SRC_BITS = is_nibble(SRC) ? 4 : 8 * size_of(SRC),
              DST_BITS = is_nibble(DST) ? 4 : 8 * size_of(DST);
constexpr bool PIXEL_SUMS = WEIGHT_ZERO || WEIGHT_SHIFT;
static_assert(LOADED_ROWS % ROWS_AT_ONCE == 0 && (X_PIECE == 4 || ROWS_AT_ONCE % 8 == 0),
              "every thread loads as many rows");

struct Axis {
  int stride, dilation, before;  // A flipped filter has a negative dilation.
};

struct BlockedArguments {
  Operands io;
  Axis down, across;
  Divisor column_tiles, pixel_digits[2], taps, row_taps;
  i64 x_block_stride, w_channel_stride, w_block_stride, w_row_stride, w_tap_stride;
  u32 pixels, images, terms;
  int in_channels, padded_out_channels, steps, packed_chunks;
};

struct Table {
  ChannelConstants channels[COLUMNS];
  int weight_zeros[COLUMNS], weight_sums[COLUMNS], pixel_sums[ROWS];
};
static_assert(sizeof(Table) % 128 == 0 && sizeof(Table) + STAGES * STAGE_BYTES <= SHARED_BYTES,
              "the host reserves too little");

struct Pixel {
  u32 image, y, x;
  bool exists;
};

// A row past the end stands for the last pixel, so that it is safe to load. If UNROLLED, `row`
// counts input columns when it is loaded, and x is then the tile's first.
inline Pixel pixel_at(const BlockedArguments& a, u32 tile, int row, bool loading) {
  u32 last = UNROLLED ? tile : min(tile * ROWS + row, a.pixels - 1);
  const u32 first = fast_divmod(last, a.pixel_digits[0]),
            second = fast_divmod(last, a.pixel_digits[1]);
  if constexpr (UNROLLED) {
    const u32 image = first * IMAGES + row % IMAGES,
              x = second * WIDTH + (loading ? 0 : row / IMAGES);
    return {min(image, a.images - 1), last, x, image < a.images && x < a.io.out.width};
  }
  const bool exists = tile * ROWS + row < a.pixels;
  return BATCH_FIRST ? Pixel{first, last, second, exists} : Pixel{last, second, first, exists};
}

template <int N> inline void keep_low_bits(Bytes<N>& bytes, int count) {
#pragma unroll
  for (int i = 0; i < (N + 3) / 4; ++i)
    bytes.word[i] &= count >= 32 * i + 32 ? ~0u : count <= 32 * i ? 0 : (1u << count % 32) - 1;
}

// A warp copies 32 packed channels of one chunk at a time.
struct PackedLoader {
  static constexpr int WARPS = THREADS / 32, BLOCKS = COLUMNS / 32,
                       OWN_BLOCKS = (BLOCKS + WARPS - 1) / WARPS;
  static constexpr int CHUNKS_AT_ONCE = (WARPS + BLOCKS - 1) / BLOCKS;
  const int first_chunk = threadIdx.x / COLUMNS;
  const char* next[OWN_BLOCKS];

  PackedLoader(const BlockedArguments& a, int first_channel) {
#pragma unroll
    for (int i = 0; i < OWN_BLOCKS; ++i) {
      const u32 block =
          min(first_channel + threadIdx.x % COLUMNS + i * THREADS, u32(a.io.out_channels - 1)) / 32;
      next[i] = a.io.w + 512 * (block * a.packed_chunks + first_chunk) + 16 * (threadIdx.x % 32);
    }
  }

  void load(u32 to) {
    to += first_chunk * W_PITCH + 16 * (threadIdx.x % COLUMNS);
#pragma unroll
    for (int i = 0; i < OWN_BLOCKS; next[i++] += 512 * CHUNKS)
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk += CHUNKS_AT_ONCE)
        if (CHUNKS % CHUNKS_AT_ONCE == 0 || first_chunk + chunk < CHUNKS)
          copy_chunk(to + chunk * W_PITCH + 16 * THREADS * i, next[i] + 512 * chunk, 16);
  }
};

// A thread copies the same piece of a few rows in every step. Adjacent threads fill a block of
// channels, or a chunk, and then move on to the next pixel.
struct Loader {
  static constexpr int ADJACENT = X_PIECE == 4 ? 4 : 2, OWN_ROWS = LOADED_ROWS / ROWS_AT_ONCE;
  const char* pixels[OWN_ROWS];
  int tops[OWN_ROWS], lefts[OWN_ROWS];
  const int first_row = threadIdx.x / ADJACENT % ROWS_AT_ONCE;
  const int own_byte =
      X_PIECE * (threadIdx.x / (ADJACENT * ROWS_AT_ONCE) * ADJACENT + threadIdx.x % ADJACENT);
  PackedLoader packed;

  Loader(const BlockedArguments& a, u32 tile, int first_channel) : packed(a, first_channel) {
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
      const int row = first_row + i * ROWS_AT_ONCE;
      const Pixel p = pixel_at(a, tile, row, true);
      tops[i] = p.y * a.down.stride - a.down.before;
      lefts[i] = p.x * a.across.stride - a.across.before + (UNROLLED ? row / IMAGES : 0);
      pixels[i] =
          a.io.x.base + p.image * a.io.x.image_stride + pixel_offset(a.io.x, tops[i], lefts[i]);
    }
  }

  void load(const BlockedArguments& a, int step, int first_channel, u32 stage) {
    const Image& x = a.io.x;
    const u32 byte = step * 16 * X_CHUNKS + own_byte;
    u32 group = byte / GROUP, tap_y = POINTWISE ? 0 : fast_divmod(group, a.taps);
    const u32 tap_x = POINTWISE ? 0 : fast_divmod(tap_y, a.row_taps),
              channel_byte = group * GROUP + byte % GROUP;
    const int real_bits = a.in_channels * SRC_BITS - 8 * int(channel_byte);
    const int dy = tap_y * a.down.dilation, dx = tap_x * a.across.dilation;
    const i64 offset = channel_byte / X_BLOCK * a.x_block_stride + channel_byte % X_BLOCK +
                       pixel_offset(x, dy, dx);
    Bytes<X_PIECE> fill;
    for (u32& word : fill.word)
      word = !X_ZERO || real_bits <= 0 ? 0
             : is_nibble(SRC)          ? (a.io.epilogue.x_zero & 15) * 0x11111111u
                                       : (a.io.epilogue.x_zero & 255) * ones(4);
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
      const bool inside =
          (real_bits > 0) &
          (POINTWISE || ((u32(tops[i] + dy) < x.height) & (u32(lefts[i] + dx) < x.width)));
      const u32 to = stage + loaded_offset(own_byte / 16, first_row) + own_byte % 16 +
                     loaded_offset(0, i * ROWS_AT_ONCE);
      if (MASKED || (X_ZERO && !inside)) {
        Bytes<X_PIECE> value = fill;
        if (inside) value.load(pixels[i] + offset);
        if (MASKED) keep_low_bits(value, real_bits);
        value.store(static_cast<char*>(__cvta_shared_to_generic(to)));
      } else if (X_PIECE == 16) copy_chunk(to, pixels[i] + offset, inside ? 16 : 0);
      else copy_piece<X_PIECE>(to, pixels[i] + offset, inside);
    }
    if constexpr (W_PIECE == 16) packed.load(stage + X_BYTES);
    else {
      const char* const word = a.io.w + channel_byte / 4 * a.w_block_stride +
                               tap_y * a.w_row_stride + tap_x * a.w_tap_stride;
#pragma unroll
      for (int done = 0; done < COLUMNS; done += ROWS_AT_ONCE) {
        const int row = first_row + done, channel = first_channel + channel_at(row);
        if (COLUMNS % ROWS_AT_ONCE == 0 || row < COLUMNS)
          copy_piece<4>(stage + X_BYTES + own_byte / 16 * W_PITCH + own_byte % 16 + 16 * row,
                        word + channel * a.w_channel_stride,
                        (real_bits > 0) & (channel < a.io.out_channels));
      }
    }
  }
};

template <Type T> inline int add_chunk(int sum, u32 address) {
  constexpr bool SIGNED = T == s4 || T == s8;
  const Bytes<16> chunk = load_shared(address);
#pragma unroll
  for (u32 word : chunk.word) {
    if constexpr (!is_nibble(T)) sum = dot_bytes<T, u8>(word, ones(4), sum);
    else {
      if (SIGNED) word ^= 0x88888888;
      sum = dot_bytes<u8, u8>((word & 0x0F0F0F0F) + (word >> 4 & 0x0F0F0F0F), ones(4),
                              sum - 64 * SIGNED);
    }
  }
  return sum;
}

// Each entry of the table belongs to one thread until the last step is over.
inline void add_zero_point_sums(Table& table, u32 stage) {
  if constexpr (PIXEL_SUMS)
    share_out<THREADS>(ROWS, [&](int row) {
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk)
        table.pixel_sums[row] = add_chunk<SRC>(table.pixel_sums[row], stage + x_offset(chunk, row));
    });
  if constexpr (X_ZERO)
    share_out<THREADS>(COLUMNS, [&](int row) {
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk)
        table.weight_sums[row] =
            add_chunk<WEI>(table.weight_sums[row], stage + X_BYTES + chunk * W_PITCH + 16 * row);
    });
}

inline void fill_table(Table& table, const Operands& io, int first_channel) {
  share_out<THREADS>(COLUMNS, [&](int i) {
    const int channel = min(first_channel + i, io.out_channels - 1);
    ChannelConstants constants;
    constants.load(io, channel);
    table.channels[i] = constants;
    if (PIXEL_SUMS || X_ZERO)
      table.weight_zeros[i] = weight_zero(io.epilogue, channel), table.weight_sums[i] = 0;
  });
  if (PIXEL_SUMS) share_out<THREADS>(ROWS, [&](int row) { table.pixel_sums[row] = 0; });
}

inline void write_tile(const BlockedArguments& a, ThreadSums& sums, const Table& table, u32 tile,
                       int first_channel, const WarpPlace& at) {
  const Operands& io = a.io;
  i64 out_pixels[THREAD_ROWS], z_pixels[THREAD_ROWS];
  bool exists[THREAD_ROWS];
#pragma unroll
  for (int row = 0; row < THREAD_ROWS; ++row) {
    const Pixel p = pixel_at(a, tile, at.row + at.lane / 4 + 8 * row, false);
    out_pixels[row] = p.image * io.out.image_stride + pixel_offset(io.out, p.y, p.x);
    z_pixels[row] = p.image * io.z.image_stride + pixel_offset(io.z, p.y, p.x);
    exists[row] = p.exists;
  }
#pragma unroll
  for (int first = 0; first < 8 * SPANS; first += OUT_RUN) {
    const int column = at.column + first / 8 * 32 + at.lane % 4 * 8 + first % 8,
              channel = first_channel + column;
    if (channel >= a.padded_out_channels) continue;
    ChannelConstants constants[OUT_RUN];
#pragma unroll
    for (int i = 0; i < OUT_RUN; ++i) {
      constants[i] = table.channels[column + i];
      if (X_ZERO)
        constants[i].integer_bias -=
            io.epilogue.x_zero *
            (table.weight_sums[channel_at(column + i)] - a.terms * table.weight_zeros[column + i]);
    }
    // z may be the output, so the compiler would not move these loads ahead of the stores.
    Run<RESIDUAL, OUT_RUN> z[THREAD_ROWS] = {};
    if constexpr (RESIDUAL != none) {
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row)
        if (exists[row] && channel < io.out_channels)
          z[row].load(plane_of<RESIDUAL>(io.z, 0, channel) + z_pixels[row]);
    }
    char* const plane = plane_of<DST>(io.out, 0, channel);
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row) {
      Sum* const run = sums[row][first / 8] + first % 8;
      if constexpr (PIXEL_SUMS) {
#pragma unroll
        for (int i = 0; i < OUT_RUN; ++i)
          run[i] -= (table.weight_zeros[column + i] + WEIGHT_SHIFT) *
                    table.pixel_sums[at.row + at.lane / 4 + 8 * row];
      }
      auto outputs =
          apply_channel_epilogues<OUT_RUN, OUT_RUN>(run, constants, z[row], {}, io.epilogue);
      if (RAGGED) keep_low_bits(outputs, min(io.out_channels - channel, OUT_RUN) * DST_BITS);
      if (exists[row]) outputs.store(plane + out_pixels[row]);
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void blocked(
    const __grid_constant__ BlockedArguments a) {
  extern __shared__ __align__(128) char shared[];
  Table& table = *reinterpret_cast<Table*>(shared);
  const u32 ring = shared_address(shared) + sizeof(Table);
  u32 tile = blockIdx.x;
  const int first_channel = fast_divmod(tile, a.column_tiles) * COLUMNS, warp = threadIdx.x / 32;
  const WarpPlace at = {warp / (COLUMNS / WARP_COLUMNS) * WARP_ROWS,
                        warp % (COLUMNS / WARP_COLUMNS) * WARP_COLUMNS, int(threadIdx.x % 32)};
  Loader loader(a, tile, first_channel);
  wait_for_earlier_kernels();
  let_next_kernel_start();
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) {
    if (step < a.steps) loader.load(a, step, first_channel, ring + step * STAGE_BYTES);
    commit_copies();
  }
  fill_table(table, a.io, first_channel);

  Multiplier multiplier;
  u32 stage = 0, vacant = STAGES - 1;
#pragma unroll 1
  for (int step = 0; step < a.steps;
       ++step, vacant = stage, stage = stage + 1 < STAGES ? stage + 1 : 0) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    if (step + STAGES - 1 < a.steps)
      loader.load(a, step + STAGES - 1, first_channel, ring + vacant * STAGE_BYTES);
    commit_copies();
    const u32 x = ring + stage * STAGE_BYTES;
    multiplier.multiply(x, x + X_BYTES, at);
    add_zero_point_sums(table, x);
  }
  if (PIXEL_SUMS || X_ZERO || ENGINE == by_wmma) __syncthreads();
  multiplier.settle(shared + sizeof(Table), at);
  write_tile(a, multiplier.sums, table, tile, first_channel, at);
}
