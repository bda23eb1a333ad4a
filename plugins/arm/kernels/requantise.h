// From int32 sums to bytes, in registers and to the bit.
//
// Rounding is monotonic, so clamping the integers to rounded bounds is clamping t. Python has made
// sure that the scales are too small for t to overflow, and family.c that no bias is NaN. So t is
// never NaN.
#pragma once

#include "neon.h"

// All but the last only saturate. TO_PLAIN_UINT8 has no zero point to add.
enum narrowing { TO_INT8, TO_UINT8, TO_PLAIN_UINT8, WITHIN_BOUNDS };

struct requantiser {
    int16x8_t zero_point;
    int8x16_t zero_byte;
    int16x8_t lowest, highest;
    enum narrowing narrowing;
    bool has_bias;  // a float one
};

// What differs from lane to lane, among 16 outputs.
struct lanes {
    float32x4_t scale[4];
    float32x4_t bias[4];  // a float bias over out's scale, where there is one
};

// Rows of 8-bit outputs, from some channel on.
struct byte_rows {
    uint8_t *out;
    ptrdiff_t pitch;
    const struct lanes *lanes;
    const struct requantiser *requantiser;
};

INLINE struct requantiser requantiser_of(const struct job *job) {
    const int zero_point = job->epilogue.out.zero_point;
    const int lowest = vcvtns_s32_f32(job->lowest), highest = vcvtns_s32_f32(job->highest);
    enum narrowing narrowing = zero_point ? TO_UINT8 : TO_PLAIN_UINT8;
    if (job->epilogue.out.element == I8) narrowing = TO_INT8;
    if ((int64_t)highest - lowest < UINT8_MAX) narrowing = WITHIN_BOUNDS;
    return (struct requantiser){vdupq_n_s16(zero_point),
                                vdupq_n_s8(zero_point),
                                vdupq_n_s16(lowest),
                                vdupq_n_s16(highest),
                                narrowing,
                                job->epilogue.bias.slot >= 0};
}

// Runs a statement in which `narrowing` is the requantiser's, as a constant.
// clang-format off
#define NARROWING_AS(kind, statement) { const enum narrowing narrowing = kind; statement; }
#define WITH_NARROWING(requantiser, statement)                                                 \
    {                                                                                          \
        const enum narrowing wanted = (requantiser).narrowing;                                 \
        if (wanted == TO_PLAIN_UINT8) NARROWING_AS(TO_PLAIN_UINT8, statement)                  \
        else if (wanted == TO_INT8) NARROWING_AS(TO_INT8, statement)                           \
        else if (wanted == TO_UINT8) NARROWING_AS(TO_UINT8, statement)                         \
        else NARROWING_AS(WITHIN_BOUNDS, statement)                                            \
    }
// clang-format on

INLINE int16x8_t nearest_levels(const float32x4_t t[2], const struct requantiser *r,
                                enum narrowing narrowing) {
    const int16x8_t levels =
        vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(t[0])), vcvtnq_s32_f32(t[1]));
    if (narrowing == WITHIN_BOUNDS) return vminq_s16(vmaxq_s16(levels, r->lowest), r->highest);
    return narrowing == TO_PLAIN_UINT8 ? levels : vqaddq_s16(levels, r->zero_point);
}

// The bytes of 2 or 4 `quads` of t, which is in units of out's scale.
INLINE uint8x16_t narrowed(const float32x4_t t[4], int quads, const struct requantiser *r,
                           enum narrowing narrowing) {
    const int16x8_t low = nearest_levels(t, r, narrowing);
    const int16x8_t high = quads == 4 ? nearest_levels(t + 2, r, narrowing) : low;
    if (narrowing == WITHIN_BOUNDS)
        return (uint8x16_t)vaddq_s8(vuzp1q_s8((int8x16_t)low, (int8x16_t)high), r->zero_byte);
    if (narrowing == TO_INT8) return (uint8x16_t)vqmovn_high_s16(vqmovn_s16(low), high);
    return vqmovun_high_s16(vqmovun_s16(low), high);
}
