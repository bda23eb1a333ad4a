// Float data times weights of 4 or 8 bits, with a scale and a zero point for each group of inputs.
//
// Task    A block of rows and of panels. It stages some inputs of its rows as float32, and takes
//         each panel through them. Up to FEW_ROWS rows decode the weights in registers. More rows
//         share a tile of dequantised weights in the L1 cache.
// Layout  A word holds consecutive inputs of one channel, as in the caller's (OC, C) array, but
//         unsigned. Packed weights are [panel][word][channel], and the scales and zero points are
//         [panel][group][channel]. Weights that come with the call are packed a tile at a time.
// Needs   Groups of whole words.
// Keeps   The zero point is taken off each weight exactly, so nothing cancels in the sums. Each
//         block of a sum starts afresh. Neither the task nor the thread changes a bit.
#pragma once

#include "epilogue.h"
#include "operators/tiles.h"

// A tile's sums fill the registers, and so do those of the rows that share each decoded weight.
#if LANES == 16 || defined(__aarch64__)
enum { GROUPED_VECTORS = 4, DECODING_ROWS = 8, FEW_ROWS = 16 };
#else
enum { GROUPED_VECTORS = 2, DECODING_ROWS = 4, FEW_ROWS = 4 };
#endif
enum { GROUPED_PANEL = GROUPED_VECTORS * LANES, GROUPED_TILE_ROWS = 6 };

// The inputs that a task stages at a time. With a constant pitch, one register addresses all rows.
// The padding keeps them from sharing cache sets.
enum { FEW_ROWS_DEPTH = 512, TILE_DEPTH = LANES == 16 ? 128 : 256, X_PADDING = 16 };

// An includer defines PIN_VECTOR, which hides a value from the compiler. It may also bring versions
// of these that keep the sums in their registers, or that load the four inputs around x[at] at
// once. `at` is a constant after unrolling.
#ifndef LOAD_FACTOR
#define LOAD_FACTOR(x, at) (x)[at]
#endif
#ifndef ADD_PRODUCT
#define ADD_PRODUCT(sum, factor, at, v) sum = multiply_add(splat(factor), v, sum)
#endif

// Without the condition, Clang turns such loops into memset and memcpy, and keeps sums in memory.
#define UP_TO(i, count, most) EACH_OF(i, most) if (i < (count))
#define EACH_ROW UP_TO(r, rows, 8)
#define EACH_VECTOR UP_TO(v, vectors, GROUPED_VECTORS)
#define EACH_LEVEL UP_TO(i, 16 / bits, 4)  // of a half word

// One panel, over `depth` inputs that start in its group number `group`.
struct grouped_panel {
    const struct grouped_job *job;
    const uint32_t *words;
    const float *scales;
    const uint8_t *zero_points;
    ptrdiff_t words_ahead, groups_ahead;  // to the task's next tile, which is fetched meanwhile
    ptrdiff_t depth, first_run;           // The first group ends after `first_run` of the inputs.
    const float *x;
    float *sums;
    int resume;  // Add what `sums` holds.
};

// A level at bit `at` of a float's mantissa counts in ones if the float is 2^(23 - at) or more.
INLINE uint32_t exponent_for(int at) { return (127u + 23 - at) << 23; }

// The zero points, under the exponents that the levels get. Subtracting them is exact.
typedef vfloat group_offsets[GROUPED_VECTORS][4];

INLINE void load_offsets(int bits, int vectors, group_offsets offsets, const uint8_t *zero_points) {
    EACH_VECTOR {
        const vfloat zero = to_float(load_u8(zero_points + v * LANES));
        EACH_LEVEL offsets[v][i] = zero + (float)(1 << (23 - i * bits));
    }
}

// Half of each word, under an exponent of all ones. One AND then picks a level and its exponent.
INLINE vuint half_words(const uint32_t *words, int half) {
    vuint halves = (vuint)load_int(words) >> 16 * half | 0x7F800000;
    PIN_VECTOR(halves);  // or the compiler would set each level's exponent by itself
    return halves;
}

