// The weight gradient's products, for one range of pixels and one tile of the result a block.
//
// Block   UNITS_DOWN x UNITS_ACROSS units, each with UNIT_ROWS x UNIT_COLUMNS sums. A unit is a
//         warpgroup if FMA is wgmma, and else a warp. The sum runs down a stage's rows, so the
//         multipliers read both operands transposed.
// Cluster CLUSTER blocks have the same tile. They put their sums where their stages were, and each
//         adds up a share of all, in a fixed order. If no other cluster has that tile, this is the
//         result.
// Bias    With BIAS, blocks of the first column also add up the rows of dy.
// Keeps   A stage is refilled only after the barrier that follows its last use. wgmma reads one
//         step longer than the others, so it loads one step less ahead.
#include "igemm/gradient/loads.cuh"

using Sum = float;

#include "instructions.cuh"
#include "specialisation.cuh"

// Rows of sums in shared memory are spaced out against bank conflicts. The bias's sums follow them.
constexpr int PITCH = COLUMNS + 8, BIAS_START = ROWS * PITCH;

// A wgmma operand whose rows are pixels: 8 of them are 1024 bytes, and panels lie PANEL_BYTES
// apart.
inline u64 transposed_matrix(u32 address) {
  return (address & 0x3FFFF) >> 4 | u64(PANEL_BYTES >> 4) << 16 | u64(1024 >> 4) << 32 | 1ull << 62;
}

// With DEPTHWISE, whether blocks of `size` rows and columns that start here share a channel.
constexpr bool on_diagonal(int row, int column, int size) {
  return !DEPTHWISE || row / size == column % ROWS / size;
}

// `row` and `column` are the unit's first, within the block.
template <Multiplier HOW, class Value>
inline void multiply(Value (&sums)[SUMS], u32 dy, int row, int column, int lane) {
  const u32 x = dy + DY_PANELS * PANEL_BYTES;
  if constexpr (HOW == with_wgmma) {
    wgmma_begin();
#pragma unroll
    for (int pixel = 0; pixel < PIXELS; pixel += 16)
      wgmma(sums, transposed_matrix(chunk_at(dy, pixel, row)),
            transposed_matrix(chunk_at(x, pixel, column)), true);
    wgmma_commit();
  } else if constexpr (HOW == with_mma && SRC == tf32) {
    // ldmatrix cannot transpose 32 bits. A lane takes two adjacent pixels, which avoids bank
    // conflicts.
    auto value = [&](u32 panels, int pixel, int channel) {
      return from_float<tf32>(*static_cast<const float*>(
          __cvta_shared_to_generic(chunk_at(panels, pixel + lane % 4 * 2, channel + lane / 4))));
    };
#pragma unroll
    for (int pixel = 0; pixel < PIXELS; pixel += 8) {
      u32 rows[UNIT_ROWS / 16][4];
#pragma unroll
      for (int i = 0; i < UNIT_ROWS / 4; ++i)
        rows[i / 4][i % 4] = value(dy, pixel + i / 2 % 2, row + i / 4 * 16 + i % 2 * 8);
#pragma unroll
      for (int j = 0; j < UNIT_COLUMNS / 8; ++j) {
        const u32 first = value(x, pixel, column + 8 * j),
                  second = value(x, pixel + 1, column + 8 * j);
#pragma unroll
        for (int i = 0; i < UNIT_ROWS / 16; ++i)
          if (on_diagonal(16 * i, 8 * j, 16))
            product(sums + i * UNIT_COLUMNS / 2 + 4 * j, rows[i], first, second);
      }
    }
  } else if constexpr (HOW == with_mma) {
#pragma unroll
    for (int pixel = 0; pixel < PIXELS; pixel += 16) {
      Bytes<16> rows[UNIT_ROWS / 16];
#pragma unroll
      for (int i = 0; i < UNIT_ROWS / 16; ++i)
        rows[i] = load_matrices<true>(
            chunk_at(dy, pixel + lane / 16 * 8 + lane % 8, row + 16 * i + lane / 8 % 2 * 8));
#pragma unroll
      for (int j = 0; j < UNIT_COLUMNS / 16; ++j) {
        const Bytes<16> b =
            load_matrices<true>(chunk_at(x, pixel + lane % 16, column + 16 * j + lane / 16 * 8));
#pragma unroll
        for (int i = 0; i < UNIT_ROWS / 16; ++i) {
          if (!on_diagonal(16 * i, 16 * j, 16)) continue;
          product(sums + i * UNIT_COLUMNS / 2 + 8 * j, rows[i].word, b.word[0], b.word[1]);
          product(sums + i * UNIT_COLUMNS / 2 + 8 * j + 4, rows[i].word, b.word[2], b.word[3]);
        }
      }
    }
  } else {  // A lane has four adjacent rows of every 32, and four adjacent columns of every 16.
#pragma unroll 8
    for (int pixel = 0; pixel < PIXELS; ++pixel) {
      Bytes<16> rows[UNIT_ROWS / 32], columns[UNIT_COLUMNS / 16];
#pragma unroll
      for (int i = 0; i < UNIT_ROWS / 32; ++i)
        rows[i] = load_shared(chunk_at(dy, pixel, row + 32 * i + lane / 4 * 4));
#pragma unroll
      for (int j = 0; j < UNIT_COLUMNS / 16; ++j)
        columns[j] = load_shared(chunk_at(x, pixel, column + 16 * j + lane % 4 * 4));
#pragma unroll
      for (int s = 0; s < SUMS; ++s) {
        const int i = s / (UNIT_COLUMNS / 4), j = s % (UNIT_COLUMNS / 4);
        if (on_diagonal(i / 4 * 32, j / 4 * 16, 32))
          product(sums[s], rows[i / 4].word[i % 4], columns[j / 4].word[j % 4]);
      }
    }
  }
}

