// Exact products of bytes without VNNI: multiplying what gemm/screening.h has made safe.
//
// Tile    Up to 6 rows by a panel. The registers hold one group's 16-bit sums, which are then
//         widened and added to 32-bit sums in L1. That takes 9 or 10 instructions for 128
//         products, where WORDS take 16, and saturating kernels 12.
// Packed  As for VNNI, with each segment padded to whole groups. A matrix ends with its limits.
#pragma once

#include "gemm/microkernel.h"
#include "gemm/packing.h"

#if SCREENS
#include "gemm/screening.h"

enum { GROUP_K_LANES = GROUP / 4, GROUP_BYTES = GROUP_K_LANES * PANEL_BYTES, TILE_PAIRS = 3 };

INLINE struct limits *limits_of(const struct product *p, const char *packed, ptrdiff_t matrix) {
    const ptrdiff_t size = round_up(sizeof(struct limits) + 12 * p->segments * p->k_lanes, 64);
    return (struct limits *)(packed + p->packed_offset + (matrix + 1) * p->matrix_bytes - size);
}

// The largest sums of squares of a group's weights: of all four K lanes, and of each two. Both are
// for the lanes' first pairs of values, and for their last.
struct weight_peaks {
    vint whole[2], halves[2][2], centred[2];
};

// Raises the peaks by a vector of channels, adds their weights to `total`, and stores them in their
// form. Where x is unsigned, positive and negative weights pull apart, and so count separately.
INLINE void finish_group(int is_centred, char *w, vint *total, struct weight_peaks *peaks) {
    vint all[2][2] = {0}, negative[2][2] = {0};
    UNROLLED_FOR (int k = 0; k < GROUP_K_LANES; k++, w += PANEL_BYTES) {
        const vint k_lanes = load_int(w);
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            const vint value = (vint)((vuint)k_lanes << (24 - 8 * i)) >> 24;
            *total += value;
            all[k / 2][i / 2] += value * value;
            negative[k / 2][i / 2] += value * value & (value < 0);
        }
        if (is_centred) store_int(w, k_lanes ^ (int32_t)SIGNS);
    }
#define RAISE(peak, all, negative) peak = larger_int(peak, larger_int(negative, (all) - (negative)))
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        RAISE(peaks->whole[i], all[0][i] + all[1][i], negative[0][i] + negative[1][i]);
        RAISE(peaks->centred[i], all[0][i] + all[1][i], splat_int(0));
        RAISE(peaks->halves[0][i], all[0][i], negative[0][i]);
        RAISE(peaks->halves[1][i], all[1][i], negative[1][i]);
    }
#undef RAISE
}

INLINE int32_t limits_for(int is_centred, const vint peaks[2]) {
    return limit_for(is_centred, largest_lane(peaks[0])) |
           (uint32_t)limit_for(is_centred, largest_lane(peaks[1])) << 16;
}

// Goes over one packed block of the sum. The form suits this x, but is right for any.
static void find_limits_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct gemm_job *job = run->job;
    const struct product *p = run->part;
    const ptrdiff_t block = take_digit(&task, depth_blocks(p));
    const ptrdiff_t matrix = repeat_at(job, task, 1).matrix;
    const struct depth d = depth_block(p, block);
    const int is_centred = x_zero(&job->factors) >= LOWEST_CENTRED_ZERO;
    struct limits *const limits = limits_of(p, run->workspace, matrix);
    char *const first = run->workspace + packed_offset(BYTES, p, matrix, block, d);
    const ptrdiff_t bytes = panel_bytes(BYTES, p, d);
    if (!block) limits->is_centred = is_centred;
    for (ptrdiff_t k = 0; k < d.segments * d.k_lanes; k += GROUP_K_LANES) {
        struct weight_peaks peaks = {0};
        for (ptrdiff_t half = 0; half < 2 * panel_count(&p->conv); half++) {
            char *const totals = first + half / 2 * bytes + half % 2 * sizeof(vint);
            vint total = k ? load_int(totals) : splat_int(0);
            finish_group(is_centred, totals + (1 + k) * PANEL_BYTES, &total, &peaks);
            store_int(totals, total);
        }
        __m128i *const own =
            limits->groups[(d.segment * p->k_lanes + d.k_lane + k) / GROUP_K_LANES];
        const int32_t low = limits_for(0, peaks.halves[0]), high = limits_for(0, peaks.halves[1]);
        own[UNSIGNED] = _mm_set1_epi32(limits_for(0, peaks.whole));
        own[CENTRED] = _mm_set1_epi32(limits_for(1, peaks.centred));
        own[SHORT] = _mm_setr_epi32(low, low, high, high);
    }
}

