// Direct convolution on NCHW, for square filters of 2, 3, 5 and 7 at stride 1 or 2.
//
// Large group  A task pads one group of one image into its thread's scratch, and computes all its
//              output channels. Nothing is shared, so it suits more groups than threads.
// Small group  For each image, the threads first pad every plane into one scratch, and then share
//              out the output channels and bands of rows.
// Zeros        The int16 form takes the weights' zero point off as it packs. SDOT multiplies them
//              as stored, and takes zw * sum(x) off after; a filter of ones gives that sum.
#include "direct/direct_rows.h"
#include "neon_epilogue.h"

struct staging {
    const struct call *call;
    ptrdiff_t element;  // bytes
    ptrdiff_t rows, pitch, plane;
    ptrdiff_t group_bytes;
    struct tiling tiling;
    ptrdiff_t image;  // at work, with small groups
};

INLINE bool uses_sdot(const struct job *job) { return job->arithmetic == ARM_DOTPROD; }
INLINE bool has_large_groups(const struct job *job) { return job->variant; }
INLINE ptrdiff_t group_units(const struct job *job) { return ceil_div(job->out_channels, OUTPUTS); }

// Elements of one output channel's weights for a row of the filter.
INLINE ptrdiff_t padded_width(const struct job *job) {
    return round_up(job->width.kernel, uses_sdot(job) ? 4 : 1);
}

static struct staging staging_of(const struct job *job) {
    struct staging s = {.element = uses_sdot(job) ? 1 : 2};
    s.rows = reach(&job->height, job->height.out);
    s.pitch = reach(&job->width, job->width.out);
    s.plane = s.rows * s.pitch;
    // Columns past a row's end read on into the next row, and only the last needs room for that.
    const ptrdiff_t beyond = COLUMNS * job->width.stride + OVERREAD;
    s.group_bytes = round_up((job->in_channels * s.plane + beyond) * s.element, CACHE_LINE);
    s.tiling = tiling_for(
        job, STAGE_BYTES / (job->in_channels * s.element * reach(&job->width, patch_columns(job))));
    return s;
}

static ptrdiff_t filter_elements(const struct job *job) {
    return job->in_channels * job->height.kernel * padded_width(job) * OUTPUTS;
}

// With SDOT, the filter of ones follows the real one.
static void pack(const struct job *job, const uint8_t *w, ptrdiff_t unit, struct header *header,
                 void *to) {
    const ptrdiff_t size = job->width.kernel, first = unit % group_units(job) * OUTPUTS;
    const ptrdiff_t channel = unit / group_units(job) * job->out_channels + first;
    for (int o = 0; o < MIN(OUTPUTS, job->out_channels - first); o++)
        for (ptrdiff_t input = 0; input < job->in_channels; input++)
            for (ptrdiff_t y = 0; y < size; y++)
                for (ptrdiff_t x = 0; x < size; x++) {
                    const int weight = take_weight(job, w, channel + o, input, y * size + x,
                                                   header->weight_sums + o);
                    const ptrdiff_t k = (input * size + y) * padded_width(job) + x;
                    if (uses_sdot(job)) {
                        int8_t *byte = (int8_t *)to + (k / 4 * OUTPUTS + o) * 4 + k % 4;
                        byte[0] = weight + weight_zero_point(job, channel + o);
                        byte[filter_elements(job)] = 1;
                    } else {
                        ((int16_t *)to)[k * OUTPUTS + o] = weight;
                    }
                }
}

// `group` counts over all images.
static void stage_plane(const struct staging *s, ptrdiff_t group, ptrdiff_t input, char *staged) {
    const struct job *job = s->call->job;
    const ptrdiff_t plane = group * job->in_channels + input, left = -job->width.before;
    const uint8_t *x = s->call->x + plane * job->height.in * job->width.in;
    for (ptrdiff_t row = 0; row < s->rows; row++) {
        const ptrdiff_t y = row - job->height.before, offset = input * s->plane + row * s->pitch;
        if (uses_sdot(job)) stage_byte_row(job, (int8_t *)staged + offset, x, y, left, s->pitch);
        else stage_wide_row(job, (int16_t *)staged + offset, x, y, left, s->pitch, 1);
    }
}

