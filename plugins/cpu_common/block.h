// Moving a strided block of any element type to and from a tile of 32-bit values.
//
// In a tile, floats are float32 and integers are int32. A tile's pitch counts values; all other
// strides count bytes. Nothing outside the block is read or written, on either side.
#pragma once

#include "float8.h"

static_assert(F32 < F64 && F16 < F64 && E5M2 < F64 && F64 + 1 == I32, "floats must come first");
static_assert(U16 + 1 == I4 && I4 + 1 == U4, "4-bit types must come last");

INLINE int is_float(int element) { return element <= F64; }
INLINE int is_float8(int element) { return element == E4M3 || element == E5M2; }
INLINE int has_scale(int element) { return !is_float(element) || is_float8(element); }

INLINE int size_of(int element) {
    return element == F32 || element == I32                       ? 4
           : element == I8 || element == U8 || is_float8(element) ? 1
           : element == F64                                       ? 8
                                                                  : 2;
}

INLINE vint load_wide(const char *from, int element) {
    switch (element) {
    case F16: return (vint)load_f16(from);
    case BF16: return (vint)load_bf16(from);
    case E4M3: return (vint)load_float8(from, E4M3);
    case E5M2: return (vint)load_float8(from, E5M2);
    case I8: return load_i8(from);
    case U8: return load_u8(from);
    case U16: return load_u16(from);
    case F64: {
        VECTOR_OF(double) wide;
        memcpy(&wide, from, sizeof wide);
        return (vint)CONVERT(wide, vfloat);
    }
    default: return load_int(from);
    }
}

INLINE void store_narrow(char *to, int element, vint v) {
    switch (element) {
    case F16: return store_f16(to, (vfloat)v);
    case BF16: return store_bf16(to, (vfloat)v);
    case E4M3: return store_float8(to, E4M3, (vfloat)v);
    case E5M2: return store_float8(to, E5M2, (vfloat)v);
    case U8: return store_8(to, v);
    case U16: return store_16(to, v);
    default: return store_int(to, v);
    }
}

INLINE int32_t load_one(const char *from, int element) {
    if (element == I8) return (int8_t)*from;
    if (element == U8) return (uint8_t)*from;
    int32_t bits = 0;
    if (element == I32 || element == U16) return memcpy(&bits, from, size_of(element)), bits;
    char lanes[LANES * sizeof(double)] = {0};
    memcpy(lanes, from, size_of(element));
    return load_wide(lanes, element)[0];
}

INLINE void store_one(char *to, int element, int32_t value) {
    char lanes[sizeof(vint)];
    if (is_float(element)) store_narrow(lanes, element, splat_int(value));
    memcpy(to, is_float(element) ? lanes : (char *)&value, size_of(element));
}

INLINE int are_colours(ptrdiff_t planes) { return planes >= 2 && planes <= 4; }

// Interleaves planes of 32-bit values, as an image's colours, and returns how many pixels it did.
// Each pixel is stored as four values, and the next overwrites those that are too many.
INLINE ptrdiff_t interleave_planes(char *to, const char *from, ptrdiff_t stride, ptrdiff_t planes,
                                   ptrdiff_t pixels) {
    typedef float four __attribute__((vector_size(16)));
    const ptrdiff_t read[] = {0, stride, MIN(2, planes - 1) * stride, (planes - 1) * stride};
    ptrdiff_t done = 0;
#define EACH(i, count) UNROLLED(16) for (int i = 0; i < count; i++)
    // AVX-512 picks from two vectors at once.
    for (; LANES == 16 && planes == 3 && done + LANES <= pixels;
         done += LANES, from += sizeof(vint)) {
        const vint v[] = {load_int(from), load_int(from + stride), load_int(from + 2 * stride)};
        EACH(j, 3) {
            vint first_two, third;
            EACH(i, LANES) {
                const int pixel = (j * LANES + i) / 3, plane = (j * LANES + i) % 3;
                first_two[i] = pixel + plane % 2 * LANES;
                third[i] = plane == 2 ? LANES + pixel : i;
            }
            store_int(to, SHUFFLE(SHUFFLE(v[0], v[1], first_two), v[2], third));
            to += sizeof(vint);
        }
    }
    for (; done + 4 < pixels; done += 4, from += sizeof(four)) {
        four v[3][4];
        EACH(i, 4) memcpy(v[0] + i, from + read[i], sizeof(four));
        EACH(round, 2) EACH(i, 2) {
            const four x = v[round][i], y = v[round][i + 2];
            v[round + 1][2 * i] = (four){x[0], y[0], x[1], y[1]};
            v[round + 1][2 * i + 1] = (four){x[2], y[2], x[3], y[3]};
        }
        EACH(i, 4) memcpy(to, v[2] + i, sizeof(four)), to += 4 * planes;
    }
#undef EACH
    return done;
}