#define EACH_ROW UNROLLED_FOR (int i = 0; i < rows; i++)
#define EACH_HALF UNROLLED_FOR (int j = 0; j < 2; j++)

// Some K lanes of a group, for `rows` rows: to = from + weight * their products.
INLINE void add_lanes(int form, int rows, int first, int end, const char *const *x,
                      const int32_t *const *starts, const char *w, const vwords *weight,
                      const int32_t *from, int32_t *to) {
    vwords sums[2 * TILE_PAIRS][2];
    UNROLLED_FOR (int k = first; k < end; k++) {
        vint weights[2];
        EACH_HALF {
            weights[j] = load_int(w + k * PANEL_BYTES + j * sizeof(vint));
            PIN_VECTOR(weights[j]);
        }
        EACH_ROW {
            const vint k_lanes = broadcast_k_lane(x[i] + 4 * k);
            if (form == CENTRED && !k) sums[i][1] = (vwords)broadcast_k_lane((char *)starts[i]);
            EACH_HALF {
                const vwords pairs = form == CENTRED ? multiply_bytes(weights[j], k_lanes)
                                                     : multiply_bytes(k_lanes, weights[j]);
                if (k > first) sums[i][j] += pairs;
                else sums[i][j] = form == CENTRED ? sums[i][1] + pairs : pairs;
                PIN_VECTOR(sums[i][j]);
            }
        }
    }
    const vbits factor = (vbits)load_int(hidden((const char *)weight));
    EACH_ROW
        EACH_HALF {
            const vint wide = (vint)SIMD(madd_epi16)((vbits)sums[i][j], factor);
            store_int(to + i * PANEL + j * LANES,
                      wrapping_add(wide, load_int(from + i * PANEL + j * LANES)));
        }
}

struct byte_sweep {
    vint start[2 * TILE_PAIRS][2];
    vwords ones;
    const char *w, *upcoming;
    ptrdiff_t groups, upcoming_step;
};

INLINE void sum_byte_tile(int form, int rows, struct byte_sweep *s, const struct group_pair *pair,
                          const int32_t *from, int32_t *to) {
    const ptrdiff_t groups = s->groups, step = s->upcoming_step;
    const char *w = s->w, *upcoming = s->upcoming;
    for (const struct group_pair *end = pair + groups; pair < end;
         pair++, w += GROUP_BYTES, upcoming += 2 * step, from = to) {
        const char *x[2 * TILE_PAIRS];
        const int32_t *starts[2 * TILE_PAIRS];
        EACH_ROW {
            x[i] = pair[i / 2 * groups].values[i % 2];
            starts[i] = pair[i / 2 * groups].starts + i % 2;
        }
        prefetch_far(upcoming);
        prefetch_far(upcoming + step);
#define ADD_LANES(first, end, from) \
    add_lanes(form, rows, first, end, x, starts, w, &s->ones, (int32_t *)hidden((char *)from), to)
        ADD_LANES(0, form == SHORT ? 2 : 4, from);
        if (form == SHORT) ADD_LANES(2, 4, to);
#undef ADD_LANES
    }
    s->upcoming = upcoming;
}

