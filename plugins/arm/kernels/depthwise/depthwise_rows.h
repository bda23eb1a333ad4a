// The depthwise kernels, in three arithmetics, on lines that depthwise/depthwise.c has staged.
//
// A line is [2 halves][columns][8 channels], and an entry of it is
// smlal  an int16, with a line for each row of x
// sdot   4 int8, from as many rows of x
// fmla   a float32, with a line for each row of x
//
// Weights are [phases][2 halves][lines][filter width][8 channels] of the same entries.
#pragma once

#include "family.h"

enum { PIXELS = 8, MOST_TAP_VECTORS = 10 };

struct rows {
    const int8_t *staged, *weights;
    ptrdiff_t line_bytes, weight_half_bytes;
    ptrdiff_t line_step;  // in bytes, between the lines of a window
    int pitch_shift;      // A line starts every 2^this rows of x.
    ptrdiff_t height, extent, row_stride;
    ptrdiff_t width, stride, dilation;
    size_t top, bottom;  // Windows start at these staged rows of x, the second left out.
    const int32_t *start;
    int32_t *sums;  // [rows][pixels][16], and room for 7 more pixels
    ptrdiff_t pixels;
};

typedef void (*rows_kernel)(const struct rows *);

INLINE void load_vectors(int8x16_t *to, int count, const int8_t *from) {
    UNROLLED_FOR (int i = 0; i < count; i++) to[i] = vld1q_s8(from + 16 * i);
}

INLINE void load_pair(int8x16_t to[2], const int8_t *from) {
    load_vectors(to, 2, from);
    TOGETHER(to[0], to[1]);
}

#define NAME(name) smlal_##name
#define TARGET
#define VECTORS 1
#define PHASED false
#define WHOLE_3X3 true
#define SUMS int32x4_t
#define MULTIPLY_ADD(acc, x, w)                                                               \
    acc[0] = vmlal_s16(acc[0], vget_low_s16((int16x8_t)x[0]), vget_low_s16((int16x8_t)w[0])), \
    acc[1] = vmlal_high_s16(acc[1], (int16x8_t)x[0], (int16x8_t)w[0])
#include "depthwise/depthwise_row.h"

#define NAME(name) sdot_##name
#define TARGET DOTPROD
#define VECTORS 2
#define PHASED true
#define WHOLE_3X3 false
#define SUMS int32x4_t
#define MULTIPLY_ADD(acc, x, w) \
    acc[0] = vdotq_s32(acc[0], x[0], w[0]), acc[1] = vdotq_s32(acc[1], x[1], w[1])
#include "depthwise/depthwise_row.h"

#define NAME(name) fmla_##name
#define TARGET
#define VECTORS 2
#define PHASED false
#define WHOLE_3X3 false  // The 18 vectors of such a filter do not fit beside the sums.
#define SUMS float32x4_t
#define MULTIPLY_ADD(acc, x, w)                         \
    acc[0] = vfmaq_f32(acc[0], (SUMS)x[0], (SUMS)w[0]), \
    acc[1] = vfmaq_f32(acc[1], (SUMS)x[1], (SUMS)w[1])
#include "depthwise/depthwise_row.h"
