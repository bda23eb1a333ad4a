// Attention for an 8-bit output, with both products in int16 wherever that is provably enough.
//
// Task    As in operators/attention.h, whose panels and tiles these are. A thread first packs all
//         of the head's k and v, unless its last task did. Then each panel meets every tile.
// Scales  One for each query, for each tile of k, and for each tile of v. A query's weights are
//         relative to its highest score in the tile. All are as fine as sums in int32 allow.
// Error   Rounding q and k moves a score by at most |q| |k's error| + |q's error| |k|. If no score
//         moves by more than d, a result moves by at most d times half the range of its column of
//         v. Rounding v adds half a step, and rounding the weights at most one more.
// Keeps   A panel for which those could add up to a level of the output runs in float32. So does
//         one that meets a NaN or an infinity. Neither choice depends on the block or the thread.
#pragma once

#define add_word_products(sum, a, b) \
    accumulate(WORDS, sum, broadcast_k_lane((const char *)(a)), (vint)(b))
#include "operators/attention.h"

// The square of LONGEST_NORM, and FULL_WEIGHT times LARGEST_COLUMN_SUM, fit int32 with room for
// what rounding adds to a head of 1024 features or to a tile of 72 keys.
enum {
    LONGEST_NORM = 46300,
    LARGEST_WORD = 32760,
    FULL_WEIGHT = 32760,
    LARGEST_COLUMN_SUM = 65400
};
// Smaller steps could come from squares that underflowed.
#define LEAST_STEP 0x1p-60f

// Followed in memory by a row of pairs of features for each key, and then by a row of features for
// each pair of keys.
struct ALIGNED packed_tile {
    float k_step, v_step;
};

// Followed in memory by the lowest and highest of each column of v, and then by the tiles.
struct ALIGNED packed_head {
    float k_step;           // the largest of any tile, like the next two
    float k_error, v_step;  // The error is a norm.
    float half_range;       // of v's widest column
};

static_assert(sizeof(struct packed_tile) == 64 && sizeof(struct packed_head) == 64, "attention.py");

struct packing {
    struct packed_head *head;
    float *lowest, *highest;
    char *tiles;
    ptrdiff_t k_pitch, v_pitch, tile_bytes;  // Pitches count pairs.
};

// The last bytes of the thread's scratch, as attention.py counts them.
INLINE struct packing packing_for(const struct query_block *b) {
    const struct attention_job *job = b->job;
    struct packing p = {.k_pitch = round_up(job->head_size, 32) / 2,
                        .v_pitch = round_up(job->value_size, 16)};
    p.head = (void *)((char *)b->k + job->packed_offset);
    p.lowest = (float *)(p.head + 1);
    p.highest = p.lowest + p.v_pitch;
    p.tiles = (char *)(p.highest + p.v_pitch);
    p.tile_bytes = sizeof(struct packed_tile) + job->tile_keys * (4 * p.k_pitch + 2 * p.v_pitch);
    return p;
}

INLINE float *k_words(const struct packed_tile *tile) { return (float *)(tile + 1); }
INLINE float *v_words(const struct packed_tile *tile, const struct packing *p,
                      ptrdiff_t tile_keys) {
    return k_words(tile) + tile_keys * p->k_pitch;
}

INLINE vint paired(vint low, vint high) { return (vint)((vuint)high << 16) | (low & 0xFFFF); }

// A NaN wins, so that it reaches the bound.
INLINE float larger(float a, float b) { return a > b || a != a ? a : b; }

INLINE vfloat root(vfloat v) { return eltwise(OP_SQRT, v, 0, 0); }
INLINE float total_of(vfloat v) { return across_lanes(FOLD_SUM, v); }

// The step at which rows fit, given their largest sum of squares and their largest square.
INLINE vfloat step_for(vfloat squares, vfloat square) {
    const vfloat step = at_least(squares * (1.f / LONGEST_NORM / LONGEST_NORM),
                                 square * (1.f / LARGEST_WORD / LARGEST_WORD));
    return root(at_least(step, splat(LEAST_STEP * LEAST_STEP)));
}

