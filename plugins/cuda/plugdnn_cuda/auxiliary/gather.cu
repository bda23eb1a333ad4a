// Slices of a table at given indices. A thread moves one vector, which lies within one entry.
//
// Settings  SRC and INDEX: the types of the table and the indices. ENTRY_SCALES: each entry has
//           its own scale and zero point. MOVES: nothing is converted.
#include "auxiliary/values.cuh"

struct Arguments {
  View<LOOPS> indices, table, out;
  Divisor extents[LOOPS];
  i64 threads, entries, entry_stride;
  const float* scales;
  const int* zeros;
};

// What an index outside the table gives.
constexpr u64 MISSING = DST == f32       ? 0x7FC00000
                        : is_float(DST)  ? 0x7FFF
                        : is_float8(DST) ? 0x7F
                        : DST == s64     ? 1ull << 63
                                         : lowest(DST);

extern "C" __global__ __launch_bounds__(256) void gather(const __grid_constant__ Arguments a) {
  constexpr Access TO = Access(ACCESSES::at(2));
  const Position<LOOPS> at(global_thread(), a.extents);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (global_thread() >= Index(a.threads)) return;

  Vector<INDEX, 1, repeated> index;
  index.load(a.indices.at(at), 0);
  const i64 entry = index.integer(0) + (index.integer(0) < 0 ? a.entries : 0);
  if (entry < 0 || entry >= a.entries) {
    Vector<DST, VECTOR, TO> missing;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) missing.put(i, Bits<DST>(MISSING));
    missing.store(a.out.at(at), a.out.step);
    return;
  }
  Vector<SRC, VECTOR, Access(ACCESSES::at(1))> values;
  values.load(a.table.at(at) + entry * a.entry_stride, a.table.step);
  Scaling scaling = a.table.scaling;
  if constexpr (ENTRY_SCALES) {
    scaling.scale = a.scales[entry];
    scaling.zero = a.zeros[entry];
    scaling.biased_zero = 0x1p23f + (scaling.zero - lowest(SRC));
  }
  store_converted<MOVES, TO>(a.out, a.out.at(at), values, scaling);
}
