// Template of the depthwise kernel: rows of outputs, 8 pixels by 8 channels at a time.
//
// Define NAME(), TARGET, VECTORS (in 8 channels of a pixel or a tap), PHASED (a line holds several
// rows of x), WHOLE_3X3 (a 3x3 filter stays in registers), SUMS and MULTIPLY_ADD(), then
// include this file. A size of 0 is read from the rows instead.

// Loading these each time keeps the vector pipes free, where copying a register would not.
TARGET INLINE void NAME(open)(SUMS acc[2], const int32_t **start) {
    OPAQUE(*start);
    acc[0] = (SUMS)vld1q_s32(*start), acc[1] = (SUMS)vld1q_s32(*start + 4);
}

TARGET INLINE void NAME(close)(const SUMS acc[2], int32_t *sums) {
    vst1q_s32(sums, (int32x4_t)acc[0]);
    vst1q_s32(sums + 4, (int32x4_t)acc[1]);
}

// Column `j` of a line, for all the taps that meet it. Vectors are loaded in pairs.
TARGET INLINE void NAME(column)(int width, int stride, int j, SUMS acc[PIXELS][2],
                                int8x16_t pair[2], const int8_t *x, const int8x16_t *w) {
    const int vector = j * VECTORS, vectors = ((PIXELS - 1) * stride + width) * VECTORS;
    if (vector % 2 == 0 && vector + 1 < vectors) load_pair(pair, x + 16 * vector);
    else if (vector % 2 == 0) load_vectors(pair, 1, x + 16 * vector);
    const int8x16_t *pixel = pair + vector % 2;
    UNROLLED_FOR (int k = 0; k < width; k++, w += VECTORS)
        if (j >= k && (j - k) % stride == 0 && (j - k) / stride < PIXELS)
            MULTIPLY_ADD(acc[(j - k) / stride], pixel, w);
}

// A tile under a filter that is all in registers. Column by column, only a few sums are open.
TARGET INLINE void NAME(sweep)(int lines, int width, int stride, const int8_t *corner,
                               ptrdiff_t line_step, const int8x16_t *w, const int32_t *start,
                               int32_t *sums) {
    SUMS acc[PIXELS][2];
    int8x16_t pairs[3][2];
    const int8_t *x[3] = {corner, corner + line_step, corner + 2 * line_step};
    UNROLLED_FOR (int l = 0; l < lines; l++) OPAQUE(x[l]);
    UNROLLED_FOR (int j = 0; j < (PIXELS - 1) * stride + width; j++) {
        if (j % stride == 0 && j / stride < PIXELS) NAME(open)(acc[j / stride], &start);
        UNROLLED_FOR (int l = 0; l < lines; l++)
            NAME(column)(width, stride, j, acc, pairs[l], x[l], w + l * width * VECTORS);
        const int done = j - (width - 1);
        if (done >= 0 && done % stride == 0)
            NAME(close)(acc[done / stride], sums + done / stride * BLOCK);
    }
}

// One line under a filter of constant width.
TARGET INLINE void NAME(slide)(int width, int stride, SUMS acc[PIXELS][2], const int8_t *x,
                               const int8_t *taps) {
    int8x16_t pair[2], w[MOST_TAP_VECTORS];
    load_vectors(w, width * VECTORS, taps);
    OPAQUE(x);
    UNROLLED_FOR (int j = 0; j < (PIXELS - 1) * stride + width; j++)
        NAME(column)(width, stride, j, acc, pair, x, w);
}

// One line under any filter.
TARGET INLINE void NAME(gather)(ptrdiff_t stride, const struct rows *r, SUMS acc[PIXELS][2],
                                const int8_t *x, const int8_t *tap) {
    enum { PIXEL_BYTES = 16 * VECTORS };
    const int8_t *end = tap + r->width * PIXEL_BYTES;
    do {
        int8x16_t w[VECTORS], pixel[VECTORS];
        load_vectors(w, VECTORS, tap);
        UNROLLED_FOR (int p = 0; p < PIXELS; p++) {
            load_vectors(pixel, VECTORS, x + p * stride * PIXEL_BYTES);
            MULTIPLY_ADD(acc[p], pixel, w);
        }
        x += r->dilation * PIXEL_BYTES, tap += PIXEL_BYTES;
    } while (tap != end);
}

