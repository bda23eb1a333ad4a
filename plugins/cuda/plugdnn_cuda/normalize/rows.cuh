// A row of values that LANES threads share, each with HELD vectors of it in registers.
//
// Settings  TYPES and ACCESSES: of x, the output, z, the weight and the bias. INNER and OUTER: the
//           loops within a row and over the rows. STREAMS: a row is too long to hold, so each pass
//           reads it again. BESIDE: neighbouring threads take this many different rows, because
//           those lie closer in memory than a row's own values. THREADS, VECTOR.
#pragma once
#include "auxiliary/reduction.cuh"

enum Role { role_x, role_out, role_z, role_weight, role_bias };

struct Arguments {
  View<INNER + OUTER> operands[TYPES::size];
  Divisor inner[INNER], outer[OUTER];
  i64 vectors, rows;
  float inverse_length, epsilon;
};

constexpr bool has(int role) { return role < TYPES::size && TYPES::at(role) != none; }

struct Row {
  const Arguments& a;
  Index lane;
  bool exists;  // Threads beyond the last row repeat it, and write nothing.
  Position<OUTER> row;
  float held[HELD][VECTOR];

  Row(const Arguments& a) : a(a), lane(threadIdx.x / BESIDE % LANES) {
    const Index index = global_thread() / (BESIDE * LANES) * BESIDE + threadIdx.x % BESIDE;
    exists = index < Index(a.rows);
    row = {min(index, Index(a.rows - 1)), a.outer};
    wait_for_earlier_kernels();
    let_next_kernel_start();
    if (!STREAMS) load(0);
  }
  char* address(int role, Index vector) const {
    const auto& view = a.operands[role];
    return view.base + row.offset(view.stride + INNER) +
           Position<INNER>(vector, a.inner).offset(view.stride);
  }
  // Replaces each of the values with combine(value, the operand's), if there is such an operand.
  template <int ROLE, class Combine>
  void apply(Index vector, float* values, Combine combine) const {
    if constexpr (has(ROLE)) {
      Vector<Type(TYPES::at(ROLE)), VECTOR, Access(ACCESSES::at(ROLE))> loaded;
      loaded.load(address(ROLE, vector), a.operands[ROLE].step);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i)
        values[i] = combine(values[i], loaded.real(i, a.operands[ROLE].scaling));
    }
  }
  void load(Index first) {
#pragma unroll
    for (int h = 0; h < HELD; ++h) {
      const Index vector = min(first + h * LANES + lane, Index(a.vectors - 1));
      apply<role_x>(vector, held[h], [](float, float x) { return x; });
      apply<role_z>(vector, held[h], Plus());
    }
  }
  // Calls round(first) with each part of the row in `held`.
  template <class Round> void rounds(Round round) {
    if constexpr (!STREAMS) round(0);
    else
#pragma unroll 1
      for (Index first = 0; first < Index(a.vectors); first += HELD * LANES)
        load(first), round(first);
  }
  // Calls visit(values, is_inside) for this thread's vectors. Those past the end repeat the last,
  // so that no branch keeps loads apart or has a later pass compute anything again.
  template <class Visit> void pass(Visit visit) {
    rounds([&](Index first) {
#pragma unroll
      for (int h = 0; h < HELD; ++h) visit(held[h], first + h * LANES + lane < Index(a.vectors));
    });
  }
  // The row's N sums, to which add(sums, value) adds one value's terms.
  template <int N, class Add> void sum(float (&totals)[N], Add add) {
    either<STREAMS, double, float> sums[N] = {};
    pass([&](const float* values, bool is_inside) {
      float terms[N] = {};
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) add(terms, values[i]);
#pragma unroll
      for (int n = 0; n < N; ++n) sums[n] += is_inside ? terms[n] : 0;
    });
#pragma unroll
    for (int n = 0; n < N; ++n) totals[n] = sums[n];
    combine(totals, Plus());
  }
  template <int N, class Combine> void combine(float (&values)[N], Combine how) {
    combine_threads<THREADS>(values, BESIDE, BESIDE * LANES, how);
  }
  // epilogue(values, vector) turns a vector's values into its outputs.
  // The stores come last, since no load of a weight could start before an earlier store.
  template <class Epilogue> void write(Epilogue epilogue) {
    constexpr Access ACCESS = Access(ACCESSES::at(role_out));
    const auto& out = a.operands[role_out];
    rounds([&](Index first) {
      Vector<DST, VECTOR, ACCESS> outputs[HELD];
#pragma unroll
      for (int h = 0; h < HELD; ++h) {
        epilogue(held[h], min(first + h * LANES + lane, Index(a.vectors - 1)));
        outputs[h] = encode<VECTOR, ACCESS, false>(held[h], out.scaling);
      }
#pragma unroll
      for (int h = 0; h < HELD; ++h)
        if (const Index vector = first + h * LANES + lane; exists && vector < Index(a.vectors))
          outputs[h].store(address(role_out, vector), out.step);
    });
  }
};