// Those ANDs' masks, for each level of a half word. Hiding them keeps them out of the loops.
INLINE void load_masks(int bits, vuint masks[4]) {
    EACH_LEVEL {
        vuint mask = (vuint)splat_int(((1 << bits) - 1) << i * bits | exponent_for(i * bits));
        PIN_VECTOR(mask);
        masks[i] = mask;
    }
}

INLINE void fetch_vectors(const void *from, int vectors) {
    UP_TO(line, (vectors * LANES + 15) / 16, 4) __builtin_prefetch((char *)from + 64 * line, 0, 2);
}

INLINE void fetch_tables(const struct grouped_panel *p, const float *scales,
                         const uint8_t *zero_points, int vectors) {
    const ptrdiff_t ahead = p->groups_ahead * GROUPED_PANEL;
    fetch_vectors(scales + ahead, vectors);
    __builtin_prefetch(zero_points + ahead * p->job->zero_points_vary, 0, 2);
}

// Walks a panel's groups. Within one, `k` counts inputs up to `end`.
#define EACH_GROUP(p)                                                            \
    const float *scales = p->scales;                                             \
    const uint8_t *zero_points = p->zero_points;                                 \
    for (ptrdiff_t k = 0, end = MIN(p->first_run, p->depth); k < p->depth;       \
         end = MIN(end + p->job->group_size, p->depth), scales += GROUPED_PANEL, \
                   zero_points += p->job->zero_points_vary * GROUPED_PANEL)

// Adds to the sums of some rows and vectors of the panel. The scale multiplies each group's sum.
INLINE void multiply_levels(int bits, int rows, int vectors, const struct grouped_panel *p,
                            ptrdiff_t row, ptrdiff_t channel) {
    // With few sums, each multiply-add would wait for the last, so they take turns.
    const int per_half = 16 / bits, chains = rows == 1 ? 2 : 1;
    const ptrdiff_t x_pitch = FEW_ROWS_DEPTH + X_PADDING, ahead = p->words_ahead;
    const uint32_t *words = p->words + channel;
    const float *x = p->x + row * x_pitch;
    float *totals = p->sums + row * GROUPED_PANEL + channel;
    vuint masks[4];
    load_masks(bits, masks);
    EACH_GROUP(p) {
        group_offsets offsets;
        load_offsets(bits, vectors, offsets, zero_points + channel);
        fetch_tables(p, scales + channel, zero_points, vectors);
        vfloat sums[8][GROUPED_VECTORS];
        UP_TO(r, rows * chains, 8) EACH_VECTOR sums[r][v] = splat(0);
        do {
            fetch_vectors(words + ahead, vectors);
            EACH_OF(half, 2) {
                vuint halves[GROUPED_VECTORS];
                EACH_VECTOR halves[v] = half_words(words + v * LANES, half);
                EACH_LEVEL {
                    vfloat w[GROUPED_VECTORS];
                    EACH_VECTOR w[v] = (vfloat)(halves[v] & masks[i]) - offsets[v][i];
                    EACH_ROW {
                        const ptrdiff_t at = r * x_pitch + half * per_half + i;
                        const __auto_type factor = LOAD_FACTOR(x, at);
                        EACH_VECTOR ADD_PRODUCT(sums[r + i % chains * rows][v], factor, at, w[v]);
                    }
                }
            }
            words += GROUPED_PANEL, x += 2 * per_half;
#ifdef __aarch64__
            OPAQUE(k);  // or GCC would work out both pointers again after each group
#endif
        } while ((k += 2 * per_half) < end);
        EACH_VECTOR {
            const vfloat scale = load_float(scales + channel + v * LANES);
            EACH_ROW {
                if (chains == 2) sums[r][v] += sums[r + rows][v];
                float *total = totals + r * GROUPED_PANEL + v * LANES;
                store_float(total, multiply_add(sums[r][v], scale, load_float(total)));
            }
        }
    }
}

