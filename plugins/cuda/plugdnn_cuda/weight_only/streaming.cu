// A few rows of float data times integer weights with scales for groups, at the speed of memory.
//
// Warp    32 outputs by 8 x ROW_BLOCKS rows. The weights are mma.sync's 16 rows and the data its 8
//         columns, so a short batch wastes little. A step is 64 bytes of each output's weights.
// Block   ACROSS warps side by side, which find each other's x in L1, by PARTS that take the steps
//         in turn. Their sums are added in a fixed order.
// w       Read as it lies, by cp.async into a ring of STAGES steps that is the warp's own, so that
//         no warp waits for another. Constant weights load before the kernel ahead has ended.
// Scales  Weights less their zero point are exact in 16 bits. Each RUN of them is summed by itself,
//         and scaled in float32. `table` is [32 outputs][run]: their scales, of type SCALE, and if
//         ZEROS their zero points, as bytes. Output 8 m + g has place 4 g + m in both.
// Needs   Rows of x and w that are contiguous, aligned, and whole chunks of 16 bytes of weights.
//         WHOLE_STEPS says that they are whole steps.
#include "common/ampere.cuh"
#include "common/mma.cuh"
#include "weight_only/factors.cuh"
#include "weight_only/matrix.cuh"

struct StreamingArguments {
  Matrix x, w, bias, z, out, operands[MOST_POST_OPS];
  const char* table;
  EpilogueArguments epilogue;
  Divisor row_tiles;
  int rows, outputs, chunks, steps, constant;  // chunks: of one output's weights
};

constexpr int OUTPUTS = 32, ROWS = 8 * ROW_BLOCKS, THREADS = 32 * ACROSS * PARTS;
constexpr int STEP_BYTES = 64, CHUNKS = STEP_BYTES / 16, RUN_CHUNKS = RUN / (4 * EACH);
constexpr int SCALE_BYTES = OUTPUTS * size_of(SCALE), RUN_BYTES = SCALE_BYTES + OUTPUTS * ZEROS;
constexpr int W_BYTES = OUTPUTS * STEP_BYTES, TABLE_BYTES = CHUNKS / RUN_CHUNKS * RUN_BYTES;
constexpr int STAGE_BYTES = W_BYTES + TABLE_BYTES;
constexpr int PITCH = OUTPUTS + 4;  // of a row's sums, against bank conflicts
static_assert(STAGES * STAGE_BYTES <= WARP_BYTES && 4 * ROWS * PITCH <= WARP_BYTES,
              "the host reserves too little shared memory");
// If there are registers for a whole step of x, its loads all leave at the start.
constexpr int X_AHEAD = ROW_BLOCKS * sizeof(Values) <= 32 ? CHUNKS : 0;

// Lane l copies chunk l % 4 of outputs l / 4 + 8 m, in each of its warp's steps in turn.
struct Loader {
  const char *weights[4], *table;
  int chunks_left, steps_left;
  u32 lane;

  // Outputs past the end read the last one's weights, and are not stored.
  Loader(const StreamingArguments& a, int first_output, int step, int lane) : lane(lane) {
    const int chunk = step * CHUNKS + lane % 4, last = a.outputs - 1;
    chunks_left = a.chunks - chunk, steps_left = a.steps - step;
#pragma unroll
    for (int m = 0; m < 4; ++m)
      weights[m] =
          a.w.base + min(first_output + 8 * m + lane / 4, last) * a.w.row_stride + 16 * chunk;
    table = a.table + (i64(min(first_output, last) / OUTPUTS) * a.steps + step) * TABLE_BYTES +
            16 * lane;
  }

  void load(u32 stage) {
    if (steps_left > 0) {
      const u32 to = stage + swizzled(16 * lane, STEP_BYTES);
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        if (WHOLE_STEPS || chunks_left > 0) copy_chunk(to + 8 * m * STEP_BYTES, weights[m], 16);
        weights[m] += PARTS * STEP_BYTES;
      }
#pragma unroll
      for (int done = 0; done < TABLE_BYTES; done += 16 * 32)
        if (done + 16 * lane < TABLE_BYTES)
          copy_chunk(stage + W_BYTES + done + 16 * lane, table + done, 16);
      table += PARTS * TABLE_BYTES, chunks_left -= PARTS * CHUNKS, steps_left -= PARTS;
    }
    commit_copies();
  }
};

// For each 16 outputs and 8 rows, mma.sync's four.
using Sums = float[2][ROW_BLOCKS][4];

// One chunk of each output's weights. Word m belongs to output 8 m + lane / 4.
inline void multiply(Sums& sums, const Bytes<16>& w, const u32* offsets, const Values* x) {
#pragma unroll
  for (int i = 0; i < EACH / 2; i += 2)
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 weights[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        weights[j] = weight_pair(w.word[2 * half + j % 2], i + j / 2, offsets[2 * half + j % 2]);
#pragma unroll
      for (int block = 0; block < ROW_BLOCKS; ++block) {
        const Pairs pairs = paired(x[block]);
#pragma unroll
        for (int part = 0; part < X_PARTS; ++part)
          mma<HALF>(sums[half][block], weights, pairs.of[part][i], pairs.of[part][i + 1]);
      }
    }
}

// Where the lane's values of x lie in this step, for each block of rows.
using Places = const char* [ROW_BLOCKS];