// Leaves one panel's sums in `p->sums`, which has room for an even number of rows.
INLINE void sum_bytes(int form, const struct screened *x, const struct panel_product *p, int n,
                      vint *fresh) {
    int32_t *const sums = p->sums + n * p->sums_gap;
    const char *const totals = p->panel + n * p->panel_gap;
    const int pairs = (p->rows + 1) / 2, tiles = (pairs + TILE_PAIRS - 1) / TILE_PAIRS;
    const int share = GROUP_K_LANES * p->upcoming_share / 2;
    struct byte_sweep s;
    s.ones = 1 + (vwords){0}, s.w = totals + PANEL_BYTES, s.groups = x->groups;
    if (form == CENTRED && !x->is_centred) {
        for (ptrdiff_t v = 0; v < 2 * GROUP_K_LANES * x->groups; v++)
            fresh[v] = load_int(s.w + v * sizeof(vint)) ^ (int32_t)SIGNS;
        s.w = (const char *)fresh;
    }
    s.upcoming = p->upcoming + n * p->panel_gap;
    s.upcoming_step = MIN(64, (share + tiles - 1) / tiles);
    EACH_HALF {
        vint start = p->output_op ? p->output_op->bias[n][j] : splat_int(0);
        start -= load_int(totals + j * sizeof(vint)) * (p->x_zero - x->centre);
        UNROLLED_FOR (int i = 0; i < 2 * TILE_PAIRS; i++) s.start[i][j] = start;
        for (int32_t *v = sums + j * LANES; p->resume && v < sums + p->rows * PANEL; v += PANEL)
            store_int(v, wrapping_add(load_int(v), start));
    }
    for (int pair = 0; pair < pairs; pair += TILE_PAIRS) {
        int32_t *const to = sums + 2 * pair * PANEL;
        const int32_t *const from = p->resume ? to : (const int32_t *)s.start;
        const struct group_pair *const first = x->pairs + pair * x->groups;
        if (pairs - pair >= 3) sum_byte_tile(form, 6, &s, first, from, to);
        else if (pairs - pair == 2) sum_byte_tile(form, 4, &s, first, from, to);
        else sum_byte_tile(form, 2, &s, first, from, to);
    }
    const vwords sixteens = 16 + (vwords){0};
    for (const struct set_aside *a = x->aside, *end = x->aside_end; a < end; a++) {
        int32_t *const own = sums + a->row * PANEL;
        add_lanes(form, 1, 0, 4, (const char *[]){a->values}, (const int32_t *[]){&a->start},
                  s.w + a->group * GROUP_BYTES, &sixteens, own, own);
    }
}

INLINE void store_summed_rows(const struct panel_product *p, ptrdiff_t first, int panels,
                              int rows) {
    tile_sums sums;
    UNROLLED_FOR (int n = 0; n < panels; n++)
        EACH_ROW
            EACH_HALF
                sums[n][i][j] =
                    load_int(p->sums + n * p->sums_gap + (first + i) * PANEL + j * LANES);
    epilogue_in_registers(TO_LEVELS, p->output_op, p->output_op->offsets + first, panels, rows,
                          sums);
}

INLINE void store_summed(const struct panel_product *p, int panels) {
    ptrdiff_t first = 0;
    for (; first + 4 <= p->rows; first += 4) store_summed_rows(p, first, panels, 4);
    for (; first < p->rows; first++) store_summed_rows(p, first, panels, 1);
}

// Widens the panels into `fresh`, in the order of widen_rows, and multiplies those.
INLINE void multiply_as_words(const struct screened *x, struct panel_product m, vint *fresh) {
    const vint flip = splat_int(x->is_centred ? (int32_t)SIGNS : 0);
    const char *const bytes = m.panel;
    m.panel = (const char *)fresh, m.segments = 1, m.k_lanes = 2 * GROUP_K_LANES * x->groups;
    for (int n = 0; n < m.panels; n++) {
        const char *w = bytes + n * m.panel_gap + PANEL_BYTES;
        for (ptrdiff_t k = 0; k < m.k_lanes; k += 2, w += PANEL_BYTES, fresh += 4)
            EACH_HALF {
                const vwords both = (vwords)(load_int(w + j * sizeof(vint)) ^ flip);
                fresh[j] = (vint)(both << 8 >> 8), fresh[2 + j] = (vint)(both >> 8);
            }
    }
    m.panel_gap = m.k_lanes * PANEL_BYTES, m.upcoming_share /= 2;
    multiply_panels(WORDS, &m);
}
#undef EACH_ROW
#undef EACH_HALF

// As multiply_panels.
OUTLINE void multiply_screened(const struct screened *x, const struct panel_product *p,
                               vint *fresh) {
    if (x->form == AS_WORDS) return multiply_as_words(x, *p, fresh);
    for (int n = 0; n < p->panels; n++)
        if (x->form == CENTRED) sum_bytes(CENTRED, x, p, n, fresh);
        else if (x->form == SHORT) sum_bytes(SHORT, x, p, n, fresh);
        else sum_bytes(UNSIGNED, x, p, n, fresh);
    if (!p->output_op) return;
    if (TILE_PANELS == 1 || p->panels == 1) store_summed(p, 1);
    else store_summed(p, TILE_PANELS);
}
#endif
