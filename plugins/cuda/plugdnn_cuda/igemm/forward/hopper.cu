// Forward convolution on Hopper, as an implicit GEMM fed by TMA and multiplied by wgmma.
//
// Block   Keeps one tile of COLUMNS output channels, and walks over tiles of ROWS pixels. In its
//         last warpgroup one warp loads x, one loads packed weights, and two warps fill the channel
//         table. CONSUMERS, each of CONSUMER_WARPGROUPS, take the pixel tiles in turn (ping-pong),
//         so that one consumer's epilogue overlaps the next consumer's products.
// wgmma   Its M is 64 pixels, and its N the block's channels. If PIXELS_ON_N, each warpgroup has 64
//         channels by all the pixels instead, so that a tile can have any multiple of 16.
// x       Channels last, 16-byte aligned. Each stage is K_TILE bytes of channels: for one tap or,
//         with HALO (stride 1), for all. Rows then count positions of the padded image, a stage
//         has extra rows, and a tap is just a later first row. Rows on padding are not stored.
//         A BOX is a halo round a rectangle 8 pixels wide, so its size does not grow with the
//         image's. wgmma takes each group of 8 rows from the next line of the box.
//         TMA pads with 0. If PADS_STAGES, the table's warps write x's zero point over that.
//         A short last tile may load only its own rows. The rest hold anything, and are not stored.
//         If x is aligned to only X_PIECE bytes, which TMA cannot address, x's warp and the table's
//         fill the same stages with cp.async, and pad them with the zero point.
//         Nibbles stay packed in the stage, and are widened in registers on their way to wgmma.
// w       A ring like x's or, if RESIDENT, loaded once. Constant weights load before the kernel
//         ahead has ended. They are packed or, if IN_PLACE, TMA permutes their rows as it loads.
// FP8     wgmma keeps only about 14 bits of its sums. So it starts again every 128 terms, and the
//         threads add each partial sum to a float32. Meanwhile another warpgroup can multiply.
// Cluster MULTICAST blocks with adjacent pixel tiles each load a share of the weights for all.
//         Or SPLIT blocks share one tile's loads, and the first adds their sums in a fixed order.
// Stream  With STREAM_K, the blocks of a column share all its loads evenly: see stream_k.cuh.
// Phases  PHASES of a transposed convolution share the launch, each with arguments of its own.
// Keeps   A stage is refilled only after every warp that reads it has released it. A consumer waits
//         on a stage only after the consumer before has, since a barrier remembers just one phase.
//         No warp waits for its cluster while another of the block needs it to go on: racecheck
//         holds every warp there until all have come.
#include "igemm/forward/hopper_producers.cuh"
#include "igemm/forward/hopper_consumers.cuh"

// A warp initialises barriers one at a time, so they share them out.
inline void initialise(const Block& b, int warp) {
  Control& c = b.control;
  if (elect_one()) {
    if ((warp == 2 && !COPIES_X) || (warp == 3 && IN_PLACE)) prefetch_map(b.maps + warp % 2);
    if (warp == 1 && b.a.tail_bytes) prefetch_map(b.maps + 2);
#pragma unroll 1
    for (int i = warp; i < b.a.x_stages; i += MATH_WARPS) {
      // Each copying lane arrives for its copies, and each warp for its plain stores.
      barrier_init(b.barrier(c.x_full, i), COPIES_X ? 33 * COPYING_WARPS : 1),
          barrier_init(b.barrier(c.x_empty, i), CONSUMER_WARPS);
      if (PADS_STAGES && b.has_borders()) barrier_init(b.barrier(c.x_padded, i), TABLE_THREADS);
    }
#pragma unroll 1
    for (int i = MATH_WARPS - 1 - warp; i < b.a.w_stages; i += MATH_WARPS) {
      barrier_init(b.barrier(c.w_full, i), 1);
      if (!RESIDENT) barrier_init(b.barrier(c.w_empty, i), CONSUMER_WARPS * MULTICAST);
    }
    if (CONSUMERS > 1 && warp < CONSUMERS) barrier_init(b.barrier(c.turn, warp), CONSUMER_WARPS);
    if (warp == 0) barrier_init(b.barrier(&c.table_ready), TABLE_THREADS);
    if (warp == 1 && SPLIT > 1) {
      barrier_init(b.barrier(&c.partials_ready), 1);
      barrier_expect(b.barrier(&c.partials_ready), (SPLIT - 1) * PARTIAL_BYTES);
    }
  }
  if (WEIGHT_ZERO && threadIdx.x < 64) reinterpret_cast<u32*>(c.ones)[threadIdx.x] = 0x01010101;
  publish_shared_memory();
  if (CLUSTER > 1) publish_barriers_to_cluster(), arrive_in_cluster();
  arrive<TABLE_MEETING, TABLE_THREADS + 32 * MATH_WARPS>();
  meet_after_setup();
}

