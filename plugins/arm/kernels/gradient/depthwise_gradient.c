// The weight gradient of a depthwise convolution: for each tap, x times dy, summed over pixels.
//
// Task   16 channels and up to 32 taps. A line of dy stays in L1 while each tap passes over it.
// Bias   Its gradient is one more tap, which only adds dy.
// Needs  At least 16 channels, which adjoin in x and dy. The last 16 overlap those before them.
#include "gradient/gradient.h"

enum { TAPS = 32 };

// Without `has_x`, it adds dy alone.
INLINE void add_line(float32x4_t total[4], bool has_x, const char *x, ptrdiff_t x_step,
                     const char *dy, ptrdiff_t dy_step, ptrdiff_t count) {
    float32x4_t sums[4] = {0};
    for (; count--; x += x_step, dy += dy_step) {
        const float32x4x4_t gradient = vld1q_f32_x4((const float *)dy);
        UNROLLED_FOR (int q = 0; q < 4; q++)
            sums[q] = has_x
                          ? vfmaq_f32(sums[q], vld1q_f32((const float *)x + 4 * q), gradient.val[q])
                          : sums[q] + gradient.val[q];
    }
    UNROLLED_FOR (int q = 0; q < 4; q++) total[q] += sums[q];
}

static void store_total(const struct gradient_call *call, const struct strided *out,
                        struct point tap, ptrdiff_t channel, int skip, const float32x4_t total[4]) {
    char *to = origin_of(out, call->pointers);
    for (int c = skip; c < BLOCK; c++)
        *(float *)(to + offset_of(out, channel + c, tap)) = total[c / 4][c % 4];
}

static void run_task(const void *context, ptrdiff_t task, int thread) {
    const struct gradient_call *call = context;
    const struct gradient_job *job = call->job;
    const ptrdiff_t own = task / call->shares * BLOCK, channel = MIN(own, job->groups - BLOCK);
    const ptrdiff_t first = task % call->shares * call->share;
    const ptrdiff_t count = MIN(call->share, filter_taps(job) - first);
    const bool has_bias = first == 0 && job->dbias.slot >= 0;
    const char *x = origin_of(&job->x, call->pointers) + channel * sizeof(float);
    const char *dy = origin_of(&job->dy, call->pointers) + channel * sizeof(float);

    struct point taps[TAPS];
    struct span inside[TAPS];
    float32x4_t totals[TAPS][4] = {0}, bias[4] = {0};
    for (ptrdiff_t t = 0; t < count; t++) {
        taps[t] = tap_of(job, first + t);
        inside[t] = outputs_inside(&job->width, taps[t].x);
    }
    for (ptrdiff_t line = 0; line < job->images * job->depth.out * job->height.out; line++) {
        const ptrdiff_t plane = line / job->height.out, image = plane / job->depth.out;
        const struct point out = {plane % job->depth.out, line % job->height.out};
        const char *row = dy + offset_of(&job->dy, image, out);
        if (has_bias) add_line(bias, false, row, 0, row, job->dy.width, job->width.out);
        for (ptrdiff_t t = 0; t < count; t++) {
            const struct point in = {input_of(&job->depth, out.z, taps[t].z),
                                     input_of(&job->height, out.y, taps[t].y),
                                     input_of(&job->width, inside[t].begin, taps[t].x)};
            if (is_within(in.z, job->depth.in) && is_within(in.y, job->height.in))
                add_line(totals[t], true, x + offset_of(&job->x, image, in),
                         job->width.stride * job->x.width, row + inside[t].begin * job->dy.width,
                         job->dy.width, inside[t].end - inside[t].begin);
        }
    }
    for (ptrdiff_t t = 0; t < count; t++)
        store_total(call, &job->dw, taps[t], channel, own - channel, totals[t]);
    if (has_bias) store_total(call, &job->dbias, (struct point){0}, channel, own - channel, bias);
}

static void run(const void *gradient, const uintptr_t *pointers, char *workspace) {
    const struct gradient_job *job = gradient;
    const ptrdiff_t units = ceil_div(job->groups, BLOCK), taps = filter_taps(job);
    const ptrdiff_t most = MIN(TAPS, ceil_div(taps, ceil_div(job->threads, units)));
    const ptrdiff_t share = even_part(taps, most, 1);
    const struct gradient_call call = {job, pointers, share, ceil_div(taps, share)};
    parallel_for(job->threads, units * call.shares, run_task, &call);
}

const job_runner RUN_DEPTHWISE_GRADIENT = run;