// `from` has `rows` rows of `columns` 32-bit values.
OUTLINE void transpose(void *to, ptrdiff_t to_stride, const void *from, ptrdiff_t stride,
                       ptrdiff_t rows, ptrdiff_t columns) {
    enum { SIDE = TRANSPOSE_SIDE };
    char *target = to;
    const char *source = from;
    if (rows < SIDE || columns < SIDE) {
        const int interleaves = are_colours(rows) && to_stride == 4 * rows;
        const ptrdiff_t done = interleaves ? interleave_planes(to, from, stride, rows, columns) : 0;
        for (ptrdiff_t r = 0; r < rows; r++)
            for (ptrdiff_t c = done; c < columns; c++)
                memcpy(target + c * to_stride + 4 * r, source + r * stride + 4 * c, 4);
        return;
    }
    // The last square of a row or column overlaps the one before it.
    for (ptrdiff_t top = 0; top < rows; top += SIDE)
        for (ptrdiff_t left = 0; left < columns; left += SIDE) {
            ptrdiff_t r = MIN(top, rows - SIDE), c = MIN(left, columns - SIDE);
            transpose_square(target + c * to_stride + 4 * r, to_stride, source + r * stride + 4 * c,
                             stride);
        }
}

enum { BYTE_SIDE = 16 };

// The same for bytes. Four perfect shuffles of a square's rows transpose it.
OUTLINE void transpose_8bits(char *to, ptrdiff_t to_stride, const char *from, ptrdiff_t stride,
                             ptrdiff_t rows, ptrdiff_t columns) {
    typedef uint8_t line __attribute__((vector_size(BYTE_SIDE)));
    const line zip = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    if (rows < BYTE_SIDE || columns < BYTE_SIDE) {
        for (ptrdiff_t r = 0; r < rows; r++)
            for (ptrdiff_t c = 0; c < columns; c++) to[c * to_stride + r] = from[r * stride + c];
        return;
    }
#define EACH_LINE UNROLLED(16) for (int i = 0; i < BYTE_SIDE; i++)
    for (ptrdiff_t top = 0; top < rows; top += BYTE_SIDE)
        for (ptrdiff_t left = 0; left < columns; left += BYTE_SIDE) {
            const ptrdiff_t r = MIN(top, rows - BYTE_SIDE), c = MIN(left, columns - BYTE_SIDE);
            line v[5][BYTE_SIDE];
            EACH_LINE memcpy(&v[0][i], from + (r + i) * stride + c, BYTE_SIDE);
#pragma GCC unroll 4
            for (int round = 0; round < 4; round++)
                EACH_LINE v[round + 1][i] =
                    SHUFFLE(v[round][i / 2], v[round][i / 2 + 8], zip + (uint8_t)(i % 2 * 8));
            EACH_LINE memcpy(to + (c + i) * to_stride + r, &v[4][i], BYTE_SIDE);
        }
#undef EACH_LINE
}

