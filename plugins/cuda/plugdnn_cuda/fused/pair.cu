// Two pointwise convolutions of bytes. The second takes the first's outputs from registers.
//
// Block   Keeps both layers' weights in shared memory. Its warpgroups each take tiles of 64 pixels,
//         and never wait for one another.
// Tile    x stays in registers. For each span of 64 channels, the first layer's products and
//         epilogue give bytes that lie just as wgmma's A must. They are stored, and multiplied
//         into the second layer's sums, which stay in registers until the last span.
// Loads   The first layer's residual comes two spans ahead, by cp.async. x and the second's go
//         straight to registers, from lines that were prefetched into L2. A pixel past the end
//         reads the last one, and stores nothing.
// Settings  WARPGROUPS. CONSTANT: all but x, z and z2 are. Each layer has its own: pair_layer.cuh.
#include "common/activations.cuh"
#include "common/bytes.cuh"
#include "common/epilogue_arguments.cuh"
#include "common/hopper.cuh"
#include "common/image.cuh"
#include "settings.cuh"

// Pixels that are evenly spaced, with their channels adjacent and aligned.
struct Rows {
  char* base;
  u32 pitch;
};

inline char* address_of(const Rows& tensor, u32 row, int byte) {
  return tensor.base + (u64(row) * tensor.pitch + byte);
}

struct PairLayer {
  Rows z, out;
  const char *w, *bias, *operands[MOST_OPERANDS];
  i64 bias_stride, operand_strides[MOST_OPERANDS];
  EpilogueArguments epilogue;
};

struct PairArguments {
  PairLayer first, second;
  Rows x;
  u32 pixels, tiles;
  int backwards;  // whether tiles are taken from the last to the first
};

// A thread's two rows of a tile.
struct RowPair {
  u32 read[2];
  bool exists[2];

  RowPair(const PairArguments& a, u32 index) {
    index = min(index, a.tiles - 1);
    const u32 tile = a.backwards ? a.tiles - 1 - index : index;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 row = 64 * tile + threadIdx.x / 32 % 4 * 16 + threadIdx.x / 4 % 8 + 8 * i;
      read[i] = min(row, a.pixels - 1), exists[i] = row < a.pixels;
    }
  }

  RowPair or_else(bool is_this, RowPair other) const {
    for (int i = 0; i < 2; ++i) other.read[i] = is_this ? read[i] : other.read[i];
    return other;
  }

  // Starts them on their way into L2. The four threads that have them each ask for half a span.
  void prefetch(const Rows& tensor, int element_bytes, int channels) const {
    const char* const row = address_of(tensor, threadIdx.x % 2 ? read[1] : read[0], 0);
#pragma unroll
    for (int first = 0; first < channels; first += 64)
      if (const int channel = first + threadIdx.x / 2 % 2 * 32; channel < channels)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(row + element_bytes * channel));
  }
};

#include "layers.cuh"

constexpr int THREADS = 128 * WARPGROUPS, SPANS = first::SPANS;

struct Tables {
  first::Table first;
  second::Table second;
};

// The first layer's residuals, on their way. Each thread has slots of its own, after the tables.
struct ResidualRing {
  static constexpr int CHUNKS = first::RESIDUAL == none ? 0 : size_of(first::RESIDUAL);
  static constexpr int AHEAD = SPANS < 2 ? 1 : 2, SLOT_BYTES = 2 * CHUNKS * 16 * THREADS;
  u32 start, slot = 0;

  u32 place(u32 slot, int row, int chunk) const {
    return start + slot * SLOT_BYTES + (row * CHUNKS + chunk) * 16 * THREADS;
  }

  void request(const Rows& z, const RowPair& rows, int channel, u32 slot) const {
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i)  // The next span is in the same line.
      asm volatile(
          "cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(place(slot, i % 2, i / 2)),
          "l"(address_of(z, rows.read[i % 2], CHUNKS * channel + 16 * (i / 2)))
          : "memory");
    if (CHUNKS) commit_copies();
  }

  // Gives the oldest span, once it has asked for one AHEAD of that.
  void exchange(const Rows& z, const RowPair& rows, int channel, first::Residuals (&oldest)[2]) {
    request(z, rows, channel, slot ? slot - 1 : AHEAD);
    if (CHUNKS) wait_for_copies<AHEAD>();
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i)
      oldest[i % 2].part<16>(i / 2) = in_shared<Bytes<16>>(place(slot, i % 2, i / 2));
    slot = slot == AHEAD ? 0 : slot + 1;
  }
};
static_assert(sizeof(Tables) + (ResidualRing::AHEAD + 1) * ResidualRing::SLOT_BYTES <= SHARED_BYTES,
              "the host reserves too little shared memory");

