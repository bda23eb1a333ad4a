// Depthwise convolution from padded planes in shared memory.
//
// Block   PLANES channels of one image, and a tile of Down::TILE x Across::TILE outputs. Whatever
//         the layout in memory, each channel's input becomes a plane of its own.
// FFMA    A thread computes PART adjacent outputs of one row, for CHANNELS planes. Planes are
//         float32.
// TOEPLITZ  A warp computes 16 rows by PART columns, for CHANNELS planes, on tensor cores. A filter
//         row is a banded matrix, T[i][o] = w[i - o], by which 16 rows of input are multiplied. The
//         band's zeros would spread an infinity or a NaN, so a thread that sees one starts over.
// w       [channel][filter row][word]: a float32 tap or, for TOEPLITZ, taps i - MARGIN and the
//         next.
// Settings  X_CHANNELS, X_RUN: the channels and pixels in one load. PITCH: elements in a plane's
//         row, an odd multiple of 16 bytes, so that eight rows lie in different banks.
#include "common/ampere.cuh"
#include "common/mma.cuh"
#include "depthwise/outputs.cuh"

using Element = either<TOEPLITZ, u16, float>;
constexpr int HEIGHT = Down::extent(Down::TILE), PLANE = HEIGHT * PITCH,
              PARTS = Across::TILE / PART;
static_assert(PITCH * sizeof(Element) % 32 == 16 && Across::extent(Across::TILE) <= PITCH,
              "the host pads rows");

inline void store_piece(Element* to, const Bytes<X_CHANNELS * X_RUN * size_of(SRC)>& piece) {
  if constexpr (X_CHANNELS > 1) {
#pragma unroll
    for (int c = 0; c < X_CHANNELS; ++c)
      to[c * PLANE] =
          TOEPLITZ ? Element(piece.get<SRC>(c)) : Element(as_float<SRC>(piece.get<SRC>(c)));
  } else if constexpr (TOEPLITZ) piece.store(reinterpret_cast<char*>(to));
  else {
    Bytes<4 * X_RUN> floats;
#pragma unroll
    for (int i = 0; i < X_RUN; ++i)
      floats.word[i] = __float_as_uint(as_float<SRC>(piece.get<SRC>(i)));
    floats.store(reinterpret_cast<char*>(to));
  }
}

// Copies the part of the tile's input that lies in the image. If PLANAR, a thread copies the same
// run of pixels from every plane. Otherwise adjacent threads take adjacent channels.
inline void load_planes(const DepthwiseArguments& a, const BlockTile& tile, Element* planes) {
  constexpr int OWN_PLANES = PLANAR ? PLANES : 1, GROUPS = PLANES / (OWN_PLANES * X_CHANNELS);
  constexpr bool AS_IT_IS = TOEPLITZ && X_RUN > 1;
  constexpr int IN_FLIGHT = OWN_PLANES >= 4 || AS_IT_IS ? 1 : 4 / OWN_PLANES;
  const Image& x = a.io.x;
  const int top = tile.y * Down::STRIDE + a.down.origin,
            left = tile.x * Across::STRIDE + a.across.origin;
  const int bottom = min(top + HEIGHT, x.height),
            right = min(left + Across::extent(Across::TILE), x.width);
  const u32 jobs = GROUPS * u32(a.loaded_rows.size) * u32(a.loaded_runs.size);
  const int first_plane = threadIdx.x % GROUPS * X_CHANNELS,
            planes_left = a.io.out_channels - tile.channel - first_plane;
  u32 channel = tile.channel + first_plane;
  fast_divmod(channel, a.multiplier);
  const char* const plane = plane_of<SRC>(x, tile.image, channel);
  if (planes_left <= 0) return;
  for (u32 done = 0; done < jobs; done += IN_FLIGHT * THREADS) {
    Bytes<X_CHANNELS * X_RUN * size_of(SRC)> pieces[IN_FLIGHT][OWN_PLANES] = {};
    int places[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      u32 row = (done + threadIdx.x + i * THREADS) / GROUPS;
      const int column = max(left, 0) + fast_divmod(row, a.loaded_runs) * X_RUN;
      row += max(top, 0);
      places[i] = (int(row) < bottom) & (column < right)
                      ? first_plane * PLANE + (row - top) * PITCH + column - left
                      : -1;
      if (places[i] < 0) continue;
      const char* from = plane + pixel_offset(x, row, column);
#pragma unroll
      for (int j = 0; j < OWN_PLANES; ++j, from += x.block_stride) {
        if constexpr (AS_IT_IS)
          copy_piece<2 * X_RUN>(shared_address(planes + places[i] + j * PLANE), from,
                                j < planes_left);
        else if (j < planes_left) pieces[i][j].load(from);
      }
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT * OWN_PLANES; ++i)
      if (!AS_IT_IS && places[i / OWN_PLANES] >= 0)
        store_piece(planes + places[i / OWN_PLANES] + i % OWN_PLANES * PLANE,
                    pieces[i / OWN_PLANES][i % OWN_PLANES]);
  }
}

