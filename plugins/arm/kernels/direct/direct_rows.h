// The direct NCHW kernels: 16 columns of 4 output channels, or of 1, over all input channels.
//
// smlal  Planes are int16, so every zero point and every pair of -128 is exact. Weights are
//        [input][row][column][4 outputs], picked by lane. At stride 2, LD2 splits the columns.
// sdot   Planes are int8, and TBL makes 4 windows of 4 columns from one load. Weights are
//        [input][row][window][4 outputs][4 columns], a filter's row padded with zeros.
#pragma once

#include "family.h"

enum { OUTPUTS = 4, COLUMNS = 16, SUMS_PITCH = 4 * MOST_COLUMNS + COLUMNS };
enum { OVERREAD = 16 };  // elements that a kernel may read past the last that counts

struct row {
    const void *staged, *weights;
    ptrdiff_t pitch, plane;  // in elements
    ptrdiff_t inputs;
    const int32_t *start;
    int32_t *sums;  // [outputs][SUMS_PITCH]
    ptrdiff_t columns;
};

typedef void (*row_kernel)(const struct row *);

// Runs a statement for each output channel, as the constant that a lane's number has to be.
// clang-format off
#define FOR_EACH_OUTPUT(outputs, statement)              \
    do {                                                 \
        { enum { o = 0 }; statement; }                   \
        if (outputs > 1) {                               \
            { enum { o = 1 }; statement; }               \
            { enum { o = 2 }; statement; }               \
            { enum { o = 3 }; statement; }               \
        }                                                \
    } while (0)
// clang-format on

// Each of these adds one row of the filter, and returns the next row's weights.
INLINE const int16_t *smlal_taps(int size, int stride, int outputs, int32x4_t acc[OUTPUTS][4],
                                 const int16_t *x, const int16_t *w) {
    UNROLLED_FOR (int k = 0; k < size; k++) {
        const int16x4_t tap = vld1_s16(w + k * OUTPUTS);
        UNROLLED_FOR (int h = 0; h < 2; h++) {
            const int16x8_t v = stride == 1 ? vld1q_s16(x + 8 * h + k)
                                            : vld2q_s16(x + 16 * h + k / 2 * 2).val[k % 2];
            FOR_EACH_OUTPUT(
                outputs, ({
                    acc[o][2 * h] = vmlal_lane_s16(acc[o][2 * h], vget_low_s16(v), tap, o);
                    acc[o][2 * h + 1] = vmlal_high_lane_s16(acc[o][2 * h + 1], v, tap, o);
                }));
        }
    }
    return w + size * OUTPUTS;
}

DOTPROD INLINE const int8_t *sdot_taps(int size, int stride, int outputs, int32x4_t acc[OUTPUTS][4],
                                       const int8_t *x, const int8_t *w) {
    const uint8x16_t windows = stride == 1
                                   ? (uint8x16_t){0, 1, 2, 3, 1, 2, 3, 4, 2, 3, 4, 5, 3, 4, 5, 6}
                                   : (uint8x16_t){0, 1, 2, 3, 2, 3, 4, 5, 4, 5, 6, 7, 6, 7, 8, 9};
    UNROLLED_FOR (int k = 0; k < size; k += 4, w += 4 * OUTPUTS) {
        const int8x16_t taps = vld1q_s8(w);
        UNROLLED_FOR (int q = 0; q < 4; q++) {
            const int8x16_t v = vqtbl1q_s8(vld1q_s8(x + 4 * q * stride + k), windows);
            FOR_EACH_OUTPUT(outputs, acc[o][q] = vdotq_laneq_s32(acc[o][q], v, taps, o));
        }
    }
    return w;
}

#define ROW_KERNEL(target, kind, element, size, stride, outputs)                                \
    target static void kind##_##size##_s##stride##_o##outputs(const struct row *row) {          \
        const struct row r = *row;                                                              \
        for (ptrdiff_t column = 0; column < r.columns; column += COLUMNS) {                     \
            int32x4_t acc[OUTPUTS][4];                                                          \
            UNROLLED_FOR (int c = 0; c < outputs; c++)                                          \
                UNROLLED_FOR (int q = 0; q < 4; q++) acc[c][q] = vld1q_dup_s32(r.start + c);    \
            const element *plane = (const element *)r.staged + column * stride;                 \
            const element *w = r.weights;                                                       \
            for (ptrdiff_t input = 0; input < r.inputs; input++, plane += r.plane) {            \
                const element *x = plane;                                                       \
                _Pragma("GCC unroll 3") for (int line = 0; line < size; line++, x += r.pitch) { \
                    OPAQUE(x);                                                                  \
                    w = kind##_taps(size, stride, outputs, acc, x, w);                          \
                }                                                                               \
            }                                                                                   \
            int32_t *sums = r.sums + column;                                                    \
            UNROLLED_FOR (int c = 0; c < outputs; c++, sums += SUMS_PITCH) {                    \
                OPAQUE(sums);                                                                   \
                UNROLLED_FOR (int q = 0; q < 4; q++) vst1q_s32(sums + 4 * q, acc[c][q]);        \
            }                                                                                   \
        }                                                                                       \
    }

// clang-format off
#define EACH_SHAPE(APPLY, size, ...)                                                         \
    APPLY(__VA_ARGS__, size, 1, 1) APPLY(__VA_ARGS__, size, 1, 4)                            \
    APPLY(__VA_ARGS__, size, 2, 1) APPLY(__VA_ARGS__, size, 2, 4)
#define EACH_KERNEL(APPLY, ...)                                                              \
    EACH_SHAPE(APPLY, 2, __VA_ARGS__) EACH_SHAPE(APPLY, 3, __VA_ARGS__)                      \
    EACH_SHAPE(APPLY, 5, __VA_ARGS__) EACH_SHAPE(APPLY, 7, __VA_ARGS__)
// clang-format on
#define ENTRY(kind, size, stride, outputs) \
    [size][stride - 1][outputs > 1] = kind##_##size##_s##stride##_o##outputs,

EACH_KERNEL(ROW_KERNEL, , smlal, int16_t)
EACH_KERNEL(ROW_KERNEL, DOTPROD, sdot, int8_t)

// [filter size][stride - 1][more than one output channel]
static const row_kernel SMLAL_KERNELS[8][2][2] = {EACH_KERNEL(ENTRY, smlal)};
static const row_kernel SDOT_KERNELS[8][2][2] = {EACH_KERNEL(ENTRY, sdot)};
