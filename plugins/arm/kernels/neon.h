// What every kernel file needs: the intrinsics, the jobs, attributes and a few helpers.
//
// A kernel family is one INLINE function, called with constants. Its unrolled loops then vanish,
// and its arrays of vectors become registers.
#pragma once

#include <arm_neon.h>
#include <stdbool.h>
#include <string.h>

#include "runtime.h"

#include "api.h"

// The library is compiled for ARMv8.0-A. Only functions marked like this use later instructions,
// and only a job that names their arithmetic reaches them.
#ifndef __clang__
#define DOTPROD __attribute__((target("arch=armv8.2-a+dotprod")))
#define I8MM __attribute__((target("arch=armv8.2-a+i8mm")))
#else
#define DOTPROD __attribute__((target("dotprod")))
#define I8MM __attribute__((target("i8mm")))
#endif

// Before version 16, Clang declares these intrinsics only if the whole file may use them.
#if defined(__clang__) && __clang_major__ < 16
#define ADD_PRODUCTS(instruction, sums, a, b, lane)                     \
    ({                                                                  \
        int32x4_t sums_ = sums;                                         \
        __asm__(instruction : "+w"(sums_) : "w"(a), "w"(b), "i"(lane)); \
        sums_;                                                          \
    })
#undef vdotq_laneq_s32
#define vdotq_laneq_s32(sums, a, b, lane) \
    ADD_PRODUCTS("sdot %0.4s, %1.16b, %2.4b[%3]", sums, a, b, lane)
#define vdotq_s32(sums, a, b) ADD_PRODUCTS("sdot %0.4s, %1.16b, %2.16b", sums, a, b, 0)
#define vmmlaq_s32(sums, a, b) ADD_PRODUCTS("smmla %0.4s, %1.16b, %2.16b", sums, a, b, 0)
#endif

// When registers are scarce, GCC spills around the intrinsic, whose sum it may move elsewhere.
#define FMLA_IN_PLACE(sums, w, x, lane)                                                  \
    ({                                                                                   \
        __asm__("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(sums) : "w"(w), "w"(x), "i"(lane)); \
        sums;                                                                            \
    })

#define UNROLLED_FOR(...) UNROLLED(32) for (__VA_ARGS__)

// Hides a pointer's value from the optimiser. A run of loads then keeps its post-increment form,
// where GCC would otherwise spend an addition on each address.
#define OPAQUE(pointer) __asm__("" : "+r"(pointer))

// Has two vectors ready at once, so that their loads or stores become one LDP or STP.
#define TOGETHER(first, second) __asm__("" : "+w"(first), "+w"(second))

// Loads `count` vectors, 2 to 4, with one instruction, and moves the pointer past them.
#define TAKE(suffix, count, pointer)                            \
    ({                                                          \
        __auto_type taken = vld1q_##suffix##_x##count(pointer); \
        pointer += sizeof taken / sizeof *pointer;              \
        OPAQUE(pointer);                                        \
        taken;                                                  \
    })

// Loads a vector and moves the pointer on by any step, with one instruction. GCC takes two.
INLINE uint8x16_t take_strided(const uint8_t **from, ptrdiff_t step) {
    uint8x16_t bytes;
    __asm__("ld1 {%0.16b}, [%1], %2" : "=w"(bytes), "+r"(*from) : "r"(step) : "memory");
    return bytes;
}

// Stores 16 bytes, or with 2 `quads` the first 8, and moves the pointer on in the same way.
INLINE void put_strided(uint8_t **to, ptrdiff_t step, uint8x16_t bytes, int quads) {
    if (quads == 2)
        __asm__ volatile("st1 {%1.8b}, [%0], %2" : "+r"(*to) : "w"(bytes), "r"(step) : "memory");
    else __asm__ volatile("st1 {%1.16b}, [%0], %2" : "+r"(*to) : "w"(bytes), "r"(step) : "memory");
}

// Sums travel from the kernels to the epilogue in rows of this many, four vectors.
enum { BLOCK = 16, CACHE_LINE = 64 };

// The first `count` bytes, 1 to 8, and zeros after them. It touches no other byte.
INLINE uint64_t load_bytes(const uint8_t *from, int count) {
    if (count < 4) {
        const int middle = count / 2, last = count - 1;
        return from[0] | (uint64_t)from[middle] << 8 * middle | (uint64_t)from[last] << 8 * last;
    }
    uint32_t head, tail;
    memcpy(&head, from, 4);
    memcpy(&tail, from + count - 4, 4);
    return head | (uint64_t)tail << 8 * (count - 4);
}

INLINE int32x4_t low_halves(int32x4_t a, int32x4_t b) {
    return (int32x4_t)vzip1q_s64((int64x2_t)a, (int64x2_t)b);
}

INLINE int32x4_t high_halves(int32x4_t a, int32x4_t b) {
    return (int32x4_t)vzip2q_s64((int64x2_t)a, (int64x2_t)b);
}

INLINE void transpose_words(int32x4_t v[4]) {
    const int32x4_t even[2] = {vtrn1q_s32(v[0], v[1]), vtrn1q_s32(v[2], v[3])};
    const int32x4_t odd[2] = {vtrn2q_s32(v[0], v[1]), vtrn2q_s32(v[2], v[3])};
    v[0] = low_halves(even[0], even[1]), v[1] = low_halves(odd[0], odd[1]);
    v[2] = high_halves(even[0], even[1]), v[3] = high_halves(odd[0], odd[1]);
}

// Four rows of bytes as four vectors of four columns each: 4 bytes for a column, as SDOT takes.
INLINE void interleave_bytes(int8x16_t columns[4], const int8x16_t rows[4]) {
    const int16x8_t low[2] = {(int16x8_t)vzip1q_s8(rows[0], rows[1]),
                              (int16x8_t)vzip1q_s8(rows[2], rows[3])};
    const int16x8_t high[2] = {(int16x8_t)vzip2q_s8(rows[0], rows[1]),
                               (int16x8_t)vzip2q_s8(rows[2], rows[3])};
    columns[0] = (int8x16_t)vzip1q_s16(low[0], low[1]);
    columns[1] = (int8x16_t)vzip2q_s16(low[0], low[1]);
    columns[2] = (int8x16_t)vzip1q_s16(high[0], high[1]);
    columns[3] = (int8x16_t)vzip2q_s16(high[0], high[1]);
}

// Transposes 16 by 16 bytes.
INLINE void transpose_bytes(int8x16_t v[16]) {
    int8x16_t quarters[4][4];
    UNROLLED_FOR (int i = 0; i < 4; i++) interleave_bytes(quarters[i], v + 4 * i);
    UNROLLED_FOR (int q = 0; q < 4; q++) {
        int32x4_t words[4];
        UNROLLED_FOR (int i = 0; i < 4; i++) words[i] = (int32x4_t)quarters[i][q];
        transpose_words(words);
        UNROLLED_FOR (int i = 0; i < 4; i++) v[4 * q + i] = (int8x16_t)words[i];
    }
}
