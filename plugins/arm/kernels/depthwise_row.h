// Template of the depthwise kernel: a row of outputs, 8 pixels by 8 channels at a time.
//
// Define NAME(), TARGET, PIXEL_BYTES (between staged pixels), LINES_OF_3 (staged lines under a
// filter 3 high), SUMS, HALF (8 channels of a pixel or a tap), LOAD_HALF() and MULTIPLY_ADD(),
// then include this file. A size of 0 is read from the row instead. With a constant width,
// each staged pixel is loaded once for all the taps that meet it.

TARGET INLINE void NAME(row_of)(int lines, int width, int stride, struct row r) {
    enum { MOST_LINES = 3, MOST_WIDTH = 7 };
    for (int half = 0; half < 2; half++, r.staged += r.half_bytes, r.weights += r.weight_half_bytes) {
        const HALF *filter = (const HALF *)r.weights;
        const SUMS start[2] = {(SUMS)vld1q_s32(r.start + 8 * half),
                               (SUMS)vld1q_s32(r.start + 8 * half + 4)};
        HALF w[MOST_LINES][MOST_WIDTH];
        UNROLLED for (int l = 0; l < lines; l++) UNROLLED for (int k = 0; k < width; k++)
            w[l][k] = LOAD_HALF(filter + l * width + k);

        const ptrdiff_t pixel_step = (stride ? stride : r.stride) * PIXEL_BYTES;
        const char *corner = r.staged;
        int32_t *sums = r.sums + 8 * half;
        for (ptrdiff_t left = r.pixels; left > 0; left -= PIXELS) {
            SUMS acc[PIXELS][2];
            UNROLLED for (int p = 0; p < PIXELS; p++) acc[p][0] = start[0], acc[p][1] = start[1];

#define SLIDE(x, w)                                                                      \
    UNROLLED for (int j = 0; j < (PIXELS - 1) * stride + width; j++) {                   \
        const HALF pixel = LOAD_HALF(x + j * PIXEL_BYTES);                               \
        UNROLLED for (int k = 0; k < width; k++)                                         \
            if (j >= k && (j - k) % stride == 0 && (j - k) / stride < PIXELS)            \
                MULTIPLY_ADD(acc[(j - k) / stride], pixel, w[k]);                        \
    }
            const char *x = corner;
            const HALF *tap = filter;
            UNROLLED for (int l = 0; l < lines; l++, x += r.line_step) {
                OPAQUE(x);
                SLIDE(x, w[l]);
            }
            for (ptrdiff_t l = 0; l < (lines ? 0 : r.lines); l++, x += r.line_step) {
                UNROLLED for (int k = 0; k < width; k++) w[0][k] = LOAD_HALF(tap++);
                if (width) SLIDE(x, w[0]);
                for (ptrdiff_t k = 0; k < (width ? 0 : r.width); k++) {
                    const HALF weight = LOAD_HALF(tap++);
                    const char *first = x + k * r.dilation * PIXEL_BYTES;
                    UNROLLED for (int p = 0; p < PIXELS; p++)
                        MULTIPLY_ADD(acc[p], LOAD_HALF(first + p * pixel_step), weight);
                }
            }
#undef SLIDE

            UNROLLED for (int p = 0; p < PIXELS; p++) {
                vst1q_s32(sums + p * BLOCK, (int32x4_t)acc[p][0]);
                vst1q_s32(sums + p * BLOCK + 4, (int32x4_t)acc[p][1]);
            }
            corner += PIXELS * pixel_step, sums += PIXELS * BLOCK;
            OPAQUE(sums);
        }
    }
}

#define SPECIALISE(name, lines, width, stride)                    \
    TARGET static void NAME(name)(const struct row *r) {          \
        NAME(row_of)(lines, width, stride, *r);                   \
    }
SPECIALISE(3x3, LINES_OF_3, 3, 1)
SPECIALISE(3x3_s2, LINES_OF_3, 3, 2)
SPECIALISE(5, 0, 5, 1)
SPECIALISE(5_s2, 0, 5, 2)
SPECIALISE(s1, 0, 0, 1)
SPECIALISE(any, 0, 0, 0)
#undef SPECIALISE

static row_kernel NAME(kernel)(const struct job *job, bool has_3_rows) {
    const struct axis *w = &job->width;
    const bool is_common = w->dilation == 1 && w->stride <= 2;
    if (is_common && w->kernel == 3 && has_3_rows) return w->stride == 1 ? NAME(3x3) : NAME(3x3_s2);
    if (is_common && w->kernel == 5) return w->stride == 1 ? NAME(5) : NAME(5_s2);
    return w->stride == 1 ? NAME(s1) : NAME(any);
}

#undef NAME
#undef TARGET
#undef PIXEL_BYTES
#undef LINES_OF_3
#undef SUMS
#undef HALF
#undef LOAD_HALF
#undef MULTIPLY_ADD
