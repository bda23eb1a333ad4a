// The kernels that both CPU plugins share, with NEON for the steps that GCC scalarises.
#pragma once

#include "neon.h"

#define clamp clamp
INLINE float32x4_t clamp(float32x4_t v, float32x4_t lowest, float32x4_t highest) {
    return vminq_f32(vmaxq_f32(v, lowest), highest);
}

#define at_least vmaxq_f32
#define at_most vminq_f32
#define nearest_int vcvtnq_s32_f32
#define fused_multiply_add(a, b, sum) vfmaq_f32(sum, a, b)
#define multiply_add fused_multiply_add

INLINE uint8x8_t load_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (uint8x8_t)vdup_n_u32(word);
}

#define load_i8(from) vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)load_word(from))))
#define load_u8(from) ((int32x4_t)vmovl_u16(vget_low_u16(vmovl_u8(load_word(from)))))
#define load_u16(from) ((int32x4_t)vmovl_u16(vld1_u16((const uint16_t *)(from))))
#define load_f16(from) vcvt_f32_f16((float16x4_t)vld1_u16((const uint16_t *)(from)))
#define store_16(to, v) vst1_s16((int16_t *)(to), vmovn_s32(v))
#define store_f16(to, v) vst1_u16((uint16_t *)(to), (uint16x4_t)vcvt_f16_f32(v))

#define store_8 store_8
INLINE void store_8(void *to, int32x4_t v) {
    const int16x4_t halves = vmovn_s32(v);
    const int32_t word = ((int32x2_t)vmovn_s16(vcombine_s16(halves, halves)))[0];
    memcpy(to, &word, sizeof word);
}

#define store_quantised store_quantised
INLINE void store_quantised(char *to, float32x4_t first, float32x4_t second, int zero_point,
                            int is_signed) {
    const float32x4_t lowest = vdupq_n_f32((is_signed ? INT8_MIN : 0) - zero_point);  // for NaN
    const int16x8_t levels = vuzp1q_s16((int16x8_t)nearest_int(vmaxnmq_f32(first, lowest)),
                                        (int16x8_t)nearest_int(vmaxnmq_f32(second, lowest)));
    vst1_s8((int8_t *)to, vadd_s8(vmovn_s16(levels), vdup_n_s8(zero_point)));
}

#include "epilogue_operator.h"
#include "relayout.h"
