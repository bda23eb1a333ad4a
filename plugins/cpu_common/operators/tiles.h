// What the operators share: walking a job's axes, and moving blocks to and from tiles of floats.
//
// A tile's pitch counts floats. It is a multiple of LANES, or else the tile is dense and has room
// up to the next whole vector. Lanes beyond a block hold anything, and never reach an output.
#pragma once

#include "activations.h"
#include "block.h"

#define ALIGNED __attribute__((aligned(64)))
#define BY_FOURS _Pragma("GCC unroll 4")
#define EACH_OF(i, count) UNROLLED(8) for (int i = 0; i < (count); i++)

// NaN on either side wins.
INLINE vfloat maximum(vfloat a, vfloat b) { return (vfloat)((vint)at_least(a, b) | (b != b)); }
INLINE vfloat minimum(vfloat a, vfloat b) { return (vfloat)((vint)at_most(a, b) | (b != b)); }

INLINE vint lane_numbers(void) {
    vint numbers = {0};
    UNROLLED(16) EACH_LANE(i) numbers[i] = i;
    return numbers;
}

INLINE vfloat combined(int kind, vfloat a, vfloat b) {
    return kind == FOLD_SUM ? a + b : kind == FOLD_MIN ? minimum(a, b) : maximum(a, b);
}

INLINE float across_lanes(int kind, vfloat v) {
    if (LANES > 8) v = combined(kind, v, SHUFFLE(v, v, lane_numbers() ^ 8));
    if (LANES > 4) v = combined(kind, v, SHUFFLE(v, v, lane_numbers() ^ 4));
    v = combined(kind, v, SHUFFLE(v, v, lane_numbers() ^ 2));
    return combined(kind, v, SHUFFLE(v, v, lane_numbers() ^ 1))[0];
}

// An operand's float may be misaligned.
INLINE float float_at(const void *from, ptrdiff_t i) {
    float value;
    memcpy(&value, (const char *)from + 4 * i, sizeof value);
    return value;
}

INLINE int bytes_of(int element) { return element == I64 ? 8 : size_of(element); }
INLINE int is_byte(int element) { return element == I8 || element == U8; }

INLINE int64_t load_integer(const char *from, int element) {
    int64_t value;
    if (element != I64) return is_byte(element) ? load_one(from, element) : load_one(from, I32);
    memcpy(&value, from, sizeof value);
    return value;
}

// Both architectures are little-endian, so the first bytes are the value wrapped.
INLINE void move_element(void *to, const void *from, int bytes) {
    if (bytes == 1) memcpy(to, from, 1);
    else if (bytes == 2) memcpy(to, from, 2);
    else if (bytes == 4) memcpy(to, from, 4);
    else memcpy(to, from, 8);
}

// What a task needs of a launch.
struct launch {
    const void *job;
    const uintptr_t *pointers;
    char *workspace;
};

typedef ptrdiff_t position[MAX_WALK];

// How many positions the axes from `first` up to `end` have.
INLINE ptrdiff_t positions_in(const struct walk *walk, int first, int end) {
    ptrdiff_t count = 1;
    for (int axis = first; axis < end; axis++) count *= walk->sizes[axis];
    return count;
}

INLINE void unravel(position at, const struct walk *walk, int first, int end, ptrdiff_t index) {
    for (int axis = end - 1; axis > first; index /= walk->sizes[axis--])
        at[axis] = index % walk->sizes[axis];
    if (first < end) at[first] = index;
}

// Moves to the next position of these axes, or back to the first and returns 0.
INLINE int next_position(position at, const struct walk *walk, int first, int end) {
    for (int axis = end - 1; axis >= first; at[axis--] = 0)
        if (++at[axis] < walk->sizes[axis]) return 1;
    return 0;
}

INLINE char *origin_of(const struct operand *operand, const uintptr_t *pointers) {
    return operand->slot < 0 ? (char *)&operand->scale : (char *)pointers[operand->slot];
}

INLINE char *address_at(const struct operand *operand, const uintptr_t *pointers, const position at,
                        int rank) {
    char *address = origin_of(operand, pointers);
    for (int axis = 0; axis < rank; axis++) address += at[axis] * operand->strides[axis];
    return address;
}