// Past the last chunk x is zero, so the stage may hold anything there.
inline void add_step(Sums& sums, u32 stage, const Places& x, int chunks_left, u32 lane) {
  Values values[CHUNKS][ROW_BLOCKS] = {};
  auto request = [&](int c) {
#pragma unroll
    for (int block = 0; block < ROW_BLOCKS; ++block)
      if (WHOLE_STEPS || c < chunks_left) values[c][block].load(x[block] + c * 4 * sizeof(Values));
  };
#pragma unroll
  for (int c = 0; c < X_AHEAD; ++c) request(c);
  wait_for_copies<STAGES - 1>();
  __syncwarp();
#pragma unroll
  for (int first = 0; first < CHUNKS; first += RUN_CHUNKS) {
    const u32 run = stage + W_BYTES + first / RUN_CHUNKS * RUN_BYTES;
    const auto scales = load_shared<4 * size_of(SCALE)>(run + lane / 4 * 4 * size_of(SCALE));
    u32 offsets[4];
#pragma unroll
    for (int m = 0; m < 4; ++m)
      offsets[m] = offset_for(load_shared<4>(run + SCALE_BYTES + lane / 4 * 4).word[0], m);
    Sums unscaled = {};
#pragma unroll
    for (int c = first; c < first + RUN_CHUNKS; ++c) {
      if (c + X_AHEAD < CHUNKS) request(c + X_AHEAD);
      const u32 from = stage + swizzled(lane * STEP_BYTES + 16 * c, STEP_BYTES);
      multiply(unscaled, load_matrices<false>(from), offsets, values[c]);
    }
#pragma unroll
    for (int i = 0; i < 8 * ROW_BLOCKS; ++i) {
      const int half = i / 4 % 2, block = i / 8, j = i % 4;
      sums[half][block][j] +=
          as_float<SCALE>(scales.get<SCALE>(2 * half + j / 2)) * unscaled[half][block][j];
    }
  }
  __syncwarp();  // All have read the stage, which may now be refilled.
}

inline void write_output(const StreamingArguments& a, float sum, i64 row, i64 output) {
  auto at = [&](const Matrix& m) { return element(m, row, output); };
  float bias = 0, z = 0;
  if constexpr (FLOAT_BIAS) bias = scaled_bias(a.epilogue, load_bits<BIAS>(at(a.bias), 0));
  if constexpr (RESIDUAL != none)
    z = centred<RESIDUAL>(load_bits<RESIDUAL>(at(a.z), 0), a.epilogue.z_zero);
  store_bits<DST>(at(a.out),
                  apply_epilogue(sum, multiplier_for(a.epilogue, 1), bias, z, a.epilogue,
                                 [&](int step) { return Place{at(a.operands[step]), 0}; }));
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void streaming(
    const __grid_constant__ StreamingArguments a) {
  extern __shared__ __align__(1024) char shared[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  u32 column = blockIdx.x;  // Neighbours have the same weights, and find them in L2.
  const int first_row = fast_divmod(column, a.row_tiles) * ROWS,
            first_output = column * ACROSS * OUTPUTS;
  char* const own = shared + warp * WARP_BYTES;
  const u32 ring = shared_address(own), first_step = warp / ACROSS;
  Loader loader(a, first_output + warp % ACROSS * OUTPUTS, first_step, lane);
  if (!a.constant) wait_for_earlier_kernels();
#pragma unroll
  for (int i = 0; i < STAGES; ++i) loader.load(ring + i * STAGE_BYTES);
  Places x;  // Rows past the end read the last one, and are not stored.
#pragma unroll
  for (int block = 0; block < ROW_BLOCKS; ++block)
    x[block] = a.x.base + min(first_row + 8 * block + lane / 4, a.rows - 1) * a.x.row_stride +
               (first_step * CHUNKS * 4 + lane % 4) * sizeof(Values);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  Sums sums = {};
  u32 stage = ring;
#pragma unroll 1
  for (int left = a.chunks - first_step * CHUNKS; left > 0; left -= PARTS * CHUNKS) {
    add_step(sums, stage, x, left, lane);
    loader.load(stage);
    stage = stage == ring + (STAGES - 1) * STAGE_BYTES ? ring : stage + STAGE_BYTES;
    for (const char*& each : x) each += PARTS * CHUNKS * 4 * sizeof(Values);
  }

#pragma unroll
  for (int i = 0; i < 8 * ROW_BLOCKS; ++i) {
    const int half = i / 4 % 2, block = i / 8, j = i % 4;
    reinterpret_cast<float*>(
        own)[(8 * block + lane % 4 * 2 + j % 2) * PITCH + 16 * half + j / 2 * 8 + lane / 4] =
        sums[half][block][j] / LEVEL_UNIT;
  }
  __syncthreads();
  share_out<THREADS>(min(a.rows - first_row, ROWS) * ACROSS * OUTPUTS, [&](u32 job) {
    const int output = job % (ACROSS * OUTPUTS), row = job / (ACROSS * OUTPUTS);
    const char* const first = shared + output / OUTPUTS * WARP_BYTES;
    float sum = 0;
#pragma unroll
    for (int part = 0; part < PARTS; ++part)
      sum += reinterpret_cast<const float*>(first + part * ACROSS *
                                                        WARP_BYTES)[row * PITCH + output % OUTPUTS];
    if (first_output + output < a.outputs)
      write_output(a, sum, first_row + row, first_output + output);
  });
}
