// The heart of every GEMM here: some rows of K lanes times a panel or two, a tile at a time.
//
// Rows    are named by a table of pointers. Padding is a pointer to a row of it.
// Output  A tile's sums are stored as they are, or go through a simple epilogue in registers.
// Keeps   Each block of a float sum starts afresh and is added last, which limits rounding error.
//         Integer sums wrap, so only the final value has to fit.
#pragma once

#include "k_lanes.h"
#include "gemm/tile.h"

// Where a tile's sums go: to `sums`, to the output as they are, or through the epilogue.
enum destination { TO_SUMS, TO_PLAIN, TO_FLOATS, TO_LEVELS };

enum extra { SIGNED_Z = 1, OTHER_Z = 2, HIGHEST = 4 };

// A simple epilogue in which z, if any, is stored as the output is.
struct output_op {
    vint bias[TILE_PANELS][2];      // where the sums start
    vfloat offset[TILE_PANELS][2];  // a float bias of integer sums, in levels
    vfloat scale[TILE_PANELS][2], lowest, highest, z_scale;
    vint z_zero_point;
    struct quantisation levels;
    int extras;
    const ptrdiff_t *offsets;  // of each row, in both z and out
    const char *z;
    char *out;
    ptrdiff_t ahead;  // from those to the next panel's outputs, for fetch_floats
    int is_fetched;   // The last task fetched these outputs.
};

struct panel_product {
    const char *const *table;  // [segments][rows]
    ptrdiff_t rows, segments, k_lanes;
    ptrdiff_t offset;   // bytes to a row's first K lane
    const char *panel;  // For BYTES, a first row holds each channel's sum of weights.
    int panels, x_zero;
    int is_half;                    // Only the first half of its one panel has channels.
    ptrdiff_t panel_gap, sums_gap;  // to the second panel and its sums, in their own units
    const char *upcoming;           // to fetch meanwhile:
    ptrdiff_t upcoming_share;       // so many bytes for each panel and each K lane of the sum

    int32_t *sums;
    ptrdiff_t pitch;
    int resume;                         // Add what `sums` holds.
    const struct output_op *output_op;  // NULL leaves the results in `sums`.
};

INLINE int destination_of(const struct epilogue *epilogue) {
    const struct view *z = &epilogue->z, *out = &epilogue->out;
    if (!epilogue->simple) return TO_SUMS;
    if (present(z) &&
        (z->strides[0] != out->strides[0] || is_float(z->element) != is_float(out->element)))
        return TO_SUMS;
    if (!epilogue->integer) return out->element == F32 ? TO_FLOATS : TO_SUMS;
    return out->element != F32 ? TO_LEVELS : TO_SUMS;
}

// TO_LEVELS would give NaN the lowest level of a clamp, not of the dtype. Only a bias can bring
// one, and then a run takes a copy of its job that is not simple.
INLINE int has_nan_bias(const struct epilogue *epilogue, const uintptr_t *pointers) {
    const struct view *bias = &epilogue->bias;
    if (!epilogue->integer || !epilogue->simple || !present(bias) || bias->element != F32) return 0;
    vint found = {0};
    for (ptrdiff_t c = 0; c + LANES <= epilogue->channels; c += LANES) {
        const vfloat some = load_float((float *)pointers[bias->slot] + c);
        const vfloat last = load_float((float *)pointers[bias->slot] + epilogue->channels - LANES);
        found |= (some != some) | (last != last);
    }
    return any_lane(found);
}

// A vector of the bias of a simple epilogue, as a start for the sums or an offset of their levels.
INLINE void load_bias(const struct epilogue *epilogue, const uintptr_t *pointers, ptrdiff_t channel,
                      vint *start, vfloat *offset) {
    *start = splat_int(0), *offset = splat(0);
    if (!present(&epilogue->bias)) return;
    const vint bits = load_int((int32_t *)pointers[epilogue->bias.slot] + channel);
    if (epilogue->integer && epilogue->bias.element == F32)
        *offset = (vfloat)bits / epilogue->out.scale;
    else *start = bits;
}

