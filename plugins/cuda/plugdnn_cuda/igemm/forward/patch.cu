// Forward convolution of few channels, as in a network's stem, with x in any strides.
//
// Block   Keeps the weights of COLUMNS channels in shared memory, and walks over rectangles of ROWS
//         output pixels. Several blocks share a multiprocessor, so that loading overlaps the
//         products.
// x       The inputs of a rectangle, its patch, are staged once: each pixel as whole 32-bit words,
//         and padding as the zero point. Word 0, before the patch, is zero. One image spans under
//         2^31 bytes. With an X_PIECE of 4 or more, it already lies in whole words.
// RGB     Three words hold a group of whole pixels, so a line of the patch starts on one. The next
//         patch's words travel to registers during the products.
// GREY    The same for one channel of bytes, whose groups are one word.
// Sum     Runs over (tap, word of the pixel) with no gaps, so 7 x 7 x 3 bytes cost 49 words. A
//         table gives each word's place in the patch, and sends those past the end to word 0.
//         If PACKS_TAPS, x has one channel of bytes, and a pixel's word also holds the next three
//         of its line. It then serves four taps, so 7 x 7 bytes cost 14 words. Word 0 may then
//         hold anything, since it meets only zero weights.
// Keeps   The patch is refilled only after the barrier that follows its last use.
#include "igemm/forward/warp.cuh"

constexpr int PER_WORD = 4 / size_of(SRC), K_TILE_WORDS = K_TILE / 4, NOWHERE = -(1 << 24);

inline u32 load_word(u32 address) {
  return *static_cast<const u32*>(__cvta_shared_to_generic(address));
}

struct PatchRows {
  const int* offsets;  // of this K tile's words
  int zero, pixels[THREAD_ROWS], lane;

  u32 word(int row, int offset) const { return load_word(max(pixels[row] + offset, zero)); }
  Bytes<16> fragment(int block, int chunk) const {
    const int low = offsets[4 * chunk + lane % 4], high = offsets[4 * chunk + 4 + lane % 4];
    return {word(2 * block, low), word(2 * block + 1, low), word(2 * block, high),
            word(2 * block + 1, high)};
  }
  Bytes<16> chunk(int row, int chunk) const {
    const int4 at = reinterpret_cast<const int4*>(offsets)[chunk];
    return {word(row, at.x), word(row, at.y), word(row, at.z), word(row, at.w)};
  }
};

// The bytes from a patch's first pixel to the one `along` its axes.
inline int offset_in_patch(const ConvArguments& a, const int* along) {
  int pixel = 0;
#pragma unroll
  for (int i = DIMS - 1; i >= 0; --i) pixel = pixel * int(a.patch[i].size) + along[i];
  return 4 * pixel * int(a.pixel_words.size);
}

inline void fill_offsets(const ConvArguments& a, int* offsets) {
  share_out<THREADS>(a.k_tiles * K_TILE_WORDS, [&](int i) {
    u32 tap = i;
    const int word = fast_divmod(tap, a.pixel_words);
    int along[3];
#pragma unroll
    for (int j = 0; j < DIMS; ++j) {
      const int step = PACKS_TAPS && j == 0 ? 4 : 1, taps = (a.axes[j].taps + step - 1) / step;
      along[j] = tap % taps * step * a.axes[j].dilation;
      tap /= taps;
    }
    offsets[i] = tap == 0 ? offset_in_patch(a, along) + 4 * word : NOWHERE;
  });
}

// A thread has this many words on their way at once.
constexpr int IN_FLIGHT = 8;

