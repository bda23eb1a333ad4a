// Exact products of bytes without VNNI: making x safe for 16-bit sums.
//
// VPMADDUBSW multiplies twice as many values as VPMADDWD, but its sums have only 16 bits. Here each
// such sum takes 8 products, from a group of 16 values of x. By Cauchy-Schwarz it cannot overflow
// if the norm of its 8 inputs is under a limit, which packing finds from the weights. In networks
// nearly all groups pass. One that fails keeps its low 4 bits, and its high bits are set aside.
//
// Forms   If x's zero point is low, x is the UNSIGNED factor. Otherwise x is CENTRED: less its zero
//         point, it is the signed factor, and the weights are stored 128 too high. Each sum then
//         starts from -128 times the sum of its inputs, and wraps on its way.
//         If many groups of an unsigned block fail, its sums are SHORT, and take 4 products.
//         Next it is centred on its mean, since dynamic quantisation hides the zero point.
//         If too many still fail, as with uniform noise, the block is staged AS_WORDS.
#pragma once

#include "gemm/gather.h"

enum { GROUP = 16, LOWEST_CENTRED_ZERO = 48 };

enum byte_form { UNSIGNED, SHORT, CENTRED, AS_WORDS };

// It follows a matrix of packed weights. A 16-bit sum takes the first two values of each of its K
// lanes, or the last two, and the limits lie as those pairs do.
struct limits {
    int is_centred;
    __m128i groups[][AS_WORDS];  // by form
};

// One group of two rows.
struct group_pair {
    char values[2][GROUP];
    int32_t starts[2];  // each has two 16-bit sums
};

struct set_aside {
    char values[GROUP];
    int32_t start, row, group;
};

static_assert(sizeof(struct group_pair) + 2 * sizeof(struct set_aside) * 27 / 64 <= 4 * GROUP,
              "blocking.py gives room for WORDS, and two more rows");

// A block of x, ready to be multiplied.
struct screened {
    int form, centre, is_centred;    // The last is that of the packed weights.
    ptrdiff_t groups;                // in a row
    const struct group_pair *pairs;  // [pair of rows][group]
    const struct set_aside *aside, *aside_end;
};

// A block of x as `gather` leaves it. Each segment has `values`, and at least GROUP can be read
// before its end.
struct byte_rows {
    const char **table;
    ptrdiff_t rows, segments, values;
    int flip, zero;  // Flipping makes the bytes unsigned, and then `zero` is their zero point.
};

// The largest sum of squares, as `excess` measures it, that is safe beside weights with this one.
INLINE uint16_t limit_for(int is_centred, int32_t weight_squares) {
    const double norm = INT16_MAX / sqrt(weight_squares + 1.0);
    if (is_centred) return MIN(norm * norm, UINT16_MAX - 1);
    return MIN((norm - 3) * norm / 2, INT16_MAX - 1);
}

// Gives each K lane the totals of its two, or of its whole group.
#define ADD_NEIGHBOURS(add, v) (v = add(v, _mm256_shuffle_epi32(v, 0xB1)))
#define ADD_GROUP(add, v) (ADD_NEIGHBOURS(add, v), v = add(v, _mm256_shuffle_epi32(v, 0x4E)))

INLINE __m256i negated_pair_sums(__m256i centred) {
    return _mm256_maddubs_epi16(_mm256_set1_epi8(1),
                                _mm256_sub_epi8(_mm256_setzero_si256(), centred));
}

INLINE __m256i starts_of(__m256i centred) {
    __m256i sums = negated_pair_sums(centred);
    return _mm256_slli_epi16(ADD_GROUP(_mm256_add_epi16, sums), 7);
}

// Not zero in a group that fails. Halves of x fit the signed factor, and lose less than 3 norms.
INLINE __m256i excess(int form, __m256i x, __m256i limits) {
    const __m256i halves = _mm256_srli_epi16(x, 1) & _mm256_set1_epi8(0x7F);
    __m256i squares = _mm256_maddubs_epi16(x, halves);
    if (form == SHORT) ADD_NEIGHBOURS(_mm256_adds_epu16, squares);
    else ADD_GROUP(_mm256_adds_epu16, squares);
    return _mm256_subs_epu16(squares, limits);
}

