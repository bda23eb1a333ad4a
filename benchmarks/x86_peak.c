// The most multiply-adds that one AVX2 core does: independent chains, with no memory traffic.
#include <immintrin.h>

#define CHAINS 12

// Returns the operations done.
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
