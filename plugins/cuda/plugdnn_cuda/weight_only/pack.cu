// Packs dense weights, and the table of their scales, into the panels of panels.cuh.
//
// Block   One panel, with a thread for each chunk. Past the weights' end the levels are 0.
#include "weight_only/panels.cuh"

struct PackArguments {
  const char *w, *table;
  char* packed;
  Divisor steps;
  int outputs, chunks;  // chunks: of one output's weights
};

constexpr int PAIRS = per_chunk(WEI) / 8;  // in a word

inline int output_at(int slot) { return slot % 8 * 8 + slot / 16 * 2 + slot / 8 % 2; }

// The input of its chunk that becomes weight i.
constexpr int input_at(int i) { return 8 * (i % PAIRS) + i / PAIRS; }

extern "C" __global__ __launch_bounds__(CHUNKS* PANEL) void pack(
    const __grid_constant__ PackArguments a) {
  u32 column = blockIdx.x;
  const int step = fast_divmod(column, a.steps);
  const int chunk = step * CHUNKS + threadIdx.x % CHUNKS, slot = threadIdx.x / CHUNKS;
  const i64 output = i64(column) * PANEL + output_at(slot);
  char* const panel = a.packed + i64(blockIdx.x) * PANEL_BYTES;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  Bytes<16> given = {}, shuffled;
  if (output < a.outputs && chunk < a.chunks) given.load(a.w + 16 * (output * a.chunks + chunk));
#pragma unroll
  for (int i = 0; i < per_chunk(WEI); ++i) shuffled.put<WEI>(i, given.get<WEI>(input_at(i)));
  shuffled.store(panel + 16 * (chunk % CHUNKS * PANEL + slot));
  if (16 * threadIdx.x < TABLE_BYTES) {
    given.load(a.table + i64(blockIdx.x) * TABLE_BYTES + 16 * threadIdx.x);
    given.store(panel + LEVEL_BYTES + 16 * threadIdx.x);
  }
}
