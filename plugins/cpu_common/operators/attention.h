// Attention with an online softmax, and with vectors along the queries.
//
// Task    A block of one head's queries, in panels of QUERY_PANEL. It meets the keys a tile at a
//         time, so only one panel's scores for one tile ever exist.
// Layout  q, the scores and the sums are held transposed: a row is a vector of queries. So the
//         softmax needs no sum across lanes, and k and v are only broadcast, never transposed.
// Keeps   A query's result depends on the tiles of keys, but not on its block or its thread.
#pragma once

#include "softmax.h"

// With 6 rows of sums, these fill the registers.
#ifndef PANEL_VECTORS
#define PANEL_VECTORS (LANES == 16 ? 4 : 2)
#endif
enum { QUERY_PANEL = PANEL_VECTORS * LANES, KEY_PADDING = 16 };
static_assert(64 % QUERY_PANEL == 0, "attention.py sizes the scratch for panels of 64 queries");

// Calls function(vectors, ...) with a constant, so that a last panel skips its empty vectors.
#define WITH_VECTORS(vectors, function, ...)                                            \
    (PANEL_VECTORS > 3 && vectors == 4   ? function(PANEL_VECTORS, __VA_ARGS__)         \
     : PANEL_VECTORS > 2 && vectors == 3 ? function(MIN(3, PANEL_VECTORS), __VA_ARGS__) \
     : vectors == 2                      ? function(2, __VA_ARGS__)                     \
                                         : function(1, __VA_ARGS__))

// to[r] = to[r] * keep + the sum over i of a[r * row_step + i * step] * b[i], on rows of a panel.
struct panel_product {
    float *to;
    const float *keep;  // NULL to overwrite
    const float *a, *b;
    ptrdiff_t row_step, step, depth;
};

INLINE void multiply_rows(int vectors, int rows, const struct panel_product *p, ptrdiff_t first) {
    const ptrdiff_t row_step = p->row_step, step = p->step;
    const float *a = p->a + first * row_step, *b = p->b, *end = b + p->depth * QUERY_PANEL;
    float *to = p->to + first * QUERY_PANEL;
    vfloat sums[6][PANEL_VECTORS];
    EACH_OF(r, rows) EACH_OF(v, vectors) sums[r][v] = splat(0);
    _Pragma("GCC unroll 2") do {
        vfloat queries[PANEL_VECTORS];
        EACH_OF(v, vectors) queries[v] = load_float(b + v * LANES);
        EACH_OF(r, rows) {
            const vfloat factor = splat(a[r * row_step]);
            EACH_OF(v, vectors) sums[r][v] = multiply_add(factor, queries[v], sums[r][v]);
        }
        a += step;
    }
    while ((b += QUERY_PANEL) != end);
    if (p->keep) EACH_OF(v, vectors) {
            const vfloat keep = load_float(p->keep + v * LANES);
            EACH_OF(r, rows)
            sums[r][v] =
                multiply_add(load_float(to + r * QUERY_PANEL + v * LANES), keep, sums[r][v]);
        }
    EACH_OF(r, rows)
    EACH_OF(v, vectors) store_float(to + r * QUERY_PANEL + v * LANES, sums[r][v]);
}

// Rows go in sixes and fours, so up to three more than asked for are computed from padding.
INLINE void multiply_vectors(int vectors, const struct panel_product *p, ptrdiff_t rows) {
    ptrdiff_t r = 0;
    for (; rows - r > 8 || (rows - r > 4 && rows - r <= 6); r += 6) multiply_rows(vectors, 6, p, r);
    for (; r < rows; r += 4) multiply_rows(vectors, 4, p, r);
}

OUTLINE void multiply_panel(int vectors, const struct panel_product *p, ptrdiff_t rows) {
    WITH_VECTORS(vectors, multiply_vectors, p, rows);
}

// What a panel carries from tile to tile, followed in memory by its queries and its sums.
struct panel_state {
    float highest[QUERY_PANEL], total[QUERY_PANEL];
};

