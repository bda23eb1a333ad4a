// The instruction sets beyond AVX2, through SIMDe. It is included ahead of template.c.
#define _GNU_SOURCE  // for threads/*.c, whose own comes too late
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#undef _mm256_dpbusd_epi32
#undef _mm256_dpwssd_epi32
#define _mm256_dpbusd_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_epi32 simde_mm256_dpwssd_epi32

// Calls keep the unrolled kernels small enough to compile in seconds. isa.h looks for this macro.
#define EMULATED static __attribute__((noinline, unused))
#define OF_TWO(type, name) \
    EMULATED type emulated_##name(type a, type b) { return simde_mm512_##name(a, b); }
#define OF_THREE(type, name) \
    EMULATED type emulated_##name(type a, type b, type c) { return simde_mm512_##name(a, b, c); }

// SIMDe 0.7 lacks the conversions, which are their AVX2 forms on each half.
#define BY_HALVES(name, To, From, Half, ...)                               \
    EMULATED To emulated_##name(From whole) {                              \
        union {                                                            \
            From whole;                                                    \
            char bytes[sizeof(From) + 16];                                 \
        } from = {whole};                                                  \
        union {                                                            \
            To whole;                                                      \
            char bytes[sizeof(To)];                                        \
        } to;                                                              \
        for (int i = 0; i < 2; i++) {                                      \
            Half half;                                                     \
            memcpy(&half, from.bytes + i * sizeof(From) / 2, sizeof half); \
            const __auto_type done = _mm256_##name(half, ##__VA_ARGS__);   \
            memcpy(to.bytes + i * sizeof done, &done, sizeof done);        \
        }                                                                  \
        return to.whole;                                                   \
    }

OF_TWO(simde__m512, min_ps)
OF_TWO(simde__m512, max_ps)
OF_TWO(simde__m512i, max_epi16)
OF_TWO(simde__m512i, max_epi32)
OF_TWO(simde__m512i, permutexvar_epi32)
OF_TWO(simde__m512i, madd_epi16)
OF_TWO(simde__m512i, maddubs_epi16)
OF_TWO(simde__m512i, adds_epi16)
OF_TWO(simde__m512i, packs_epi16)
OF_TWO(simde__m512i, packus_epi16)
OF_TWO(simde__m512i, packs_epi32)
OF_TWO(simde__m512i, unpacklo_epi16)
OF_TWO(simde__m512i, unpackhi_epi16)
OF_THREE(simde__m512, fmadd_ps)
OF_THREE(simde__m512i, dpbusd_epi32)
OF_THREE(simde__m512i, dpwssd_epi32)
BY_HALVES(cvtepi8_epi32, __m512i, __m128i, __m128i)
BY_HALVES(cvtepu8_epi32, __m512i, __m128i, __m128i)
BY_HALVES(cvtepi8_epi16, __m512i, __m256i, __m128i)
BY_HALVES(cvtepu8_epi16, __m512i, __m256i, __m128i)
BY_HALVES(cvtepu16_epi32, __m512i, __m256i, __m128i)
BY_HALVES(cvtph_ps, __m512, __m256i, __m128i)
BY_HALVES(cvtps_ph, __m256i, __m512, __m256, _MM_FROUND_TO_NEAREST_INT)
BY_HALVES(cvtps_epi32, __m512i, __m512, __m256)

#define emulated_set1_ps simde_mm512_set1_ps
#define emulated_set1_epi16 simde_mm512_set1_epi16
#define emulated_castsi512_si256 simde_mm512_castsi512_si256
#define emulated_extracti64x4_epi64 simde_mm512_extracti64x4_epi64
#define emulated_cvtps_ph(v, rounding) emulated_cvtps_ph(v)
#define WIDE(operation) emulated_##operation
