// Attention with an online softmax, and with vectors along the queries.
//
// Task    A block of one head's queries, in panels of QUERY_PANEL. It meets the keys a tile at a
//         time, so only one panel's scores for one tile ever exist.
// Layout  q, the scores and the sums are held transposed: a row is a vector of queries. So the
//         softmax needs no sum across lanes, and k and v are only broadcast, never transposed.
// Keeps   A query's result depends on the tiles of keys, but not on its block or its thread.
#pragma once

#include "tiles.h"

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

// Adds the int16 pair at `a` times each pair of b. Only a plugin that passes `in_words` needs it.
#ifndef add_word_products
#define add_word_products(sum, a, b) (sum)
#endif

// to[r] = to[r] * keep + the sum over i of a[r * row_step + i * step] * b[i], on rows of a panel.
struct query_product {
    float *to;
    const float *keep;  // NULL to overwrite
    const float *a, *b;
    ptrdiff_t row_step, step, depth;
    const float *scales;  // With `in_words`, a and b hold int16 pairs, and these scale the sums.
};

INLINE void multiply_rows(int vectors, int in_words, int rows, const struct query_product *p,
                          ptrdiff_t first) {
    const ptrdiff_t row_step = p->row_step, step = p->step;
    const float *a = p->a + first * row_step, *b = p->b, *end = b + p->depth * QUERY_PANEL;
    float *to = p->to + first * QUERY_PANEL;
    vfloat sums[6][PANEL_VECTORS];
    vint word_sums[6][PANEL_VECTORS];
    EACH_OF(r, rows) EACH_OF(v, vectors) sums[r][v] = splat(0), word_sums[r][v] = splat_int(0);
    // Compilers spill the sums if this loop is unrolled.
    _Pragma("GCC unroll 1") do {
        vfloat queries[PANEL_VECTORS];
        EACH_OF(v, vectors) queries[v] = load_float(b + v * LANES);
        EACH_OF(r, rows) EACH_OF(v, vectors) {
            const float *factor = a + r * row_step;
            if (in_words) word_sums[r][v] = add_word_products(word_sums[r][v], factor, queries[v]);
            else sums[r][v] = multiply_add(splat(*factor), queries[v], sums[r][v]);
        }
        a += step;
    }
    while ((b += QUERY_PANEL) != end);
    if (in_words) EACH_OF(v, vectors) {
            const vfloat scale = load_float(p->scales + v * LANES);
            EACH_OF(r, rows) sums[r][v] = to_float(word_sums[r][v]) * scale;
        }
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
INLINE void multiply_vectors(int vectors, int in_words, const struct query_product *p,
                             ptrdiff_t rows) {
    ptrdiff_t r = 0;
    for (; rows - r > 8 || (rows - r > 4 && rows - r <= 6); r += 6)
        multiply_rows(vectors, in_words, 6, p, r);
    for (; r < rows; r += 4) multiply_rows(vectors, in_words, 4, p, r);
}

OUTLINE void multiply_panel(int vectors, const struct query_product *p, ptrdiff_t rows) {
    WITH_VECTORS(vectors, multiply_vectors, 0, p, rows);
}

// What a panel carries from tile to tile, followed in memory by its queries and its sums.
struct panel_state {
    float highest[QUERY_PANEL], total[QUERY_PANEL];
};

// Raises each of `highest` to its queries' highest score.
INLINE void find_highest(int vectors, vfloat *highest, const float *scores, ptrdiff_t keys) {
    for (ptrdiff_t key = 0; key < keys; key++) EACH_OF(v, vectors)
    highest[v] = at_least(highest[v], load_float(scores + key * QUERY_PANEL + v * LANES));
}

// What to subtract from a query's scores. It may have seen no key.
INLINE vfloat shift_for(vfloat highest) { return choose(highest == -INFINITY, splat(0), highest); }

// Turns scores into weights, and gives the factor by which the earlier sums shrink.
INLINE void weigh_scores(int vectors, struct panel_state *state, float *scores, ptrdiff_t keys,
                         float *keep) {
    vfloat highest[PANEL_VECTORS], totals[PANEL_VECTORS];
    EACH_OF(v, vectors) highest[v] = load_float(state->highest + v * LANES);
    find_highest(vectors, highest, scores, keys);
    EACH_OF(v, vectors) {
        const vfloat before = load_float(state->highest + v * LANES);
        store_float(state->highest + v * LANES, highest[v]);
        highest[v] = shift_for(highest[v]);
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

// Some queries of one head, and the scratch of the thread that has them.
struct query_block {
    const struct attention_job *job;
    const uintptr_t *pointers;
    ptrdiff_t item, head, first, end;
    ptrdiff_t k_pitch, v_pitch, panel_floats;
    float *k, *v, *scores, *staged, *panels;
};

INLINE ptrdiff_t query_blocks(const struct attention_job *job) {
    return job->batch * job->heads * ceil_div(job->queries, job->block_queries);
}

INLINE struct query_block query_block(const struct launch *launch, ptrdiff_t task, int thread) {
    const struct attention_job *job = launch->job;
    const ptrdiff_t blocks = ceil_div(job->queries, job->block_queries), rows = job->tile_keys + 4;
    struct query_block b = {job, launch->pointers, task / blocks / job->heads,
                            task / blocks % job->heads, task % blocks * job->block_queries};
    b.end = MIN(b.first + job->block_queries, job->queries);
    // The padding keeps rows of a power of two from sharing a few cache sets.
    b.k_pitch = round_up(job->head_size, 16) + KEY_PADDING;
    b.v_pitch = round_up(job->value_size, 16) + KEY_PADDING;
    b.panel_floats = (2 + job->head_size + job->value_size + 4) * QUERY_PANEL;
    b.k = (float *)round_up((uintptr_t)launch->workspace + thread * job->thread_bytes, 64);
    b.v = b.k + rows * b.k_pitch;
    b.scores = b.v + rows * b.v_pitch;
    b.staged = b.scores + rows * QUERY_PANEL;
    b.panels = b.staged + rows * QUERY_PANEL;
    return b;
}

INLINE ptrdiff_t group_of(const struct query_block *b) {
    return b->head / (b->job->heads / b->job->groups);
}

// Loads so many rows of k and v, from `key` on.
INLINE void load_keys(const struct query_block *b, ptrdiff_t key, ptrdiff_t keys) {
    const struct attention_job *job = b->job;
    const position at = {b->item, group_of(b), key};
    load_operand(b->k, b->k_pitch, head_block(&job->k, b->pointers, at, keys, job->head_size),
                 &job->k);
    load_operand(b->v, b->v_pitch, head_block(&job->v, b->pointers, at, keys, job->value_size),
                 &job->v);
}

struct panel {
    position at;  // of its first query
    ptrdiff_t queries;
    int vectors;
    struct panel_state *state;
    float *q, *sums;
};

INLINE struct panel panel_at(const struct query_block *b, ptrdiff_t query) {
    struct panel p = {{b->item, b->head, query}, MIN(QUERY_PANEL, b->end - query)};
    p.vectors = ceil_div(p.queries, LANES);
    p.state = (void *)(b->panels + (query - b->first) / QUERY_PANEL * b->panel_floats);
    p.q = (float *)(p.state + 1);
    p.sums = p.q + b->job->head_size * QUERY_PANEL;
    return p;
}

// Loads its queries, times the scale.
OUTLINE void open_panel(const struct query_block *b, struct panel p) {
    const struct attention_job *job = b->job;
    for (ptrdiff_t i = 0; p.queries % LANES && i < job->head_size; i++)
        store_float(p.q + i * QUERY_PANEL + (p.vectors - 1) * LANES, splat(0));
    const struct block q = head_block(&job->q, b->pointers, p.at, p.queries, job->head_size);
    load_operand(p.q, QUERY_PANEL, flipped(q), &job->q);
    const float scale = job->scale;
    for (float *row = p.q; row < p.sums; row += QUERY_PANEL)
        for (float *some = row; some < row + p.vectors * LANES; some += LANES)
            store_float(some, load_float(some) * scale);
    for (int i = 0; i < QUERY_PANEL; i++) p.state->highest[i] = -INFINITY, p.state->total[i] = 0;
}

// Applies the mask and causality to a panel's scores, for so many keys from `first`.
INLINE void hide_keys(int vectors, const struct query_block *b, const struct panel *p,
                      ptrdiff_t first, ptrdiff_t keys) {
    const struct attention_job *job = b->job;
    const position at = {b->item, b->head, p->at[2], first};
    float *const scores = b->scores, *const staged = b->staged;
    const vfloat hidden = splat(-INFINITY);
    if (job->mask.slot >= 0) {
        const int is_bool = job->mask.element == U8, is_shared = job->mask.strides[2] == 0;
        const struct block mask =
            head_block(&job->mask, b->pointers, at, is_shared ? 1 : p->queries, keys);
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

// Stores its sums, over their total weights.
OUTLINE void close_panel(const struct query_block *b, struct panel p) {
    const struct attention_job *job = b->job;
    const float *end = p.sums + job->value_size * QUERY_PANEL;
    for (int i = 0; i < p.vectors; i++) {
        const vfloat total = load_float(p.state->total + i * LANES),
                     factor = choose(total == 0, total, 1 / total);
        for (float *sum = p.sums + i * LANES; sum < end; sum += QUERY_PANEL)
            store_float(sum, load_float(sum) * factor);
    }
    const struct block out = head_block(&job->out, b->pointers, p.at, p.queries, job->value_size);
    store_reals(flipped(out), p.sums, QUERY_PANEL, &job->out, NEARLY);
}

// How many keys of the tile that starts at `key` any query before `end` sees.
INLINE ptrdiff_t keys_seen(const struct attention_job *job, ptrdiff_t key, ptrdiff_t end) {
    return MIN(job->tile_keys, (job->causal ? MIN(job->keys, end) : job->keys) - key);
}

OUTLINE void attend(const struct query_block *b) {
    const struct attention_job *job = b->job;
#define EACH_PANEL for (ptrdiff_t query = b->first; query < b->end; query += QUERY_PANEL)
    EACH_PANEL open_panel(b, panel_at(b, query));
    for (ptrdiff_t key = 0; keys_seen(job, key, b->end) > 0; key += job->tile_keys) {
        load_keys(b, key, keys_seen(job, key, b->end));
        EACH_PANEL {
            const struct panel p = panel_at(b, query);
            const ptrdiff_t keys = keys_seen(job, key, query + p.queries);
            if (keys <= 0) continue;
            float keep[QUERY_PANEL] ALIGNED;
            const struct query_product scores = {b->scores,  NULL, b->k,          p.q,
                                                 b->k_pitch, 1,    job->head_size},
                                       sums = {p.sums, key ? keep : NULL, b->v, b->scores,
                                               1,      b->v_pitch,        keys};
            multiply_panel(p.vectors, &scores, keys);
            WITH_VECTORS(p.vectors, hide_keys, b, &p, key, keys);
            WITH_VECTORS(p.vectors, weigh_scores, p.state, b->scores, keys, keep);
            multiply_panel(p.vectors, &sums, job->value_size);
        }
    }
    EACH_PANEL close_panel(b, panel_at(b, query));
#undef EACH_PANEL
}

static void attention_task(const void *launch, ptrdiff_t task, int thread) {
    const struct query_block block = query_block(launch, task, thread);
    attend(&block);
}

OUTLINE void run_attention(const void *attention, const uintptr_t *pointers, char *workspace) {
    const struct attention_job *job = attention;
    parallel_for(job->threads, query_blocks(job), attention_task,
                 &(struct launch){job, pointers, workspace});
}
