// The depthwise row kernels, in three arithmetics, on lines that depthwise.c has staged.
//
// smlal  [2 halves][columns][8 channels] int16, a line for each row of x
// sdot   [columns][16 channels][4 rows] int8
// fmla   [columns][16 channels] float32
//
// Weights are [2 halves][lines][filter width], each entry laid out like half of a pixel.
#pragma once

#include "method.h"

enum { PIXELS = 8 };

struct row {
    const char *staged, *weights;
    ptrdiff_t half_bytes, weight_half_bytes, line_step;
    ptrdiff_t lines, width, stride, dilation;
    const int32_t *start;
    int32_t *sums;  // [pixels, rounded up to 8][16]
    ptrdiff_t pixels;
};

typedef void (*row_kernel)(const struct row *);

#define NAME(name) smlal_##name
#define TARGET
#define PIXEL_BYTES 16
#define LINES_OF_3 3
#define SUMS int32x4_t
#define HALF int16x8_t
#define LOAD_HALF(from) vld1q_s16((const int16_t *)(from))
#define MULTIPLY_ADD(acc, x, w) \
    acc[0] = vmlal_s16(acc[0], vget_low_s16(x), vget_low_s16(w)), acc[1] = vmlal_high_s16(acc[1], x, w)
#include "depthwise_row.h"

struct byte_half {
    int8x16_t low, high;
};

#define NAME(name) sdot_##name
#define TARGET DOTPROD
#define PIXEL_BYTES 64
#define LINES_OF_3 1
#define SUMS int32x4_t
#define HALF struct byte_half
#define LOAD_HALF(from) load_byte_half((const int8_t *)(from))
#define MULTIPLY_ADD(acc, x, w) \
    acc[0] = vdotq_s32(acc[0], (x).low, (w).low), acc[1] = vdotq_s32(acc[1], (x).high, (w).high)
INLINE HALF load_byte_half(const int8_t *from) { return (HALF){vld1q_s8(from), vld1q_s8(from + 16)}; }
#include "depthwise_row.h"

struct float_half {
    float32x4_t low, high;
};

#define NAME(name) fmla_##name
#define TARGET
#define PIXEL_BYTES 64
#define LINES_OF_3 0  // The 18 vectors of such a filter do not fit beside the sums.
#define SUMS float32x4_t
#define HALF struct float_half
#define LOAD_HALF(from) load_float_half((const float *)(from))
#define MULTIPLY_ADD(acc, x, w) \
    acc[0] = vfmaq_f32(acc[0], (x).low, (w).low), acc[1] = vfmaq_f32(acc[1], (x).high, (w).high)
INLINE HALF load_float_half(const float *from) { return (HALF){vld1q_f32(from), vld1q_f32(from + 4)}; }
#include "depthwise_row.h"
