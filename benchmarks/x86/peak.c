// What one core can do at most. It is compiled for the CPU at hand, which needs AVX2.
#include <string.h>

#ifdef __AVX512BW__
#define LANES 16
#else
#define LANES 8
#endif

#if defined(__AVX512VNNI__)
#define VNNI "vpdpbusd"
#elif defined(__AVXVNNI__)
#define VNNI "%{vex%} vpdpbusd"
#endif

enum { CHAINS = 12, STREAMS = 4 };
typedef int vector __attribute__((vector_size(4 * LANES)));

// clang-format off
#define SPIN(instructions)                                                            \
    for (long turn = 0; turn < turns; turn++)                                         \
        _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++)                     \
            __asm__ volatile(instructions : "+x"(sums[i]), "=&x"(product) : "x"(factor))
// clang-format on

// Independent chains of multiply-adds, with no memory traffic. Returns the operations done.
double spin(int integer, long turns) {
    vector sums[CHAINS] = {0}, factor = {0}, product;
    const double operations = 2.0 * turns * CHAINS * LANES;
    if (!integer) {
        SPIN("vfmadd231ps %2, %2, %0");
        return operations;
    }
#ifdef VNNI
    SPIN(VNNI " %2, %2, %0");
    return 4 * operations;
#else
    SPIN("vpmaddwd %2, %2, %1\n\tvpaddd %1, %0, %0");
    return 2 * operations;
#endif
}

// Reads the words in a few streams, which is as fast as a core can fetch them.
int stream(const int *words, long count) {
    const long share = count / STREAMS / 16 * 16;
    vector sum = {0}, next;
    for (long i = 0; i < share; i += LANES)
#pragma GCC unroll 4
        for (int part = 0; part < STREAMS; part++) {
            memcpy(&next, words + part * share + i, sizeof next);
            sum ^= next;
        }
    __asm__ volatile("" : "+x"(sum));
    return sum[0];
}
