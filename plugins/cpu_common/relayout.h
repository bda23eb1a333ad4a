// Reordering, converting, quantising and dequantising in one pass.
//
// Python cuts a conversion into boxes, which are nests of strided loops. The last two loops of a
// box are cut into tiles. A tile is widened to 32 bits, converted, and narrowed into place.
#pragma once

#include "block.h"

enum { RELAYOUT_TILE = 2048, RELAYOUT_TASK_TILES = 8, SHORT_ROW = 256 };

static_assert(sizeof(struct loop) == 5 * sizeof(ptrdiff_t), "relayout.py's Loop has five fields");
static_assert(MAX_LOOPS >= 2 * 16, "relayout.py allows 16 digits on each side");
static_assert(COPY_REAL < FILL_ZERO && FILL_ZERO < FILL_ZERO_POINT, "fills must follow copies");

struct relayout_run {
    const struct relayout_job *job;
    const struct box *box;
    const uintptr_t *pointers;
    ptrdiff_t rows, columns, tiles;  // a tile's greatest size, and how many there are
};

// Two loops, and the offsets of their first element.
struct relayout_tile {
    struct loop start, rows, columns;
    ptrdiff_t pitch;
};

INLINE void advance(struct loop *offsets, const struct loop *loop, ptrdiff_t steps) {
    offsets->from += steps * loop->from;
    offsets->to += steps * loop->to;
    offsets->from_channel += steps * loop->from_channel;
    offsets->to_channel += steps * loop->to_channel;
}

// The block's strides and `first` count nibbles.
OUTLINE void move_nibbles(int32_t *tile, ptrdiff_t pitch, struct block b, ptrdiff_t first,
                          int storing) {
    const int sign = b.element == I4 ? 8 : 0;
    for (ptrdiff_t r = 0; r < b.rows; r++)
        for (ptrdiff_t c = 0; c < b.columns; c++) {
            const ptrdiff_t nibble = first + r * b.row_stride + c * b.column_stride;
            uint8_t *byte = (uint8_t *)b.data + (nibble >> 1);
            const int shift = 4 * (nibble & 1);
            if (storing) *byte = (*byte & 0xF0 >> shift) | (tile[r * pitch + c] & 15) << shift;
            else tile[r * pitch + c] = ((*byte >> shift & 15) ^ sign) - sign;
        }
}

// A side's scales or zero points, for the vector that starts at column `c` of a row.
INLINE vint parameters(const void *all, ptrdiff_t first, ptrdiff_t step, ptrdiff_t c,
                       ptrdiff_t columns) {
    const int32_t *row = (const int32_t *)all + first;
    if (step == 0) return splat_int(*row);
    if (step == 1 && c + LANES <= columns) return load_int(row + c);
    vint gathered;
    EACH_LANE(i) gathered[i] = row[MIN(c + i, columns - 1) * step];
    return gathered;
}

INLINE vint saturate_int32(vfloat t) {
    vfloat whole = round_even(choose(t == t, t, splat(-INFINITY)));
    vint within = CONVERT(clamp(whole, splat(-0x1p31f), splat(0x1.fffffep30f)), vint);
    return choose_int(whole >= 0x1p31f, splat_int(INT32_MAX), within);
}

INLINE void convert_tile(const struct relayout_job *job, int kind, int32_t *tile,
                         const struct relayout_tile *t, int per_column) {
    const struct relayout_side from = job->from, to = job->to;
    const ptrdiff_t columns = t->columns.count;
    const ptrdiff_t from_step = per_column ? t->columns.from_channel : 0;
    const ptrdiff_t to_step = per_column ? t->columns.to_channel : 0;
    struct loop row = t->start;
    for (ptrdiff_t r = 0; r < t->rows.count; r++, tile += t->pitch, advance(&row, &t->rows, 1))
        for (ptrdiff_t c = 0; c < columns; c += LANES) {
#define PARAMETERS(side, name) parameters(side.name, row.side##_channel, side##_step, c, columns)
            vint v = load_int(tile + c), zero_point = PARAMETERS(to, zero_points);
            if (!is_float(from.element)) v = wrapping_add(v, -PARAMETERS(from, zero_points));
            if (kind == FILL_ZERO_POINT) {
                v = zero_point;
            } else if (kind == COPY_LEVELS) {
                vint lowest = lowest_of(to.element) - zero_point;
                vint highest = highest_of(to.element) - zero_point;
                v = choose_int(v < lowest, lowest, choose_int(v > highest, highest, v)) +
                    zero_point;
            } else {
                vfloat real = is_float(from.element) ? (vfloat)v : to_float(v);
                if (has_scale(from.element)) real *= (vfloat)PARAMETERS(from, scales);
                if (has_scale(to.element)) real /= (vfloat)PARAMETERS(to, scales);
                v = is_float(to.element) ? (vint)real
                    : to.element == I32  ? saturate_int32(real)
                                         : quantise(real, zero_point, to.element);
            }
            store_int(tile + c, v);
#undef PARAMETERS
        }
}