// Where a tile lies in a walk.
struct corner {
    position at;
    int rank;
    ptrdiff_t rows, columns;
};

// These count through the tiles of the axes from `first` on.
INLINE ptrdiff_t tiles_in(const struct walk *walk, int first) {
    const int rows = walk->rank - 2;
    return positions_in(walk, first, rows) * ceil_div(walk->sizes[rows], walk->tile_rows) *
           ceil_div(walk->sizes[rows + 1], walk->tile_columns);
}

OUTLINE void find_tile(struct corner *corner, const struct walk *walk, int first, ptrdiff_t index) {
    const int rows = walk->rank - 2, columns = rows + 1;
    const ptrdiff_t across = ceil_div(walk->sizes[columns], walk->tile_columns);
    const ptrdiff_t down = ceil_div(walk->sizes[rows], walk->tile_rows);
    corner->rank = walk->rank;
    corner->at[columns] = index % across * walk->tile_columns;
    corner->at[rows] = index / across % down * walk->tile_rows;
    unravel(corner->at, walk, first, rows, index / across / down);
    corner->rows = MIN(walk->tile_rows, walk->sizes[rows] - corner->at[rows]);
    corner->columns = MIN(walk->tile_columns, walk->sizes[columns] - corner->at[columns]);
}

INLINE struct block block_at(const struct operand *operand, const uintptr_t *pointers,
                             const struct corner *corner) {
    const ptrdiff_t *strides = operand->strides + corner->rank - 2;
    return (struct block){address_at(operand, pointers, corner->at, corner->rank),
                          operand->element,
                          corner->rows,
                          corner->columns,
                          strides[0],
                          strides[1]};
}

INLINE int has_float_rows(const struct block *b) {
    return b->element == F32 && b->column_stride == 4;
}

INLINE int is_one_run(const struct block *b) {
    return b->rows == 1 || b->row_stride == b->columns * b->column_stride;
}

// Short rows waste vectors, so they become one long row if both the block and the tile allow.
INLINE void join_rows(struct block *b, ptrdiff_t *pitch) {
    if (*pitch == b->columns && is_one_run(b)) *pitch = b->columns *= b->rows, b->rows = 1;
}

// Runs the statement with `at` on each vector of a tile.
#define EACH_TILE_VECTOR(tile, pitch, b)                                                    \
    for (ptrdiff_t r_ = 0, dense_ = pitch == b.columns; r_ < (dense_ ? 1 : b.rows); r_++)   \
        for (float *at = tile + r_ * pitch, *end_ = at + b.columns * (dense_ ? b.rows : 1); \
             at < end_; at += LANES)

INLINE void dequantise_rows(float *tile, ptrdiff_t pitch, struct block b, int element, float scale,
                            int zero_point) {
    const ptrdiff_t last = b.columns - LANES;
    for (; b.rows; b.rows--, tile += pitch, b.data += b.row_stride) {
        BY_FOURS for (ptrdiff_t c = 0; c < last; c += LANES)
            store_float(tile + c, to_float(load_wide(b.data + c, element) - zero_point) * scale);
        store_float(tile + last, to_float(load_wide(b.data + last, element) - zero_point) * scale);
    }
}

// Integers and FP8 values are dequantised.
OUTLINE void load_reals(float *tile, ptrdiff_t pitch, struct block b, float scale, int zero_point) {
    join_rows(&b, &pitch);
    if (b.column_stride == 1 && b.columns >= LANES) {
        if (b.element == I8) return dequantise_rows(tile, pitch, b, I8, scale, zero_point);
        if (b.element == U8) return dequantise_rows(tile, pitch, b, U8, scale, zero_point);
    }
    load_block(tile, pitch, b);
    if (is_float8(b.element))
        EACH_TILE_VECTOR(tile, pitch, b) store_float(at, load_float(at) * scale);
    if (is_float(b.element)) return;
    EACH_TILE_VECTOR(tile, pitch, b) {
        store_float(at, to_float(wrapping_add(load_int(at), splat_int(-zero_point))) * scale);
    }
}

INLINE void load_operand(float *tile, ptrdiff_t pitch, struct block b, const struct operand *of) {
    load_reals(tile, pitch, b, of->scale, of->zero_point);
}

