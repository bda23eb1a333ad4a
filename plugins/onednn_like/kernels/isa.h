// All that differs between instruction sets. With LANES of 4 it needs only baseline x86-64.
#pragma once

#include <immintrin.h>

#include "runtime.h"
#include "x86_jobs.h"

// A tile of TILE_ROWS x 2 accumulators leaves registers for two weights and a broadcast input.
#if LANES == 16
#ifndef WIDE  // The tests bring an emulation.
#define WIDE(operation) _mm512_##operation
#endif
#define SIMD(operation) WIDE(operation)
#define TILE_ROWS 8
#define VNNI_PREFIX ""
typedef __m512 vreals;
typedef __m512i vbits;
typedef __m256i vhalf;
#define half_of(v, high) ((high) ? WIDE(extracti64x4_epi64)(v, 1) : WIDE(castsi512_si256)(v))
#elif LANES == 8
#define SIMD(operation) _mm256_##operation
#define TILE_ROWS 6
#define VNNI_PREFIX "%{vex%} "  // or the assembler would choose AVX-512's encoding
typedef __m256 vreals;
typedef __m256i vbits;
typedef __m128i vhalf;
#define half_of(v, high) ((high) ? _mm256_extracti128_si256(v, 1) : _mm256_castsi256_si128(v))
#else
#define SIMD(operation) _mm_##operation
#define TILE_ROWS 4
typedef __m128i vbits;
#endif

// MAXPS and MINPS return their second operand if either is NaN.
#define at_least(v, lowest) ((vfloat)SIMD(max_ps)(lowest, v))
#define at_most(v, highest) ((vfloat)SIMD(min_ps)(highest, v))
#define clamp(v, lowest, highest) at_most(at_least(v, lowest), highest)
#define nearest_int(v) ((vint)SIMD(cvtps_epi32)(v))

#if LANES > 4
#define fused_multiply_add multiply_add
#else
#define fused_multiply_add(a, b, sum) ((vfloat)emulated_fma(a, b, sum))
// In doubles the product is exact, but the sum is rounded twice. That can go wrong only where it
// lands half-way between two floats, or among the subnormals, where no caller needs the last bit.
INLINE __m128 emulated_fma(__m128 a, __m128 b, __m128 c) {
    const __m128d low = _mm_cvtps_pd(a) * _mm_cvtps_pd(b) + _mm_cvtps_pd(c);
    const __m128d high = _mm_cvtps_pd(_mm_movehl_ps(a, a)) * _mm_cvtps_pd(_mm_movehl_ps(b, b)) +
                         _mm_cvtps_pd(_mm_movehl_ps(c, c));
    const __m128i dropped =
        _mm_slli_epi32((__m128i)_mm_shuffle_ps((__m128)low, (__m128)high, 0x88), 3);
    if (__builtin_expect(_mm_movemask_epi8(_mm_cmpeq_epi32(dropped, _mm_set1_epi32(INT32_MIN))), 0))
        return (__m128){__builtin_fmaf(a[0], b[0], c[0]), __builtin_fmaf(a[1], b[1], c[1]),
                        __builtin_fmaf(a[2], b[2], c[2]), __builtin_fmaf(a[3], b[3], c[3])};
    return _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
}
#endif

#if LANES > 4
INLINE vhalf load_half_vector(const void *from) {
    vhalf half;
    __builtin_memcpy(&half, from, sizeof half);
    return half;
}
INLINE void store_half_vector(void *to, vhalf half) { __builtin_memcpy(to, &half, sizeof half); }

#define multiply_add(a, b, sum) ((vfloat)SIMD(fmadd_ps)(a, b, sum))
#define load_i8(from) ((vint)SIMD(cvtepi8_epi32)(load_lane_bytes(from)))
#define load_u8(from) ((vint)SIMD(cvtepu8_epi32)(load_lane_bytes(from)))
#define load_u16(from) ((vint)SIMD(cvtepu16_epi32)(load_half_vector(from)))
#define load_f16(from) ((vfloat)SIMD(cvtph_ps)(load_half_vector(from)))
#define store_f16(to, v) store_half_vector(to, SIMD(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT))

