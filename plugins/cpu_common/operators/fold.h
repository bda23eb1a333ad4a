// Sums and extremes of rows, column by column, for pooling and reductions.
//
// A few rows at a time are folded in float32, where sums of 8-bit levels are exact. Those partial
// sums are added up in float64, so a long sum of levels is exact too, and one of floats accurate.
#pragma once

#include "tiles.h"

enum { MOST_FOLDED = 256 };

// The rows lie at these offsets from `data`. The result is (their fold - shift) * factor.
struct fold {
    const char *data;
    const ptrdiff_t *offsets;
    ptrdiff_t count;
    float shift, factor;
};

INLINE vint folded(int kind, int element, vint so_far, vint next) {
    if (element != F32 && kind == FOLD_SUM) return so_far + next;
    if (element != F32) return choose_int(next > so_far, next, so_far);
    return (vint)combined(kind, (vfloat)so_far, (vfloat)next);
}

INLINE vint fold_input(int kind, int element, const char *from) {
    const vint v = load_wide(from, element);
    return kind == FOLD_MAX_ABS ? (vint)magnitude((vfloat)v) : v;
}

INLINE void fold_vectors(int kind, int element, int vectors, struct fold f, ptrdiff_t c, char *to) {
    const int size = size_of(element);
    const char *data = f.data + c * size;
    vint v[4];
    EACH_OF(i, vectors) v[i] = fold_input(kind, element, data + f.offsets[0] + i * LANES * size);
    for (ptrdiff_t r = 1; r < f.count; r++) {
        const char *row = data + f.offsets[r];
        EACH_OF(i, vectors)
        v[i] = folded(kind, element, v[i], fold_input(kind, element, row + i * LANES * size));
    }
    EACH_OF(i, vectors) {
        const vfloat real = element == F32 ? (vfloat)v[i] : to_float(v[i]);
        store_float(to + 4 * (c + i * LANES), (real - f.shift) * f.factor);
    }
}

INLINE void fold_as(int kind, int element, struct fold f, ptrdiff_t columns, char *to) {
    ptrdiff_t c = 0;
    for (; c + 4 * LANES <= columns; c += 4 * LANES) fold_vectors(kind, element, 4, f, c, to);
    for (; c < columns; c += LANES) fold_vectors(kind, element, 1, f, MIN(c, columns - LANES), to);
}

// Whether fold_rows can read these rows where they lie.
INLINE int folds_in_place(int kind, int element, ptrdiff_t columns, ptrdiff_t column_stride) {
    return (element == F32 || (is_byte(element) && kind <= FOLD_MAX)) && columns >= LANES &&
           column_stride == size_of(element);
}

OUTLINE void fold_rows(int kind, int element, const struct fold *f, ptrdiff_t columns, void *to) {
#define FOLD_AS(KIND, ELEMENT) \
    if (kind == KIND && element == ELEMENT) return fold_as(KIND, ELEMENT, *f, columns, to)
    FOLD_AS(FOLD_MAX, F32);
    FOLD_AS(FOLD_SUM, F32);
    FOLD_AS(FOLD_SUM, I8);
    FOLD_AS(FOLD_SUM, U8);
    FOLD_AS(FOLD_MAX, I8);
    FOLD_AS(FOLD_MAX, U8);
    FOLD_AS(FOLD_MIN, F32);
    FOLD_AS(FOLD_MAX_ABS, F32);
#undef FOLD_AS
}

// The running results of LANES columns.
union total {
    vfloat extreme;
    VECTOR_OF(double) sum;
};

INLINE float neutral_for(int kind) {
    return kind == FOLD_SUM ? 0 : kind == FOLD_MIN ? INFINITY : -INFINITY;
}

INLINE void clear_totals(int kind, union total *totals, ptrdiff_t columns) {
    for (ptrdiff_t c = 0; c < columns; c += LANES, totals++)
        *totals =
            kind == FOLD_SUM ? (union total){.sum = {0}} : (union total){splat(neutral_for(kind))};
}

OUTLINE void add_to_totals(int kind, union total *totals, const float *partial, ptrdiff_t columns) {
    for (ptrdiff_t c = 0; c < columns; c += LANES, totals++) {
        const vfloat v = load_float(partial + c);
        if (kind == FOLD_SUM) totals->sum += CONVERT(v, VECTOR_OF(double));
        else totals->extreme = combined(kind, totals->extreme, v);
    }
}

INLINE void finish_totals(int kind, const union total *totals, float factor, float *to,
                          ptrdiff_t columns) {
    for (ptrdiff_t c = 0; c < columns; c += LANES, totals++)
        store_float(to + c,
                    (kind == FOLD_SUM ? CONVERT(totals->sum, vfloat) : totals->extreme) * factor);
}
