// Turning operands into K lanes: staging inputs, packing weights, and the scratch that holds them.
//
// A panel holds PANEL output channels: a row of PANEL K lanes for each step of the sum.
#pragma once

#include "isa.h"

// Declares `name`, this thread's scratch, on a cache line.
#define THREAD_SCRATCH(name, layout, workspace, thread)     \
    const int on_stack = (layout).bytes <= STACK_SCRATCH;   \
    char stack_scratch[on_stack ? (layout).bytes + 64 : 1]; \
    char *const name =                                      \
        on_stack ? cache_aligned(stack_scratch)             \
                 : cache_aligned(workspace) + (layout).shared + (thread) * (layout).bytes

INLINE char *cache_aligned(char *address) { return (char *)(((uintptr_t)address + 63) & ~63ul); }

// What a task needs besides its number.
struct run {
    const void *job;
    const uintptr_t *pointers;
    char *workspace;
    const char *packed;  // NULL if each task packs the weights that it needs
    const void *part;    // the product or phase in hand
};

INLINE int value_bytes(int lane_type) { return 4 >> lane_type; }

// Splits the fastest digit off an index.
INLINE ptrdiff_t take_digit(ptrdiff_t *index, ptrdiff_t base) {
    if (base == 1) return 0;
    ptrdiff_t digit = *index % base;
    *index /= base;
    return digit;
}

// Writes first, first + step, and so on: offsets, or pointers.
INLINE void count_up(void *table, ptrdiff_t first, ptrdiff_t step, ptrdiff_t count) {
    typedef ptrdiff_t four __attribute__((vector_size(4 * sizeof(ptrdiff_t))));
    ptrdiff_t *to = table;
    for (four next = {first, first + step, first + 2 * step, first + 3 * step}; count >= 4;
         count -= 4) {
        memcpy(to, &next, sizeof next);
        next += 4 * step, first += 4 * step, to += 4;
    }
    for (; count > 0; count--, first += step) *to++ = first;
}

// Where a panel of depthwise channels starts: the last overlaps the one before, to be whole.
INLINE ptrdiff_t panel_start(ptrdiff_t channel, ptrdiff_t channels) {
    return MAX(0, MIN(channel, channels - PANEL));
}

// What is subtracted from x's values. As BYTES they only become unsigned.
INLINE int x_shift(const struct factors *f) {
    return f->lane_type != BYTES ? f->x_zero_point : f->x_element == I8 ? -128 : 0;
}

// The staged byte that stands for a real zero.
INLINE int x_zero(const struct factors *f) { return f->x_zero_point - x_shift(f); }

INLINE void stage_word_rows(char *to, ptrdiff_t stride, struct block b, int element,
                            const int32_t *shifts, int shift_step) {
    for (ptrdiff_t r = 0; r < b.rows; r++, to += stride, b.data += b.row_stride) {
        const int16_t shift = shifts[r * shift_step];
        ptrdiff_t c = 0;
#pragma GCC unroll 2
        for (; c + PANEL < b.columns; c += PANEL)
            store_int(to + 2 * c, (vint)(load_words(b.data + c, element) - shift));
        c = b.columns - PANEL;
        store_int(to + 2 * c, (vint)(load_words(b.data + c, element) - shift));
    }
}

// The only shift of bytes is the one that makes them unsigned.
INLINE void stage_byte_rows(char *to, ptrdiff_t stride, struct block b, const int32_t *shifts,
                            int shift_step) {
    typedef int32_t quad __attribute__((vector_size(16)));
    for (; b.rows; b.rows--, to += stride, b.data += b.row_stride, shifts += shift_step) {
        const int32_t flip = *shifts ? 0x80808080 : 0;
        if (b.columns >= 4 * LANES) {
            for (ptrdiff_t next = 0; next < b.columns; next += 4 * LANES) {
                const ptrdiff_t c = MIN(next, b.columns - 4 * LANES);
                store_int(to + c, load_int(b.data + c) ^ flip);
            }
        } else if (HAS_MASKS) {
            if (b.columns) store_first(to, load_first(b.data, b.columns) ^ flip, b.columns);
        } else {
            quad ends[2];
            memcpy(ends, b.data, 16), memcpy(ends + 1, b.data + b.columns - 16, 16);
            ends[0] ^= flip, ends[1] ^= flip;
            memcpy(to, ends, 16), memcpy(to + b.columns - 16, ends + 1, 16);
        }
    }
}

