// Winograd's input transform, B'dB, for 8 channels of one 4x4 tile of x in any of the layouts.
#pragma once

#include "family.h"

enum { POSITIONS = 16, GROUP_TILES = 4 };

// Where a tile's pixels lie in x.
struct tile_source {
    ptrdiff_t corner;  // in pixels from the start of a plane; it may lie in the padding
    ptrdiff_t width;
    uint32_t inside;  // bit 4 * row + column
};

// Up to 8 consecutive channels of an image.
struct channel_block {
    const uint8_t *x;
    ptrdiff_t pixel_step, channel_step;  // In NCHW44, the second is that of a block of 4.
    int count;
};

// Lanes past the last channel may hold anything, since their weights are zero.
INLINE uint8x8_t load_pixel(enum layout layout, const struct channel_block *b, ptrdiff_t pixel) {
    const uint8_t *from = b->x + pixel * b->pixel_step;
    if (layout == NHWC)
        return b->count == 8 ? vld1_u8(from) : vcreate_u8(load_bytes(from, b->count));
    if (layout == NCHW44) {
        const uint8_t *second = from + (b->count > 4) * b->channel_step;
        return vcreate_u8(load_bytes(from, 4) | load_bytes(second, 4) << 32);
    }
    uint64_t bytes = 0;
    for (int c = 0; c < b->count; c++) bytes |= (uint64_t)from[c * b->channel_step] << 8 * c;
    return vcreate_u8(bytes);
}

// A row of 4 pixels from 8 planes, by a transposition.
INLINE void load_planar_row(uint8x8_t pixels[4], const uint8_t *from, ptrdiff_t plane) {
    uint32x4_t words[2] = {vdupq_n_u32(0), vdupq_n_u32(0)};
    UNROLLED_FOR (int h = 0; h < 2; h++) {
        uint32x4_t four = words[h];
        UNROLLED_FOR (int c = 0; c < 4; c++) four[c] = load_bytes(from + (4 * h + c) * plane, 4);
        words[h] = four;
    }
    const uint8x16_t even = vuzp1q_u8((uint8x16_t)words[0], (uint8x16_t)words[1]);
    const uint8x16_t odd = vuzp2q_u8((uint8x16_t)words[0], (uint8x16_t)words[1]);
    const uint8x16_t first = vuzp1q_u8(even, odd), second = vuzp2q_u8(even, odd);
    pixels[0] = vget_low_u8(first), pixels[1] = vget_high_u8(first);
    pixels[2] = vget_low_u8(second), pixels[3] = vget_high_u8(second);
}

INLINE void load_tile(uint8x8_t d[4][4], enum layout layout, const struct channel_block *b,
                      const struct tile_source *t, uint8_t padding) {
    if (t->inside == 0xFFFF && b->count == 8) {
        UNROLLED_FOR (int r = 0; r < 4; r++) {
            const ptrdiff_t first = t->corner + r * t->width;
            if (layout == NCHW) load_planar_row(d[r], b->x + first, b->channel_step);
            else
                UNROLLED_FOR (int c = 0; c < 4; c++) d[r][c] = load_pixel(layout, b, first + c);
        }
        return;
    }
    uint8x8_t edge[POSITIONS];
    for (int i = 0; i < POSITIONS; i++)
        edge[i] = t->inside >> i & 1 ? load_pixel(layout, b, t->corner + i / 4 * t->width + i % 4)
                                     : vdup_n_u8(padding);
    UNROLLED_FOR (int i = 0; i < POSITIONS; i++) d[i / 4][i % 4] = edge[i];
}

// Writes each position `step` bytes after the last: 8 int16, or two vectors of 4 floats that lie
// a group of tiles apart.
INLINE void transform_tile(char *to, ptrdiff_t step, const uint8x8_t d[4][4], uint8_t flip,
                           bool to_float) {
    int16x8_t rows[4][4];
    UNROLLED_FOR (int c = 0; c < 4; c++) {
        int8x8_t v[4];
        UNROLLED_FOR (int r = 0; r < 4; r++) v[r] = (int8x8_t)(d[r][c] ^ flip);
        rows[0][c] = vsubl_s8(v[0], v[2]), rows[1][c] = vaddl_s8(v[1], v[2]);
        rows[2][c] = vsubl_s8(v[2], v[1]), rows[3][c] = vsubl_s8(v[3], v[1]);
    }
    UNROLLED_FOR (int r = 0; r < 4; r++) {
        const int16x8_t *v = rows[r],
                        done[4] = {v[0] - v[2], v[1] + v[2], v[2] - v[1], v[3] - v[1]};
        UNROLLED_FOR (int c = 0; c < 4; c++, to += step) {
            OPAQUE(to);
            if (to_float) {
                vst1q_f32((float *)to, vcvtq_f32_s32(vmovl_s16(vget_low_s16(done[c]))));
                vst1q_f32((float *)to + 4 * GROUP_TILES, vcvtq_f32_s32(vmovl_high_s16(done[c])));
            } else {
                vst1q_s16((int16_t *)to, done[c]);
            }
        }
    }
}
