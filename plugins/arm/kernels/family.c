// Packing and running a job by its family, and finding what the CPU can do.
#include "family.h"

#include <sys/auxv.h>

bool has_dotprod(void) { return getauxval(AT_HWCAP) >> 20 & 1; }
bool has_i8mm(void) { return getauxval(AT_HWCAP2) >> 13 & 1; }

static ptrdiff_t unit_bytes(const struct job *job) {
    return HEADER_BYTES + round_up(job->family->weight_bytes(job), CACHE_LINE);
}

ptrdiff_t packed_bytes(const struct job *job) { return job->family->units(job) * unit_bytes(job); }
ptrdiff_t scratch_bytes(const struct job *job) { return job->family->scratch_bytes(job); }

struct packing {
    const struct job *job;
    const uint8_t *w;
    char *packed;
    ptrdiff_t unit_bytes;
};

static void pack_unit(const void *context, ptrdiff_t unit, int thread) {
    const struct packing *p = context;
    char *to = memset(p->packed + unit * p->unit_bytes, 0, p->unit_bytes);
    p->job->family->pack(p->job, p->w, unit, (struct header *)to, to + HEADER_BYTES);
}

static void pack_weights(const void *convolution, const uintptr_t *pointers, char *packed) {
    const struct job *job = convolution;
    const uint8_t *w = (const uint8_t *)pointers[job->filter.slot];
    const struct packing packing = {job, w, packed, unit_bytes(job)};
    parallel_for(job->threads, job->family->units(job), pack_unit, &packing);
}

static void run_convolution(const void *convolution, const uintptr_t *pointers, char *workspace) {
    const struct job *job = convolution;
    const uint8_t *x = (const uint8_t *)pointers[job->x_slot];
    struct call call = {job, pointers, x, job->packed, unit_bytes(job), workspace};
    if (!job->packed) {
        pack_weights(job, pointers, workspace);
        call.packed = workspace;
        call.scratch += packed_bytes(job);
    }
    job->family->run(&call);
}

const job_runner RUN_PACKING = pack_weights;
const job_runner RUN_CONVOLUTION = run_convolution;
