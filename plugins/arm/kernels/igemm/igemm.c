// Channels-last convolution and matmul as a GEMM: M = outputs, N = output channels, K = window.
//
// Block   48 rows by up to 512 bytes of depth are gathered once (24 KiB), and stay in L1 while
//         up to 8 panels of weights stream past. If that is the whole depth, all panels do.
// Memory  About 56 KiB of each thread's stack, and no workspace beyond the packed weights.
// Zeros   Weights with a zero point are multiplied as stored, and zw * sum(x) is taken off after.
#include "igemm/igemm.h"

#include "neon_epilogue.h"

enum { BLOCK_PANELS = 8 };

struct schedule {
    const struct call *call;
    struct segments segments;
    ptrdiff_t depth;           // of a block
    ptrdiff_t rows, blocks;    // of a series: all outputs, or an image's with its own filter
    ptrdiff_t panels, splits;  // of a task, and how many tasks share a block of rows
};

// Adds the sum of each row of A.
INLINE void sum_rows(int step, const int8_t *a, ptrdiff_t rows, ptrdiff_t depth, int32_t *sums) {
    const int vectors = TILE_ROWS * step / 16;
    for (ptrdiff_t row = 0; row < rows; row += TILE_ROWS) {
        int32x4_t acc[TILE_ROWS] = {0};
        for (ptrdiff_t k = 0; k < depth; k += step, a += step * TILE_ROWS)
            UNROLLED_FOR (int i = 0; i < vectors; i++)
                acc[i] = vpadalq_s16(acc[i], vpaddlq_s8(vld1q_s8(a + 16 * i)));
        UNROLLED_FOR (int i = 0; i < TILE_ROWS / 2; i++) {
            const int32x4_t two = step == 8 ? acc[i] : vpaddq_s32(acc[2 * i], acc[2 * i + 1]);
            int32_t *pair = sums + row + 2 * i;
            vst1_s32(pair, vadd_s32(vld1_s32(pair), vget_low_s32(vpaddq_s32(two, two))));
        }
    }
}

static void subtract_zero_points(const struct job *job, ptrdiff_t channel, int channels,
                                 const int32_t *row_sums, ptrdiff_t rows, int32_t *sums) {
    int32_t zero_points[BLOCK] = {0};
    for (int c = 0; c < channels; c++) zero_points[c] = weight_zero_point(job, channel + c);
    const int32x4x4_t zw = vld1q_s32_x4(zero_points);
    for (ptrdiff_t r = 0; r < rows; r++)
        UNROLLED_FOR (int q = 0; q < 4; q++, sums += 4)
            vst1q_s32(sums, vmlsq_n_s32(vld1q_s32(sums), zw.val[q], row_sums[r]));
}

// A block of rows against panels `first` to `last` of a group, whose units start at `unit`.
static void multiply_block(const struct schedule *s, const struct windows *windows, struct run run,
                           ptrdiff_t unit, ptrdiff_t first, ptrdiff_t last) {
    const struct job *job = s->call->job;
    const ptrdiff_t rows = windows->rows, all = s->segments.depth, group_channel = run.channel;
    uint8_t a[BLOCK_ROWS * BLOCK_DEPTH] __attribute__((aligned(CACHE_LINE)));
    int32_t sums[BLOCK_PANELS][BLOCK_ROWS * BLOCK] __attribute__((aligned(CACHE_LINE)));
    int32_t start[BLOCK], row_sums[BLOCK_ROWS] = {0};

    for (ptrdiff_t from = 0; from < all; from += s->depth) {
        const ptrdiff_t depth = MIN(s->depth, all - from);
        gather_windows(windows, from, depth, a);
        if (!job->filter.is_centred) {
            if (step_of(job->arithmetic) == 8)
                sum_rows(8, (const int8_t *)a, rows, depth, row_sums);
            else sum_rows(16, (const int8_t *)a, rows, depth, row_sums);
        }

        for (ptrdiff_t panel = first; panel < last; panel++) {
            const struct header *header = header_of(s->call, unit + panel);
            const int channels = MIN(BLOCK, job->out_channels - panel * BLOCK);
            int32_t *tile = sums[depth == all ? 0 : panel - first];
            run.channel = group_channel + panel * BLOCK;
            if (from == 0) starting_sums(s->call, header, run.channel, channels, start);
            multiply(job->arithmetic,
                     &(struct product){a, (const char *)weights_of(header) + from * BLOCK,
                                       from ? tile : start, from ? BLOCK : 0, tile, rows, depth,
                                       channels, header->overflows});
            if (from + depth < all) continue;
            if (!job->filter.is_centred)
                subtract_zero_points(job, run.channel, channels, row_sums, rows, tile);
            epilogue_channels(s->call, tile, &run, channels);
        }
    }
}

static void run_task(const void *context, ptrdiff_t task, int thread) {
    const struct schedule *s = context;
    const struct job *job = s->call->job;
    const ptrdiff_t split = task % s->splits, group = task / s->splits % job->groups;
    const ptrdiff_t block = task / s->splits / job->groups;
    const ptrdiff_t series = block / s->blocks, row = block % s->blocks * BLOCK_ROWS;

    struct windows windows;
    windows.job = job, windows.segments = s->segments;
    windows.x = s->call->x + group * job->in_channels * item_bytes(job);
    windows.rows = MIN(BLOCK_ROWS, s->rows - row);
    ptrdiff_t matrix = 0;
    if (job->batch.matrix_offsets) {
        windows.x += job->batch.image_offsets[series];
        matrix = job->batch.image_matrices[series];
    }
    locate_windows(&windows, row);

    const ptrdiff_t panels = panels_of(job), unit = (matrix * job->groups + group) * panels;
    const ptrdiff_t end = MIN(panels, (split + 1) * s->panels);
    const ptrdiff_t step = s->depth == s->segments.depth ? panels : BLOCK_PANELS;
    const struct run run = {series, row, windows.rows, group * job->out_channels};
    for (ptrdiff_t first = split * s->panels; first < end; first += step)
        multiply_block(s, &windows, run, unit, first, MIN(end, first + step));
}

static void run(const struct call *call) {
    const struct job *job = call->job;
    const ptrdiff_t series = job->batch.matrix_offsets ? job->images : 1, panels = panels_of(job);
    struct schedule s = {call, segments_of(job), .rows = job->images / series * out_pixels(job)};
    s.depth = MIN(even_part(s.segments.depth, BLOCK_DEPTH, 16), s.segments.depth);
    s.blocks = ceil_div(s.rows, BLOCK_ROWS);
    const ptrdiff_t tasks = series * s.blocks * job->groups;
    s.panels = ceil_div(panels, splits_for(job, tasks, panels));
    s.splits = ceil_div(panels, s.panels);
    parallel_for(job->threads, tasks * s.splits, run_task, &s);
}

static ptrdiff_t units(const struct job *job) {
    return job->batch.matrices * job->groups * panels_of(job);
}

static ptrdiff_t weight_bytes(const struct job *job) { return segments_of(job).depth * BLOCK; }
static ptrdiff_t no_scratch(const struct job *job) { return 0; }

const struct family *const IGEMM =
    &(struct family){units, weight_bytes, pack_panel, no_scratch, run};
