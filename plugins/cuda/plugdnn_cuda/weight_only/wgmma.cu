// Any number of rows of 16-bit floats times integer weights with scales for groups, on Hopper.
//
// wgmma   Its M is 64 outputs, whose weights are dequantised in registers. Its N is ROWS rows of x.
// Block   A tile of ROWS by COLUMNS. ACROSS warpgroups lie side by side, each with a panel, and
//         PARTS such teams take the steps in turn. In the last warpgroup one warp loads the panels
//         and one loads x. Constant weights load before the kernel ahead has ended.
// Scales  They multiply the weights. But with few rows, dequantising takes longer than wgmma, and
//         a run has fewer sums than weights. So if SCALES_SUMS, each run is summed by itself.
// Stage   A step of x, as two boxes of 64 inputs with the 128-byte swizzle, and the panels.
//         TMA pads x with 0, but slowly. So the tiles share the rows evenly, and each loads only
//         its `tile_rows`. The stage's other rows hold anything, and their sums are not stored.
// Cluster SPLIT blocks share one tile's steps. Each finishes some of its rows: see tile_sums.cuh.
// Needs   The stages are a multiple of PARTS, so that each has the same readers every time.
// Keeps   A stage is refilled only after every warp that reads it has released it. Registers are
//         rewritten only after the wgmmas that read them have ended. All warps arrive in the
//         cluster on the same side of the main loop, which compute-sanitizer seems to need.
#include "weight_only/tile_sums.cuh"
#include "instructions.cuh"

constexpr int BOX_BYTES = ROWS * 128, X_BYTES = 2 * BOX_BYTES, W_BYTES = ACROSS * PANEL_BYTES;
constexpr int SLICES = STEP / 16, RUN_SLICES = RUN / 16, BATCH = 4;  // in wgmmas

// More early loads than these slow the kernel ahead by more than they gain.
constexpr int EARLY_STEPS = (36 << 10) / W_BYTES;

// Shared memory holds this, the stages of x, those of the weights, and perhaps the tile's sums.
struct Control {
  u64 full[MOST_STAGES], empty[MOST_STAGES], sums_arrived;
};
constexpr int CONTROL_BYTES = 1024;
static_assert(sizeof(Control) <= CONTROL_BYTES);

struct Ring {
  u32 full, empty, x, w, stages;
  int first, end;  // the block's steps

  // One lane of the warp calls load(step, stage, barrier) as each stage comes free.
  template <class Load> void fill(u32 bytes, Load load) const {
    Cursor at;
#pragma unroll 1
    for (int step = first; step < end; ++step, at.advance(stages)) {
      if (step - first >= stages) barrier_wait(empty + 8 * at.stage, at.parity ^ 1);
      if (elect_one())
        barrier_expect(full + 8 * at.stage, bytes), load(step, at.stage, full + 8 * at.stage);
    }
  }
};

// Panels past the last output repeat the last one, and are not stored.
inline void load_weights(const WgmmaArguments& a, const Ring& ring, int column) {
  if (!a.constant) wait_for_earlier_kernels();
  ring.fill(W_BYTES, [&](int step, u32 stage, u32 barrier) {
    if (step == ring.first + EARLY_STEPS) wait_for_earlier_kernels();
#pragma unroll
    for (int i = 0; i < ACROSS; ++i) {
      const u32 panel = min(column * ACROSS + i, int(u32(a.outputs - 1) / PANEL)) * a.steps + step;
      load_bytes<1>(ring.w + stage * W_BYTES + i * PANEL_BYTES, a.packed + u64(panel) * PANEL_BYTES,
                    PANEL_BYTES, barrier);
    }
  });
}

inline void load_x(const WgmmaArguments& a, const Ring& ring, int first_row) {
  if (elect_one()) prefetch_map(&a.map);
  wait_for_earlier_kernels();
  ring.fill(2 * 128 * a.tile_rows, [&](int step, u32 stage, u32 barrier) {
#pragma unroll
    for (int box = 0; box < 2; ++box)
      load_pixels<0>(ring.x + stage * X_BYTES + box * BOX_BYTES, &a.map, barrier,
                     step * STEP + 64 * box, nullptr, first_row, nullptr);
  });
}

// A thread's part of a panel: two adjacent outputs.
struct Fragment {
  Bytes<16> levels[CHUNKS / 2];
  Bytes<4> scales[RUNS];
  u32 zeros[RUNS] = {};

  Fragment(u32 panel, u32 warp, u32 lane) {
    const u32 output = lane / 4 * 8 + 2 * warp;
#pragma unroll
    for (int i = 0; i < CHUNKS / 2; ++i)
      levels[i] =
          load_matrices<false>(panel + 16 * ((2 * i + lane / 16) * PANEL + 16 * warp + lane % 16));
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const u32 table = panel + LEVEL_BYTES + run * RUN_BYTES;
      scales[run] = load_shared<4>(table + 2 * output);
      if (ZEROS) zeros[run] = in_shared<u16>(table + 2 * PANEL + output);
    }
  }

  // wgmma's four registers for 16 inputs.
  void dequantise(int slice, int (&weights)[4]) const {
    const int run = slice / RUN_SLICES;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int h = i % 2, pair = 2 * slice + i / 2, chunk = pair / (EACH / 2);
      const u32 word = levels[chunk / 2].word[chunk % 2 * 2 + h];
      weights[i] = weight_pair(word, pair % (EACH / 2), offset_for(zeros[run], h));
      if (!SCALES_SUMS)
        weights[i] =
            fma_pairs(weights[i], __byte_perm(scales[run].word[0], 0, h ? 0x3232 : 0x1010));
    }
    pin(weights);
  }
};