inline void load_x(const PairArguments& a, const RowPair& rows, int own,
                   Bytes<16> (&x)[first::INPUT_SPANS][2]) {
#pragma unroll
  for (int span = 0; span < first::INPUT_SPANS; ++span)
#pragma unroll
    for (int i = 0; i < 2; ++i)  // Channels past the end have weights of 0.
      x[span][i].load(address_of(a.x, rows.read[i], min(64 * span + own, first::INPUTS - 16)));
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        1) void pair(const __grid_constant__ PairArguments a) {
  extern __shared__ __align__(128) char shared[];
  Tables& tables = *reinterpret_cast<Tables*>(shared);
  if (!CONSTANT) wait_for_earlier_kernels();
  const int own = threadIdx.x % 4 * 16;  // the first of its channels in each span
  // The shuffle tells the compiler that the warpgroup's number is uniform.
  u32 index = __shfl_sync(~0u, threadIdx.x / 128, 0) * gridDim.x + blockIdx.x;
  const u32 step = WARPGROUPS * gridDim.x;
  RowPair rows(a, index);
  tables.first.load_weights<THREADS>(a.first), tables.second.load_weights<THREADS>(a.second);
  publish_shared_memory();
  wait_for_earlier_kernels();
  let_next_kernel_start();

  constexpr int AHEAD = ResidualRing::AHEAD;
  ResidualRing ring = {u32(shared_address(shared) + sizeof(Tables) + 16 * threadIdx.x)};
  Bytes<16> x[first::INPUT_SPANS][2];
  load_x(a, rows, own, x);
  for (int span = 0; span < AHEAD; ++span) ring.request(a.first.z, rows, 64 * span + own, span);
  __syncthreads();
  tables.first.fill_constants<THREADS>(a.first), tables.second.fill_constants<THREADS>(a.second);
  __syncthreads();

  int sums[32] = {}, second_sums[second::COLUMNS / 2] = {};
#pragma unroll 1
  for (; index < a.tiles; index += step) {
    const RowPair next(a, index + step);
    auto prefetch = [&] {
      next.prefetch(a.x, 1, first::INPUTS);
      if (second::RESIDUAL != none)
        rows.prefetch(a.second.z, size_of(second::RESIDUAL), second::OUTPUTS);
    };
    // Behind the stream of a residual, lines that come too early leave L2 before they are used.
    if (first::RESIDUAL == none) prefetch();
    first::Fragments fragments[first::INPUT_SPANS];
#pragma unroll
    for (int k = 0; k < first::INPUT_SPANS; ++k) fragments[k] = first::Fragments(x[k]);
#pragma unroll 1
    for (int span = 0; span < SPANS; ++span) {
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < first::INPUT_SPANS; ++k)
        tables.first.multiply(sums, fragments[k], k, 64 * span, k);
      wgmma_commit();
      if (first::RESIDUAL != none && span == SPANS - AHEAD) prefetch();
      const bool wraps = span + AHEAD >= SPANS;
      first::Residuals z[2];
      ring.exchange(a.first.z, next.or_else(wraps, rows), 64 * (span + AHEAD - wraps * SPANS) + own,
                    z);
      wgmma_wait<0>();
      pin(sums);
      first::Outputs outputs[2];
      tables.first.finish(a.first, sums, 64 * span + own, z, outputs);
      first::store(a.first, rows, 64 * span + own, outputs);
      const second::Fragments between(outputs);
      wgmma_begin();
      tables.second.multiply(second_sums, between, span, 0, span);
      wgmma_commit();
    }
    load_x(a, next, own, x);
    second::Residuals second_z[second::SPANS][2];
#pragma unroll
    for (int span = 0; span < second::SPANS; ++span)
      second::load_residuals(a.second, rows, 64 * span + own, second_z[span]);
    wgmma_wait<0>();
    pin(second_sums);
#pragma unroll
    for (int span = 0; span < second::SPANS; ++span) {
      second::Outputs outputs[2];
      tables.second.finish(a.second, second_sums + 32 * span, 64 * span + own, second_z[span],
                           outputs);
      second::store(a.second, rows, 64 * span + own, outputs);
    }
    rows = next;
  }
  wait_for_copies<0>();
}