struct block {
    char *data;
    int element;
    ptrdiff_t rows, columns, row_stride, column_stride;
};

INLINE int suits_transpose_8bits(const struct block *b) {
    return size_of(b->element) == 1 && b->rows >= BYTE_SIDE && b->columns >= BYTE_SIDE;
}

INLINE void move_vector(int32_t *tile, char *data, ptrdiff_t c, int element, int storing) {
    if (storing) store_narrow(data + c * size_of(element), element, load_int(tile + c));
    else store_int(tile + c, load_wide(data + c * size_of(element), element));
}

INLINE void move_rows(int32_t *tile, ptrdiff_t pitch, struct block b, int element, int storing) {
    const int size = size_of(element);
    // Few instructions for each row let many rows' cache misses overlap.
    if (b.column_stride == size && b.columns && b.columns % (2 * LANES) == 0) {
        for (; b.rows > 0; b.rows--, tile += pitch, b.data += b.row_stride)
            for (ptrdiff_t c = 0; c != b.columns; c += 2 * LANES) {
                move_vector(tile, b.data, c, element, storing);
                move_vector(tile, b.data, c + LANES, element, storing);
            }
        return;
    }
    for (ptrdiff_t r = 0; r < b.rows; r++, tile += pitch, b.data += b.row_stride) {
        if (b.column_stride == size && b.columns >= LANES) {
            for (ptrdiff_t c = 0; c < b.columns; c += LANES)
                move_vector(tile, b.data, MIN(c, b.columns - LANES), element, storing);
        } else if (!storing && b.column_stride == 0 && b.columns >= LANES) {
            vint same = splat_int(load_one(b.data, element));
            for (ptrdiff_t c = 0; c < b.columns; c += LANES)
                store_int(tile + MIN(c, b.columns - LANES), same);
        } else {
            for (ptrdiff_t c = 0; c < b.columns; c++) {
                if (storing) store_one(b.data + c * b.column_stride, element, tile[c]);
                else tile[c] = load_one(b.data + c * b.column_stride, element);
            }
        }
    }
}

OUTLINE void load_rows(int32_t *tile, ptrdiff_t pitch, const struct block *b) {
    switch (b->element) {
    case F16: return move_rows(tile, pitch, *b, F16, 0);
    case BF16: return move_rows(tile, pitch, *b, BF16, 0);
    case E4M3: return move_rows(tile, pitch, *b, E4M3, 0);
    case E5M2: return move_rows(tile, pitch, *b, E5M2, 0);
    case F64: return move_rows(tile, pitch, *b, F64, 0);
    case I8: return move_rows(tile, pitch, *b, I8, 0);
    case U8: return move_rows(tile, pitch, *b, U8, 0);
    case U16: return move_rows(tile, pitch, *b, U16, 0);
    default: return move_rows(tile, pitch, *b, I32, 0);
    }
}

OUTLINE void store_rows(int32_t *tile, ptrdiff_t pitch, const struct block *b) {
    switch (b->element) {
    case F16: return move_rows(tile, pitch, *b, F16, 1);
    case BF16: return move_rows(tile, pitch, *b, BF16, 1);
    case E4M3: return move_rows(tile, pitch, *b, E4M3, 1);
    case E5M2: return move_rows(tile, pitch, *b, E5M2, 1);
    case I8:
    case U8: return move_rows(tile, pitch, *b, U8, 1);
    case U16: return move_rows(tile, pitch, *b, U16, 1);
    default: return move_rows(tile, pitch, *b, I32, 1);
    }
}

