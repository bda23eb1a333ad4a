// Which builds of the template this CPU can run. This file itself needs only baseline x86-64.
#include <cpuid.h>

#include "runtime.h"
#include "x86_jobs.h"

// Python has its own names for these values, and fills these structs from tuples.
static_assert(FLOATS == 0 && WORDS == 1 && BYTES == 2, "LaneType; a K lane holds 1 << type values");
static_assert(FEED_DIRECT == 0 && FEED_STAGED == 1 && FEED_LINES == 2, "Feed");
static_assert(F2 == 4 && F2_STRIDED == 5 && F4 == 6, "a form is the inputs that its tile spans");
static_assert(ISA_AVX2 == 1 && ISA_AVX_VNNI == 2 && ISA_AVX512_BW == 3 && ISA_AVX512_VNNI == 4,
              "INSTRUCTION_SETS");
static_assert(sizeof(ptrdiff_t) == 8 && sizeof(char *) == 8,
              "scratch tables count 8 bytes an entry");
static_assert(sizeof(struct axis) == 9 * 8, "Axis");
static_assert(sizeof(struct convolution) == 3 * sizeof(struct axis) + 10 * 8, "Geometry");
static_assert(sizeof(struct repeat) == 6 * 8, "Repeat");

extern const struct kernels portable_kernels, avx2_kernels, avx_vnni_kernels, avx512_bw_kernels,
    avx512_vnni_kernels;

const struct kernels *kernels_for(int isa) {
    // Not every compiler's __builtin_cpu_supports knows these two.
    unsigned a, b, c, d;
    const int f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    const int avx_vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4);

    const int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
    const int avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                       __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    const int avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    switch (isa) {
    case ISA_AVX2: return avx2 ? &avx2_kernels : NULL;
    case ISA_AVX_VNNI: return avx2 && avx_vnni ? &avx_vnni_kernels : NULL;
    case ISA_AVX512_BW: return avx2 && avx512 ? &avx512_bw_kernels : NULL;
    case ISA_AVX512_VNNI: return avx2 && avx512_vnni ? &avx512_vnni_kernels : NULL;
    default: return &portable_kernels;
    }
}

int is_xeon(void) { return __builtin_cpu_is("intel") && __builtin_cpu_supports("avx512f"); }