#define TRANSPOSE_SIDE 8
INLINE void transpose_square(char *to, ptrdiff_t to_stride, const char *from, ptrdiff_t stride) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++, from += 16, to += 4 * to_stride) {
        __m256 rows[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            __m128 low = _mm_loadu_ps((const float *)(from + i * stride));
            __m128 high = _mm_loadu_ps((const float *)(from + (i + 4) * stride));
            rows[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(low), high, 1);
        }
        __m256 a = _mm256_unpacklo_ps(rows[0], rows[1]), b = _mm256_unpacklo_ps(rows[2], rows[3]);
        __m256 c = _mm256_unpackhi_ps(rows[0], rows[1]), d = _mm256_unpackhi_ps(rows[2], rows[3]);
        _mm256_storeu_ps((float *)to, _mm256_shuffle_ps(a, b, 0x44));
        _mm256_storeu_ps((float *)(to + to_stride), _mm256_shuffle_ps(a, b, 0xEE));
        _mm256_storeu_ps((float *)(to + 2 * to_stride), _mm256_shuffle_ps(c, d, 0x44));
        _mm256_storeu_ps((float *)(to + 3 * to_stride), _mm256_shuffle_ps(c, d, 0xEE));
    }
}
#endif

#if LANES == 16
#define load_lane_bytes(from) _mm_loadu_si128((const __m128i *)(from))

#define HAS_MASKS 1
#ifndef EMULATED
#define first_bytes(count) ((count) < 64 ? (1ull << (count)) - 1 : ~0ull)
#define load_first(from, count) ((vint)_mm512_maskz_loadu_epi8(first_bytes(count), from))
#define store_first(to, v, count) _mm512_mask_storeu_epi8(to, first_bytes(count), (vbits)(v))
#define store_first_levels(to, levels, count) \
    _mm_mask_storeu_epi8(to, (__mmask16)first_bytes(count), load_lane_bytes(levels))
#endif
#elif LANES == 8
#define load_lane_bytes(from) _mm_loadl_epi64((const __m128i *)(from))

#define store_8(to, v) store_low_bytes(to, (vbits)(v))
INLINE void store_low_bytes(void *to, vbits v) {
    v = _mm256_shuffle_epi8(v, _mm256_set1_epi32(0x0C080400));
    _mm_storel_epi64(to,
                     _mm_unpacklo_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1)));
}

#define store_16(to, v) store_low_words(to, (vbits)(v))
INLINE void store_low_words(void *to, vbits v) {
    v = _mm256_shuffle_epi8(v, _mm256_set1_epi64x(0x0D0C090805040100));
    _mm_storeu_si128(to, _mm256_castsi256_si128(_mm256_permute4x64_epi64(v, 0x08)));
}
#endif

// Signed levels are packed as unsigned, 128 too high. Flipping these bits takes that off.
#define SIGNS ((long long)0x8080808080808080)

#if LANES > 4
// Saturates words to unsigned bytes, and undoes the order that two rounds of packing leave.
INLINE vbits pack_bytes(vbits first, vbits second) {
    const vbits bytes = SIMD(packus_epi16)(first, second);
#if LANES == 16
    const __v16si order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return WIDE(permutexvar_epi32)((vbits)order, bytes);
#else
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#endif
}

// NaN converts to INT32_MIN, which the saturating packs turn into the lowest value.
#define store_quantised store_quantised
INLINE void store_quantised(char *to, vreals first, vreals second, int zero_point, int is_signed) {
    vbits words = SIMD(packs_epi32)(SIMD(cvtps_epi32)(first), SIMD(cvtps_epi32)(second));
    words = SIMD(adds_epi16)(words, SIMD(set1_epi16)(zero_point + 128 * is_signed));
    store_half_vector(to, half_of(pack_bytes(words, words) ^ SIGNS * is_signed, 0));
}
#endif

#include "epilogue.h"

#define PANEL (2 * LANES)  // output channels in a panel of packed weights
#define PANEL_BYTES (4 * PANEL)
// With 32 registers, a tile spans two panels where it can. That takes 10 loads for 24 products, not
// for 16, and on Intel's cores loads slow the products down.
#define TILE_PANELS (LANES == 16 ? 2 : 1)
#define WIDEST_TILE_ROWS MIN(TILE_ROWS, 6)
#define UNROLLED_FOR(...) UNROLLED(16) for (__VA_ARGS__)

typedef int16_t vwords __attribute__((vector_size(sizeof(vint))));

// 2 * LANES bytes, as int16.
INLINE vwords load_words(const char *from, int element) {
#if LANES > 4
    vhalf bytes = load_half_vector(from);
    return (vwords)(element == I8 ? SIMD(cvtepi8_epi16)(bytes) : SIMD(cvtepu8_epi16)(bytes));
#else
    vbits bytes = _mm_loadl_epi64((const vbits *)from), twice = _mm_unpacklo_epi8(bytes, bytes);
    return (vwords)(element == I8 ? _mm_srai_epi16(twice, 8) : _mm_srli_epi16(twice, 8));
#endif
}