INLINE struct output_op output_op_of(const struct epilogue *epilogue, const ptrdiff_t *offsets) {
    const int z = !present(&epilogue->z) ? 0 : epilogue->z.element == I8 ? SIGNED_Z : OTHER_Z;
    return (struct output_op){
        .lowest = splat(epilogue->lowest),
        .highest = splat(epilogue->highest),
        .z_scale = splat(epilogue->z.scale / epilogue->out.scale),
        .z_zero_point = splat_int(epilogue->z.zero_point),
        .levels = quantisation(epilogue),
        .extras = z | (!epilogue->integer && epilogue->highest != INFINITY) * HIGHEST,
        .offsets = offsets};
}

// Turns an output op to the panels that start at `channel`.
INLINE void select_channels(struct output_op *o, const struct epilogue *epilogue,
                            const uintptr_t *pointers, ptrdiff_t channel, int panels) {
    o->out = simple_address(&epilogue->out, pointers, 0, channel);
    if (present(&epilogue->z)) o->z = simple_address(&epilogue->z, pointers, 0, channel);
    for (int n = 0; n < panels; n++)
        UNROLLED_FOR (int j = 0; j < 2; j++, channel += LANES) {
            o->scale[n][j] = load_float(epilogue->scales + channel);
            load_bias(epilogue, pointers, channel, &o->bias[n][j], &o->offset[n][j]);
        }
}

#define EACH_SUM   \
    EACH_ROW       \
        EACH_PANEL \
            EACH_HALF
#define COLUMN (n * PANEL + j * LANES)  // of a sum in its tile

// Addresses come first: for all that a compiler knows, each store could change an offset.
INLINE void epilogue_plain(char *out, const ptrdiff_t *offsets, int panels, int rows,
                           tile_sums sums) {
    char *to[TILE_ROWS];
    EACH_ROW
        to[i] = hidden(out + offsets[i]);
    EACH_SUM
        store_int(to[i] + 4 * COLUMN, sums[n][i][j]);
}

// The sums have their bias already.
INLINE void epilogue_floats(const struct output_op *o, const ptrdiff_t *offsets, int extras,
                            int panels, int rows, tile_sums sums) {
    char *const out = o->out;
    const char *const z = o->z;
    const vfloat lowest = o->lowest, highest = o->highest;
    // All of z is read first: a load waits for any earlier store that is a multiple of 4 KiB away.
    if (extras & OTHER_Z)
        EACH_ROW {
            const char *const from = hidden(z + offsets[i]);
            EACH_PANEL
                EACH_HALF {
                    HIDE_VECTOR(sums[n][i][j]);
                    sums[n][i][j] = add_sums(FLOATS, sums[n][i][j], load_int(from + 4 * COLUMN));
                }
        }
    EACH_ROW {
        char *const to = hidden(out + offsets[i]);
        EACH_PANEL
            EACH_HALF {
                HIDE_VECTOR(sums[n][i][j]);
                const vfloat t = at_least((vfloat)sums[n][i][j], lowest);
                store_float(to + 4 * COLUMN, extras & HIGHEST ? at_most(t, highest) : t);
            }
    }
}

// Four vectors are stored at once: two rows of one panel, or one row of two.
INLINE void epilogue_levels(const struct output_op *o, const ptrdiff_t *offsets, int extras,
                            int panels, int rows, tile_sums sums) {
    UNROLLED_FOR (int top = 0; top < rows; top += 2 / panels) {
        const int last = panels == 2 ? top : MIN(top + 1, rows - 1);
        UNROLLED_FOR (int i = top; i <= last; i++)
            EACH_PANEL
                EACH_HALF {
                    HIDE_VECTOR(sums[n][i][j]);
                    vfloat t = to_float(sums[n][i][j]) * o->scale[n][j] + o->offset[n][j];
                    if (extras & (SIGNED_Z | OTHER_Z)) {
                        const char *z = o->z + offsets[i] + COLUMN;
                        t += to_float((extras & SIGNED_Z ? load_i8(z) : load_u8(z)) -
                                      o->z_zero_point) *
                             o->z_scale;
                    }
                    sums[n][i][j] = (vint)t;
                }
        store_level_rows(o->out + offsets[top], o->out + offsets[last] + (panels - 1) * PANEL,
                         sums[0][top], sums[panels - 1][last], &o->levels);
    }
}