inline const u32* filter_of(const DepthwiseArguments& a, u32 channel) {
  return reinterpret_cast<const u32*>(a.io.w) + i64(channel) * Down::TAPS * FILTER_PITCH;
}

inline void convolve_by_threads(const DepthwiseArguments& a, const BlockTile& tile,
                                const Element* planes) {
  constexpr int PIXELS = (Across::extent(PART) + 3) / 4 * 4;
  for (int job = threadIdx.x; job < PLANES / CHANNELS * PARTS * Down::TILE; job += THREADS) {
    const int y = job % Down::TILE, x = job / Down::TILE % PARTS * PART,
              plane = job / (Down::TILE * PARTS) * CHANNELS;
    const u32 channel = tile.channel + plane;
    if (channel >= a.io.out_channels || tile.y + y >= a.io.out.height ||
        tile.x + x >= a.io.out.width)
      continue;
    const Writer writer(a.io, tile.image, channel);
    Sum sums[PART][CHANNELS] = {};
#pragma unroll(Down::TAPS* Across::TAPS <= 25 ? Down::TAPS : 1)
    for (int line = 0; line < Down::TAPS; ++line)
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c) {
        Bytes<4 * PIXELS> pixels;
        Bytes<4 * FILTER_PITCH> taps;
        pixels.load(reinterpret_cast<const char*>(
            planes + (plane + c) * PLANE + Down::position(y, line) * PITCH + x * Across::STRIDE));
        taps.load(reinterpret_cast<const char*>(filter_of(a, channel + c) + line * FILTER_PITCH));
#pragma unroll
        for (int k = 0; k < Across::TAPS; ++k)
#pragma unroll
          for (int i = 0; i < PART; ++i)
            sums[i][c] += __uint_as_float(pixels.word[Across::position(i, k)]) *
                          __uint_as_float(taps.word[k]);
      }
    writer.write(sums, tile.y + y, tile.x + x);
  }
}

constexpr int OCTETS = (PART + 7) / 8;
using Fragments = float[OCTETS][4];

// One filter row. Eight outputs meet BANDS blocks of eight inputs, from their own block on.
inline void add_filter_row(Fragments& sums, u32 pixels, const u32* taps) {
  constexpr int BANDS = (Across::extent(8) + 7) / 8;
  constexpr Type T = TOEPLITZ ? SRC : f16;  // It is compiled even where it is not used.
  u32 bands[BANDS];
#pragma unroll
  for (int i = 0; i < BANDS; ++i) bands[i] = taps[8 * i];
#pragma unroll
  for (int block = 0; block < OCTETS + BANDS - 1; block += 2) {
    const Bytes<16> x = load_matrices<false>(pixels + 16 * block);
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const int band = block - octet;
      if (band >= 0 && band + 1 < BANDS) mma<T>(sums[octet], x.word, bands[band], bands[band + 1]);
      else if (band == BANDS - 1) half_mma<T>(sums[octet], x.word, bands[BANDS - 1]);
      else if (band == -1) half_mma<T>(sums[octet], x.word + 2, bands[0]);
    }
  }
}

