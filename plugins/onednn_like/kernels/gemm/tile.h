// The products of one tile: up to TILE_ROWS rows of K lanes, times a panel or two, in registers.
//
// Each step loads a row of each panel, and broadcasts one K lane from each input row. Rows come
// from a table of pointers, a set for each segment, so that a convolution's taps need no copy.
#pragma once

#include "isa.h"

typedef vint tile_sums[TILE_PANELS][TILE_ROWS][2];

// What all the tiles of those panels share. Sizes are in bytes.
struct sweep {
    vint start[TILE_PANELS][2];
    const char *w;
    ptrdiff_t w_gap;  // to the second panel
    const char *const *table_end;
    ptrdiff_t table_step;             // from one segment to the next
    ptrdiff_t first, fours_end, end;  // of a row's K lanes; a multiple of four lie before fours_end
    // The next panels are fetched a little at a time, to arrive just in time.
    const char *upcoming;
    ptrdiff_t upcoming_step, stream_gap;  // The first is for two steps of the sum.
    int streams, halves;                  // constants; a last panel may need only one half
};

// A row's K lanes are `step` apart. If they are not adjacent, the panel's rows are as far apart.
#define PANEL_STEP(step) ((step) == 4 ? PANEL_BYTES : (step))

#define EACH_PANEL UNROLLED_FOR (int n = 0; n < panels; n++)
#define EACH_ROW UNROLLED_FOR (int i = 0; i < rows; i++)
#define EACH_HALF UNROLLED_FOR (int j = 0; j < 2; j++)
// A count that is read from a struct becomes a constant too late for Clang to keep sums in
// registers.
#define EACH_USED_HALF \
    EACH_HALF          \
        if (j < s->halves)

INLINE void sum_tile_in_c(int lane_type, int panels, int rows, int step, tile_sums sums,
                          const char *const *table, struct sweep *s) {
    const char *w = s->w;
    EACH_PANEL
        EACH_ROW
            EACH_HALF
                sums[n][i][j] = s->start[n][j];
    do {
        const char *x[TILE_ROWS];
        EACH_ROW
            x[i] = table[i];
#pragma GCC unroll 1
        for (ptrdiff_t k = s->first; k != s->end; k += step, w += PANEL_STEP(step)) {
            vint weights[TILE_PANELS][2];
            EACH_PANEL
                EACH_USED_HALF
                    weights[n][j] = load_int(w + n * s->w_gap + j * sizeof(vint));
            UNROLLED_FOR (int i = 0; i < TILE_PANELS; i++)
                if (i < s->streams) prefetch_far(s->upcoming + i * s->stream_gap);
            s->upcoming += s->upcoming_step / 2;
            EACH_ROW {
                if (lane_type == FLOATS && s->halves == 1) {
                    sums[0][i][0] = accumulate_broadcast(sums[0][i][0], x[i] + k, weights[0][0]);
                    continue;
                }
                const vint k_lanes = broadcast_k_lane(x[i] + k);
                EACH_PANEL
                    EACH_USED_HALF
                        sums[n][i][j] =
                            accumulate(lane_type, sums[n][i][j], k_lanes, weights[n][j]);
            }
            __asm__("" : "+r"(k), "+r"(w));  // One index for all rows, not a pointer for each.
        }
        table += s->table_step / sizeof *table;
    } while (table < s->table_end);
}

#if LANES == 8
// The same loop in assembly. It takes all 16 registers, and compilers spill when it is unrolled.
//
// ymm0, ymm1  a row of the panel     r8 to r13  the input rows     rcx  the panel
// ymm2, ymm3  a K lane, and a product  rax        the index in them
// clang-format off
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

INLINE void sum_tile_in_assembly(int lane_type, int rows, int step, vint sums[][2],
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
          [floats] "i"(lane_type == FLOATS), [left] "m"(s->start[0][0]),
          [right] "m"(s->start[0][1]), [w] "m"(s->w), [first] "m"(s->first),
          [fours_end] "m"(s->fours_end), [end] "m"(s->end), [table_step] "m"(s->table_step),
          [table_end] "m"(s->table_end), [upcoming_step] "m"(s->upcoming_step)
        : "rax", "rcx", "r8", "r9", "r10", "r11", "r12", "r13", "xmm0", "xmm1", "xmm2", "xmm3",
          "cc", "memory");
}
// clang-format on
#undef IF_ROW
#undef ROWS
#undef START
#undef POINT
#undef MULTIPLY
#undef STEP
#undef FETCH
#undef SUMS
#endif

INLINE void sum_tile(int lane_type, int panels, int rows, int step, tile_sums sums,
                     const char *const *table, struct sweep *s) {
#if LANES == 8
    if (lane_type == FLOATS || !VNNI)
        return sum_tile_in_assembly(lane_type, rows, step, sums[0], table, s);
#endif
    sum_tile_in_c(lane_type, panels, rows, step, sums, table, s);
}