inline void load_patch(const ConvArguments& a, const Position& corner, u32* patch) {
  const char* const image = a.x.base + corner.image * a.x.image_stride;
  const u32 padding = INTEGER_SUMS ? a.epilogue.x_zero & 255 : 0, words = a.x_load_bytes / 4;
#pragma unroll 1
  for (u32 done = 0; done < words; done += IN_FLIGHT * THREADS) {
    const u32 first = done + threadIdx.x;
    u32 values[IN_FLIGHT][PER_WORD];
#pragma unroll
    for (int j = 0; j < IN_FLIGHT; ++j) {
      if (done + j * THREADS >= words) break;
      u32 pixel = first + j * THREADS;
      bool inside = pixel < words;
      const int channel = PER_WORD * fast_divmod(pixel, a.pixel_words);
      u32 offset = channel * u32(a.x.channel_stride);
#pragma unroll
      for (int i = 0; i < DIMS; ++i) {
        const u32 at = input_of(a.axes[i], corner.along[i], 0) +
                       (i < DIMS - 1 ? fast_divmod(pixel, a.patch[i]) : pixel);
        inside &= at < a.axes[i].size;
        offset += at * u32(a.x.strides[i]);
      }
      if constexpr (X_PIECE >= 4)
        values[j][0] = inside ? load_bits<s32>(image, int(offset)) : padding * 0x01010101;
#pragma unroll
      for (int k = 0; k < (X_PIECE >= 4 ? 0 : PER_WORD); ++k) {
        const bool real = k == 0 || channel + k < a.in_channels;
        values[j][k] = real ? padding : 0;
        if (real && inside)
          values[j][k] = load_bits<SRC>(image + k * a.x.channel_stride, int(offset));
      }
    }
#pragma unroll
    for (int j = 0; j < IN_FLIGHT; ++j) {
      if (done + j * THREADS >= words) break;
      Bytes<4> word = {values[j][0]};
#pragma unroll
      for (int k = 1; k < (X_PIECE >= 4 ? 1 : PER_WORD); ++k) word.put<SRC>(k, values[j][k]);
      if (first + j * THREADS >= words) continue;
      u32* const own = patch + first + j * THREADS;
      if (!PACKS_TAPS) *own = word.word[0];
#pragma unroll
      for (int k = 0; k < 4 * PACKS_TAPS; ++k) reinterpret_cast<char*>(own - k)[k] = word.word[0];
    }
  }
}

constexpr bool IN_GROUPS = RGB || GREY;

// A batch of a thread's groups of PER_WORD pixels: three words of RGB, or a grey one and the next.
struct PixelGroups {
  static constexpr int COUNT = 4, BATCH = COUNT * THREADS, WORDS = RGB ? 3 : 1 + PACKS_TAPS;
  u32 words[COUNT][3] = {};

  static u32 in_patch(const ConvArguments& a) { return a.x_load_bytes / 16; }
  // The pixels from the start of a patch's line to the first that a tap reads.
  static int lead(const ConvArguments& a) {
    return IN_GROUPS ? -a.axes[0].before & (PER_WORD - 1) : 0;
  }

  void load(const ConvArguments& a, const Position& corner, u32 done) {
    const char* const image = a.x.base + corner.image * a.x.image_stride;
    const u32 padding = INTEGER_SUMS ? (a.epilogue.x_zero & 255) * 0x01010101u : 0;
#pragma unroll
    for (int j = 0; j < COUNT; ++j) {
      if (done + j * THREADS >= in_patch(a)) break;
      const u32 group = done + j * THREADS + threadIdx.x;
      u32 pixel = group * PER_WORD, offset = 0;
      bool inside = group < in_patch(a), next_inside = inside;
#pragma unroll
      for (int i = 0; i < DIMS; ++i) {
        const u32 at = input_of(a.axes[i], corner.along[i], 0) - (i ? 0 : lead(a)) +
                       (i < DIMS - 1 ? fast_divmod(pixel, a.patch[i]) : pixel);
        inside &= at < a.axes[i].size;
        next_inside &= at + (GREY && i == 0 ? 4 : 0) < a.axes[i].size;
        offset += at * u32(a.x.strides[i]);
      }
      const char* const first = image + int(offset);
#pragma unroll
      for (int k = 0; k < WORDS; ++k)
        words[j][k] = (k ? next_inside : inside) ? load_bits<s32>(first, 4 * k) : padding;
    }
  }