// Each set of extras has straight code of its own: where branches join, compilers spill the sums.
INLINE void epilogue_in_registers(int destination, const struct output_op *o,
                                  const ptrdiff_t *offsets, int panels, int rows, tile_sums sums) {
#define EPILOGUE(kind, extras) epilogue_##kind(o, offsets, extras, panels, rows, sums)
    if (destination == TO_LEVELS) {
        if (!o->extras) EPILOGUE(levels, 0);
        else if (o->extras == OTHER_Z) EPILOGUE(levels, OTHER_Z);
        else EPILOGUE(levels, SIGNED_Z);
    } else if (!o->extras) EPILOGUE(floats, 0);
    else if (o->extras == OTHER_Z) EPILOGUE(floats, OTHER_Z);
    else if (o->extras == HIGHEST) EPILOGUE(floats, HIGHEST);
    else EPILOGUE(floats, OTHER_Z | HIGHEST);
#undef EPILOGUE
}

// Where a row of a panel is two cache lines, fetching the tile's own measures best.
INLINE void fetch_floats(const struct output_op *o, const char *row, int panels) {
    row = hidden(row);
    if (LANES == 16)
        EACH_PANEL
            EACH_HALF
                prefetch_far(row + 4 * COLUMN);
    else prefetch_far(row + o->ahead);
}

INLINE void multiply_tile(int lane_type, int panels, int rows, int destination, int step,
                          const struct panel_product *p, ptrdiff_t first, struct sweep *s) {
    const struct output_op *o = p->output_op;
    // A weight gradient's tiles are short, and with AVX2 the fetch costs them more than it saves.
    if (destination == TO_FLOATS || (destination == TO_PLAIN && LANES == 16)) {
        if (!o->is_fetched)
            EACH_ROW
                fetch_floats(o, o->out + o->offsets[first + i], panels);
        if (destination == TO_FLOATS && o->z && o->z != o->out)
            EACH_ROW
                fetch_floats(o, o->z + o->offsets[first + i], panels);
    }
    tile_sums sums;
    sum_tile(lane_type, panels, rows, step, sums, p->table + first, s);

    const ptrdiff_t pitch = destination <= TO_PLAIN ? p->pitch : PANEL;
    const ptrdiff_t gap = p->sums_gap;
    int32_t *const kept = p->sums + first * pitch;
#define KEPT (kept + n * gap + i * pitch + j * LANES)
    if (__builtin_expect(p->resume, 0))
        EACH_SUM
            sums[n][i][j] = add_sums(lane_type, sums[n][i][j], load_int(KEPT));
    if (destination > TO_PLAIN)
        return epilogue_in_registers(destination, o, o->offsets + first, panels, rows, sums);
    if (destination == TO_PLAIN)
        return epilogue_plain(o->out, o->offsets + first, panels, rows, sums);
    EACH_ROW
        EACH_PANEL
            EACH_USED_HALF
                store_int(KEPT, sums[n][i][j]);
#undef KEPT
}

