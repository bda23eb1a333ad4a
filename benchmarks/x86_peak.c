// What one AVX2 core can do at most.
#include <immintrin.h>

#define CHAINS 12

// Independent chains of multiply-adds, with no memory traffic. Returns the operations done.
double spin(int integer, long turns) {
    __m256i sums[CHAINS] = {0}, factor = {0}, product;
    for (long turn = 0; turn < turns && !integer; turn++)
#pragma GCC unroll 12
        for (int i = 0; i < CHAINS; i++)
            __asm__ volatile("vfmadd231ps %1, %1, %0" : "+x"(sums[i]) : "x"(factor));
    for (long turn = 0; turn < turns && integer; turn++)
#pragma GCC unroll 12
        for (int i = 0; i < CHAINS; i++)
            __asm__ volatile("vpmaddwd %2, %2, %1\n\tvpaddd %1, %0, %0"
                             : "+x"(sums[i]), "=&x"(product)
                             : "x"(factor));
    return (double)turns * CHAINS * (integer ? 32 : 16);
}

// Reads one word of each cache line, in four streams, which is as fast as a core can fetch them.
int stream(const volatile int *words, long count) {
    int sum = 0;
    for (long i = 0; i < count / 4; i += 16)
        for (int part = 0; part < 4; part++) sum ^= words[part * (count / 4) + i];
    return sum;
}