// Turns scores into weights, and gives the factor by which the earlier sums shrink.
INLINE void weigh_scores(int vectors, struct panel_state *state, float *scores, ptrdiff_t keys,
                         float *keep) {
    vfloat highest[PANEL_VECTORS], totals[PANEL_VECTORS];
    EACH_OF(v, vectors) highest[v] = load_float(state->highest + v * LANES);
    for (ptrdiff_t key = 0; key < keys; key++) EACH_OF(v, vectors)
    highest[v] = at_least(highest[v], load_float(scores + key * QUERY_PANEL + v * LANES));
    EACH_OF(v, vectors) {
        const vfloat before = load_float(state->highest + v * LANES);
        store_float(state->highest + v * LANES, highest[v]);
        highest[v] = choose(highest[v] == -INFINITY, splat(0), highest[v]);  // It has seen no key.
        store_float(keep + v * LANES, decay(before - highest[v]));
        totals[v] = splat(0);
    }
    for (ptrdiff_t key = 0; key < keys; key++, scores += QUERY_PANEL) EACH_OF(v, vectors) {
            const vfloat weight = decay(load_float(scores + v * LANES) - highest[v]);
            store_float(scores + v * LANES, weight);
            totals[v] += weight;
        }
    EACH_OF(v, vectors) {
        float *total = state->total + v * LANES;
        store_float(total,
                    multiply_add(load_float(total), load_float(keep + v * LANES), totals[v]));
    }
}

// Part of an operand's (position, feature) matrix for one head.
INLINE struct block head_block(const struct operand *operand, const uintptr_t *pointers,
                               const position at, ptrdiff_t rows, ptrdiff_t columns) {
    return (struct block){address_at(operand, pointers, at, 4),
                          operand->element,
                          rows,
                          columns,
                          operand->strides[2],
                          operand->strides[3]};
}

INLINE struct block flipped(struct block b) {
    return (struct block){b.data, b.element, b.columns, b.rows, b.column_stride, b.row_stride};
}

// `at` is the first query and key of the scores.
INLINE void hide_keys(int vectors, const struct attention_job *job, const uintptr_t *pointers,
                      const position at, ptrdiff_t queries, ptrdiff_t keys, float *scores,
                      float *staged) {
    const vfloat hidden = splat(-INFINITY);
    if (job->mask.slot >= 0) {
        const int is_bool = job->mask.element == U8, is_shared = job->mask.strides[2] == 0;
        const struct block mask =
            head_block(&job->mask, pointers, at, is_shared ? 1 : queries, keys);
        if (is_shared) load_reals(staged, keys, mask, 1, 0);
        else load_reals(staged, QUERY_PANEL, flipped(mask), 1, 0);
        for (ptrdiff_t key = 0; key < keys; key++) EACH_OF(v, vectors) {
                const ptrdiff_t i = key * QUERY_PANEL + v * LANES;
                const vfloat m = is_shared ? splat(staged[key]) : load_float(staged + i),
                             s = load_float(scores + i);
                store_float(scores + i, is_bool ? choose(m != 0, s, hidden) : s + m);
            }
    }
    for (ptrdiff_t key = MAX(at[2] - at[3] + 1, 0); job->causal && key < keys; key++)
        EACH_OF(v, vectors) {
            float *s = scores + key * QUERY_PANEL + v * LANES;
            const vint is_seen = lane_numbers() + v * LANES >= (int)(at[3] + key - at[2]);
            store_float(s, choose(is_seen, load_float(s), hidden));
        }
}