// Stages a block as rows `stride` bytes apart. Integers lose shifts[row * shift_step].
OUTLINE void stage(int lane_type, char *to, ptrdiff_t stride, const struct block *b,
                   const int32_t *shifts, int shift_step) {
    if (lane_type == FLOATS) return load_block(to, stride / 4, *b);
    if (b->column_stride == 1 && lane_type == WORDS && b->columns >= PANEL) {
        if (b->element == I8) stage_word_rows(to, stride, *b, I8, shifts, shift_step);
        else stage_word_rows(to, stride, *b, U8, shifts, shift_step);
        return;
    }
    if (b->column_stride == 1 && lane_type == BYTES && (HAS_MASKS || b->columns >= 16))
        return stage_byte_rows(to, stride, *b, shifts, shift_step);
    if (lane_type == BYTES && b->row_stride == 1 && suits_transpose_8bits(b) && !shift_step &&
        !*shifts)
        return transpose_8bits(to, stride, b->data, b->column_stride, b->columns, b->rows);
    enum { SIDE = 32 };
    const int size = value_bytes(lane_type);
    int32_t wide[SIDE * SIDE];
    for (ptrdiff_t top = 0; top < b->rows; top += SIDE)
        for (ptrdiff_t left = 0; left < b->columns; left += SIDE) {
            struct block part = *b;
            part.data += top * b->row_stride + left * b->column_stride;
            part.rows = MIN(SIDE, b->rows - top);
            part.columns = MIN(SIDE, b->columns - left);
            load_block(wide, SIDE, part);
            for (int r = 0; r < part.rows; r++)
                for (int32_t *v = wide + r * SIDE; v < wide + r * SIDE + part.columns; v += LANES)
                    store_int(
                        v, wrapping_add(load_int(v), splat_int(-shifts[(top + r) * shift_step])));
            store_block(
                (struct block){to + top * stride + left * size, lane_type == WORDS ? U16 : U8,
                               part.rows, part.columns, stride, size},
                wide, SIDE);
        }
}

INLINE void stage_x(const struct factors *f, char *to, ptrdiff_t stride, struct block b) {
    const int32_t shift = x_shift(f);
    if (b.rows > 0) stage(f->lane_type, to, stride, &b, &shift, 0);
}

// Packs weights, whose rows are output channels from `channel`, into a zeroed or full panel. The
// block's first column becomes value `first` of each channel.
OUTLINE void pack_weights(const struct factors *f, char *panel, ptrdiff_t first, struct block b,
                          ptrdiff_t channel) {
    if (f->lane_type == FLOATS)
        return load_block(
            panel + first * PANEL_BYTES, PANEL,
            (struct block){b.data, b.element, b.columns, b.rows, b.column_stride, b.row_stride});
    enum { K_LANES = 64 };
    char rows[PANEL][4 * K_LANES];
    const int size = value_bytes(f->lane_type);
    for (ptrdiff_t left = b.columns; left > 0; left -= b.columns) {
        const ptrdiff_t skipped = first * size % 4;
        char *to = panel + first * size / 4 * PANEL_BYTES;
        b.columns = MIN(left, (4 * K_LANES - skipped) / size);
        const ptrdiff_t k_lanes = ceil_div(skipped + b.columns * size, 4);
        for (int r = 0; r < b.rows; r++) {
            memset(rows[r] + 4 * (k_lanes - 1), 0, 4);
            if (skipped) memcpy(rows[r], to + 4 * r, 4);
        }
        stage(f->lane_type, rows[0] + skipped, sizeof rows[0], &b, f->w_zero_points + channel, 1);
        transpose(to, PANEL_BYTES, rows, sizeof rows[0], b.rows, k_lanes);
        b.data += b.columns * b.column_stride;
        first += b.columns;
    }
}

// One row of a panel, from weights whose output channels are contiguous: a line of floats, or as
// WORDS, two lines of bytes that are `stride` apart and keep their zero points.
INLINE void load_panel_row(vint row[2], const char *from, ptrdiff_t stride, int element) {
    UNROLLED_FOR (int j = 0; j < 2; j++, from += LANES * size_of(element)) {
        row[j] = load_wide(from, element);
        if (!is_float(element))
            row[j] = (row[j] & 0xFFFF) | (vint)((vuint)load_wide(from + stride, element) << 16);
    }
}

// The outputs from `first`, of `count`, for which this tap meets the input.
struct range {
    ptrdiff_t begin, end;
};

INLINE struct range meeting(ptrdiff_t first, ptrdiff_t count, ptrdiff_t stride, ptrdiff_t size) {
    struct range r = {0, count};
    while (r.begin < r.end && first + r.begin * stride < 0) r.begin++;
    while (r.begin < r.end && first + (r.end - 1) * stride >= size) r.end--;
    return r;
}

INLINE ptrdiff_t input_at(const struct axis *axis, ptrdiff_t output, ptrdiff_t tap) {
    return output * axis->stride - axis->before + tap * axis->dilation;
}

INLINE int within(const struct axis *axis, ptrdiff_t input) {
    return input >= 0 && input < axis->inputs;
}
