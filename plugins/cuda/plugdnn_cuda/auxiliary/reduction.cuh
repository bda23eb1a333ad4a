// Sums and extremes: within a thread, and then across the threads of a block.
#pragma once
#include "auxiliary/values.cuh"

// The reduction of elements of type T. With LONG, sums have 64 bits. FP8 counts as its reals.
// A sum of quantised values still holds their zero points, and an extreme does not.
template <Reduction HOW, Type T, bool LONG> struct Reducer {
  using Value = either<holds_integers(T), either<LONG, i64, int>, either<LONG, double, float>>;

  static Value identity() {
    if constexpr (HOW == by_sum) return 0;
    else if constexpr (!holds_integers(T))
      return __uint_as_float(HOW == by_min ? 0x7F800000 : 0xFF800000);
    else return Value((1ull << (8 * sizeof(Value) - 1)) - (HOW == by_min));
  }
  static Value combine(Value a, Value b) {
    if constexpr (HOW == by_sum && holds_integers(T)) return u64(a) + u64(b);
    else if constexpr (HOW == by_sum) return a + b;
    else if constexpr (!holds_integers(T)) return HOW == by_min ? smaller(a, b) : larger(a, b);
    else return HOW == by_min ? min(a, b) : max(a, b);
  }
  // Element i goes to values[i] or, if there is only one of those, to that.
  template <int M, int N, Access ACCESS>
  static void take(Value (&values)[M], const Vector<T, N, ACCESS>& x, const Scaling& scaling) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Value& value = values[i % M];
      if constexpr (HOW == by_sum && (T == s8 || T == u8) && !LONG && ACCESS == adjacent &&
                    N >= 4) {
        using Four = either<T == s8, int, u32>;
        if (M > 1 || i % 4 == 0)
          value = __dp4a(Four(x.packed.word[i / 4]), Four(M > 1 ? 1 << i % 4 * 8 : 0x01010101),
                         Four(value));
      } else if constexpr (!holds_integers(T)) {
        value = combine(value, HOW == by_max_abs ? fabsf(x.real(i, scaling)) : x.real(i, scaling));
      } else {
        const Value term = Value(x.integer(i)) - (HOW == by_sum ? 0 : scaling.zero);
        value = combine(value, HOW == by_max_abs && term < 0 ? Value(-u64(term)) : term);
      }
    }
  }
  static Value centred(Value value, i64 count, const Scaling& scaling) {
    if constexpr (HOW == by_sum && holds_integers(T)) return value - count * scaling.zero;
    else return value;
  }
};

template <int N, class Value, class Combine>
inline void combine_lanes(Value (&values)[N], int low, int high, Combine combine) {
  for (int distance = low; distance < min(high, 32); distance *= 2)
#pragma unroll
    for (int i = 0; i < N; ++i)
      values[i] = combine(values[i], __shfl_xor_sync(~0u, values[i], distance));
}

// Combines the values of all threads whose numbers differ only in the bits from `low` up to
// `high`, both powers of two. Each of them gets the result. The order is fixed.
template <int THREADS, int N, class Value, class Combine>
inline void combine_threads(Value (&values)[N], int low, int high, Combine combine) {
  combine_lanes(values, low, high, combine);
  const int step = max(low, 32);
  if (high <= step) return;

  __shared__ Value shared[N][THREADS];
  __syncthreads();  // An earlier call may still be reading.
#pragma unroll
  for (int i = 0; i < N; ++i) shared[i][threadIdx.x] = values[i];
  __syncthreads();
  const int first = threadIdx.x & ~(high - step);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = shared[i][first];
  for (int other = step; other < high; other += step)
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = combine(values[i], shared[i][first + other]);
}

// The same with `high` at THREADS, once in a kernel. The results are shared out among all threads,
// which call take(column, i, result) for value i of each of the `columns` lowest threads.
template <int THREADS, int N, class Value, class Combine, class Take>
inline void combine_columns(Value (&values)[N], int columns, Combine combine, Take take) {
  combine_lanes(values, columns, THREADS, combine);
  __shared__ Value shared[N][THREADS + 1];
#pragma unroll
  for (int i = 0; i < N; ++i) shared[i][threadIdx.x] = values[i];
  __syncthreads();
  const int step = max(columns, 32), i = threadIdx.x % N;
#pragma unroll 1
  for (int column = threadIdx.x / N; column < columns; column += THREADS / N) {
    Value result = shared[i][column];
#pragma unroll
    for (int other = 1; other < THREADS / 32; ++other)
      if (other * step < THREADS) result = combine(result, shared[i][column + other * step]);
    take(column, i, result);
  }
}

struct Plus {
  template <class Value> Value operator()(Value a, Value b) const { return a + b; }
};
