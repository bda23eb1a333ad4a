// Sums and extremes over any axes.
//
// Work      Vectors lie along the reduced loops or, with ACROSS, along the kept ones. The threads
//           of a block whose numbers differ in the bits from `low` up to `high` share an output.
//           Few outputs are split among blocks too, and a second launch adds up their parts.
// Settings  SRC, HOW, LONG: as for Reducer. KEPT and REDUCED: numbers of loops.
//           PLAIN: the output is a plain integer, and BOOLEAN: a bool.
#include "auxiliary/reduction.cuh"

using R = Reducer<HOW, SRC, LONG>;
using Value = R::Value;
constexpr int THREADS = 256, UNROLL = 8, WIDTH = ACROSS ? VECTOR : 1;

struct Arguments {
  View<KEPT> x, out;
  Divisor kept[KEPT], reduced[REDUCED], tiles;
  i64 reduced_stride[REDUCED];
  i64 outputs, terms;  // in vectors, along whichever has them
  i64 count, splits, split_terms, low, high;
  float factor, unused;
  Value* parts;  // (outputs, WIDTH, splits)
  i64 is_second_launch;
};

inline void write(const Arguments& a, char* to, Value value) {
  value = R::centred(value, a.count, a.x.scaling);
  if constexpr (PLAIN) store_bits<DST>(to, BOOLEAN ? value != 0 : i64(value));
  else {
    const float real = holds_integers(SRC) ? __fmul_rn(value, a.factor) : value * Value(a.factor);
    store_reals<1, repeated>(a.out, to, &real);
  }
}

// A warp for each output.
inline void add_up_parts(const Arguments& a) {
  const Index output = global_thread() / 32;
  if (output >= a.outputs * WIDTH) return;
  Value value[] = {R::identity()};
#pragma unroll 1
  for (int split = threadIdx.x % 32; split < a.splits; split += 32)
    value[0] = R::combine(value[0], a.parts[output * a.splits + split]);
  combine_lanes(value, 1, 32, R::combine);
  if (threadIdx.x % 32 == 0)
    write(a, a.out.at({output / WIDTH, a.kept}) + i64(output % WIDTH) * a.out.step, value[0]);
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        LONG ? 2
                                             : 4) void reduce(const __grid_constant__ Arguments a) {
  const int low = a.low, high = a.high, low_bits = __ffs(low) - 1, sharing = high >> low_bits;
  const int share = (threadIdx.x & high - 1) >> low_bits;
  const int own = ACROSS ? threadIdx.x & low - 1 : threadIdx.x >> __ffs(high) - 1;
  Index split = blockIdx.x;
  const Index first_output = fast_divmod(split, a.tiles) * (THREADS >> __ffs(sharing) - 1);
  const bool exists = first_output + own < Index(a.outputs);
  const char* from = a.x.at({first_output + own, a.kept});
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (a.is_second_launch) return add_up_parts(a);

  Value values[WIDTH];
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) values[i] = R::identity();
  const Index first = split * Index(a.split_terms);
  const Index end = exists ? min(first + Index(a.split_terms), Index(a.terms)) : 0;
#pragma unroll 1
  for (Index term = first + share; term < end; term += UNROLL * sharing) {
    Vector<SRC, VECTOR, adjacent> loaded[UNROLL] = {};
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const Position<REDUCED> place(term + u * sharing, a.reduced);
      if (term + u * sharing < end) loaded[u].load(from + place.offset(a.reduced_stride), a.x.step);
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u)  // Zeros add nothing to a sum.
      if (HOW == by_sum || term + u * sharing < end) R::take(values, loaded[u], a.x.scaling);
  }

  auto epilogue = [&](int column, int i, Value value) {
    const Index index = first_output + column;
    if (index >= Index(a.outputs)) return;
    if (a.splits > 1) a.parts[(i64(index) * WIDTH + i) * a.splits + split] = value;
    else write(a, a.out.at({index, a.kept}) + i * a.out.step, value);
  };
  if constexpr (ACROSS) combine_columns<THREADS>(values, low, R::combine, epilogue);
  else {
    combine_threads<THREADS>(values, low, high, R::combine);
    if (share == 0) epilogue(own, 0, values[0]);
  }
}