// Rows are shared evenly among the tiles, since one with few rows waits on its own sums.
INLINE void sweep_tiles(int lane_type, int panels, int halves, int streams, int destination,
                        int step, const struct panel_product *p) {
    const int most = panels == TILE_PANELS ? WIDEST_TILE_ROWS : TILE_ROWS;
    const int count = p->rows, tiles = (count + most - 1) / most;
    const int whole = MAX(0, count - tiles * (most - 1));
    const ptrdiff_t k_lanes = p->segments ? p->k_lanes : 0;
    const int share = panels * (int)p->upcoming_share / MAX(streams, 1);
    struct sweep s = {.w = p->panel + (lane_type == BYTES) * PANEL_BYTES,
                      .w_gap = p->panel_gap,
                      .table_end = p->table + p->segments * count,
                      .table_step = count * sizeof *p->table,
                      .first = p->offset,
                      .fours_end = p->offset + (k_lanes & ~3) * step,
                      .end = p->offset + k_lanes * step,
                      .upcoming = p->upcoming,
                      .upcoming_step = (2 * share + tiles - 1) / tiles,
                      .stream_gap = p->segments * k_lanes * share,
                      .streams = streams,
                      .halves = halves};
    EACH_PANEL
        EACH_HALF {
            if (destination > TO_PLAIN) s.start[n][j] = p->output_op->bias[n][j];
            if (lane_type == BYTES)
                s.start[n][j] -= load_int(p->panel + n * s.w_gap + j * sizeof(vint)) * p->x_zero;
        }
    ptrdiff_t first = 0;
    for (; first < whole * most; first += most)
        multiply_tile(lane_type, panels, most, destination, step, p, first, &s);
    for (int left = tiles - whole, rows; left; left--, first += rows) {
        rows = (int)(count - first) / left;
#define CASE(n)                                                                               \
    if (n < most && rows == n)                                                                \
        multiply_tile(lane_type, panels, MIN(n, TILE_ROWS), destination, step, p, first, &s); \
    else
        CASE(7)
        CASE(6)
        CASE(5)
        CASE(4)
        CASE(3)
        CASE(2)
        multiply_tile(lane_type, panels, 1, destination, step, p, first, &s);
#undef CASE
    }
}
#undef EACH_PANEL
#undef EACH_ROW
#undef EACH_HALF
#undef EACH_USED_HALF
#undef EACH_SUM
#undef COLUMN

// A stream fetches at most a line a step, so with fewer than four tiles, two panels need two.
INLINE void multiply_tiles(int lane_type, int destination, int step,
                           const struct panel_product *p) {
#define SWEEP(panels, streams) sweep_tiles(lane_type, panels, 2, streams, destination, step, p)
    if (LANES == 16 && destination == TO_SUMS && step == 4 && p->is_half)
        sweep_tiles(lane_type, 1, 1, 1, destination, step, p);
    else if (TILE_PANELS == 1 || p->panels == 1) SWEEP(1, step == 4);
    else if (step != 4 && !p->upcoming) SWEEP(TILE_PANELS, 0);
    else if (step == 4 && p->rows <= 3 * WIDEST_TILE_ROWS) SWEEP(TILE_PANELS, 2);
    else SWEEP(TILE_PANELS, 1);
#undef SWEEP
}

OUTLINE void floats_to_sums(const struct panel_product *p) {
    multiply_tiles(FLOATS, TO_SUMS, 4, p);
}
OUTLINE void floats_to_out(const struct panel_product *p) {
    multiply_tiles(FLOATS, TO_FLOATS, 4, p);
}
OUTLINE void words_to_sums(const struct panel_product *p) { multiply_tiles(WORDS, TO_SUMS, 4, p); }
OUTLINE void words_to_out(const struct panel_product *p) { multiply_tiles(WORDS, TO_LEVELS, 4, p); }
OUTLINE void bytes_to_sums(const struct panel_product *p) { multiply_tiles(BYTES, TO_SUMS, 4, p); }
OUTLINE void bytes_to_out(const struct panel_product *p) { multiply_tiles(BYTES, TO_LEVELS, 4, p); }

INLINE void multiply_panels(int lane_type, const struct panel_product *p) {
    if (lane_type == FLOATS) (p->output_op ? floats_to_out : floats_to_sums)(p);
    else if (VNNI && lane_type == BYTES) (p->output_op ? bytes_to_out : bytes_to_sums)(p);
    else (p->output_op ? words_to_out : words_to_sums)(p);
}

// Floats, from the columns of two matrices with lines of COLUMN_STEP bytes.
OUTLINE void multiply_columns(const struct panel_product *p) {
    if (p->output_op) multiply_tiles(FLOATS, TO_PLAIN, COLUMN_STEP, p);
    else multiply_tiles(FLOATS, TO_SUMS, COLUMN_STEP, p);
}
