// Four ways for a warp to multiply one stage of blocked.cu. All leave their sums alike: a thread
// has every eighth row, and eight adjacent channels of every 32.
//
// Layout  Both operands lie as [chunk of the sum][row][16 bytes]. Row r of the weights holds
//         channel_at(r), which is what makes a thread's channels adjacent.
#pragma once
#include "common/ampere.cuh"
#include "common/image_convolution.cuh"
#include "common/mma.cuh"

constexpr int THREAD_ROWS = WARP_ROWS / 8, SPANS = WARP_COLUMNS / 32;
constexpr int IMAGES = ROWS / WIDTH;  // in a tile, if UNROLLED
constexpr int X_PITCH = 16 * ROWS, W_PITCH = 16 * COLUMNS;
using ThreadSums = Sum[THREAD_ROWS][SPANS][8];

// Blocks of 32 bytes stay together, since cp.async is far slower when it must split a sector.
// Their halves swap in every other four rows, so that ldmatrix meets no bank conflict.
constexpr int loaded_offset(int chunk, int row) {
  if (X_PIECE == 16) return chunk / 2 * 2 * X_PITCH + 32 * row + 16 * ((chunk ^ row >> 2) & 1);
  return chunk * X_PITCH + 16 * row;
}

// UNROLLED, a chunk is a tap of the filter row, and output columns share the inputs that they
// overlap in.
constexpr int x_offset(int chunk, int row) {
  return UNROLLED ? 16 * ((row / IMAGES * STRIDE + chunk * DILATION) * IMAGES + row % IMAGES)
                  : loaded_offset(chunk, row);
}

struct WarpPlace {
  int row, column, lane;
};

// dp4a, or FFMA for floats.
struct ByThreads {
  ThreadSums sums = {};

  void multiply(u32 x, u32 w, const WarpPlace& at) {
#pragma unroll(THREAD_ROWS* SPANS > 4 ? 1 : CHUNKS)
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      Bytes<16> pixels[THREAD_ROWS];
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row)
        pixels[row] = load_shared(x + x_offset(chunk, at.row + at.lane / 4 + 8 * row));
#pragma unroll
      for (int i = 0; i < 8 * SPANS; ++i) {
        const Bytes<16> taps = load_shared(w + chunk * W_PITCH +
                                           16 * (at.column + at.lane % 4 * 2 + i / 2 * 8 + i % 2));
#pragma unroll
        for (int k = 0; k < 4; ++k)
#pragma unroll
          for (int row = 0; row < THREAD_ROWS; ++row) {
            Sum& sum = sums[row][i / 8][i % 8];
            if constexpr (INTEGER_SUMS)
              sum = dot_bytes<SRC, WEI>(pixels[row].word[k], taps.word[k], sum);
            else sum += __uint_as_float(pixels[row].word[k]) * __uint_as_float(taps.word[k]);
          }
      }
    }
  }
  void settle(char*, const WarpPlace&) {}
};

// mma.sync on 32 bytes of the sum, in 8 bits or 4.
template <class T> struct ByMma {
  T sums[THREAD_ROWS][SPANS][8] = {};

  void multiply(u32 x, u32 w, const WarpPlace& at) {
    x += x_offset(at.lane / 16, at.row + at.lane % 16);
    w += at.lane / 8 % 2 * W_PITCH + 16 * (at.column + at.lane / 16 * 8 + at.lane % 8);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
      Bytes<16> pixels[THREAD_ROWS / 2];
#pragma unroll
      for (int block = 0; block < THREAD_ROWS / 2; ++block)
        pixels[block] = load_matrices<false>(x + x_offset(chunk, 16 * block));
#pragma unroll
      for (int pair = 0; pair < 2 * SPANS; ++pair) {
        const Bytes<16> taps = load_matrices<false>(w + chunk * W_PITCH + 256 * pair);
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; ++i) {
          const int block = i / 2, first = pair % 2 * 4 + i % 2 * 2;
          mma<SRC, WEI>(sums[2 * block][pair / 2] + first, sums[2 * block + 1][pair / 2] + first,
                        pixels[block].word, taps.word[i % 2 * 2], taps.word[i % 2 * 2 + 1]);
        }
      }
    }
  }
  void settle(char*, const WarpPlace&) {}
};

// WMMA needs both factors signed or both unsigned. So it may see w + WEIGHT_SHIFT, which the
// kernel then treats as part of w's zero point.
constexpr int WEIGHT_SHIFT = ENGINE != by_wmma || SRC == WEI ? 0 : WEI == s8 ? 128 : -128;

