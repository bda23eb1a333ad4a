// Reorders a tensor through shared memory, so that both its reads and its writes are long runs.
//
// Digits  Both layouts are cut into the same digits, here in the output's order, fastest first.
//         X_ORDER lists them in the source's. A tile takes TILE::at(i) values of digit i.
// Block   One tile. It reads vectors of X_RUN elements in the source's order, then gathers vectors
//         of OUT_RUN elements in the output's order, converting them on the way.
// Shared  The tile in the source's order. GAP elements follow every PERIOD, which the host chooses
//         so that a warp's gather meets few bank conflicts.
// Needs   Vectors are adjacent and aligned in memory, and lie wholly inside or outside the tensor.
#include "relayout/conversion.cuh"

constexpr int MOST_DIGITS = 20, DIGITS = TILE::size;

struct TileDigit {
  Divisor tiles;
  i64 extent, x_stride, out_stride;
};

struct TransposeArguments {
  const char* x;
  char* out;
  QuantParams from, to;
  TileDigit digits[MOST_DIGITS];
};

constexpr int elements_before(int place) {
  return place ? TILE::at(X_ORDER::at(place - 1)) * elements_before(place - 1) : 1;
}
constexpr int ELEMENTS = elements_before(DIGITS);

struct Coordinates {
  u32 of[DIGITS];
};

template <bool IN_SOURCE> inline Coordinates coordinates_of(u32 index) {
  Coordinates at;
#pragma unroll
  for (int place = 0; place < DIGITS; ++place) {
    const int digit = IN_SOURCE ? X_ORDER::at(place) : place;
    at.of[digit] = index % TILE::at(digit);
    index /= TILE::at(digit);
  }
  return at;
}

inline u32 source_index(const Coordinates& at) {
  u32 index = 0;
#pragma unroll
  for (int place = DIGITS - 1; place >= 0; --place)
    index = index * TILE::at(X_ORDER::at(place)) + at.of[X_ORDER::at(place)];
  return index;
}

inline u32 shared_offset(u32 index) { return (index + index / PERIOD * GAP) * ELEMENT_BYTES; }

// Whether every vector of the output has the same shape in the tile.
constexpr bool is_regular(int run = OUT_RUN, int digit = 0) {
  return run == 1 || TILE::at(digit) % run == 0 ||
         (run % TILE::at(digit) == 0 && is_regular(run / TILE::at(digit), digit + 1));
}

extern "C" __global__ __launch_bounds__(THREADS) void transpose(
    const __grid_constant__ TransposeArguments a) {
  extern __shared__ __align__(16) char shared[];
  const char* x = a.x;
  char* out = a.out;
  u32 rest = blockIdx.x, left[DIGITS];
#pragma unroll
  for (int i = 0; i < DIGITS; ++i) {
    const i64 first = i64(fast_divmod(rest, a.digits[i].tiles)) * TILE::at(i);
    x += first * a.digits[i].x_stride, out += first * a.digits[i].out_stride;
    left[i] = min(a.digits[i].extent - first, i64(TILE::at(i)));
  }
  auto place_of = [&](const Coordinates& at, bool in_source, i64& offset) {
    bool inside = true;
    offset = 0;
#pragma unroll
    for (int i = 0; i < DIGITS; ++i) {
      offset += at.of[i] * (in_source ? a.digits[i].x_stride : a.digits[i].out_stride);
      if (RAGGED::at(i)) inside &= at.of[i] < left[i];
    }
    return inside;
  };
  wait_for_earlier_kernels();
  let_next_kernel_start();

  // Several loads come before any use, so that they are in flight together.
  constexpr int LOADS = (ELEMENTS / X_RUN + THREADS - 1) / THREADS,
                IN_FLIGHT = LOADS < 8 ? LOADS : 8;
#pragma unroll 1
  for (int done = 0; done < LOADS; done += IN_FLIGHT) {
    Bytes<X_RUN * ELEMENT_BYTES> vectors[IN_FLIGHT] = {};
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const u32 index = (threadIdx.x + (done + i) * THREADS) * X_RUN;
      i64 offset;
      if (place_of(coordinates_of<true>(index), true, offset) & (index < ELEMENTS))
        vectors[i].load(x + offset);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const u32 index = (threadIdx.x + (done + i) * THREADS) * X_RUN;
      if (index < ELEMENTS) vectors[i].store(shared + shared_offset(index));
    }
  }
  __syncthreads();

#pragma unroll 4
  for (u32 index = threadIdx.x * OUT_RUN; index < ELEMENTS; index += THREADS * OUT_RUN) {
    const Coordinates first = coordinates_of<false>(index);
    Bytes<OUT_RUN*(MODE == move_bits ? ELEMENT_BYTES : size_of(DST))> vector;
#pragma unroll
    for (int i = 0; i < OUT_RUN; ++i) {
      const u32 from = is_regular() ? source_index(first) + source_index(coordinates_of<false>(i))
                                    : source_index(coordinates_of<false>(index + i));
      Bytes<ELEMENT_BYTES> element;
      element.load(shared + shared_offset(from));
      if constexpr (MODE == move_bits && ELEMENT_BYTES >= 4) {
#pragma unroll
        for (int word = 0; word < ELEMENT_BYTES / 4; ++word)
          vector.word[i * ELEMENT_BYTES / 4 + word] = element.word[word];
      } else vector.template put<DST>(i, converted(element.template get<SRC>(0), a.from, a.to));
    }
    i64 offset;
    if (place_of(first, false, offset)) vector.store(out + offset);
  }
}