// A tile under any number of lines.
TARGET INLINE void NAME(by_lines)(int width, int stride, const struct rows *r, size_t lines,
                                  const int8_t *x, const int8_t *taps, int32_t *sums) {
    SUMS acc[PIXELS][2];
    const int32_t *start = r->start;
    UNROLLED_FOR (int p = 0; p < PIXELS; p++) NAME(open)(acc[p], &start);
    do {
        // A wide filter goes in two parts, so that its taps fit beside the sums.
        const int first = width * VECTORS > MOST_TAP_VECTORS ? width / 2 : 0;
        const int skip = first * 16 * VECTORS;
        if (first) NAME(slide)(first, stride, acc, x, taps);
        if (width) NAME(slide)(width - first, stride, acc, x + skip, taps + skip);
        else NAME(gather)(stride ? stride : r->stride, r, acc, x, taps);
        x += r->line_step, taps += (width ? width : r->width) * 16 * VECTORS;
    } while (--lines);
    UNROLLED_FOR (int p = 0; p < PIXELS; p++) NAME(close)(acc[p], sums + p * BLOCK);
}

// 8 channels of one row, whose window starts at this row of the line at `corner`.
TARGET INLINE void NAME(row)(int lines, int width, int stride, const struct rows *r, size_t phase,
                             const int8_t *corner, int32_t *sums) {
    const int8_t *filter = r->weights + phase * 2 * r->weight_half_bytes;
    const size_t window_lines = PHASED ? (phase + r->extent + 3) / 4 : r->height;
    const int32_t *end = sums + r->pixels * BLOCK;
    int8x16_t w[MOST_TAP_VECTORS];
    load_vectors(w, lines * width * VECTORS, filter);
    do {
        // Or else GCC would keep the low half of each tap in a register of its own, and spill.
        UNROLLED_FOR (int i = 0; i < lines * width * VECTORS; i++) __asm__("" : "+w"(w[i]));
        if (lines) NAME(sweep)(lines, width, stride, corner, r->line_step, w, r->start, sums);
        else NAME(by_lines)(width, stride, r, window_lines, corner, filter, sums);
        corner += PIXELS * (stride ? stride : r->stride) * 16 * VECTORS, sums += PIXELS * BLOCK;
        OPAQUE(sums);
    } while (sums < end);
}

// Rows go in order, since the last tile of each spills over into the next one's sums.
TARGET INLINE void NAME(rows)(int lines, int width, int stride, struct rows r) {
    for (int half = 0; half < 2; half++) {
        int32_t *sums = r.sums + 8 * half;
        for (size_t y = r.top; y < r.bottom; y += r.row_stride, sums += r.pixels * BLOCK) {
            const size_t line = PHASED ? y >> r.pitch_shift : y;
            const size_t phase = PHASED ? y - (line << r.pitch_shift) : 0;
            NAME(row)(lines, width, stride, &r, phase, r.staged + line * r.line_bytes, sums);
        }
        r.staged += r.line_bytes / 2, r.weights += r.weight_half_bytes, r.start += 8;
    }
}

#define SPECIALISE(name, lines, width, stride)                                        \
    TARGET static void NAME(name)(const struct rows *r) {                             \
        _Static_assert(lines * width * VECTORS <= MOST_TAP_VECTORS, "too many taps"); \
        NAME(rows)(lines, width, stride, *r);                                         \
    }
#if WHOLE_3X3
SPECIALISE(3x3, 3, 3, 1)
SPECIALISE(3x3_s2, 3, 3, 2)
#endif
SPECIALISE(3, 0, 3, 1)
SPECIALISE(3_s2, 0, 3, 2)
SPECIALISE(5, 0, 5, 1)
SPECIALISE(5_s2, 0, 5, 2)
SPECIALISE(7, 0, 7, 1)
SPECIALISE(s1, 0, 0, 1)
SPECIALISE(any, 0, 0, 0)
#undef SPECIALISE

static rows_kernel NAME(kernel)(const struct job *job) {
    const struct axis *w = &job->width;
    const bool is_common = w->dilation == 1 && w->stride <= 2;
#if WHOLE_3X3
    if (is_common && w->kernel == 3 && job->height.kernel == 3)
        return w->stride == 1 ? NAME(3x3) : NAME(3x3_s2);
#endif
    if (is_common && w->kernel == 3) return w->stride == 1 ? NAME(3) : NAME(3_s2);
    if (is_common && w->kernel == 5) return w->stride == 1 ? NAME(5) : NAME(5_s2);
    if (is_common && w->kernel == 7 && w->stride == 1) return NAME(7);
    return w->stride == 1 ? NAME(s1) : NAME(any);
}

#undef NAME
#undef TARGET
#undef VECTORS
#undef PHASED
#undef WHOLE_3X3
#undef SUMS
#undef MULTIPLY_ADD