inline void fill_table(const Block& b) {
  if (!b.a.constant) wait_for_earlier_kernels();
  b.control.table.fill<TABLE_THREADS>(b.a, first_output_of(b.a, b.column));
  meet<TABLE_MEETING, TABLE_THREADS + 32 * MATH_WARPS>();
  barrier_arrive(b.barrier(&b.control.table_ready));
  if (MULTICAST > 1) wait_for_cluster();
  if (PADS_STAGES && b.has_borders()) pad_stages(b);
}

struct Phases {
  ConvArguments of[PHASES];
};

extern "C" __global__ REGISTER_LIMIT void convolve(const __grid_constant__ Phases phases) {
  const ConvArguments& given = phases.of[blockIdx.x / CLUSTER % PHASES];
  Sizes<ConvArguments> a = specialised(given);
  extern __shared__ __align__(1024) char shared[];
  const u32 x_bytes = a.x_stages * a.x_stage_bytes,
            ring_bytes = x_bytes + a.w_stages * W_STAGE_BYTES;
  const u32 rings = shared_address(shared) + CONTROL_BYTES;
  Block b = {a,
             given.maps,
             rings,
             rings + x_bytes,
             rings + ring_bytes,
             *reinterpret_cast<Control*>(shared)};
  b.rank = blockIdx.x % CLUSTER;
  b.column = column_of(a, blockIdx.x / CLUSTER / PHASES, b.lane);
  if constexpr (STREAM_K) {
    b.share = Loads::share(a.row_tiles * b.loads_of_tile(), b.lane, a.lanes.size);
    b.first_tile = (b.share.end - 1) / b.loads_of_tile(),
    b.end_tile = b.share.first / b.loads_of_tile() - 1, b.tile_step = -1;
  } else {
    const int mate = MULTICAST > 1 ? b.rank : 0;
    b.share = Loads::share(b.loads_of_tile(), SPLIT > 1 ? b.rank : 0, SPLIT);
    b.first_tile = b.lane * MULTICAST + mate, b.end_tile = a.row_tiles + mate,
    b.tile_step = u32(a.lanes.size) * MULTICAST;
    if (a.backwards) {
      b.first_tile = ((a.row_tiles - 1) / MULTICAST - b.lane) * MULTICAST + mate;
      b.tile_step = -b.tile_step;
    }
  }
  // The shuffle tells the compiler that the warp's number is uniform.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

  if (warp >= MATH_WARPS) {
    if constexpr (LOADER_REGISTERS)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
    if (CLUSTER > 1) arrive_in_cluster();
    if (warp == MATH_WARPS) COPIES_X ? meet_after_setup() : load_x(b);
    else if (warp == MATH_WARPS + 1) load_weights(b);
    else fill_table(b);
    if (const int copier = (warp + 2) % 4; COPIES_X && copier < COPYING_WARPS)
      copy_x(b, copier, lane);
    if (SPLIT > 1) __syncwarp(), wait_for_cluster();
  } else {
    initialise(b, warp);
    if constexpr (LOADER_REGISTERS)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
    compute(b, warp, lane);
  }
}