// For a block whose columns are contiguous in memory, rather than its rows.
OUTLINE void move_transposed(int32_t *tile, ptrdiff_t pitch, const struct block *b, int storing) {
    enum { SIDE = 32 };
    if (size_of(b->element) == 4) {
        if (storing) transpose(b->data, b->column_stride, tile, 4 * pitch, b->rows, b->columns);
        else transpose(tile, 4 * pitch, b->data, b->column_stride, b->columns, b->rows);
        return;
    }
    int32_t transposed[SIDE * SIDE];
    for (ptrdiff_t c = 0; c < b->columns; c += SIDE)
        for (ptrdiff_t r = 0; r < b->rows; r += SIDE) {
            struct block part = {b->data + r * b->row_stride + c * b->column_stride,
                                 b->element,
                                 MIN(SIDE, b->columns - c),
                                 MIN(SIDE, b->rows - r),
                                 b->column_stride,
                                 b->row_stride};
            int32_t *corner = tile + r * pitch + c;
            if (suits_transpose_8bits(&part)) {
                const struct block bytes = {(char *)transposed, b->element, part.columns,
                                            part.rows,          SIDE,       1};
                if (storing) {
                    store_rows(corner, pitch, &bytes);
                    transpose_8bits(part.data, part.row_stride, bytes.data, SIDE, bytes.rows,
                                    bytes.columns);
                } else {
                    transpose_8bits(bytes.data, SIDE, part.data, part.row_stride, part.rows,
                                    part.columns);
                    load_rows(corner, pitch, &bytes);
                }
            } else if (storing) {
                transpose(transposed, 4 * SIDE, corner, 4 * pitch, part.columns, part.rows);
                store_rows(transposed, SIDE, &part);
            } else {
                load_rows(transposed, SIDE, &part);
                transpose(corner, 4 * pitch, transposed, 4 * SIDE, part.rows, part.columns);
            }
        }
}

// For a block of colours by pixels, whose memory has whole pixels one after another.
OUTLINE void store_interleaved(const int32_t *tile, ptrdiff_t pitch, const struct block *b) {
    enum { PIXELS = 256 };
    int32_t pixels[4 * PIXELS];
    for (ptrdiff_t c = 0; c < b->columns; c += PIXELS) {
        const ptrdiff_t count = MIN(PIXELS, b->columns - c);
        transpose(pixels, 4 * b->rows, tile + c, 4 * pitch, b->rows, count);
        store_rows(pixels, 0,
                   &(struct block){b->data + c * b->column_stride, b->element, 1, count * b->rows,
                                   0, b->row_stride});
    }
}

INLINE int lies_transposed(const struct block *b) {
    return b->row_stride == size_of(b->element) && b->column_stride != b->row_stride &&
           b->column_stride != 0 && b->rows >= TRANSPOSE_SIDE;
}

INLINE void load_block(void *tile, ptrdiff_t pitch, struct block b) {
    if (lies_transposed(&b)) move_transposed(tile, pitch, &b, 0);
    else load_rows(tile, pitch, &b);
}

// Integers must be within the element's range.
INLINE void store_block(struct block b, void *tile, ptrdiff_t pitch) {
    if (are_colours(b.rows) && b.row_stride == size_of(b.element) &&
        b.column_stride == b.rows * b.row_stride)
        store_interleaved(tile, pitch, &b);
    else if (lies_transposed(&b)) move_transposed(tile, pitch, &b, 1);
    else store_rows(tile, pitch, &b);
}

INLINE int32_t lowest_of(int element) {
    return element == I32 ? INT32_MIN : element == I8 ? INT8_MIN : element == I4 ? -8 : 0;
}

INLINE int32_t highest_of(int element) {
    return element == I32 ? INT32_MAX : lowest_of(element) + (element >= I4 ? 15 : 255);
}

// saturate(round_half_even(t) + zero_point), for 8 bits or fewer. NaN gives the lowest value.
INLINE vint quantise(vfloat t, vint zero_point, int element) {
    vfloat lowest = to_float(lowest_of(element) - zero_point);
    vfloat highest = to_float(highest_of(element) - zero_point);
    return nearest_int(clamp(choose(t == t, t, lowest), lowest, highest)) + zero_point;
}