// How many of a panel's vectors are decoded at a time.
INLINE int vectors_for(int bits, int rows) {
#ifdef __aarch64__
    // The most that do not spill. NEON takes no operand from memory, so the offsets, the masks and
    // each row's inputs all need registers beside the sums.
    if (bits == 4) return rows <= 4 ? 2 : 1;
    return rows <= 2 ? 4 : rows <= 7 ? 2 : 1;
#else
    return rows <= 4 ? GROUPED_VECTORS : 2;
#endif
}

INLINE void decode_for_rows(int rows, const struct grouped_panel *p, ptrdiff_t row) {
    const int vectors = p->job->bits == 4 ? vectors_for(4, rows) : vectors_for(8, rows);
    for (ptrdiff_t channel = 0; channel < GROUPED_PANEL; channel += vectors * LANES) {
        if (p->job->bits == 4) multiply_levels(4, rows, vectors_for(4, rows), p, row, channel);
        else multiply_levels(8, rows, vectors_for(8, rows), p, row, channel);
    }
}

OUTLINE void multiply_few_rows(const struct grouped_panel *p, ptrdiff_t rows) {
    if (!p->resume) memset(p->sums, 0, rows * GROUPED_PANEL * sizeof(float));
    for (ptrdiff_t first = 0, left = ceil_div(rows, DECODING_ROWS); left; left--) {
        const int count = ceil_div(rows - first, left);
#define CASE(n) \
    if (n <= DECODING_ROWS && count == n) decode_for_rows(n, p, first)
        CASE(1);
        CASE(2);
        CASE(3);
        CASE(4);
        CASE(5);
        CASE(6);
        CASE(7);
        CASE(8);
#undef CASE
        first += count;
    }
}

// `tile` gets a row of GROUPED_PANEL weights for each input.
INLINE void dequantise_levels(int bits, const struct grouped_panel *p, float *tile) {
    const int per_half = 16 / bits, vectors = GROUPED_VECTORS;
    const ptrdiff_t ahead = p->words_ahead;
    const uint32_t *words = p->words;
    vuint masks[4];
    load_masks(bits, masks);
    EACH_GROUP(p) {
        group_offsets offsets;
        load_offsets(bits, vectors, offsets, zero_points);
        fetch_tables(p, scales, zero_points, vectors);
        vfloat scale[GROUPED_VECTORS];
        EACH_VECTOR scale[v] = load_float(scales + v * LANES);
        for (; k < end; k += 2 * per_half, words += GROUPED_PANEL) {
            fetch_vectors(words + ahead, vectors);
            EACH_OF(half, 2) EACH_VECTOR {
                const vuint halves = half_words(words + v * LANES, half);
                EACH_LEVEL {
                    float *to = tile + (k + half * per_half + i) * GROUPED_PANEL + v * LANES;
                    store_float(to, ((vfloat)(halves & masks[i]) - offsets[v][i]) * scale[v]);
                }
            }
        }
    }
}

INLINE void multiply_tile_rows(int rows, const struct grouped_panel *p, const float *tile,
                               ptrdiff_t first) {
    const int vectors = GROUPED_VECTORS, x_pitch = TILE_DEPTH + X_PADDING;
    const float *x = p->x + first * x_pitch, *end = x + p->depth;
    float *to = p->sums + first * GROUPED_PANEL;
    vfloat sums[8][GROUPED_VECTORS];
    EACH_ROW EACH_VECTOR sums[r][v] = splat(0);
    _Pragma("GCC unroll 2") do {
        vfloat w[GROUPED_VECTORS];
        EACH_VECTOR w[v] = load_float(tile + v * LANES);
        EACH_ROW {
            const vfloat factor = splat(x[r * x_pitch]);
            EACH_VECTOR sums[r][v] = multiply_add(factor, w[v], sums[r][v]);
        }
        tile += GROUPED_PANEL;
    }
    while (++x != end);
    if (p->resume) EACH_ROW
    EACH_VECTOR sums[r][v] += load_float(to + r * GROUPED_PANEL + v * LANES);
    EACH_ROW EACH_VECTOR store_float(to + r * GROUPED_PANEL + v * LANES, sums[r][v]);
}

