// Attention in float32 arithmetic, for any types, strides and head sizes. It stores no scores.
//
// Tile      64 queries by 64 keys, 4 x 4 for each of 256 threads. Heads go through shared memory in
//           parts of 64. A block gives PARTS such parts of the output, so wider values take
//           several.
// Settings  Those of attention.cuh. QUERY, KEY and VALUE: types.
#include "attention/attention.cuh"

constexpr int TILE = 64, PITCH = TILE + 4, THREADS = 256;
using Tile = float[TILE][PITCH];

// Rows from `row` and columns from `column` on, with zeros beyond `rows` and `columns`.
template <Type T>
inline void load_tile(Tile& tile, const View<3>& view, const char* from, int row, int rows,
                      int column, int columns) {
  const int own = threadIdx.x % TILE, first = threadIdx.x / TILE;
  from += (column + own) * view.step + (row + first) * view.stride[2];
#pragma unroll 8
  for (int r = 0; r < TILE; r += THREADS / TILE) {
    const bool is_inside = row + first + r < rows && column + own < columns;
    tile[first + r][own] = is_inside ? load_real<T>(from + r * view.stride[2], view.scaling) : 0;
  }
}

inline Bytes<16> four(const float& first) { return reinterpret_cast<const Bytes<16>&>(first); }
inline float at(const Bytes<16>& values, int i) { return __uint_as_float(values.word[i]); }

// For the first 16 x GROUPS keys.
template <int GROUPS>
inline void add_scores(float (&scores)[4][4], const Tile& queries, const Tile& keys, int terms) {
#pragma unroll 2
  for (int d = 0; d < terms; d += 4) {
    Bytes<16> q[4], k[GROUPS];
#pragma unroll
    for (int i = 0; i < 4; ++i) q[i] = four(queries[threadIdx.x / 16 * 4 + i][d]);
#pragma unroll
    for (int j = 0; j < GROUPS; ++j) k[j] = four(keys[threadIdx.x % 16 + 16 * j][d]);
#pragma unroll
    for (int n = 0; n < 16; ++n)
#pragma unroll
      for (int j = 0; j < GROUPS; ++j) scores[n % 4][j] += at(q[n % 4], n / 4) * at(k[j], n / 4);
  }
}

template <class Combine> inline float across_row(float value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 16; distance *= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        2) void general(const __grid_constant__ Arguments a) {
  __shared__ __align__(16) Tile left, right;  // q and k, then the weights and v
  const Block block(a);
  const int queries = a.queries, value_size = a.value_size;
  const u32 spans = (value_size + PARTS * TILE - 1) / (PARTS * TILE);
  const int first_query = block.tile / spans * TILE,
            first_column = block.tile % spans * PARTS * TILE;
  const int keys = CAUSAL ? min(int(a.keys), first_query + TILE) : a.keys;
  const int row = threadIdx.x / 16 * 4, lane = threadIdx.x % 16;
  const bool is_idle = first_query + row >= queries;
  float highest[4], totals[4] = {}, sums[4][PARTS][4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) highest[i] = minus_infinity();
  wait_for_earlier_kernels();
  let_next_kernel_start();

  for (int first_key = 0; first_key < keys; first_key += TILE) {
    float scores[4][4] = {};  // of the keys lane, lane + 16 and so on
    for (int first = 0; first < a.head_size; first += TILE) {
      __syncthreads();
      load_tile<QUERY>(left, a.q, block.of_head(a.q), first_query, queries, first, a.head_size);
      load_tile<KEY>(right, a.k, block.of_group(a.k), first_key, keys, first, a.head_size);
      __syncthreads();
      const int terms = is_idle ? 0 : min(int(a.head_size) - first, TILE);
      if (keys - first_key > 16) add_scores<4>(scores, left, right, terms);
      else add_scores<1>(scores, left, right, terms);
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int query = min(first_query + row + i, queries - 1);
      float top = highest[i];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int key = first_key + lane + 16 * j;
        float& score = scores[i][j];
        score *= a.scale;
        if (key >= keys || (CAUSAL && key > query)) score = minus_infinity();
        else if (MASK != none)
          score = masked(score, load_bits<MASK>(block.of_head(a.mask),
                                                query * a.mask.stride[2] + key * a.mask.step));
        top = fmaxf(top, score);
      }
      top = across_row(top, [](float x, float y) { return fmaxf(x, y); });
      const float pivot = top == minus_infinity() ? 0 : top,
                  decay = fast_exp2((highest[i] - pivot) * LOG2_E);
      highest[i] = top, totals[i] *= decay;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        totals[i] += left[row + i][lane + 16 * j] = fast_exp2((scores[i][j] - pivot) * LOG2_E);
#pragma unroll
      for (int n = 0; n < 4 * PARTS; ++n) sums[i][n / 4][n % 4] *= decay;
    }

#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      if (part > 0) __syncthreads();
      load_tile<VALUE>(right, a.v, block.of_group(a.v), first_key, keys, first_column + part * TILE,
                       value_size);
      __syncthreads();
      const int terms = is_idle ? 0 : min(keys - first_key, TILE);
#pragma unroll 2
      for (int key = 0; key < terms; key += 4) {
        Bytes<16> weights[4], v[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          weights[i] = four(left[row + i][key]), v[i] = four(right[key + i][4 * lane]);
#pragma unroll
        for (int n = 0; n < 64; ++n)
          sums[n / 4 % 4][part][n % 4] += at(weights[n / 4 % 4], n / 16) * at(v[n / 16], n % 4);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float total = across_row(totals[i], [](float x, float y) { return x + y; });
    const float inverse = total == 0 ? 0 : 1 / total;
    const int query = first_query + row + i;
#pragma unroll
    for (int n = 0; n < 4 * PARTS; ++n) {
      const int column = first_column + n / 4 * TILE + 4 * lane + n % 4;
      const float value = sums[i][n / 4][n % 4] * inverse;
      if (query < queries && column < value_size)
        store_reals<1, repeated>(
            a.out, block.of_head(a.out) + query * a.out.stride[2] + column * a.out.step, &value);
    }
  }
}
