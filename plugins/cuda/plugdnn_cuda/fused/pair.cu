// Two pointwise convolutions of bytes. The second takes the first's outputs from registers.
//
// Block   Keeps the layers' weights in shared memory. Its warpgroups each take tiles of 64 pixels,
//         and never wait for one another.
// Tile    x stays in registers. For each span of 64 channels, the first layer's products and
//         epilogue give bytes that lie just as wgmma's A must. They are stored, and multiplied
//         into the second layer's sums, which stay in registers until the last span.
// Loads   The first layer's residual comes two spans ahead, by cp.async. x and the second's go
//         straight to registers, from lines that were prefetched into L2. A pixel past the end
//         reads the last one, and stores nothing.
// Third   With SHORTCUT, another layer makes that residual, span by span, in registers.
// Settings  WARPGROUPS and SHORTCUT. CONSTANT: all but the images are. ROW_STRIDE and COLUMN_STRIDE
//         lie between the stored pixels of the first result. pair_layer.cuh has each layer's.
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
  Rows x, z, out;
  const char *w, *bias, *operands[MOST_OPERANDS];
  i64 bias_stride, operand_strides[MOST_OPERANDS];
  EpilogueArguments epilogue;
};

struct PairArguments {
  PairLayer first, second, shortcut;
  Divisor rows, columns;  // of an image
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

  // Whether the first layer's result is stored.
  bool is_wanted(const PairArguments& a, int i) const {
    u32 rest = read[i];
    const u32 column = fast_divmod(rest, a.columns), row = fast_divmod(rest, a.rows);
    return exists[i] && column % COLUMN_STRIDE == 0 && row % ROW_STRIDE == 0;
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

constexpr bool LOADS_RESIDUAL = first::RESIDUAL != none && !SHORTCUT;

// After them comes the shortcut's table, or else the ring.
struct Tables {
  first::Table first;
  second::Table second;
};

// The first layer's residuals, on their way. Each thread has slots of its own.
struct ResidualRing {
  static constexpr int CHUNKS = LOADS_RESIDUAL ? size_of(first::RESIDUAL) : 0;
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
constexpr int RING_BYTES = (ResidualRing::AHEAD + 1) * ResidualRing::SLOT_BYTES;
static_assert(sizeof(Tables) + (SHORTCUT ? sizeof(shortcut::Table) : RING_BYTES) <= SHARED_BYTES,
              "the host reserves too little shared memory");

// The layer that makes the residuals instead. It borrows the first layer's sums.
struct Shortcut {
  const PairLayer& layer;
  shortcut::Table& table;
  shortcut::Inputs x;
  shortcut::Fragments fragments[shortcut::INPUT_SPANS];

  void compute(int (&sums)[32], int span, int own, first::Residuals (&z)[2]) const {
    table.start(sums, fragments, span);
    wgmma_wait<0>();
    pin(sums);
    shortcut::Residuals unused[2];
    shortcut::Outputs levels[2];
    table.finish(layer, sums, 64 * span + own, unused, levels);
    for (int i = 0; i < 2 * SHORTCUT; ++i) z[i].part<16>(0) = levels[i].part<16>(0);
  }
};

extern "C" __global__ __launch_bounds__(THREADS,
                                        1) void pair(const __grid_constant__ PairArguments a) {
  extern __shared__ __align__(128) char shared[];
  Tables& tables = *reinterpret_cast<Tables*>(shared);
  Shortcut shortcut = {a.shortcut, *reinterpret_cast<shortcut::Table*>(shared + sizeof(Tables))};
  if (!CONSTANT) wait_for_earlier_kernels();
  const int own = threadIdx.x % 4 * 16;  // the first of its channels in each span
  // The shuffle tells the compiler that the warpgroup's number is uniform.
  u32 index = __shfl_sync(~0u, threadIdx.x / 128, 0) * gridDim.x + blockIdx.x;
  const u32 step = WARPGROUPS * gridDim.x;
  RowPair rows(a, index);
  tables.first.load_weights<THREADS>(a.first), tables.second.load_weights<THREADS>(a.second);
  if (SHORTCUT) shortcut.table.load_weights<THREADS>(a.shortcut);
  publish_shared_memory();
  wait_for_earlier_kernels();
  let_next_kernel_start();

  constexpr int AHEAD = ResidualRing::AHEAD;
  ResidualRing ring = {u32(shared_address(shared) + sizeof(Tables) + 16 * threadIdx.x)};
  first::Inputs x;
  x.load(a.first, rows, own);
  if (SHORTCUT) shortcut.x.load(a.shortcut, rows, own);
  for (int span = 0; span < AHEAD; ++span) ring.request(a.first.z, rows, 64 * span + own, span);
  __syncthreads();
  tables.first.fill_constants<THREADS>(a.first), tables.second.fill_constants<THREADS>(a.second);
  if (SHORTCUT) shortcut.table.fill_constants<THREADS>(a.shortcut);
  __syncthreads();

  int sums[32] = {}, second_sums[second::COLUMNS / 2] = {};
#pragma unroll 1
  for (; index < a.tiles; index += step) {
    const RowPair next(a, index + step);
    auto prefetch = [&] {
      next.prefetch(a.first.x, 1, first::INPUTS);
      if (SHORTCUT) next.prefetch(a.shortcut.x, 1, shortcut::INPUTS);
      if (second::RESIDUAL != none)
        rows.prefetch(a.second.z, size_of(second::RESIDUAL), second::OUTPUTS);
    };
    // Behind the stream of a residual, lines that come too early leave L2 before they are used.
    if (!LOADS_RESIDUAL) prefetch();
    first::Fragments fragments[first::INPUT_SPANS];
    x.unpack(fragments);
    if (SHORTCUT) shortcut.x.unpack(shortcut.fragments);
    const bool is_wanted[] = {rows.is_wanted(a, 0), rows.is_wanted(a, 1)};
#pragma unroll 1
    for (int span = 0; span < SPANS; ++span) {
      first::Residuals z[2];
      if (SHORTCUT) shortcut.compute(sums, span, own, z);
      tables.first.start(sums, fragments, span);
      if (LOADS_RESIDUAL && span == SPANS - AHEAD) prefetch();
      const bool wraps = span + AHEAD >= SPANS;
      ring.exchange(a.first.z, next.or_else(wraps, rows), 64 * (span + AHEAD - wraps * SPANS) + own,
                    z);
      wgmma_wait<0>();
      pin(sums);
      first::Outputs outputs[2];
      tables.first.finish(a.first, sums, 64 * span + own, z, outputs);
      first::store(a.first, rows, is_wanted, 64 * span + own, outputs);
      const second::Fragments between(outputs);
      wgmma_begin();
      tables.second.multiply(second_sums, between, span, 0, span);
      wgmma_commit();
    }
    x.load(a.first, next, own);
    if (SHORTCUT) shortcut.x.load(a.shortcut, next, own);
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
      second::store(a.second, rows, rows.exists, 64 * span + own, outputs);
    }
    rows = next;
  }
  wait_for_copies<0>();
}