  // A pixel's other channels are 0, unless they hold the next pixels.
  void store(const ConvArguments& a, u32* patch, u32 done) const {
    constexpr u32 THREE_BYTES = 0xFFFFFF;
#pragma unroll
    for (int j = 0; j < COUNT; ++j) {
      if (done + j * THREADS >= in_patch(a)) break;
      const u32 group = done + j * THREADS + threadIdx.x, *w = words[j];
      const uint4 bytes = {w[0] & THREE_BYTES, __byte_perm(w[0], w[1], 0x543) & THREE_BYTES,
                           __byte_perm(w[1], w[2], 0x432) & THREE_BYTES, w[2] >> 8};
      const uint4 halves = {w[0], w[1] & 0xFFFF, __byte_perm(w[1], w[2], 0x5432), w[2] >> 16};
      auto grey = [&](int i) {
        return __funnelshift_r(w[0], w[1], 8 * i) & (PACKS_TAPS ? ~0u : 255);
      };
      if (group < in_patch(a))
        reinterpret_cast<uint4*>(patch)[group] = GREY ? uint4{grey(0), grey(1), grey(2), grey(3)}
                                                 : PER_WORD == 4 ? bytes
                                                                 : halves;
    }
  }
};

extern "C" __global__ __maxnreg__(REGISTERS) void convolve(
    const __grid_constant__ ConvArguments given) {
  Sizes<ConvArguments> a = specialised(given);
  extern __shared__ __align__(1024) char shared[];
  ChannelTable& table = *reinterpret_cast<ChannelTable*>(shared);
  const int w_bytes = a.k_tiles * COLUMNS * K_TILE;
  const u32 weights = shared_address(shared) + CONTROL_BYTES;
  int* const offsets = reinterpret_cast<int*>(shared + CONTROL_BYTES + w_bytes);
  u32* const patch = reinterpret_cast<u32*>(offsets) + a.k_tiles * K_TILE_WORDS + 4;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int warp_row = warp / WARPS_ACROSS * 16 * ROW_BLOCKS,
            warp_column = warp % WARPS_ACROSS * WARP_COLUMNS;
  u32 index;
  const int column = column_of(a, blockIdx.x, index);

  if (!a.constant) wait_for_earlier_kernels();
  share_out<THREADS>(w_bytes / 16, [&](int i) {
    copy_chunk(weights + 16 * i, a.packed + i64(column) * w_bytes + 16 * i, 16);
  });
  commit_copies();
  table.fill<THREADS>(a, column * COLUMNS);
  fill_offsets(a, offsets);
  if (threadIdx.x == 0 && !PACKS_TAPS) patch[-1] = 0;
  PatchRows rows = {offsets, int(shared_address(patch - 1)), {}, lane};
#pragma unroll
  for (int row = 0; row < THREAD_ROWS; ++row) {
    const int within = warp_row + 8 * row + lane / 4;
    const int along[3] = {within % PATCH_WIDTH * a.axes[0].stride + PixelGroups::lead(a),
                          within / PATCH_WIDTH * a.axes[1].stride, 0};
    rows.pixels[row] = shared_address(patch) + offset_in_patch(a, along);
  }
  wait_for_earlier_kernels();
  let_next_kernel_start();

  PixelGroups groups;
  if (IN_GROUPS) groups.load(a, position_of(a, index * ROWS), 0);
#pragma unroll 1
  for (; index < a.row_tiles; index += a.lanes.size) {
    if constexpr (IN_GROUPS) {
      groups.store(a, patch, 0);
#pragma unroll 1
      for (u32 done = groups.BATCH; done < groups.in_patch(a); done += groups.BATCH)
        groups.load(a, position_of(a, index * ROWS), done), groups.store(a, patch, done);
      const u32 next = index + a.lanes.size;
      if (next < a.row_tiles) groups.load(a, position_of(a, next * ROWS), 0);
    } else load_patch(a, position_of(a, index * ROWS), patch);
    WarpTile tile(index * ROWS + warp_row, column * COLUMNS + warp_column, lane);
    tile.clear();
    tile.request_residuals(a);
    wait_for_copies<0>();
    __syncthreads();
#pragma unroll 4
    for (int k_tile = 0; k_tile < a.k_tiles; ++k_tile) {
      rows.offsets = offsets + k_tile * K_TILE_WORDS;
      multiply(tile, rows, weights + (k_tile * COLUMNS + warp_column) * K_TILE, lane);
    }
    __syncthreads();
    tile.write(a, ThreadConstants(table, warp_column, lane));
  }
}