// The first `count` of those, unsigned, in the order that an interleaving's two halves undo. The
// count is PANEL unless HAS_MASKS.
INLINE vwords load_dealt_bytes(const char *from, ptrdiff_t count) {
    const vint bytes = HAS_MASKS ? load_first(from, count) : (vint){0};
    const vint words = (vint)load_words(HAS_MASKS ? (const char *)&bytes : from, U8);
    vint order;
    UNROLLED_FOR (int i = 0; i < LANES; i++) order[i] = i / 4 * 2 + i % 2 + i / 2 % 2 * (LANES / 2);
    return (vwords)SHUFFLE(words, words, order);
}

INLINE void store_word_bytes(char *to, vwords v) {
#if LANES == 8
    vbits bytes = _mm256_shuffle_epi8((vbits)v, _mm256_set1_epi64x(0x0E0C0A0806040200));
    store_half_vector(to, _mm256_castsi256_si128(_mm256_permute4x64_epi64(bytes, 0x08)));
#else
    typedef uint8_t bytes __attribute__((vector_size(PANEL)));
    const bytes narrow = CONVERT(v, bytes);
    memcpy(to, &narrow, sizeof narrow);
#endif
}

// How a simple epilogue's results become 8-bit levels.
struct quantisation {
    vfloat lowest, highest;
    vwords zero_word, lowest_word;
    vbits signs;
    int zero_point, is_signed;
};

INLINE struct quantisation quantisation(const struct epilogue *epilogue) {
    const int16_t zero_point = epilogue->out.zero_point,
                  lowest = nearest_int(splat(epilogue->lowest))[0];
    const int is_signed = epilogue->out.element == I8;
    return (struct quantisation){splat(epilogue->lowest),
                                 splat(epilogue->highest),
                                 (int16_t)(zero_point + 128 * is_signed) + (vwords){0},
                                 lowest + (vwords){0},
                                 SIGNS * is_signed + (vbits){0},
                                 zero_point,
                                 is_signed};
}

// Clamps, rounds and stores two rows of a panel, given as floats. They may be the same row.
INLINE void store_level_rows(char *first, char *second, const vint upper[2], const vint lower[2],
                             const struct quantisation *r) {
#if LANES > 4
    // All that is too low converts to INT32_MIN, and the lower bound is cheaper on words.
    vbits words[2];
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        const vint *t = i ? lower : upper;
        words[i] = SIMD(packs_epi32)((vbits)nearest_int(at_most((vfloat)t[0], r->highest)),
                                     (vbits)nearest_int(at_most((vfloat)t[1], r->highest)));
        words[i] = (vbits)((vwords)SIMD(max_epi16)(words[i], (vbits)r->lowest_word) + r->zero_word);
    }
    const vbits bytes = pack_bytes(words[0], words[1]) ^ r->signs;
    store_half_vector(first, half_of(bytes, 0));
    store_half_vector(second, half_of(bytes, 1));
#else
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        const vint *t = i ? lower : upper;
        store_quantised(i ? second : first, clamp((vfloat)t[0], r->lowest, r->highest),
                        clamp((vfloat)t[1], r->lowest, r->highest), r->zero_point, r->is_signed);
    }
#endif
}

// Whether the GEMM multiplies BYTES by gemm/bytes.h, whose sums of two products may saturate.
#define SCREENS (LANES > 4 && !VNNI)
#define multiply_bytes(unsigned_bytes, signed_bytes) \
    ((vwords)SIMD(maddubs_epi16)((vbits)(unsigned_bytes), (vbits)(signed_bytes)))

