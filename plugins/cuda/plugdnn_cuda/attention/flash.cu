// Attention on tensor cores, with a running softmax, so that no score is stored.
//
// Tile      WARPS x 16 queries by 64 keys. Keys and values come through STAGES stages by cp.async.
//           Without it there is one stage, and the next tile waits in registers.
//           Each warp has an area of its own, for its queries and later for its outputs.
// Needs     Rows of q, k and v that are contiguous, and whole aligned chunks of 16 bytes.
// Settings  Those of products.cuh. HEAD_SIZE and VALUE_SIZE: unpadded. BLOCKS: on a multiprocessor.
//           SCALES_FIRST: scores are scaled before their maximum is taken, as a float mask or a
//           scale that is not positive needs. PRECISE: weights are the sum of two 16-bit floats.
//           MASK_ACCESS: that of two keys' masks. MASK_ROWS: the mask differs between queries.
//           OUT_VECTOR and TO: how many outputs are stored at once, and their Access.
#include "attention/products.cuh"

static_assert(ASYNC_COPIES == (STAGES > 1), "registers take the place of all but one stage");

constexpr int THREADS = 32 * WARPS, AHEAD = ASYNC_COPIES ? STAGES - 1 : 1;
constexpr int KEY_BYTES = (HEAD + 63) / 64 * PANEL_BYTES,
              STAGE_BYTES = KEY_BYTES + (VALUE + 63) / 64 * PANEL_BYTES;
constexpr int OWN_PITCH = (2 * HEAD > size_of(DST) * VALUE ? 2 * HEAD : size_of(DST) * VALUE) + 16;

// A thread's share of copying the tiles of keys or of values, one after another.
template <int SIZE, int PADDED> struct TileLoader {
  static constexpr int AT_ONCE = THREADS / 8, PANELS = (PADDED + 63) / 64;
  const char* from;
  i64 step;
  Prefetch<KEYS / AT_ONCE * PANELS> prefetch = {};

  TileLoader(const char* rows, i64 stride)
      : from(rows + int(threadIdx.x / 8) * stride + threadIdx.x % 8 * 16), step(AT_ONCE * stride) {}

  // With zeros from column SIZE on and, unless it is WHOLE, from row `count` on.
  template <bool WHOLE> void start(u32 to, int count) {
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    to += chunk_offset(row, chunk);
#pragma unroll
    for (int r = 0; r < KEYS; r += AT_ONCE, from += step)
#pragma unroll
      for (int c = 0; c < PADDED / 8; c += 8) {
        const bool is_inside =
            (WHOLE || row + r < count) && (c + 8 <= SIZE / 8 || c + chunk < SIZE / 8);
        if (c + 8 <= PADDED / 8 || c + chunk < PADDED / 8)
          prefetch.start(r / AT_ONCE * PANELS + c / 8, to + c / 8 * PANEL_BYTES + r * 128,
                         from + 16 * c, is_inside ? 16 : 0);
      }
  }

  void finish(u32 to) const {
    to += chunk_offset(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
    for (int i = 0; i < KEYS / AT_ONCE * PANELS; ++i)
      prefetch.finish(i, to + i % PANELS * PANEL_BYTES + i / PANELS * AT_ONCE * 128);
  }
};

template <class Combine> inline float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}

// A lane's share of 16 queries: two rows, each with its running maximum, total and sums.
struct Queries {
  const Arguments& a;
  int first;     // the upper of the two
  bool is_idle;  // The warp has no query, but must still take part in wgmma.
  const char* masks[2];
  Bytes<16> q[HEAD / 16];
  float pivots[2] = {minus_infinity(), minus_infinity()}, totals[2] = {}, sums[VALUE / 2] = {};

