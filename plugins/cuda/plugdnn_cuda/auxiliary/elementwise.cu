// A generated expression over broadcast inputs, in one pass.
//
// Work      A thread takes a vector of VECTOR elements at each of up to UNROLL places, which lie
//           evenly along one of the LOOPS loops. All its loads come before its first store.
// Settings  For each input and then the output: TYPES, ACCESSES, and INVARIANT, which says that it
//           is the same at all the thread's places, as a channel's scale is in all pixels.
//           MOVES: the expression is a copy. TABLE: it takes one byte to one byte, so each block
//           works out the 256 results and looks them up.
#include "auxiliary/values.cuh"

constexpr int INPUTS = TYPES::size - 1;

struct Walked {
  View<LOOPS> view;
  i64 jump;  // from one of a thread's places to the next
};

struct Arguments {
  Walked operands[INPUTS + 1];
  Divisor extents[LOOPS];
  i64 threads, is_unrolled[LOOPS], unrolled_size, unrolled_part;
};

inline i64 floor_divide(i64 a, i64 b) {
  if (b == 0 || b == -1) return b * u64(a);
  const i64 quotient = a / b;
  return quotient - (quotient * b != a && (a < 0) != (b < 0));
}
inline i64 truncate(float x) { return x == x ? __float2ll_rz(x) : 0; }

#include "program.cuh"

// The vectors of input I and of those after it.
template <int I> struct Loaded : Loaded<I + 1> {
  static constexpr int COPIES = INVARIANT::at(I) ? 1 : UNROLL;
  Vector<Type(TYPES::at(I)), VECTOR, Access(ACCESSES::at(I))> vectors[COPIES];

  Loaded(const Arguments& a, const Position<LOOPS>& at, const bool* exists)
      : Loaded<I + 1>(a, at, exists) {
    const Walked& x = a.operands[I];
    const char* from = x.view.at(at);
#pragma unroll
    for (int u = 0; u < COPIES; ++u) {
      // Left undefined, it lets the compiler put a first use beside each load, and wait for it.
      vectors[u] = {};
      if (exists[u]) vectors[u].load(from + u * x.jump, x.view.step);
    }
  }
};
template <> struct Loaded<INPUTS> {
  Loaded(const Arguments&, const Position<LOOPS>&, const bool*) {}
};

struct Element {
  const Arguments& a;
  const Loaded<0>& loaded;
  int place, index;

  template <int I> const auto& vector() const {
    return static_cast<const Loaded<I>&>(loaded).vectors[place % Loaded<I>::COPIES];
  }
  template <int I> float real() const {
    return vector<I>().real(index, a.operands[I].view.scaling);
  }
  template <int I> i64 integer() const { return vector<I>().integer(index); }
};

// The only input, with the value that this thread puts in the table.
struct TableEntry {
  const Scaling& scaling;

  template <int I> float real() const {
    return Vector<Type(TYPES::at(I)), 1, repeated>{{}, {threadIdx.x}}.real(0, scaling);
  }
};

__shared__ unsigned char table[256];

template <class Entry> inline void fill_table(Entry entry, const Scaling& scaling) {
  if constexpr (TABLE) {
    const float value = run_program(entry);
    table[threadIdx.x] = encode<1, repeated>(&value, scaling).bits(0);
    __syncthreads();
  }
}

template <class E> inline void write(E element, char* to) {
  constexpr Access ACCESS = Access(ACCESSES::at(INPUTS));
  const View<LOOPS>& out = element.a.operands[INPUTS].view;
  if constexpr (MOVES)
    store_converted<true, ACCESS>(out, to, element.template vector<0>(), out.scaling);
  else if constexpr (TABLE) {
    Vector<DST, VECTOR, ACCESS> result;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) result.put(i, table[element.template vector<0>().bits(i)]);
    result.store(to, out.step);
  } else if constexpr (sizeof(run_program(element)) == sizeof(i64)) {
    Vector<DST, VECTOR, ACCESS> result;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) element.index = i, result.put(i, run_program(element));
    result.store(to, out.step);
  } else {
    float values[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) element.index = i, values[i] = run_program(element);
    store_reals<VECTOR, ACCESS>(out, to, values);
  }
}

extern "C" __global__ __launch_bounds__(256) void elementwise(const __grid_constant__ Arguments a) {
  const Position<LOOPS> at(global_thread(), a.extents);
  const Index along = at.offset(a.is_unrolled);
  bool exists[UNROLL] = {global_thread() < Index(a.threads)};
#pragma unroll
  for (int u = 1; u < UNROLL; ++u)
    exists[u] = exists[0] && i64(along) + u * a.unrolled_part < a.unrolled_size;

  wait_for_earlier_kernels();
  let_next_kernel_start();
  // Idle threads leave only after the loads, which keeps ptxas from delaying any of those.
  const Loaded<0> loaded(a, at, exists);
  const Walked& out = a.operands[INPUTS];
  char* to = out.view.at(at);
  fill_table(TableEntry{a.operands[0].view.scaling}, out.view.scaling);
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    if (!exists[u]) return;
    write(Element{a, loaded, u}, to + u * out.jump);
  }
}
