// Copying rows of a plane of x, with their padding, to where a kernel can read past their ends.
#include "family.h"

INLINE void put_one(void *to, ptrdiff_t offset, int8_t value, bool wide) {
    if (wide) ((int16_t *)to)[offset] = value;
    else ((int8_t *)to)[offset] = value;
}

INLINE void put_eight(void *to, ptrdiff_t offset, int8x8_t values, bool wide) {
    if (wide) vst1q_s16((int16_t *)to + offset, vmovl_s8(values));
    else vst1_s8((int8_t *)to + offset, values);
}

// In both of these, the last vector overlaps the one before it.
INLINE void fill(void *to, ptrdiff_t begin, ptrdiff_t end, int8_t value, bool wide) {
    if (end - begin < 8)
        for (ptrdiff_t i = begin; i < end; i++) put_one(to, i, value, wide);
    else
        for (ptrdiff_t i = begin; i < end; i += 8)
            put_eight(to, MIN(i, end - 8), vdup_n_s8(value), wide);
}

INLINE void copy(void *to, ptrdiff_t offset, const uint8_t *from, ptrdiff_t count, uint8_t flip,
                 bool wide) {
    if (count < 8) {
        for (ptrdiff_t i = 0; i < count; i++) put_one(to, offset + i, from[i] ^ flip, wide);
        return;
    }
    ptrdiff_t i = 0;
    for (; i + 16 <= count; i += 16) {
        const int8x16_t bytes = (int8x16_t)(vld1q_u8(from + i) ^ flip);
        if (wide) {
            vst1q_s16((int16_t *)to + offset + i, vmovl_s8(vget_low_s8(bytes)));
            vst1q_s16((int16_t *)to + offset + i + 8, vmovl_high_s8(bytes));
        } else {
            vst1q_s8((int8_t *)to + offset + i, bytes);
        }
    }
    for (; i < count; i += 8) {
        const ptrdiff_t next = MIN(i, count - 8);
        put_eight(to, offset + next, (int8x8_t)(vld1_u8(from + next) ^ flip), wide);
    }
}

INLINE void stage_row(const struct job *job, void *to, const uint8_t *plane, ptrdiff_t y,
                      ptrdiff_t left, ptrdiff_t count, int depth, bool wide) {
    const int8_t zero = signed_zero_point(job);
    const struct span inside =
        span_within(left, count, is_within(y, job->height.in) * job->width.in);
    if (inside.begin < inside.end)
        copy(to, inside.begin * depth, plane + (y * job->width.in + left + inside.begin) * depth,
             (inside.end - inside.begin) * depth, sign_flip(job->x_element), wide);
    fill(to, 0, inside.begin * depth, zero, wide);
    fill(to, inside.end * depth, count * depth, zero, wide);
}

void stage_wide_row(const struct job *job, int16_t *to, const uint8_t *plane, ptrdiff_t y,
                    ptrdiff_t left, ptrdiff_t count, int depth) {
    stage_row(job, to, plane, y, left, count, depth, true);
}

void stage_byte_row(const struct job *job, int8_t *to, const uint8_t *plane, ptrdiff_t y,
                    ptrdiff_t left, ptrdiff_t count) {
    stage_row(job, to, plane, y, left, count, 1, false);
}
