// Depthwise convolution of small planes, which a block holds whole.
//
// Block   PLANES consecutive planes, counted through the batch. In dense NCHW those are one run of
//         memory, however short their rows, so they come and go in whole 16-byte chunks.
// Thread  Down::TILE whole rows of one plane, so the padding at their ends costs nothing.
// Shared  The planes of x, and then those of the output, with no padding but between planes.
// w       As in depthwise_registers.cu.
// Settings  HEIGHT, WIDTH: of x. LEFT: the first input of a row. X_RUN: pixels in one load from
//         shared memory. DENSE: x is dense NCHW. OUT_BYTES: of a plane, or 0 unless the output is
//         dense too. X_PITCH, OUT_PITCH: bytes from plane to plane in shared memory.
#include "common/ampere.cuh"
#include "depthwise/outputs.cuh"

constexpr int X_BYTES = HEIGHT * WIDTH * size_of(SRC), TAPS = Down::TAPS * Across::TAPS;
static_assert(PLANES * X_PITCH % 16 == 0 && PLANES * OUT_BYTES % 16 == 0 && THREADS % PLANES == 0,
              "every block starts on a whole chunk");

// Runs move(byte in memory, byte in shared memory, bytes left) for each chunk of this many planes.
template <int BYTES, int PITCH, class Move> inline void for_each_chunk(int planes, Move move) {
#pragma unroll 8
  for (int done = 0; done < PLANES * BYTES; done += 16 * THREADS) {
    const u32 byte = done + 16 * threadIdx.x;
    if (byte < planes * BYTES)
      move(byte, byte + byte / max(BYTES, 1) * (PITCH - BYTES), planes * BYTES - byte);
  }
}

inline void gather_plane(const Image& x, const char* from, char* to) {
#pragma unroll 8
  for (u32 pixel = threadIdx.x / PLANES; pixel < HEIGHT * WIDTH; pixel += THREADS / PLANES)
    store_bits<SRC>(to + pixel * size_of(SRC),
                    load_bits<SRC>(from, pixel_offset(x, pixel / WIDTH, pixel % WIDTH)));
}

inline void convolve(const char* plane, const float (&filter)[TAPS], const Writer& writer, int top,
                     int first_row) {
  Sum sums[Down::TILE][Across::TILE][1] = {};
#pragma unroll
  for (int line = 0; line < Down::extent(Down::TILE); ++line) {
    Bytes<X_RUN * size_of(SRC)> row[WIDTH / X_RUN] = {};
#pragma unroll
    for (int i = 0; i < WIDTH / X_RUN; ++i)
      if (u32(top + line) < HEIGHT)
        row[i].load(plane + ((top + line) * WIDTH + i * X_RUN) * size_of(SRC));
#pragma unroll
    for (int meeting = 0; meeting < Down::TILE * Down::TAPS; ++meeting) {
      const int y = meeting / Down::TAPS, ky = meeting % Down::TAPS;
      if (Down::position(y, ky) != line) continue;
#pragma unroll
      for (int i = 0; i < Across::TAPS * Across::TILE; ++i) {
        const int x = i % Across::TILE, kx = i / Across::TILE,
                  input = LEFT + Across::position(x, kx);
        if (input >= 0 && input < WIDTH)
          sums[y][x][0] += as_float<SRC>(row[input / X_RUN].get<SRC>(input % X_RUN)) *
                           filter[ky * Across::TAPS + kx];
      }
      if (ky == Down::TAPS - 1) writer.write<Across::TILE, true>(sums[y], first_row + y, 0);
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void depthwise_small(
    const __grid_constant__ DepthwiseArguments a) {
  extern __shared__ __align__(16) char shared[];
  const Operands& io = a.io;
  const u32 first = blockIdx.x * PLANES, planes = min(a.count - first, PLANES),
            own = threadIdx.x % PLANES;
  u32 image = first + min(own, planes - 1);
  const u32 channel = fast_divmod(image, a.inner);
  u32 group = channel;
  fast_divmod(group, a.multiplier);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if constexpr (DENSE) {
    for_each_chunk<X_BYTES, X_PITCH>(planes, [&](u32 byte, u32 place, u32 left) {
      copy_chunk(shared_address(shared) + place, io.x.base + i64(first) * X_BYTES + byte,
                 X_BYTES % 16 ? min(left, 16) : 16);
    });
    commit_copies();
  } else gather_plane(io.x, plane_of<SRC>(io.x, image, group), shared + own * X_PITCH);

  float filter[TAPS];
#pragma unroll
  for (int i = 0; i < TAPS; ++i)
    filter[i] = reinterpret_cast<const float*>(
        io.w)[(channel / W_BLOCK * TAPS + i) * W_BLOCK + channel % W_BLOCK];
  Writer writer(io, image, channel);
  char* const results = shared + PLANES * X_PITCH;
  if (OUT_BYTES) writer.out = results + own * OUT_PITCH;
  wait_for_copies<0>();
  __syncthreads();
  const int first_row = threadIdx.x / PLANES * Down::TILE;
  if (own < planes && first_row < io.out.height)
    convolve(shared + own * X_PITCH, filter, writer, first_row * Down::STRIDE + a.down.origin,
             first_row);

  if constexpr (OUT_BYTES > 0) {
    __syncthreads();
    char* const out = io.out.base + i64(first) * OUT_BYTES;
    for_each_chunk<OUT_BYTES, OUT_PITCH>(planes, [&](u32 byte, u32 place, u32 left) {
      if (OUT_BYTES % 16 == 0 || left >= 16)
        load_shared(shared_address(results) + place).store(out + byte);
      else
#pragma unroll 1
        for (u32 i = 0; i < left; ++i) out[byte + i] = results[place + i];
    });
  }
}