// Adds the products of two vectors of K lanes. BYTES need VNNI, and are unsigned in x and signed
// in w.
//
// With intrinsics, GCC copies and reorders the sums until they spill. Assembly keeps them in place.
INLINE vint accumulate(int lane_type, vint sum, vint x, vint w) {
#if LANES == 4
    if (lane_type == FLOATS) return (vint)multiply_add((vfloat)x, (vfloat)w, (vfloat)sum);
    return wrapping_add(sum, (vint)_mm_madd_epi16((vbits)x, (vbits)w));
#elif defined(EMULATED)
    if (lane_type == FLOATS) return (vint)multiply_add((vfloat)x, (vfloat)w, (vfloat)sum);
    return (vint)(lane_type == BYTES ? SIMD(dpbusd_epi32)((vbits)sum, (vbits)x, (vbits)w)
                                     : SIMD(dpwssd_epi32)((vbits)sum, (vbits)x, (vbits)w));
#else
#define IN_PLACE(name) __asm__ volatile(name " %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w))
    vint product;
    if (lane_type == FLOATS) IN_PLACE("vfmadd231ps");
    else if (VNNI && lane_type == BYTES) IN_PLACE(VNNI_PREFIX "vpdpbusd");
    else if (VNNI) IN_PLACE(VNNI_PREFIX "vpdpwssd");
    else
        __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                         : "+v"(sum), "=&v"(product)
                         : "v"(x), "v"(w));
#undef IN_PLACE
    return sum;
#endif
}

// These hide a value from the compiler, which would otherwise work out all that follows from it
// early, and spill that.
#if LANES == 16 && defined(EMULATED)
#define PIN_VECTOR(v) (void)0
#else
#define PIN_VECTOR(v) __asm__ volatile("" : "+v"(v))
#endif
#if LANES == 16
#define HIDE_VECTOR PIN_VECTOR
#else
#define HIDE_VECTOR(v) (void)0
#endif
INLINE char *hidden(const char *address) {
    __asm__("" : "+r"(address));
    return (char *)address;
}

INLINE vint add_sums(int lane_type, vint a, vint b) {
    return lane_type == FLOATS ? (vint)((vfloat)a + (vfloat)b) : wrapping_add(a, b);
}

INLINE int32_t sum_of_lanes(int lane_type, vint v) {
    typedef uint32_t quad __attribute__((vector_size(16)));
    typedef float float_quad __attribute__((vector_size(16)));
    union {
        vint whole;
        quad parts[LANES / 4];
    } split = {v};
    quad sum = split.parts[0];
#define ADD(other) \
    sum = lane_type == FLOATS ? (quad)((float_quad)sum + (float_quad)(other)) : sum + (other)
    UNROLLED_FOR (int i = 1; i < LANES / 4; i++) ADD(split.parts[i]);
    ADD(((quad){sum[2], sum[3], sum[0], sum[1]}));
    ADD(((quad){sum[1], sum[0], sum[3], sum[2]}));
#undef ADD
    return sum[0];
}

// Lane i of the result is lane order[i] of `v`.
INLINE vint permute(vint v, vint order) {
#if LANES == 16
    return (vint)WIDE(permutexvar_epi32)((vbits)order, (vbits)v);
#elif LANES == 8
    return (vint)_mm256_permutevar8x32_epi32((vbits)v, (vbits)order);
#else
    return (vint){v[order[0]], v[order[1]], v[order[2]], v[order[3]]};
#endif
}

INLINE vint larger_int(vint a, vint b) {
#if LANES > 4
    return (vint)SIMD(max_epi32)((vbits)a, (vbits)b);
#else
    return choose_int(a > b, a, b);
#endif
}

INLINE int32_t largest_lane(vint v) {
    vint lanes;
    UNROLLED_FOR (int i = 0; i < LANES; i++) lanes[i] = i;
    UNROLLED_FOR (int gap = LANES / 2; gap; gap /= 2) v = larger_int(v, permute(v, lanes ^ gap));
    return v[0];
}

// Whether a comparison held in any lane.
INLINE int any_lane(vint mask) {
#if LANES == 16
    return _mm256_movemask_epi8(half_of((vbits)mask, 0) | half_of((vbits)mask, 1)) != 0;
#else
    return SIMD(movemask_epi8)((vbits)mask) != 0;
#endif
}

INLINE vint broadcast_k_lane(const char *from) {
    float bits;
    memcpy(&bits, from, sizeof bits);
    return (vint)SIMD(set1_ps)(bits);
}

// Adds `w` times the float at `from`. With AVX-512 that is one instruction.
INLINE vint accumulate_broadcast(vint sum, const char *from, vint w) {
#if LANES == 16 && !defined(EMULATED)
    __asm__ volatile("vfmadd231ps %1%{1to16%}, %2, %0" : "+v"(sum) : "m"(*(float *)from), "v"(w));
    return sum;
#else
    return accumulate(FLOATS, sum, broadcast_k_lane(from), w);
#endif
}

INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 3); }
INLINE void prefetch_far(const void *address) { __builtin_prefetch(address, 0, 2); }