static void subtract_zero_points(const struct job *job, struct row row, ptrdiff_t channel,
                                 int outputs) {
    int32_t *sums = row.sums, window_sums[MOST_COLUMNS];
    row.weights = (const int8_t *)row.weights + filter_elements(job);
    row.start = &(int32_t){0}, row.sums = window_sums;
    SDOT_KERNELS[job->width.kernel][job->width.stride - 1][0](&row);
    for (int o = 0; o < outputs; o++, sums += SUMS_PITCH) {
        const int zero_point = weight_zero_point(job, channel + o);
        for (ptrdiff_t c = 0; c < row.columns; c += 4) {
            const int32x4_t windows = vld1q_s32(window_sums + c);
            vst1q_s32(sums + c, vmlsq_n_s32(vld1q_s32(sums + c), windows, zero_point));
        }
    }
}

// One patch of one unit of a group. Patches are the outer index, so that their input stays in L1.
static void convolve(const struct staging *s, ptrdiff_t group, ptrdiff_t index,
                     const char *staged) {
    const struct job *job = s->call->job;
    const ptrdiff_t unit = index % group_units(job), stride = job->width.stride;
    const struct region patch = patch_of(job, &s->tiling, index / group_units(job));
    const struct header *header = header_of(s->call, group % job->groups * group_units(job) + unit);
    const ptrdiff_t channel = group % job->groups * job->out_channels + unit * OUTPUTS;
    const int outputs = MIN(OUTPUTS, job->out_channels - unit * OUTPUTS);
    const row_kernel kernel =
        (uses_sdot(job) ? SDOT_KERNELS : SMLAL_KERNELS)[job->width.kernel][stride - 1][outputs > 1];

    int32_t start[BLOCK], sums[OUTPUTS][SUMS_PITCH];
    starting_sums(s->call, header, channel, outputs, start);
    struct row row = {.weights = weights_of(header),
                      .pitch = s->pitch,
                      .plane = s->plane,
                      .inputs = job->in_channels,
                      .start = start,
                      .columns = patch.columns};
    const ptrdiff_t at_once = rows_at_once(&s->tiling, SUMS_PITCH - COLUMNS);
    for (ptrdiff_t top = patch.top; top < patch.top + patch.rows; top += at_once) {
        const ptrdiff_t rows = MIN(at_once, patch.top + patch.rows - top);
        for (ptrdiff_t r = 0; r < rows; r++) {
            row.staged = staged + ((top + r) * s->pitch + patch.left) * stride * s->element;
            row.sums = sums[0] + r * patch.columns;
            kernel(&row);
            if (uses_sdot(job) && !job->filter.is_centred)
                subtract_zero_points(job, row, channel, outputs);
        }
        struct run run = {group / job->groups, top * job->width.out + patch.left,
                          rows * patch.columns, channel};
        for (int o = 0; o < outputs; o++, run.channel++) epilogue_plane(s->call, sums[o], &run);
    }
}

INLINE ptrdiff_t group_tasks(const struct staging *s) {
    return s->tiling.down * s->tiling.across * group_units(s->call->job);
}

static void run_group(const void *context, ptrdiff_t group, int thread) {
    const struct staging *s = context;
    char *staged = s->call->scratch + thread * s->group_bytes;
    for (ptrdiff_t i = 0; i < s->call->job->in_channels; i++) stage_plane(s, group, i, staged);
    for (ptrdiff_t i = 0; i < group_tasks(s); i++) convolve(s, group, i, staged);
}

static void stage_shared(const void *context, ptrdiff_t task, int thread) {
    const struct staging *s = context;
    const struct job *job = s->call->job;
    const ptrdiff_t group = task / job->in_channels;
    stage_plane(s, s->image * job->groups + group, task % job->in_channels,
                s->call->scratch + group * s->group_bytes);
}

static void convolve_shared(const void *context, ptrdiff_t task, int thread) {
    const struct staging *s = context;
    const ptrdiff_t group = task / group_tasks(s);
    convolve(s, s->image * s->call->job->groups + group, task % group_tasks(s),
             s->call->scratch + group * s->group_bytes);
}

static void run(const struct call *call) {
    const struct job *job = call->job;
    struct staging s = staging_of(job);
    s.call = call;
    if (has_large_groups(job)) {
        parallel_for(job->threads, job->images * job->groups, run_group, &s);
        return;
    }
    for (; s.image < job->images; s.image++) {
        parallel_for(job->threads, job->groups * job->in_channels, stage_shared, &s);
        parallel_for(job->threads, job->groups * group_tasks(&s), convolve_shared, &s);
    }
}

static ptrdiff_t units(const struct job *job) { return job->groups * group_units(job); }

static ptrdiff_t weight_bytes(const struct job *job) { return 2 * filter_elements(job); }

static ptrdiff_t scratch(const struct job *job) {
    return (has_large_groups(job) ? job->threads : job->groups) * staging_of(job).group_bytes;
}

const struct family *const DIRECT = &(struct family){units, weight_bytes, pack, scratch, run};