// `centred` may have wrapped. Sums may wrap too, but no pair of products may saturate.
INLINE __m256i centred_excess(__m256i x, __m256i zero, __m256i centred, __m256i limits) {
    const __m256i size = _mm256_subs_epu8(x, zero) | _mm256_subs_epu8(zero, x);
    const __m256i pairs = _mm256_abs_epi16(negated_pair_sums(centred));
    __m256i squares = _mm256_maddubs_epi16(size, size);
    return _mm256_subs_epu16(ADD_GROUP(_mm256_adds_epu16, squares), limits) |
           _mm256_subs_epu16(pairs, _mm256_set1_epi16(128)) | (size & _mm256_set1_epi8(-128));
}
#undef ADD_GROUP
#undef ADD_NEIGHBOURS

// Splits x - zero into low + 16 * high. Eight products of either fit 16 bits.
INLINE void split_group(int zero, struct group_pair *pair, int half, struct set_aside *aside) {
    const __m128i x =
        _mm_add_epi8(_mm_loadu_si128((__m128i *)pair->values[half]), _mm_set1_epi8(zero));
    const __m256i centred = _mm256_sub_epi16(_mm256_cvtepu8_epi16(x), _mm256_set1_epi16(zero));
    const __m256i parts = _mm256_permute4x64_epi64(
        _mm256_packs_epi16(centred & _mm256_set1_epi16(15), _mm256_srai_epi16(centred, 4)), 0xD8);
    const __v8si starts = (__v8si)starts_of(parts);
    _mm_storeu_si128((__m128i *)pair->values[half], _mm256_castsi256_si128(parts));
    _mm_storeu_si128((__m128i *)aside->values, _mm256_extracti128_si256(parts, 1));
    pair->starts[half] = starts[0], aside->start = starts[4];
}

// A segment's last group is read from its end, and moved down. The gap is filled with `filler`.
struct last_group {
    __m256i order, filler;
};

INLINE struct last_group last_group(ptrdiff_t values, int filler) {
    typedef int8_t bytes __attribute__((vector_size(32)));
    const __m128i counting = _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const bytes from =
        (bytes)_mm256_broadcastsi128_si256(counting) + (int8_t)(-values & (GROUP - 1));
    const bytes is_gap = (bytes)(from >= GROUP);
    return (struct last_group){(__m256i)(from | is_gap), (__m256i)(is_gap & (int8_t)filler)};
}

// The group at value `k` of two rows, as unsigned bytes.
INLINE __m256i load_groups(const struct byte_rows *x, const char *upper, const char *lower,
                           ptrdiff_t k, const struct last_group *last) {
    const __m256i flip = _mm256_set1_epi8(x->flip);
    if (k + GROUP <= x->values)
        return _mm256_loadu2_m128i((const __m128i *)(lower + k), (const __m128i *)(upper + k)) ^
               flip;
    k = x->values - GROUP;
    const __m256i end =
        _mm256_loadu2_m128i((const __m128i *)(lower + k), (const __m128i *)(upper + k)) ^ flip;
    return _mm256_shuffle_epi8(end, last->order) | last->filler;
}

// Stores a group of two rows, and returns a bit for each of its K lanes that fails.
INLINE int screen_group(int form, __m256i given, __m256i zeros, const __m128i *limits,
                        struct group_pair *pair) {
    const __m256i limit = _mm256_broadcastsi128_si256(limits[form]);
    const __m256i values = _mm256_sub_epi8(given, zeros);
    _mm256_storeu_si256((__m256i *)pair->values, values);
    if (form == CENTRED) {
        const __m256i starts = starts_of(values);
        const __m128i upper = _mm256_castsi256_si128(starts);
        _mm_storel_epi64((__m128i *)pair->starts,
                         _mm_blend_epi32(upper, _mm256_extracti128_si256(starts, 1), 2));
    }
    const __m256i over =
        form == CENTRED ? centred_excess(given, zeros, values, limit) : excess(form, given, limit);
    return 0xFF ^ _mm256_movemask_ps((__m256)_mm256_cmpeq_epi32(over, _mm256_setzero_si256()));
}