OUTLINE void relayout_tile(const struct relayout_run *run, const struct relayout_tile *t) {
    const struct relayout_job *job = run->job;
    const int kind = run->box->kind;
    const ptrdiff_t rows = t->rows.count, columns = t->columns.count;
    struct block from = {(char *)run->pointers[0], job->from.element, rows, columns, t->rows.from,
                         t->columns.from};
    struct block to = {
        (char *)run->pointers[1], job->to.element, rows, columns, t->rows.to, t->columns.to};
    if (from.element < I4) from.data += t->start.from;
    if (to.element < I4) to.data += t->start.to;

    if (kind == COPY_BITS && to.element < I4) {
        const int size = size_of(to.element);
        if (from.column_stride == size && to.column_stride == size && columns * size >= SHORT_ROW) {
            for (ptrdiff_t r = 0; r < rows; r++)
                memcpy(to.data + r * to.row_stride, from.data + r * from.row_stride,
                       columns * size);
            return;
        }
        if (suits_transpose_8bits(&from) && from.column_stride == 1 && to.row_stride == 1)
            return transpose_8bits(to.data, to.column_stride, from.data, from.row_stride, rows,
                                   columns);
        if (suits_transpose_8bits(&from) && from.row_stride == 1 && to.column_stride == 1)
            return transpose_8bits(to.data, to.row_stride, from.data, from.column_stride, columns,
                                   rows);
    }
    int32_t tile[RELAYOUT_TILE] __attribute__((aligned(64)));
    if (kind >= FILL_ZERO || (kind != COPY_BITS && columns != t->pitch))
        memset(tile, 0, rows * t->pitch * sizeof *tile);
    if (kind < FILL_ZERO) {
        if (from.element >= I4) move_nibbles(tile, t->pitch, from, t->start.from, 0);
        else load_block(tile, t->pitch, from);
    }
    if (kind != COPY_BITS && kind != FILL_ZERO) {
        if (t->columns.from_channel || t->columns.to_channel) convert_tile(job, kind, tile, t, 1);
        else if (kind == COPY_REAL) convert_tile(job, COPY_REAL, tile, t, 0);
        else convert_tile(job, kind, tile, t, 0);
    }
    if (to.element >= I4) move_nibbles(tile, t->pitch, to, t->start.to, 1);
    else store_block(to, tile, t->pitch);
}

OUTLINE void relayout_task(const void *context, ptrdiff_t task, int thread) {
    const struct relayout_run *run = context;
    const struct loop *loops = run->box->loops;
    const int last = run->box->loop_count - 1;
    const ptrdiff_t end = MIN(run->tiles, (task + 1) * RELAYOUT_TASK_TILES);
    for (ptrdiff_t index = task * RELAYOUT_TASK_TILES; index < end; index++) {
        struct relayout_tile t = {run->box->start, loops[last - 1], loops[last]};
        ptrdiff_t rest = index;
        for (int i = last; i >= 0; i--) {
            const ptrdiff_t size = i == last ? run->columns : i == last - 1 ? run->rows : 1;
            const ptrdiff_t parts = ceil_div(loops[i].count, size), first = rest % parts * size;
            rest /= parts;
            advance(&t.start, &loops[i], first);
            if (i == last) t.columns.count = MIN(size, loops[i].count - first);
            if (i == last - 1) t.rows.count = MIN(size, loops[i].count - first);
        }
        t.pitch = round_up(t.columns.count, LANES);
        relayout_tile(run, &t);
    }
}

// The job_runner of a relayout_job.
OUTLINE void run_relayout(const void *relayout, const uintptr_t *pointers, char *workspace) {
    const struct relayout_job *job = relayout;
    for (const struct box *box = job->boxes; box < job->boxes + job->box_count; box++) {
        const struct loop *rows = &box->loops[box->loop_count - 2], *columns = rows + 1;
        struct relayout_run run = {job, box, pointers, .tiles = 1};
        // A transposition wants whole cache lines both ways; anything else, long rows.
        const int turns =
            labs(rows->from) < labs(columns->from) || labs(rows->to) < labs(columns->to);
        const ptrdiff_t least_rows = turns ? MIN(rows->count, 32) : 1;
        run.columns = MIN(columns->count, RELAYOUT_TILE / least_rows / LANES * LANES);
        run.rows = RELAYOUT_TILE / round_up(run.columns, LANES);
        for (const struct loop *loop = box->loops; loop < rows; loop++) run.tiles *= loop->count;
        run.tiles *= ceil_div(rows->count, run.rows) * ceil_div(columns->count, run.columns);
        parallel_for(job->threads, ceil_div(run.tiles, RELAYOUT_TASK_TILES), relayout_task, &run);
    }
}
