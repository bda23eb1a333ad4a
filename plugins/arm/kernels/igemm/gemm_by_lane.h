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

TARGET INLINE void NAME(tile)(int pairs, int quads, int steps, struct product *p) {
    SUMS acc[TILE_ROWS][4];
    int32x4_t bits[TILE_ROWS][4];
    load_start(p, bits, 0, 2 * pairs, quads);
    UNROLLED_FOR (int r = 0; r < 2 * pairs; r++)
        UNROLLED_FOR (int q = 0; q < quads; q++) acc[r][q] = (SUMS)bits[r][q];

    const ELEMENT *a = p->a, *b = p->b, *end = a + TILE_ROWS * p->depth / sizeof *a;
    do
        UNROLLED_FOR (int i = 0; i < steps; i++) NAME(step)(pairs, quads, acc, &a, &b);
    while (a != end);
    p->a = a;

    UNROLLED_FOR (int r = 0; r < 2 * pairs; r++)
        UNROLLED_FOR (int q = 0; q < quads; q++) bits[r][q] = (int32x4_t)acc[r][q];
    store_rows(p, bits, 2 * pairs, quads, sizeof *a == 1 && pairs == 3);
}

#undef NAME
#undef TARGET
#undef ELEMENT
#undef SUMS
#undef LOAD
#undef MULTIPLY_ADD
