// The operators between the layers. The build compiles this file once for each vector width.
#include "isa.h"

#define larger_bytes(a, b) ((sixteen_bytes)_mm_max_epu8((__m128i)(a), (__m128i)(b)))

#if LANES > 4 && !defined(EMULATED)
#define ADD_PRODUCT(sum, factor, at, v) \
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(splat(factor)), "v"(v))
#endif

#if LANES > 4
// Each shuffle looks up 16 entries. A byte that is not among them gets its top bit set, and so a 0.
#define look_up_vectors look_up_vectors
INLINE ptrdiff_t look_up_vectors(uint8_t *to, const uint8_t *from, ptrdiff_t count,
                                 const uint8_t *table) {
    const __m256i sixteen = _mm256_set1_epi8(16), guard = _mm256_set1_epi8(0x70);
    ptrdiff_t c = 0;
    for (; c + 32 <= count; c += 32) {
        __m256i bytes = _mm256_loadu_si256((const __m256i *)(from + c)), halves[2] = {{0}};
        __m256i low = _mm256_and_si256(bytes, _mm256_set1_epi8(0x7F));
        UNROLLED_FOR (int i = 0; i < 8; i++, low = _mm256_sub_epi8(low, sixteen)) {
            const __m256i index = _mm256_adds_epu8(low, guard);
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                const __m128i entries = _mm_loadu_si128((const __m128i *)table + 8 * half + i);
                halves[half] |= _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), index);
            }
        }
        _mm256_storeu_si256((__m256i *)(to + c), _mm256_blendv_epi8(halves[0], halves[1], bytes));
    }
    return c;
}
#endif

#include "operators/operators.h"