  // The tile's first COUNT keys. With EDGE, some of them may lie past the end or in the future.
  template <int COUNT, bool EDGE> void attend(u32 stage, int first_key) {
    const int own_key = first_key + threadIdx.x % 4 * 2, keys = a.keys;
    Vector<MASK, 2, MASK_ACCESS> mask[MASK_ROWS ? 2 : 1][COUNT / 8];
    if constexpr (MASK != none) {
#pragma unroll
      for (int n = 0; n < (MASK_ROWS ? 2 : 1) * COUNT / 8; ++n) {
        const int row = n / (COUNT / 8), j = n % (COUNT / 8), key = own_key + 8 * j;
        const i64 step = MASK_ACCESS == adjacent ? size_of(MASK) : a.mask.step;
        mask[row][j] = {};
        if (!EDGE || key < keys)
          mask[row][j].load(masks[row] + own_key * step + 8 * j * step,
                            !EDGE || key + 1 < keys ? step : 0);
      }
    }
    float scores[KEYS / 2];
    multiply_keys(scores, q, stage, COUNT);

    const float to_exponent = SCALES_FIRST ? 1 : a.scale * LOG2_E;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (WGMMA && row == 0 && is_idle) break;
      const int seen = (CAUSAL ? min(keys, first + 8 * row + 1) : keys) - own_key;
      auto score = [&](int n) -> float& { return scores[n / 2 * 4 + 2 * row + n % 2]; };
      float top = minus_infinity();
#pragma unroll
      for (int n = 0; n < COUNT / 4; ++n) {
        if (SCALES_FIRST) score(n) *= a.scale;
        if (MASK != none) score(n) = masked(score(n), mask[MASK_ROWS ? row : 0][n / 2].bits(n % 2));
        if (EDGE && n / 2 * 8 + n % 2 >= seen) score(n) = minus_infinity();
        top = fmaxf(top, score(n));
      }
      top = fmaxf(pivots[row],
                  across_row(top, [](float x, float y) { return fmaxf(x, y); }) * to_exponent);
      const float pivot = top == minus_infinity() ? 0 : top;
      // A mask may be as low as floats go, so there the difference comes before any product.
      const float decay = fast_exp2((pivots[row] - pivot) * (SCALES_FIRST ? LOG2_E : 1));
      pivots[row] = top, totals[row] *= decay;
#pragma unroll
      for (int n = 0; n < COUNT / 4; ++n) {
        score(n) = fast_exp2(SCALES_FIRST ? (score(n) - pivot) * LOG2_E
                                          : fmaf(score(n), to_exponent, -pivot));
        totals[row] += score(n);
      }
#pragma unroll
      for (int n = 0; n < VALUE / 4; ++n) sums[n / 2 * 4 + 2 * row + n % 2] *= decay;
    }

#pragma unroll
    for (int part = 0; part < (PRECISE ? 2 : 1); ++part) {
      Bytes<16> weights[COUNT / 16];
#pragma unroll
      for (int n = 0; n < COUNT / 4; ++n) {
        const u32 pair = weights[n / 4].word[n % 4] =
            pack_pair<SRC>(scores[2 * n], scores[2 * n + 1]);
        scores[2 * n] -= as_float<SRC>(pair & 0xFFFF);
        scores[2 * n + 1] -= as_float<SRC>(pair >> 16);
      }
      multiply_values<COUNT>(sums, weights, stage + KEY_BYTES);
    }
  }

  // Through the warp's own area, so that whole rows are stored together.
  void write(char* area, char* out, int rows) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = across_row(totals[row], [](float x, float y) { return x + y; });
      const float inverse = total == 0 ? 0 : __fdividef(1, total);
      char* to = area + (lane / 4 + 8 * row) * OWN_PITCH + lane % 4 * 2 * size_of(DST);
#pragma unroll
      for (int j = 0; j < VALUE_SIZE / 8; ++j) {
        const float pair[] = {sums[4 * j + 2 * row] * inverse, sums[4 * j + 2 * row + 1] * inverse};
        encode<2, adjacent, false>(pair, a.out.scaling).store(to + 8 * j * size_of(DST), 0);
      }
    }
    __syncwarp();
    constexpr int IN_ROW = VALUE_SIZE / OUT_VECTOR;
#pragma unroll(TO == adjacent ? 16 : 1)
    for (int done = 0; done < 16 * IN_ROW; done += 32) {
      const int row = (done + lane) / IN_ROW, column = (done + lane) % IN_ROW * OUT_VECTOR;
      if (row >= min(rows, 16)) break;
      Vector<DST, OUT_VECTOR, adjacent> outputs;
      outputs.load(area + row * OWN_PITCH + column * size_of(DST), 0);
      store_converted<true, TO>(a.out, out + row * a.out.stride[2] + column * a.out.step, outputs,
                                {});
    }
  }
};