static void attention_task(const void *context, ptrdiff_t task, int thread) {
    const struct launch *launch = context;
    const struct attention_job *job = launch->job;
    const uintptr_t *pointers = launch->pointers;
    const ptrdiff_t blocks = ceil_div(job->queries, job->block_queries), size = job->head_size;
    const ptrdiff_t item = task / blocks / job->heads, head = task / blocks % job->heads;
    const ptrdiff_t first = task % blocks * job->block_queries,
                    end = MIN(first + job->block_queries, job->queries);
    // The padding keeps rows of a power of two from sharing a few cache sets.
    const ptrdiff_t k_pitch = round_up(size, 16) + KEY_PADDING,
                    v_pitch = round_up(job->value_size, 16) + KEY_PADDING;
    const ptrdiff_t tile_rows = job->tile_keys + 4,
                    panel_floats = (2 + size + job->value_size + 4) * QUERY_PANEL;
    float *k = (float *)round_up((uintptr_t)launch->workspace + thread * job->thread_bytes, 64);
    float *v = k + tile_rows * k_pitch, *scores = v + tile_rows * v_pitch;
    float *staged = scores + tile_rows * QUERY_PANEL, *panels = staged + tile_rows * QUERY_PANEL;
#define EACH_PANEL                                                                        \
    for (ptrdiff_t query = first, queries; (queries = MIN(QUERY_PANEL, end - query)) > 0; \
         query += QUERY_PANEL)
#define OPEN_PANEL                                                                               \
    struct panel_state *state = (void *)(panels + (query - first) / QUERY_PANEL * panel_floats); \
    float *q = (float *)(state + 1), *sums = q + size * QUERY_PANEL;                             \
    const int vectors = ceil_div(queries, LANES);                                                \
    position at = {item, head, query}

    EACH_PANEL {
        OPEN_PANEL;
        for (ptrdiff_t i = 0; queries % LANES && i < size; i++)
            store_float(q + i * QUERY_PANEL + (vectors - 1) * LANES, splat(0));
        load_operand(q, QUERY_PANEL, flipped(head_block(&job->q, pointers, at, queries, size)),
                     &job->q);
        for (; q < sums; q += QUERY_PANEL)
            for (float *some = q; some < q + vectors * LANES; some += LANES)
                store_float(some, load_float(some) * job->scale);
        for (int i = 0; i < QUERY_PANEL; i++) state->highest[i] = -INFINITY, state->total[i] = 0;
    }
    const ptrdiff_t last_key = job->causal ? MIN(job->keys, end) : job->keys;
    for (ptrdiff_t key = 0; key < last_key; key += job->tile_keys) {
        const ptrdiff_t loaded = MIN(job->tile_keys, last_key - key);
        const position source = {item, head / (job->heads / job->groups), key};
        load_operand(k, k_pitch, head_block(&job->k, pointers, source, loaded, size), &job->k);
        load_operand(v, v_pitch, head_block(&job->v, pointers, source, loaded, job->value_size),
                     &job->v);
        EACH_PANEL {
            OPEN_PANEL;
            const ptrdiff_t keys = job->causal ? MIN(loaded, query + queries - key) : loaded;
            if (keys <= 0) continue;
            float keep[QUERY_PANEL] ALIGNED;
            at[3] = key;
            multiply_panel(vectors, &(struct panel_product){scores, NULL, k, q, k_pitch, 1, size},
                           keys);
            WITH_VECTORS(vectors, hide_keys, job, pointers, at, queries, keys, scores, staged);
            WITH_VECTORS(vectors, weigh_scores, state, scores, keys, keep);
            multiply_panel(
                vectors,
                &(struct panel_product){sums, key ? keep : NULL, v, scores, 1, v_pitch, keys},
                job->value_size);
        }
    }
    EACH_PANEL {
        OPEN_PANEL;
        for (int i = 0; i < vectors; i++) {
            const vfloat total = load_float(state->total + i * LANES),
                         factor = choose(total == 0, total, 1 / total);
            for (float *sum = sums + i * LANES; sum < sums + job->value_size * QUERY_PANEL;
                 sum += QUERY_PANEL)
                store_float(sum, load_float(sum) * factor);
        }
        store_reals(flipped(head_block(&job->out, pointers, at, queries, job->value_size)), sums,
                    QUERY_PANEL, &job->out, NEARLY);
    }
#undef EACH_PANEL
#undef OPEN_PANEL
}

static void run_attention(const void *attention, const uintptr_t *pointers, char *workspace) {
    const struct attention_job *job = attention;
    const ptrdiff_t tasks = job->batch * job->heads * ceil_div(job->queries, job->block_queries);
    parallel_for(job->threads, tasks, attention_task, &(struct launch){job, pointers, workspace});
}