inline float plain_sum(const Element* corner, const u32* filter) {
  float sum = 0;
#pragma unroll 1
  for (int tap = 0; tap < Down::TAPS * Across::TAPS; ++tap) {
    const int line = tap / Across::TAPS, k = tap % Across::TAPS;
    sum += as_float<SRC>(corner[Down::position(0, line) * PITCH + Across::position(0, k)]) *
           as_float<SRC>(filter[line * FILTER_PITCH + MARGIN + k]);
  }
  return sum;
}

template <int PAIR = 2>
inline void convolve_by_warps(const DepthwiseArguments& a, const BlockTile& tile,
                              const Element* planes) {
  constexpr int STRIPS = Down::TILE / 16;
  const int lane = threadIdx.x % 32, own_row = lane / 4, own_column = lane % 4 * 2;
  for (int job = threadIdx.x / 32; job < PLANES / CHANNELS * PARTS * STRIPS; job += THREADS / 32) {
    const int x = job % PARTS * PART, y = job / PARTS % max(STRIPS, 1) * 16,
              plane = job / max(STRIPS * PARTS, 1) * CHANNELS;
    const u32 channel = tile.channel + plane;
    if (channel >= a.io.out_channels || tile.y + y >= a.io.out.height ||
        tile.x + x >= a.io.out.width)
      continue;
    const Writer writer(a.io, tile.image, channel);
    const Element* const corner = planes + plane * PLANE + y * PITCH + x;
    const u32 pixels = shared_address(corner + lane % 16 * PITCH + lane / 16 * 8);
    const u32* const taps = filter_of(a, channel) + MARGIN - Across::SHIFT + own_column - own_row;
    Fragments sums[CHANNELS] = {};
#pragma unroll(Down::TAPS <= 9 && CHANNELS <= 2 ? Down::TAPS : CHANNELS <= 2 ? 4 : 1)
    for (int line = 0; line < Down::TAPS; ++line)
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c)
        add_filter_row(sums[c], pixels + 2 * (c * PLANE + Down::position(0, line) * PITCH),
                       taps + (c * Down::TAPS + line) * FILTER_PITCH);

    float all = 0;
#pragma unroll
    for (int i = 0; i < CHANNELS * OCTETS * 4; ++i)
      all += sums[i / (4 * OCTETS)][i / 4 % OCTETS][i % 4];
    Sum pair[PAIR][CHANNELS];
    if (all == all) {
#pragma unroll
      for (int i = 0; i < 2 * OCTETS; ++i) {
#pragma unroll
        for (int j = 0; j < 2 * CHANNELS; ++j)
          pair[j % 2][j / 2] = sums[j / 2][i % OCTETS][i / OCTETS * 2 + j % 2];
        writer.write(pair, tile.y + y + own_row + i / OCTETS * 8,
                     tile.x + x + own_column + i % OCTETS * 8);
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < 2 * OCTETS; ++i) {
        const int row = own_row + i / OCTETS * 8, column = own_column + i % OCTETS * 8;
#pragma unroll
        for (int j = 0; j < 2 * CHANNELS; ++j)
          pair[j % 2][j / 2] = plain_sum(corner + j / 2 * PLANE + row * PITCH + column + j % 2,
                                         filter_of(a, channel + j / 2));
        writer.write(pair, tile.y + y + row, tile.x + x + column);
      }
    }
    __syncwarp();
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void depthwise_large(
    const __grid_constant__ DepthwiseArguments a) {
  extern __shared__ __align__(16) char shared[];
  Element* const planes = reinterpret_cast<Element*>(shared);
  const BlockTile tile(a, PLANES);
  constexpr int BYTES = PLANES * PLANE * sizeof(Element);
#pragma unroll
  for (int done = 0; done < BYTES; done += 16 * THREADS)
    if (done + 16 * THREADS <= BYTES || done + 16 * threadIdx.x < BYTES)
      Bytes<16>{}.store(shared + done + 16 * threadIdx.x);
  __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();
  load_planes(a, tile, planes);
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
  if constexpr (TOEPLITZ) convolve_by_warps(a, tile, planes);
  else convolve_by_threads(a, tile, planes);
}
