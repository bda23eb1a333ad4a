// Template of the SDOT and FMLA tiles, which have one shape: 4 bytes of a row of A, picked by
// lane, times 4 bytes of each of 4 columns. Define NAME(), TARGET, ELEMENT, SUMS, LOAD and
// MULTIPLY_ADD, then include this file.

// 8 bytes of depth.
TARGET INLINE void NAME(step)(int pairs, int quads, SUMS acc[TILE_ROWS][4], const ELEMENT **next_a,
                              const ELEMENT **next_b) {
    const ELEMENT *a = *next_a, *b = *next_b;
    __auto_type x = LOAD(3, a);
    __auto_type w = LOAD(4, b);
    UNROLLED_FOR (int q = 0; q < quads; q++)
        UNROLLED_FOR (int i = 0; i < pairs; i++) {
            acc[2 * i][q] = MULTIPLY_ADD(acc[2 * i][q], w.val[q], x.val[i], 0);
            acc[2 * i + 1][q] = MULTIPLY_ADD(acc[2 * i + 1][q], w.val[q], x.val[i], 2);
        }
    w = LOAD(4, b);
    UNROLLED_FOR (int q = 0; q < quads; q++)
        UNROLLED_FOR (int i = 0; i < pairs; i++) {
            acc[2 * i][q] = MULTIPLY_ADD(acc[2 * i][q], w.val[q], x.val[i], 1);
            acc[2 * i + 1][q] = MULTIPLY_ADD(acc[2 * i + 1][q], w.val[q], x.val[i], 3);
        }
    *next_a = a, *next_b = b;
}

TARGET INLINE void NAME(tile)(int pairs, int quads, int steps, struct product p) {
    SUMS acc[TILE_ROWS][4];
    UNROLLED_FOR (int r = 0; r < 2 * pairs; r++, p.start += p.start_step) {
        OPAQUE(p.start);
        UNROLLED_FOR (int q = 0; q < quads; q++) acc[r][q] = (SUMS)vld1q_s32(p.start + 4 * q);
    }

    const ELEMENT *a = p.a, *b = p.b, *end = a + TILE_ROWS * p.depth / sizeof *a;
    do
        UNROLLED_FOR (int i = 0; i < steps; i++) NAME(step)(pairs, quads, acc, &a, &b);
    while (a != end);

    UNROLLED_FOR (int r = 0; r < 2 * pairs; r++)
        UNROLLED_FOR (int q = 0; q < quads; q++)
            vst1q_s32(p.sums + r * BLOCK + 4 * q, (int32x4_t)acc[r][q]);
}

#undef NAME
#undef TARGET
#undef ELEMENT
#undef SUMS
#undef LOAD
#undef MULTIPLY_ADD