// WMMA in the shape M x 256 / M x 16. Its fragments are opaque, so sums leave through shared
// memory.
template <int M> struct ByWmma {
  static constexpr int N = 256 / M, DOWN = WARP_ROWS / M, ACROSS = WARP_COLUMNS / N,
                       SCRATCH_PITCH = WARP_COLUMNS + 8;
  int fragments[DOWN][ACROSS][8] = {};
  ThreadSums sums;

#define IN_EACH_SHAPE(step, type)                                                                  \
  if constexpr (SRC == type && M == 16)                                                            \
    step("m16n16k16", #type, "{%0, %1}", "{%0, %1}", "{%8, %9}, {%10, %11}", OUT_2, OUT_2, IN_16); \
  if constexpr (SRC == type && M == 32)                                                            \
    step("m32n8k16", #type, "{%0, %1, %2, %3}", "{%0}", "{%8, %9, %10, %11}, {%12}", OUT_4, OUT_1, \
         IN_32);                                                                                   \
  if constexpr (SRC == type && M == 8)                                                             \
    step("m8n32k16", #type, "{%0}", "{%0, %1, %2, %3}", "{%8}, {%9, %10, %11, %12}", OUT_1, OUT_4, \
         IN_8);
#define FOR_THIS_SHAPE(step) IN_EACH_SHAPE(step, s8) IN_EACH_SHAPE(step, u8)
#define OUT_1(head) asm volatile(head ", [%1], 16;" : "=r"(f[0]) : "r"(from) : "memory")
#define OUT_2(head) asm volatile(head ", [%2], 16;" : "=r"(f[0]), "=r"(f[1]) : "r"(from) : "memory")
#define OUT_4(head)                                             \
  asm volatile(head ", [%4], 16;"                               \
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3]) \
               : "r"(from)                                      \
               : "memory")
#define IN_16() "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1])
#define IN_32() "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0])
#define IN_8() "r"(a[0]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3])
#define LOAD_A(shape, type, A, B, AB, INTO_A, INTO_B, FACTORS) \
  INTO_A("wmma.load.a.sync.aligned.row." shape ".shared." type " " A)
#define LOAD_B(shape, type, A, B, AB, INTO_A, INTO_B, FACTORS) \
  INTO_B("wmma.load.b.sync.aligned.col." shape ".shared." type " " B)
#define PRODUCT(shape, type, A, B, AB, INTO_A, INTO_B, FACTORS)                             \
  asm("wmma.mma.sync.aligned.row.col." shape ".s32." type "." type                          \
      ".s32 {%0, %1, %2, %3, %4, %5, %6, %7}, " AB ", {%0, %1, %2, %3, %4, %5, %6, %7};"    \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]), "+r"(d[4]), "+r"(d[5]), "+r"(d[6]), \
        "+r"(d[7])                                                                          \
      : FACTORS())
#define STORE(shape, ...)                                                                   \
  asm volatile("wmma.store.d.sync.aligned.row." shape                                       \
               ".shared.s32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8}, %9;" ::"r"(to),         \
               "r"(d[0]), "r"(d[1]), "r"(d[2]), "r"(d[3]), "r"(d[4]), "r"(d[5]), "r"(d[6]), \
               "r"(d[7]), "n"(SCRATCH_PITCH)                                                \
               : "memory")
  static void load_pixels(u32* f, u32 from) { FOR_THIS_SHAPE(LOAD_A) }
  static void load_taps(u32* f, u32 from) { FOR_THIS_SHAPE(LOAD_B) }
  static void product(int* d, const u32* a, const u32* b) { FOR_THIS_SHAPE(PRODUCT) }
  static void store(u32 to, const int* d) { FOR_THIS_SHAPE(STORE) }

  void multiply(u32 x, u32 w, const WarpPlace& at) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      u32 pixels[DOWN][M / 8], taps[N / 8];
#pragma unroll
      for (int i = 0; i < DOWN; ++i) load_pixels(pixels[i], x + x_offset(chunk, at.row + M * i));
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
        load_taps(taps, w + chunk * W_PITCH + 16 * (at.column + N * j));
        if (WEIGHT_SHIFT)
          for (u32& word : taps) word ^= 0x80808080;
#pragma unroll
        for (int i = 0; i < DOWN; ++i) product(fragments[i][j], pixels[i], taps);
      }
    }
  }

  // No warp may still be reading the stages, which `scratch` overlies.
  void settle(char* scratch, const WarpPlace& at) {
    int* const own = reinterpret_cast<int*>(scratch) + threadIdx.x / 32 * WARP_ROWS * SCRATCH_PITCH;
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS; ++i)
      store(shared_address(own + i / ACROSS * M * SCRATCH_PITCH + i % ACROSS * N),
            fragments[i / ACROSS][i % ACROSS]);
    __syncwarp();
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row)
#pragma unroll
      for (int i = 0; i < 8 * SPANS; ++i)
        sums[row][i / 8][i % 8] =
            own[(at.lane / 4 + 8 * row) * SCRATCH_PITCH + at.lane % 4 * 2 + i / 2 * 8 + i % 2];
  }
};

using Multiplier = either<ENGINE == by_threads, ByThreads,
                          either<ENGINE == by_mma, ByMma<Sum>, ByWmma<WMMA_ROWS>>>;