// Returns the end of what it set aside, or NULL as soon as the next form looks faster. No branch
// waits on a group's result. An odd last row is taken twice.
INLINE struct set_aside *screen_rows(int form, int centre, const struct byte_rows x,
                                     const __m128i (*limits)[AS_WORDS],
                                     struct group_pair *const pairs, struct set_aside *const first,
                                     ptrdiff_t groups) {
    const int zero = form == CENTRED ? centre : 0, most_in_32 = form == UNSIGNED ? 3 : 12;
    const __m256i zeros = _mm256_set1_epi8(zero);
    const struct last_group last = last_group(x.values, zero);
    struct group_pair *pair = pairs;
    struct set_aside *aside = first;
    for (ptrdiff_t row = 0; row < x.rows; row += 2) {
        const char **entry = x.table + row;
        for (ptrdiff_t segment = 0, group = 0; segment < x.segments; segment++, entry += x.rows) {
            const char *const upper = entry[0], *const lower = entry[row + 1 < x.rows];
            for (ptrdiff_t k = 0; k < x.values; k += GROUP, group++, pair++) {
                const __m256i given = load_groups(&x, upper, lower, k, &last);
                const int failed = screen_group(form, given, zeros, limits[group], pair);
                aside->row = row, aside->group = group, aside += (failed & 0x0F) != 0;
                aside->row = row + 1, aside->group = group, aside += failed > 0x0F;
            }
        }
        if (32 * (aside - first) > most_in_32 * (row + 2 + x.rows / 8) * groups) return NULL;
    }
    for (struct set_aside *a = first; a < aside; a++)
        split_group(zero, pairs + (a->row >> 1) * groups + a->group, a->row & 1, a);
    return aside;
}

// Each K lane of bytes becomes two of WORDS: its even values, and its odd ones. The table is
// changed to point at them, as one segment.
INLINE void widen_rows(const struct byte_rows x, char *to, ptrdiff_t groups) {
    const struct last_group last = last_group(x.values, x.zero);
    const __m128i order = _mm_setr_epi8(0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15);
    const ptrdiff_t stride = (2 * GROUP * groups + 63) / 64 * 64 | 64;
    for (ptrdiff_t row = 0; row < x.rows; row++) {
        __m256i *words = (__m256i *)(to + row * stride);
        for (ptrdiff_t segment = 0; segment < x.segments; segment++) {
            const char *const from = x.table[segment * x.rows + row];
            for (ptrdiff_t k = 0; k < x.values; k += GROUP) {
                const __m128i given = _mm256_castsi256_si128(load_groups(&x, from, from, k, &last));
                *words++ = _mm256_sub_epi16(_mm256_cvtepu8_epi16(_mm_shuffle_epi8(given, order)),
                                            _mm256_set1_epi16(x.zero));
            }
        }
        x.table[row] = to + row * stride;
    }
}

// Of the whole groups in the first segment of the middle row, or else the zero point.
INLINE int usual_level(const struct byte_rows *x) {
    const char *const row = x->table[x->rows / 2];
    const ptrdiff_t count = x->values / GROUP * GROUP;
    __m128i sums = _mm_setzero_si128();
    for (ptrdiff_t k = 0; k < count; k += GROUP) {
        const __m128i levels = _mm_loadu_si128((const __m128i *)(row + k)) ^ _mm_set1_epi8(x->flip);
        sums += _mm_sad_epu8(levels, _mm_setzero_si128());
    }
    return count ? (sums[0] + sums[1]) / count : x->zero;
}

// Screens a block that `gather` has just put in `table`. `room` could hold it as WORDS.
OUTLINE struct screened screen(const struct factors *f, const struct product *p, struct depth d,
                               const struct limits *limits, const char **table, ptrdiff_t rows,
                               char *room) {
    const struct range channels = depth_channels(p, BYTES, d);
    const ptrdiff_t groups = 4 * d.segments * d.k_lanes / GROUP;
    struct byte_rows x = {table, rows, 1, groups * GROUP, 0, x_zero(f)};
    if (p->feed == FEED_DIRECT)
        x.segments = d.segments, x.values = channels.end - channels.begin, x.flip = x_shift(f);
    const __m128i(*const own)[AS_WORDS] =
        limits->groups + 4 * (d.segment * p->k_lanes + d.k_lane) / GROUP;
    struct group_pair *const pairs = (struct group_pair *)room;
    struct set_aside *const aside = (struct set_aside *)(pairs + ceil_div(rows, 2) * groups);
    struct screened s = {.is_centred = limits->is_centred, groups, pairs, aside};
#define SUITS(kind)                                                                          \
    (s.form = kind, s.aside_end = screen_rows(kind, s.centre, x, own, pairs, aside, groups), \
     s.aside_end != NULL)
    if (!s.is_centred && (SUITS(UNSIGNED) || SUITS(SHORT))) return s;
    s.centre = s.is_centred ? x.zero : usual_level(&x);
    if (SUITS(CENTRED)) return s;
#undef SUITS
    widen_rows(x, room, groups);
    s.form = AS_WORDS;
    return s;
}