inline void store_sums(const float (&sums)[SUMS], float* to, i64 pitch, int lane) {
#pragma unroll
  for (int s = 0; s < SUMS; s += FMA == with_ffma ? 4 : 2) {
    if constexpr (FMA == with_ffma) {
      const int i = s / (UNIT_COLUMNS / 4), j = s % (UNIT_COLUMNS / 4);
      if (!on_diagonal(i / 4 * 32, j / 4 * 16, 32)) continue;
      *reinterpret_cast<float4*>(to + (i / 4 * 32 + lane / 4 * 4 + i % 4) * pitch + 4 * j +
                                 lane % 4 * 4) = {sums[s], sums[s + 1], sums[s + 2], sums[s + 3]};
    } else {
      const int block = FMA == with_wgmma ? threadIdx.x / 32 % 4 : s / (UNIT_COLUMNS / 2),
                i = s % (UNIT_COLUMNS / 2);
      if (!on_diagonal(16 * block, i / 4 * 8, 16)) continue;
      *reinterpret_cast<float2*>(to + (16 * block + i / 2 % 2 * 8 + lane / 4) * pitch + i / 4 * 8 +
                                 lane % 4 * 2) = {sums[s], sums[s + 1]};
    }
  }
}

struct BiasSums {
  float of[DY_PANELS][PER_CHUNK] = {};

  void add(u32 stage) {
    share_out<THREADS>(8 * PIXELS, [&](int job) {
#pragma unroll
      for (int panel = 0; panel < DY_PANELS; ++panel) {
        const Bytes<16> chunk =
            load_shared(chunk_at(stage, job / 8, job % 8 * PER_CHUNK) + panel * PANEL_BYTES);
#pragma unroll
        for (int i = 0; i < PER_CHUNK; ++i) of[panel][i] += as_float<SRC>(chunk.get<SRC>(i));
      }
    });
  }