// Quantising divides by the scale. A result without defined bits multiplies by its reciprocal.
enum rounding { NEARLY, EXACTLY };

INLINE void quantise_rows(struct block b, const float *tile, ptrdiff_t pitch, float scale,
                          int zero_point, enum rounding rounding) {
    const vfloat lowest = splat(lowest_of(b.element) - zero_point), highest = lowest + 255;
    const vfloat factor = splat(rounding == EXACTLY ? scale : 1 / scale);
    const ptrdiff_t last = b.columns - 2 * LANES;
    const int is_signed = b.element == I8;
    for (; b.rows; b.rows--, tile += pitch, b.data += b.row_stride)
        for (ptrdiff_t next = 0; next < b.columns; next += 2 * LANES) {
            const ptrdiff_t c = MIN(next, last);
            vfloat t[2];
            EACH_OF(i, 2) {
                const vfloat real = load_float(tile + c + i * LANES);
                t[i] = clamp(rounding == EXACTLY ? real / factor : real * factor, lowest, highest);
            }
            store_quantised(b.data + c, t[0], t[1], zero_point, is_signed);
        }
}

// Rounds or quantises a tile into a block of `out`. The tile may be overwritten.
OUTLINE void store_reals(struct block b, float *tile, ptrdiff_t pitch, const struct operand *out,
                         enum rounding rounding) {
    const float scale = out->scale;
    const int zero_point = out->zero_point;
    join_rows(&b, &pitch);
    if (is_byte(b.element) && b.column_stride == 1 && b.columns >= 2 * LANES) {
        if (rounding == NEARLY && isnormal(scale))
            return quantise_rows(b, tile, pitch, scale, zero_point, NEARLY);
        return quantise_rows(b, tile, pitch, scale, zero_point, EXACTLY);
    }
    if (is_byte(b.element)) EACH_TILE_VECTOR(tile, pitch, b) {
            store_int(at, quantise(load_float(at) / scale, splat_int(zero_point), b.element));
        }
    if (is_float8(b.element))
        EACH_TILE_VECTOR(tile, pitch, b) store_float(at, load_float(at) / scale);
    store_block(b, tile, pitch);
}

// Rows of floats, in a tile or in an operand. Here the stride counts bytes.
struct float_rows {
    char *data;
    ptrdiff_t stride;
};

// Stores `result` for each vector, where X(i) is that of the i-th of `from`.
#define X(i) load_float(from[i].data + r * from[i].stride + c)
#define MAP(result) MAP_AS(, result)
#define CHEAP_MAP(result) MAP_AS(BY_FOURS, result)
#define MAP_AS(unrolled, result)                                         \
    for (ptrdiff_t r = 0; r < rows; r++)                                 \
    unrolled for (ptrdiff_t c = 0; c < 4 * columns; c += sizeof(vfloat)) \
        store_float(to.data + r * to.stride + c, result)

// The commonest activations get loops of their own, which keep their constants in registers.
OUTLINE void map_activation(int kind, float a, float b, struct float_rows to, struct float_rows x,
                            ptrdiff_t rows, ptrdiff_t columns) {
    const struct float_rows from[] = {x};
    switch (kind) {
    case OP_CLIP: MAP(clamp(X(0), splat(a), splat(b))); break;
    case OP_HARDSWISH: MAP(eltwise(OP_HARDSWISH, X(0), a, b)); break;
    case OP_SIGMOID: MAP(eltwise(OP_SIGMOID, X(0), a, b)); break;
    case OP_SILU: MAP(eltwise(OP_SILU, X(0), a, b)); break;
    case OP_GELU: MAP(eltwise(OP_GELU, X(0), a, b)); break;
    case OP_FLOAT_SIGMOID: MAP(eltwise(OP_FLOAT_SIGMOID, X(0), a, b)); break;
    case OP_FLOAT_SILU: MAP(eltwise(OP_FLOAT_SILU, X(0), a, b)); break;
    case OP_FLOAT_GELU: MAP(eltwise(OP_FLOAT_GELU, X(0), a, b)); break;
    default: MAP(eltwise(kind, X(0), a, b));
    }
}