extern "C" __global__ __launch_bounds__(THREADS,
                                        BLOCKS) void flash(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char shared[];
  const Block block(a);
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0),
            queries = a.queries;
  const int first_query = (block.tile * WARPS + warp) * 16;
  // The warps that multiply together must take the same branches.
  const int team_first = WGMMA ? first_query & ~63 : first_query,
            team_end = team_first + (WGMMA ? 64 : 16);
  const int keys = CAUSAL ? min(int(a.keys), int(block.tile + 1) * WARPS * 16) : a.keys;
  const int team_keys = team_first >= queries ? 0 : CAUSAL ? min(keys, team_end) : keys;
  const int whole_keys = CAUSAL ? min(team_keys, team_first + 1) : team_keys;
  const u32 stages = shared_address(shared);
  char* area = shared + STAGES * STAGE_BYTES + warp * 16 * OWN_PITCH;
  const char* q = block.of_head(a.q);
  TileLoader<HEAD_SIZE, HEAD> k(block.of_group(a.k), a.k.stride[2]);
  TileLoader<VALUE_SIZE, VALUE> v(block.of_group(a.v), a.v.stride[2]);

  auto load_stage = [&](int stage, int first_key) {
    const u32 to = stages + stage * STAGE_BYTES;
    const int count = keys - first_key;
    if (count >= KEYS) k.start<true>(to, count), v.start<true>(to + KEY_BYTES, count);
    else if (count > 0) k.start<false>(to, count), v.start<false>(to + KEY_BYTES, count);
    commit_copies();
  };
  Queries own{a, first_query + lane / 4, first_query >= queries};
#pragma unroll
  for (int row = 0; row < 2; ++row)
    own.masks[row] =
        block.of_head(a.mask) + min(own.first + 8 * row, queries - 1) * a.mask.stride[2];

  wait_for_earlier_kernels();
  let_next_kernel_start();
#pragma unroll
  for (int done = 0; done < 2 * HEAD; done += 32) {
    const int row = (done + lane) / (HEAD / 8), chunk = (done + lane) % (HEAD / 8);
    const bool is_inside = first_query + row < queries && chunk < HEAD_SIZE / 8;
    const char* from = q + (is_inside ? (first_query + row) * a.q.stride[2] + 16 * chunk : 0);
    copy_chunk(shared_address(area) + row * OWN_PITCH + 16 * chunk, from, is_inside ? 16 : 0);
  }
#pragma unroll
  for (int stage = 0; stage < AHEAD; ++stage) load_stage(stage, stage * KEYS);
  wait_for_copies<STAGES - 2>();
  __syncwarp();
#pragma unroll
  for (int d = 0; d < HEAD / 16; ++d)
    own.q[d] = load_matrices<false>(shared_address(area) + lane % 16 * OWN_PITCH + 32 * d +
                                    lane / 16 * 16);

  int stage = 0;
#pragma unroll 1
  for (int first_key = 0; first_key < keys; first_key += KEYS) {
    wait_for_copies<STAGES - 2>();
    if constexpr (WGMMA) publish_shared_memory();
    if constexpr (!ASYNC_COPIES) __syncthreads(), k.finish(stages), v.finish(stages + KEY_BYTES);
    __syncthreads();  // This stage is whole, and all have left the one before it.
    load_stage(stage ? stage - 1 : STAGES - 1, first_key + AHEAD * KEYS);
    const u32 tile = stages + stage * STAGE_BYTES;
    if (first_key + KEYS <= whole_keys) own.attend<KEYS, false>(tile, first_key);
    else if (first_key + 16 < team_keys) own.attend<KEYS, true>(tile, first_key);
    else if (first_key < team_keys) own.attend<16, true>(tile, first_key);
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
  if (first_query < queries)
    own.write(area, block.of_head(a.out) + first_query * a.out.stride[2], queries - first_query);
}