  void store(float* to) const {
    float* const scratch = to + ROWS;
#pragma unroll
    for (int i = 0; i < DY_PANELS * PER_CHUNK; ++i)
      scratch[threadIdx.x / 8 * ROWS + (i / PER_CHUNK * 8 + threadIdx.x % 8) * PER_CHUNK +
              i % PER_CHUNK] = of[i / PER_CHUNK][i % PER_CHUNK];
    __syncthreads();
    share_out<THREADS>(ROWS, [&](int row) {
      float sum = 0;
      for (int part = 0; part < PIXELS_AT_ONCE; ++part) sum += scratch[part * ROWS + row];
      to[row] = sum;
    });
  }
};

inline float4 load_from_block(const float* own, int rank) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(in_block(shared_address(own), rank)));
  return v;
}

// A block starts with its own sums, which it reads faster than through the cluster.
inline float4 add_up_cluster(const float* own) {
  float4 sums = *reinterpret_cast<const float4*>(own);
#pragma unroll
  for (int i = 1; i < CLUSTER; ++i) add(sums, load_from_block(own, (blockIdx.x + i) % CLUSTER));
  return sums;
}

inline void synchronise_cluster() {
  if constexpr (CLUSTER == 1) __syncthreads();
  else asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Adds up this block's share of the tile's rows. A thread goes down a few columns of quads.
inline void write_share(const GradientArguments& a, const float* sums, int rank, int split,
                        int first_row, int first_column) {
  constexpr int ACROSS = COLUMNS % 128 ? COLUMNS % 64 ? 8 : 16 : 32, DOWN = THREADS / ACROSS;
  constexpr int SHARE = (ROWS + CLUSTER - 1) / CLUSTER, EACH = (SHARE + DOWN - 1) / DOWN;
  constexpr int AT_ONCE = EACH * CLUSTER <= 18 ? EACH : 16 / CLUSTER;
  const int begin = rank * SHARE + threadIdx.x / ACROSS;
  const int end = min(min(rank * SHARE + SHARE, ROWS), a.out_channels - first_row);
#pragma unroll 1
  for (int column = threadIdx.x % ACROSS * 4; column < COLUMNS; column += 4 * ACROSS) {
    const Quad top(a, first_row, first_row, first_column + column);
    char* const out = top.address(a);
    float* const partials =
        a.partials + (i64(split) * a.rows + first_row) * a.columns + first_column + column;
    const bool is_result = a.splits == 1, ungrouped = a.group_outputs == a.out_channels;
    if (ungrouped && !top.is_wanted(a)) continue;
    if (ungrouped &&
        (!is_result || (top.is_vector(a, out) && a.out_stride % sizeof(Quad::Result) == 0))) {
#pragma unroll 1
      for (int first = begin; first < end; first += AT_ONCE * DOWN) {
        float4 totals[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
          totals[i] = add_up_cluster(sums + min(first + i * DOWN, end - 1) * PITCH + column);
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
          const int row =
              min(first + i * DOWN, end - 1);  // The last may be stored twice, with the same bits.
          if (is_result) Quad::rounded(totals[i]).store(out + row * a.out_stride);
          else *reinterpret_cast<float4*>(partials + row * a.columns) = totals[i];
        }
      }
      continue;
    }
#pragma unroll 2
    for (int row = begin; row < end; row += DOWN) {
      const Quad quad(a, first_row + row, first_row, first_column + column);
      if (!quad.is_wanted(a)) continue;
      const float4 total = add_up_cluster(sums + row * PITCH + column);
      if (is_result) quad.store(a, total);
      else *reinterpret_cast<float4*>(partials + row * a.columns) = total;
    }
  }
}

inline void write_bias(const GradientArguments& a, const float* sums, int split, int first_row) {
  for (int i = threadIdx.x; i < ROWS && first_row + i < a.out_channels; i += THREADS) {
    const float4 four = add_up_cluster(sums + BIAS_START + i / 4 * 4);
    const float total = i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
    if (a.splits == 1)
      store_bits<DST>(a.dbias + (first_row + i) * size_of(DST), from_float<DST>(total));
    else a.bias_partials[i64(split) * a.rows + first_row + i] = total;
  }
}

extern "C" __global__ __maxnreg__(REGISTERS) void multiply_gradient(
    const __grid_constant__ GradientArguments given) {
  Sizes<GradientArguments> a = specialised(given);
  extern __shared__ __align__(1024) char shared[];
  const u32 full = shared_address(shared), ring = full + CONTROL_BYTES;
  u32 split = blockIdx.x / CLUSTER;
  const int column_tile = fast_divmod(split, a.column_tiles),
            row_tile = fast_divmod(split, a.row_tiles), rank = blockIdx.x % CLUSTER;
  const int range = split * CLUSTER + rank, ranges = a.splits * CLUSTER, each = a.steps / ranges,
            rest = a.steps % ranges;
  // A block with no pixels of its own takes a step beyond the last, which loads zeros.
  const int first = range * each + min(range, rest), end = first + max(each + (range < rest), 1);
  const int unit = __shfl_sync(~0u, threadIdx.x / UNIT, 0), lane = threadIdx.x % 32;
  const int row = unit / UNITS_ACROSS * UNIT_ROWS, column = unit % UNITS_ACROSS * UNIT_COLUMNS;
  const either<TMA, TmaLoader, ThreadLoader> loader(a, given.maps, row_tile, column_tile);
  loader.initialise(full);
  wait_for_earlier_kernels();
  let_next_kernel_start();
#pragma unroll 1
  for (int i = 0; i < AHEAD; ++i) {
    if (first + i < end) loader.load(a, ring + i * STAGE_BYTES, first + i, full + 8 * i);
    if (!TMA) commit_copies();
  }

  float sums[SUMS] = {};
  BiasSums bias;
  if (FMA == with_wgmma) pin(sums);
  Cursor now, vacant = {AHEAD};
  int step = first;
#pragma unroll 1
  do {
    const u32 stage = ring + now.stage * STAGE_BYTES;
    if constexpr (TMA) barrier_wait(full + 8 * now.stage, now.parity);
    else {
      wait_for_copies<AHEAD - 1>();
      if constexpr (FMA == with_wgmma) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncthreads();
    }
    if (FMA == with_wgmma) multiply<FMA>(sums, stage, row, column, lane);
    if (TMA) __syncthreads();
    if (step + AHEAD < end)
      loader.load(a, ring + vacant.stage * STAGE_BYTES, step + AHEAD, full + 8 * vacant.stage);
    __syncwarp();
    if (!TMA) commit_copies();
    if (FMA != with_wgmma) multiply<FMA>(sums, stage, row, column, lane);
    if (BIAS && column_tile == 0) bias.add(stage);
    if constexpr (FMA == with_wgmma) wgmma_wait<1>();
    now.advance(STAGES), vacant.advance(STAGES);
  } while (++step < end);
  if constexpr (FMA == with_wgmma) wgmma_wait<0>(), pin(sums);

  float* const own = reinterpret_cast<float*>(shared + CONTROL_BYTES);
  // A partial result that no cluster adds to needs no detour through shared memory.
  const bool at_once = CLUSTER == 1 && a.splits > 1;
  if (at_once) {
    const i64 first_row = i64(split) * a.rows + row_tile * ROWS + row;
    store_sums(sums, a.partials + first_row * a.columns + column_tile * COLUMNS + column, a.columns,
               lane);
    if (!BIAS || column_tile) return;
  }
  __syncthreads();
  if (!at_once) store_sums(sums, own + row * PITCH + column, PITCH, lane);
  if (BIAS && column_tile == 0) bias.store(own + BIAS_START);
  synchronise_cluster();
  if (!at_once) write_share(a, own, rank, split, row_tile * ROWS, column_tile * COLUMNS);
  if (BIAS && column_tile == 0 && rank == 0) write_bias(a, own, split, row_tile * ROWS);
  // The block must outlive the others' reads. Each of those has fed a store by now, so a relaxed
  // arrival will do, and spares the wait for the stores.
  if (CLUSTER > 1) arrive_in_cluster(), wait_for_cluster();
}