// Rows are shared evenly among the tiles, since one with few rows waits on its own sums.
OUTLINE void multiply_many_rows(const struct grouped_panel *p, ptrdiff_t rows, float *tile) {
    if (p->job->bits == 4) dequantise_levels(4, p, tile);
    else dequantise_levels(8, p, tile);
    for (ptrdiff_t first = 0, left = ceil_div(rows, GROUPED_TILE_ROWS); left; left--) {
        const int count = ceil_div(rows - first, left);
        EACH_OF(n, GROUPED_TILE_ROWS) if (count == n + 1) multiply_tile_rows(n + 1, p, tile, first);
        first += count;
    }
}

INLINE ptrdiff_t words_in(const struct grouped_job *job, ptrdiff_t inputs) {
    return ceil_div(inputs * job->bits, 32);
}

// In the packed weights, before a panel's input `k`.
INLINE ptrdiff_t words_before(const struct grouped_job *job, ptrdiff_t panel, ptrdiff_t k) {
    return (panel * words_in(job, job->inputs) + words_in(job, k)) * GROUPED_PANEL;
}

// Packs `depth` of a panel's inputs, from input `k` on.
OUTLINE void pack_words(const struct grouped_job *job, const char *w, ptrdiff_t panel, ptrdiff_t k,
                        ptrdiff_t depth, uint32_t *to) {
    const ptrdiff_t stride = ceil_div(job->inputs * job->bits, 8);
    const ptrdiff_t bytes = ceil_div(depth * job->bits, 8), whole = bytes / 4;
    const ptrdiff_t channels = MIN(GROUPED_PANEL, job->epilogue.channels - panel * GROUPED_PANEL);
    const ptrdiff_t count = words_in(job, depth) * GROUPED_PANEL;
    w += panel * GROUPED_PANEL * stride + k * job->bits / 8;
    if (channels < GROUPED_PANEL || bytes % 4) memset(to, 0, 4 * count);
    // The hardware cannot follow so many rows, so each fetches what the next tile will read.
    for (ptrdiff_t c = 0; c < channels; c += 8) {
        const ptrdiff_t some = MIN(8, channels - c);
        for (ptrdiff_t i = c; i < c + some; i++)
            for (ptrdiff_t at = bytes; at < 2 * bytes; at += 64)
                __builtin_prefetch(w + i * stride + at, 0, 2);
        transpose(to + c, 4 * GROUPED_PANEL, w + c * stride, stride, some, whole);
    }
    for (ptrdiff_t c = 0; bytes % 4 && c < channels; c++)
        memcpy(to + whole * GROUPED_PANEL + c, w + c * stride + 4 * whole, bytes % 4);
    for (ptrdiff_t i = 0; job->signs && i < count; i += LANES)
        store_int(to + i, load_int(to + i) ^ (int32_t)job->signs);
}