// Rounds x, and adds the square of what that changes to `errors`.
INLINE vint rounded(vfloat x, vfloat *errors) {
    const vint words = nearest_int(x);
    const vfloat error = x - to_float(words);
    *errors = multiply_add(error, error, *errors);
    return words;
}

// The rows of b->k must have zeros up to a whole vector.
INLINE void pack_keys(const struct query_block *b, const struct packing *p,
                      struct packed_tile *tile, ptrdiff_t keys) {
    const ptrdiff_t size = b->job->head_size, pitch = b->k_pitch;
    vfloat longest = {0}, largest = {0}, worst = {0}, all = {0};
    for (const float *row = b->k; row < b->k + keys * pitch; row += pitch) {
        vfloat squares = {0};
        for (ptrdiff_t i = 0; i < size; i += LANES) {
            const vfloat square = squared(load_float(row + i));
            squares += square, largest = at_least(largest, square);
        }
        longest = at_least(longest, splat(total_of(squares)));
    }
    const float step = step_for(longest, splat(across_lanes(FOLD_MAX, largest)))[0];
    for (ptrdiff_t key = 0; key < keys; key++) {
        const float *row = b->k + key * pitch;
        int16_t *words = (int16_t *)(k_words(tile) + key * p->k_pitch);
        vfloat errors = {0};
        for (ptrdiff_t i = 0; i < size; i += LANES)
            store_16(words + i, rounded(load_float(row + i) * (1 / step), &errors));
        worst = at_least(worst, splat(total_of(errors)));
        all += errors;
    }
    tile->k_step = step;
    p->head->k_step = larger(p->head->k_step, step);
    p->head->k_error =
        larger(p->head->k_error, isnan(total_of(all)) ? NAN : sqrtf(worst[0]) * step);
}

// Likewise those of b->v, which must also have a row of zeros after an odd number of keys.
INLINE void pack_values(const struct query_block *b, const struct packing *p,
                        struct packed_tile *tile, ptrdiff_t keys) {
    const ptrdiff_t size = b->job->value_size, pitch = b->v_pitch;
    vfloat steps = splat(LEAST_STEP);
    for (ptrdiff_t i = 0; i < size; i += LANES) {
        vfloat lowest = load_float(b->v + i), highest = lowest, sizes = {0};
        for (ptrdiff_t key = 0; key < keys; key++) {
            const vfloat v = load_float(b->v + key * pitch + i);
            lowest = at_most(lowest, v), highest = at_least(highest, v), sizes += magnitude(v);
        }
        steps = maximum(steps, at_least(sizes * (1.f / LARGEST_COLUMN_SUM),
                                        at_least(highest, -lowest) * (1.f / LARGEST_WORD)));
        store_float(p->lowest + i, at_most(load_float(p->lowest + i), lowest));
        store_float(p->highest + i, at_least(load_float(p->highest + i), highest));
    }
    const float step = across_lanes(FOLD_MAX, steps);
    float *words = v_words(tile, p, b->job->tile_keys);
    for (const float *row = b->v; row < b->v + keys * pitch; row += 2 * pitch, words += p->v_pitch)
        for (ptrdiff_t i = 0; i < size; i += LANES)
            store_int(words + i, paired(nearest_int(load_float(row + i) * (1 / step)),
                                        nearest_int(load_float(row + pitch + i) * (1 / step))));
    tile->v_step = step;
    p->head->v_step = larger(p->head->v_step, step);
}

// Clears the lanes of each row's last vector that lie beyond `size`.
INLINE void clear_ends(float *rows, ptrdiff_t pitch, ptrdiff_t count, ptrdiff_t size) {
    const vint is_inside = lane_numbers() < (int)(size % LANES);
    for (float *last = rows + size / LANES * LANES; size % LANES && count--; last += pitch)
        store_int(last, load_int(last) & is_inside);
}

