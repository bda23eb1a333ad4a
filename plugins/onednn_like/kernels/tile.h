// The products of one tile: up to TILE_ROWS rows of cells, times one panel, summed in registers.
//
// Each step loads a row of the panel, and broadcasts one cell from each input row. Rows come from
// a table of pointers, a set for each segment, so that a convolution's taps need no copy.
#pragma once

#include "isa.h"

// What all the tiles of a panel share. Sizes are in bytes.
struct sweep {
    vint start[2];
    const char *w;
    const char *const *table_end;
    ptrdiff_t table_step;            // from one segment to the next
    ptrdiff_t first, fours_end, end;  // of a row's cells; a multiple of four lie before fours_end
    // The next panel is fetched a little on every other step, to arrive just in time.
    const char *upcoming;
    ptrdiff_t upcoming_step;
};

// A row's cells are `step` apart. If they are not adjacent, the panel's rows are as far apart.
#define PANEL_STEP(step) ((step) == 4 ? PANEL_BYTES : (step))

INLINE void sum_tile_in_c(int cell, int rows, int step, vint sums[][2], const char *const *table,
                          struct sweep *s) {
    const char *w = s->w;
    UNROLLED for (int i = 0; i < rows; i++) sums[i][0] = s->start[0], sums[i][1] = s->start[1];
    do {
        const char *x[TILE_ROWS];
        UNROLLED for (int i = 0; i < rows; i++) x[i] = table[i];
#pragma GCC unroll 1
        for (ptrdiff_t k = s->first; k != s->end; k += step, w += PANEL_STEP(step)) {
            const vint left = load_int(w), right = load_int(w + sizeof(vint));
            prefetch_far(s->upcoming);
            s->upcoming += s->upcoming_step / 2;
            UNROLLED for (int i = 0; i < rows; i++) {
                const vint cells = broadcast_cell(x[i] + k);
                sums[i][0] = accumulate(cell, sums[i][0], cells, left);
                sums[i][1] = accumulate(cell, sums[i][1], cells, right);
            }
            __asm__("" : "+r"(k));  // One index for all rows, not a pointer for each.
        }
        table += s->table_step / sizeof *table;
    } while (table < s->table_end);
}

#if LANES == 8
// The same loop in assembly. It takes all 16 registers, and compilers spill when it is unrolled.
//
// ymm0, ymm1  a row of the panel     r8 to r13  the input rows     rcx  the panel
// ymm2, ymm3  a cell, and a product  rax        the index in them
#define IF_ROW(i, code) ".if %c[rows] > " #i "\n" code ".endif\n"
#define ROWS(ROW, u) \
    ROW(0, r8, u) ROW(1, r9, u) ROW(2, r10, u) ROW(3, r11, u) ROW(4, r12, u) ROW(5, r13, u)
#define START(i, x, u) IF_ROW(i, "vmovdqa %[left], %[a" #i "]\n vmovdqa %[right], %[b" #i "]\n")
#define POINT(i, x, u) IF_ROW(i, "mov 8*" #i "(%[table]), %%" #x "\n")
#define MULTIPLY(i, x, u)                                          \
    IF_ROW(i, "vbroadcastss %c[step]*" #u "(%%" #x ",%%rax), %%ymm2\n" \
              ".if %c[floats]\n"                                   \
              "vfmadd231ps %%ymm0, %%ymm2, %[a" #i "]\n"           \
              "vfmadd231ps %%ymm1, %%ymm2, %[b" #i "]\n"           \
              ".else\n"                                            \
              "vpmaddwd %%ymm0, %%ymm2, %%ymm3\n"                  \
              "vpmaddwd %%ymm1, %%ymm2, %%ymm2\n"                  \
              "vpaddd %%ymm3, %[a" #i "], %[a" #i "]\n"            \
              "vpaddd %%ymm2, %[b" #i "], %[b" #i "]\n"            \
              ".endif\n")
#define STEP(u) \
    "vmovdqu %c[w_step]*" #u "(%%rcx), %%ymm0\n"    \
    "vmovdqu %c[w_step]*" #u "+32(%%rcx), %%ymm1\n" ROWS(MULTIPLY, u)
#define FETCH \
    ".if %c[step] == 4\n prefetcht1 (%[upcoming])\n add %[upcoming_step], %[upcoming]\n .endif\n"
#define SUMS(i) [a##i] "=&x"(sums[i][0]), [b##i] "=&x"(sums[i][1])

INLINE void sum_tile_in_assembly(int cell, int rows, int step, vint sums[][2],
                                 const char *const *table, struct sweep *s) {
    __asm__ volatile(
        ROWS(START, 0)
        "mov %[w], %%rcx\n"
        "1:\n"  // each segment
        ROWS(POINT, 0)
        "mov %[first], %%rax\n cmp %[fours_end], %%rax\n je 3f\n"
        ".p2align 4\n"
        "2:\n"  // four steps
        FETCH STEP(0) STEP(1) FETCH STEP(2) STEP(3)
        "add $4*%c[w_step], %%rcx\n add $4*%c[step], %%rax\n cmp %[fours_end], %%rax\n jne 2b\n"
        "3:\n"  // single steps
        "cmp %[end], %%rax\n je 4f\n"
        STEP(0)
        "add $%c[w_step], %%rcx\n add $%c[step], %%rax\n jmp 3b\n"
        "4:\n"
        "add %[table_step], %[table]\n cmp %[table_end], %[table]\n jb 1b\n"
        : SUMS(0), SUMS(1), SUMS(2), SUMS(3), SUMS(4), SUMS(5), [table] "+&r"(table),
          [upcoming] "+&r"(s->upcoming)
        : [rows] "i"(rows), [step] "i"(step), [w_step] "i"(PANEL_STEP(step)),
          [floats] "i"(cell == FLOATS), [left] "m"(s->start[0]),
          [right] "m"(s->start[1]), [w] "m"(s->w), [first] "m"(s->first),
          [fours_end] "m"(s->fours_end), [end] "m"(s->end), [table_step] "m"(s->table_step),
          [table_end] "m"(s->table_end), [upcoming_step] "m"(s->upcoming_step)
        : "rax", "rcx", "r8", "r9", "r10", "r11", "r12", "r13", "xmm0", "xmm1", "xmm2", "xmm3",
          "cc", "memory");
}
#undef IF_ROW
#undef ROWS
#undef START
#undef POINT
#undef MULTIPLY
#undef STEP
#undef FETCH
#undef SUMS
#endif

INLINE void sum_tile(int cell, int rows, int step, vint sums[][2], const char *const *table,
                     struct sweep *s) {
#if LANES == 8
    if (cell == FLOATS || !VNNI) return sum_tile_in_assembly(cell, rows, step, sums, table, s);
#endif
    sum_tile_in_c(cell, rows, step, sums, table, s);
}