static void grouped_task(const void *context, ptrdiff_t task, int thread) {
    const struct launch *launch = context;
    const struct grouped_job *job = launch->job;
    const ptrdiff_t channels = job->epilogue.channels, panels = ceil_div(channels, GROUPED_PANEL);
    const ptrdiff_t across = ceil_div(panels, job->block_panels);
    const ptrdiff_t row = task / across * job->block_rows,
                    rows = MIN(job->block_rows, job->rows - row);
    const ptrdiff_t first = task % across * job->block_panels,
                    count = MIN(job->block_panels, panels - first);
    const ptrdiff_t groups = ceil_div(job->inputs, job->group_size);

    char stack[GROUPED_STACK_BYTES] ALIGNED;
    char *scratch =
        job->thread_bytes <= GROUPED_STACK_BYTES
            ? stack
            : (char *)round_up((uintptr_t)launch->workspace, 64) + thread * job->thread_bytes;
    const int has_few_rows = job->rows <= FEW_ROWS;
    const ptrdiff_t most_depth = has_few_rows ? FEW_ROWS_DEPTH : TILE_DEPTH;
    const ptrdiff_t x_pitch = most_depth + X_PADDING;
    float *sums = (float *)scratch, *x = sums + job->block_rows * job->block_panels * GROUPED_PANEL;
    float *tile = x + job->block_rows * x_pitch;
    uint32_t *words = (uint32_t *)tile + (has_few_rows ? 0 : most_depth * GROUPED_PANEL);

    for (ptrdiff_t k = 0; k < job->inputs; k += most_depth) {
        const ptrdiff_t depth = MIN(most_depth, job->inputs - k), group = k / job->group_size;
        load_block(
            x, x_pitch,
            (struct block){address_at(&job->x, launch->pointers, (position){row, k}, 2),
                           job->x.element, rows, depth, job->x.strides[0], job->x.strides[1]});
        for (ptrdiff_t r = 0; depth % 8 && r < rows; r++)  // the rest of the last word
            memset(x + r * x_pitch + depth, 0, 8 * sizeof *x);
        for (ptrdiff_t i = 0; i < count; i++) {
            const ptrdiff_t next_panel = first + (i + 1) % count,
                            next_k = i + 1 < count ? k : k + depth;
            const ptrdiff_t table = ((first + i) * groups + group) * GROUPED_PANEL;
            struct grouped_panel p = {
                .job = job,
                .words = words,
                .scales = job->scales + table,
                .zero_points = job->zero_points + table * job->zero_points_vary,
                .groups_ahead =
                    (next_panel - first - i) * groups + next_k / job->group_size - group,
                .depth = depth,
                .first_run = (group + 1) * job->group_size - k,
                .x = x,
                .sums = sums + i * job->block_rows * GROUPED_PANEL,
                .resume = k > 0};
            if (job->packed) {
                p.words = job->packed + words_before(job, first + i, k);
                p.words_ahead = job->packed + words_before(job, next_panel, next_k) - p.words;
            } else {
                pack_words(job, (char *)launch->pointers[job->w_slot], first + i, k, depth, words);
            }
            if (has_few_rows) multiply_few_rows(&p, rows);
            else multiply_many_rows(&p, rows, tile);
            if (k + depth < job->inputs) continue;
            const ptrdiff_t channel = (first + i) * GROUPED_PANEL;
            apply_epilogue(
                &job->epilogue, launch->pointers, p.sums, GROUPED_PANEL,
                (struct patch){row, 1, rows, channel, MIN(GROUPED_PANEL, channels - channel)});
        }
    }
}

static void run_grouped(const void *grouped, const uintptr_t *pointers, char *workspace) {
    const struct grouped_job *job = grouped;
    const ptrdiff_t tasks = ceil_div(job->rows, job->block_rows) *
                            ceil_div(job->epilogue.channels, job->block_panels * GROUPED_PANEL);
    parallel_for(job->threads, tasks, grouped_task, &(struct launch){job, pointers, workspace});
}

// Packs all the weights into the workspace.
static void pack_grouped(const void *grouped, const uintptr_t *pointers, char *workspace) {
    const struct grouped_job *job = grouped;
    for (ptrdiff_t panel = 0; panel * GROUPED_PANEL < job->epilogue.channels; panel++)
        for (ptrdiff_t k = 0; k < job->inputs; k += FEW_ROWS_DEPTH) {
            const ptrdiff_t depth = MIN(FEW_ROWS_DEPTH, job->inputs - k);
            uint32_t *to = (uint32_t *)workspace + words_before(job, panel, k);
            pack_words(job, (char *)pointers[job->w_slot], panel, k, depth, to);
        }
}

#define GROUPED_KERNEL \
    {run_grouped, pack_grouped, GROUPED_PANEL, FEW_ROWS, FEW_ROWS_DEPTH, TILE_DEPTH, X_PADDING}

#undef EACH_GROUP
#undef EACH_LEVEL
#undef EACH_VECTOR
#undef EACH_ROW
#undef UP_TO