OUTLINE void pack_head(const struct query_block *b, const struct packing *p) {
    const struct attention_job *job = b->job;
    *p->head = (struct packed_head){0};
    for (ptrdiff_t i = 0; i < p->v_pitch; i++) p->lowest[i] = INFINITY, p->highest[i] = -INFINITY;
    char *tile = p->tiles;
    for (ptrdiff_t key = 0; key < job->keys; key += job->tile_keys, tile += p->tile_bytes) {
        const ptrdiff_t keys = MIN(job->tile_keys, job->keys - key);
        load_keys(b, key, keys);
        clear_ends(b->k, b->k_pitch, keys, job->head_size);
        clear_ends(b->v, b->v_pitch, keys, job->value_size);
        if (keys % 2) memset(b->v + keys * b->v_pitch, 0, 4 * b->v_pitch);
        pack_keys(b, p, (struct packed_tile *)tile, keys);
        pack_values(b, p, (struct packed_tile *)tile, keys);
    }
    for (ptrdiff_t i = 0; i < job->value_size; i++)
        p->head->half_range = MAX(p->head->half_range, (p->highest[i] - p->lowest[i]) / 2);
}

// Turns a panel's queries into pairs of features, in place. Returns whether the bound holds.
OUTLINE int pack_queries(const struct attention_job *job, const struct packed_head *head,
                         const struct panel *p, float *steps) {
    // The rest of the level is for float32's own errors, and the least move for weight_for's.
    const float allowed = 0.95f * job->out.scale - 1.5f * head->v_step, least_move = 1e-4f;
    const ptrdiff_t size = job->head_size;
    for (int v = 0; v < p->vectors; v++) {
        float *q = p->q + v * LANES;
        vfloat squares = {0}, largest = {0}, errors = {0};
        for (ptrdiff_t i = 0; i < size; i++) {
            const vfloat square = squared(load_float(q + i * QUERY_PANEL));
            squares += square, largest = at_least(largest, square);
        }
        const vfloat step = step_for(squares, largest), factor = 1 / step;
        for (ptrdiff_t i = 0; i < size; i += 2) {
            const vfloat low = load_float(q + i * QUERY_PANEL),
                         high = i + 1 < size ? load_float(q + (i + 1) * QUERY_PANEL) : splat(0);
            const vint words = rounded(low * factor, &errors);
            store_int(q + i / 2 * QUERY_PANEL, paired(words, rounded(high * factor, &errors)));
        }
        store_float(steps + v * LANES, step);
        const vfloat move =
            (float)LONGEST_NORM * step * (head->k_error + root(errors) * head->k_step);
        if (any_lane(~((move + least_move) * head->half_range <= allowed))) return 0;
    }
    return 1;
}

// FULL_WEIGHT times e^x for x <= 0, good to 8e-5. It has half the instructions of `decay`.
INLINE vfloat weight_for(vfloat x) {
    const float magic = 0x1.8p23f + 127, full = FULL_WEIGHT;
    x = at_least(x, splat(-40));
    const vfloat whole = multiply_add(x, splat(LOG2_E), splat(magic));
    const vfloat fraction =
        FAST_POLYNOMIAL(multiply_add(x, splat(LOG2_E), magic - whole), full * 0.05517167f,
                        full * 0.24261112f, full * 0.69326098f, full * 0.99992807f);
    return fraction * (vfloat)((vuint)whole << 23);
}

// As weigh_scores, but leaves weights in pairs of keys, and gives the `scales` of their sums.
INLINE void weigh_in_words(int vectors, struct panel_state *state, float *scores, ptrdiff_t keys,
                           float v_step, float *keep, float *scales) {
    vfloat own[PANEL_VECTORS], shifts[PANEL_VECTORS], totals[PANEL_VECTORS];
    EACH_OF(v, vectors) own[v] = splat(-INFINITY);
    find_highest(vectors, own, scores, keys);
    EACH_OF(v, vectors) {
        shifts[v] = shift_for(own[v]), totals[v] = splat(0);
        store_float(scores + keys * QUERY_PANEL + v * LANES, splat(-INFINITY));
    }
    for (ptrdiff_t key = 0; key < keys; key += 2) EACH_OF(v, vectors) {
            const float *pair = scores + key * QUERY_PANEL + v * LANES;
            const vfloat low = weight_for(load_float(pair) - shifts[v]),
                         high = weight_for(load_float(pair + QUERY_PANEL) - shifts[v]);
            totals[v] += low + high;
            store_int(scores + key / 2 * QUERY_PANEL + v * LANES,
                      paired(nearest_int(low), nearest_int(high)));
        }
    EACH_OF(v, vectors) {
        float *highest = state->highest + v * LANES, *total = state->total + v * LANES;
        const vfloat before = load_float(highest), after = at_least(before, own[v]);
        const vfloat kept = decay(before - shift_for(after)),
                     gain = decay(own[v] - shift_for(after));
        store_float(highest, after);
        store_float(total, multiply_add(load_float(total), kept, totals[v] * gain));
        store_float(keep + v * LANES, kept);
        store_float(scales + v * LANES, gain * v_step);
    }
}

