// Packing and running a job by its family, and finding what the CPU can do.
//
// A transposed convolution runs as one forward job for each phase, whose packed weights lie one
// after another. So no product is with a zero that the stride put between the inputs.
#include <sys/auxv.h>

#include "neon_epilogue.h"

bool has_dotprod(void) { return getauxval(AT_HWCAP) >> 20 & 1; }
bool has_i8mm(void) { return getauxval(AT_HWCAP2) >> 13 & 1; }

static ptrdiff_t phases_of(const struct job *job) { return MAX(job->phase_count, 1); }

// A phase as a job of its own, which is made in `spare`. A forward job is its own only phase.
static const struct job *phase_of(const struct job *job, ptrdiff_t index, struct job *spare) {
    if (!job->phase_count) return job;
    const struct phase *p = job->phases + index;
    *spare = *job;
    spare->depth = p->depth, spare->height = p->height, spare->width = p->width;
    spare->spreads = job->phase_count > 1 ? p->spreads : NULL;
    if (spare->filter.taps) spare->filter.taps += p->first_tap;
    return spare;
}

static ptrdiff_t units_of(const struct job *phase) {
    return taps_of(phase) ? phase->family->units(phase) : 0;
}

static ptrdiff_t unit_bytes(const struct job *phase) {
    if (!taps_of(phase)) return 0;
    return HEADER_BYTES + round_up(phase->family->weight_bytes(phase), CACHE_LINE);
}

ptrdiff_t packed_bytes(const struct job *job) {
    ptrdiff_t total = 0;
    for (ptrdiff_t i = 0; i < phases_of(job); i++) {
        struct job spare;
        const struct job *phase = phase_of(job, i, &spare);
        total += units_of(phase) * unit_bytes(phase);
    }
    return total;
}

ptrdiff_t scratch_bytes(const struct job *job) {
    ptrdiff_t most = 0;
    for (ptrdiff_t i = 0; i < phases_of(job); i++) {
        struct job spare;
        const struct job *phase = phase_of(job, i, &spare);
        if (taps_of(phase) && job->family->scratch_bytes)
            most = MAX(most, phase->family->scratch_bytes(phase));
    }
    return most;
}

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
    for (ptrdiff_t i = 0; i < phases_of(job); i++) {
        struct job spare;
        const struct job *phase = phase_of(job, i, &spare);
        const struct packing packing = {phase, w, packed, unit_bytes(phase)};
        if (units_of(phase)) parallel_for(job->threads, units_of(phase), pack_unit, &packing);
        packed += units_of(phase) * packing.unit_bytes;
    }
}

// Outputs that meet no tap have only the bias for a sum.
static void finish_empty_windows(const void *context, ptrdiff_t task, int thread) {
    const struct call *call = context;
    const struct job *job = call->job;
    const ptrdiff_t first = task * MOST_COLUMNS, all = job->groups * job->out_channels;
    struct run run = {0, first, MIN(MOST_COLUMNS, job->images * out_pixels(job) - first)};
    int32_t sums[MOST_COLUMNS][BLOCK];
    for (; run.channel < all; run.channel += BLOCK) {
        const int channels = MIN(BLOCK, all - run.channel);
        starting_sums(call, &(struct header){0}, run.channel, channels, sums[0]);
        for (ptrdiff_t p = 1; p < run.pixels; p++) memcpy(sums[p], sums[0], sizeof *sums);
        epilogue_channels(call, sums[0], &run, channels);
    }
}

// The bias may change from run to run, so Python cannot look.
static bool has_nan_bias(const struct job *job, const uintptr_t *pointers) {
    if (job->epilogue.bias.slot < 0) return false;
    const float *bias = (const float *)pointers[job->epilogue.bias.slot];
    const ptrdiff_t count = job->groups * job->out_channels;
    float32x4_t most = {0};  // FMAX keeps a NaN.
    ptrdiff_t c = 0;
    for (; c + 4 <= count; c += 4) most = vmaxq_f32(most, vld1q_f32(bias + c));
    for (; c < count; c++) most = vmaxq_f32(most, vld1q_dup_f32(bias + c));
    return __builtin_isnan(vmaxvq_f32(most));
}

static void run_convolution(const void *convolution, const uintptr_t *pointers, char *workspace) {
    const struct job *job = convolution;
    struct job careful;
    if (job->epilogue_kind == EPILOGUE_REQUANTISE && has_nan_bias(job, pointers)) {
        careful = *job, job = &careful;
        careful.epilogue_kind = EPILOGUE_FLEXIBLE;
    }
    const uint8_t *x = (const uint8_t *)pointers[job->x_slot];
    struct call call = {job, pointers, x, job->packed, 0, workspace, requantiser_of(job)};
    if (!job->packed) {
        pack_weights(job, pointers, workspace);
        call.packed = workspace;
        call.scratch += packed_bytes(job);
    }
    for (ptrdiff_t i = 0; i < phases_of(job); i++) {
        struct job spare;
        const struct job *phase = call.job = phase_of(job, i, &spare);
        call.unit_bytes = unit_bytes(phase);
        if (taps_of(phase)) job->family->run(&call);
        else
            parallel_for(job->threads, ceil_div(job->images * out_pixels(phase), MOST_COLUMNS),
                         finish_empty_windows, &call);
        call.packed += units_of(phase) * call.unit_bytes;
    }
}

const job_runner RUN_PACKING = pack_weights;
const job_runner RUN_CONVOLUTION = run_convolution;