// While one BATCH of slices is multiplied, the next is dequantised.
inline void multiply(Sums& sums, const Ring& ring, u32 warp, u32 lane) {
  const u32 part = warp / 4 / ACROSS, own = ring.w + warp / 4 % ACROSS * PANEL_BYTES;
  Cursor at = {part, 0};
  u32 held = 0;  // the `empty` barrier of the step before
  Sums unscaled[RUNS] = {};
  pin(sums);
#pragma unroll 1
  for (int step = ring.first + part; step < ring.end; step += PARTS) {
    barrier_wait(ring.full + 8 * at.stage, at.parity);
    const u32 x = matrix_start(ring.x) + at.stage * (X_BYTES / 16);
    const Fragment fragment(own + at.stage * W_BYTES, warp % 4, lane);
#pragma unroll
    for (int first = 0; first < SLICES; first += BATCH) {
      int weights[BATCH][4];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) fragment.dequantise(first + i, weights[i]);
      wgmma_begin();
#pragma unroll
      for (int slice = first; slice < first + BATCH; ++slice)
        wgmma(SCALES_SUMS ? unscaled[slice / RUN_SLICES] : sums, weights[slice - first],
              matrix<128>(x + slice / 4 * (BOX_BYTES / 16) + slice % 4 * 2),
              !SCALES_SUMS || slice % RUN_SLICES);
      wgmma_commit();
      if (!SCALES_SUMS) wgmma_wait<1>();
      if (!SCALES_SUMS && first == 0) barrier_arrive_if(held, held && lane == 0);
    }
    held = ring.empty + 8 * at.stage;
    at.skip({PARTS, 0}, ring.stages);
    if constexpr (SCALES_SUMS) {
      wgmma_wait<0>();
      barrier_arrive_if(held, lane == 0);
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        pin(unscaled[run]);
#pragma unroll
        for (int i = 0; i < ROWS / 2; ++i)
          sums[i] += as_float<HALF>(fragment.scales[run].get<HALF>(i / 2 % 2)) * unscaled[run][i];
      }
    }
  }
  wgmma_wait<0>();
  pin(sums);
}

extern "C" __global__ __launch_bounds__(THREADS + 128, BLOCKS) void grouped_product(
    const __grid_constant__ WgmmaArguments a) {
  extern __shared__ __align__(1024) char shared[];
  Control& control = *reinterpret_cast<Control*>(shared);
  // The shuffle tells the compiler that the warp's number is uniform.
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const u32 rank = blockIdx.x % SPLIT, start = shared_address(shared) + CONTROL_BYTES;
  u32 row_tile = blockIdx.x / SPLIT;  // Neighbours have the same x, and find it in L2.
  const int column = fast_divmod(row_tile, a.column_tiles);
  const Ring ring = {shared_address(control.full),
                     shared_address(control.empty),
                     start,
                     start + a.stages * X_BYTES,
                     a.stages,
                     int(rank * a.steps / SPLIT),
                     int((rank + 1) * a.steps / SPLIT)};
  const Exchange exchange = {SUMS_IN_RING ? start : ring.w + a.stages * W_BYTES,
                             shared_address(&control.sums_arrived), rank};

  if (elect_one()) {
#pragma unroll 1
    for (u32 i = warp; i < a.stages; i += THREADS / 32 + 4)
      barrier_init(ring.full + 8 * i, 2), barrier_init(ring.empty + 8 * i, 4 * ACROSS);
    if (SPLIT > 1 && warp == 0) exchange.initialise();
  }
  publish_shared_memory();
  if (SPLIT > 1) publish_barriers_to_cluster();
  __syncthreads();

  if (warp >= THREADS / 32) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
    if (SPLIT > 1 && !SUMS_IN_RING) arrive_in_cluster();
    if (warp % 4 == 0) load_weights(a, ring, column);
    if (warp % 4 == 1) load_x(a, ring, row_tile * a.tile_rows);
    __syncwarp();
    if (SPLIT > 1 && SUMS_IN_RING) arrive_in_cluster();
    if (SPLIT > 1) wait_for_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
    if (SPLIT > 1 && !SUMS_IN_RING) arrive_in_cluster();
    wait_for_earlier_kernels();
    let_next_kernel_start();
    const Outputs outputs(a, column * COLUMNS);
    Sums sums = {};
    multiply(sums, ring, warp, lane);
    exchange.share(sums, warp, lane);
    outputs.write(a, exchange, row_tile * a.tile_rows);
  }
}