OUTLINE void multiply_word_panel(int vectors, const struct query_product *p, ptrdiff_t rows) {
    WITH_VECTORS(vectors, multiply_vectors, 1, p, rows);
}

// The block has one panel. Returns 0, having stored nothing, if the bound does not hold for it.
OUTLINE int attend_in_words(const struct query_block *b, const struct packing *packing) {
    const struct attention_job *job = b->job;
    const struct panel p = panel_at(b, b->first);
    float q_steps[QUERY_PANEL] ALIGNED, keep[QUERY_PANEL] ALIGNED, scales[QUERY_PANEL] ALIGNED;
    open_panel(b, p);
    if (!pack_queries(job, packing->head, &p, q_steps)) return 0;
    for (ptrdiff_t key = 0, keys; (keys = keys_seen(job, key, b->end)) > 0; key += job->tile_keys) {
        const struct packed_tile *tile =
            (void *)(packing->tiles + key / job->tile_keys * packing->tile_bytes);
        const float *k = k_words(tile), *v = v_words(tile, packing, job->tile_keys);
        const struct query_product
            scores = {b->scores, NULL, k, p.q, packing->k_pitch, 1, ceil_div(job->head_size, 2),
                      scales},
            sums = {p.sums,           key ? keep : NULL, v,     b->scores, 1,
                    packing->v_pitch, ceil_div(keys, 2), scales};
        for (int i = 0; i < p.vectors * LANES; i += LANES)
            store_float(scales + i, load_float(q_steps + i) * tile->k_step);
        multiply_word_panel(p.vectors, &scores, keys);
        WITH_VECTORS(p.vectors, hide_keys, b, &p, key, keys);
        WITH_VECTORS(p.vectors, weigh_in_words, p.state, b->scores, keys, tile->v_step, keep,
                     scales);
        multiply_word_panel(p.vectors, &sums, job->value_size);
    }
    close_panel(b, p);
    return 1;
}

struct word_launch {
    struct launch launch;
    ptrdiff_t *packed;  // for each thread, the item and group whose keys it holds
};

static void word_attention_task(const void *context, ptrdiff_t task, int thread) {
    const struct word_launch *launch = context;
    const struct query_block block = query_block(&launch->launch, task, thread);
    const struct packing packing = packing_for(&block);
    const ptrdiff_t source = block.item * block.job->groups + group_of(&block);
    if (launch->packed[thread] != source) pack_head(&block, &packing);
    launch->packed[thread] = source;

    // Neighbours that need floats run together, and so share their loads of k and v.
    struct query_block one = block, left = block;
    for (; one.first < block.end; one.first = one.end) {
        one.end = MIN(one.first + QUERY_PANEL, block.end);
        if (!attend_in_words(&one, &packing)) continue;
        if ((left.end = one.first) > left.first) attend(&left);
        left.first = one.end;
    }
    if ((left.end = block.end) > left.first) attend(&left);
}

static void run_word_attention(const void *attention, const uintptr_t *pointers, char *workspace) {
    const struct attention_job *job = attention;
    // The job may have been cut from a longer one, and must give the same bits as a new one.
    if (MIN(job->queries, job->keys) < LEAST_WORD_LENGTH)
        return run_attention(job, pointers, workspace);
    ptrdiff_t packed[job->threads];
    for (int i = 0; i < job->threads; i++) packed[i] = -1;
    parallel_for(job->threads, query_blocks(job), word_attention_task,
                 &(struct word_launch){{job, pointers, workspace}, packed});
}
