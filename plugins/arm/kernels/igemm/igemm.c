// Channels-last convolution and matmul as a GEMM: M = outputs, N = output channels, K = window.
//
// Block   48 rows by up to 512 bytes of depth are gathered once (24 KiB), and stay in L1 while
//         up to 8 panels of weights stream past. If that is the whole depth, all panels do.
//         A shallower block has up to 192 rows.
// Memory  About 60 KiB of each thread's stack, and no workspace beyond the packed weights.
// Zeros   Weights with a zero point are multiplied as stored, and zw * sum(x) is taken off after.
#include "igemm/igemm.h"

#include "neon_epilogue.h"

enum { BLOCK_PANELS = 8 };

struct schedule {
    const struct call *call;
    struct segments segments;
    bool requantises;             // The micro-kernels store whole tiles of outputs themselves.
    ptrdiff_t depth, block_rows;  // of a block
    ptrdiff_t readable;           // as in `struct windows`, from the start of x
    ptrdiff_t rows, blocks;       // of a series: all outputs, or an image's with its own filter
    ptrdiff_t panels, splits;     // of a task, and how many tasks share a block of rows
};

// Adds the sum of each row of A.
static void sum_rows(const int8_t *a, ptrdiff_t rows, ptrdiff_t depth, int32_t *sums) {
    for (ptrdiff_t row = 0; row < rows; row += TILE_ROWS) {
        int32x4_t acc[TILE_ROWS / 2] = {0};
        for (ptrdiff_t k = 0; k < depth; k += STEP, a += STEP * TILE_ROWS)
            UNROLLED_FOR (int i = 0; i < TILE_ROWS / 2; i++)
                acc[i] = vpadalq_s16(acc[i], vpaddlq_s8(vld1q_s8(a + 16 * i)));
        UNROLLED_FOR (int i = 0; i < TILE_ROWS / 2; i++) {
            int32_t *pair = sums + row + 2 * i;
            vst1_s32(pair, vadd_s32(vld1_s32(pair), vget_low_s32(vpaddq_s32(acc[i], acc[i]))));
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

// Multiplies the last of a panel's depth, and stores its outputs.
INLINE void finish_panel(const struct schedule *s, struct product *p, struct run run,
                         const int32_t *row_sums) {
    const struct job *job = s->call->job;
    const bool requantises = s->requantises && p->columns % 8 == 0;
    struct lanes lanes;
    if (requantises) set_lanes(&lanes, s->call, run.channel, NHWC, p->columns / 4);
    p->bytes = requantises ? byte_rows_of(s->call, &run, &lanes) : (struct byte_rows){0};
    multiply(job->arithmetic, p);
    const ptrdiff_t stored = requantises ? run.pixels - run.pixels % TILE_ROWS : 0;
    run.pixel += stored, run.pixels -= stored;
    if (!job->filter.is_centred)
        subtract_zero_points(job, run.channel, p->columns, row_sums, run.pixels, p->sums);
    if (run.pixels) epilogue_channels(s->call, p->sums + stored * BLOCK, &run, p->columns);
}

// A block of rows against panels `first` to `last` of a group, whose units start at `unit`.
static void multiply_block(const struct schedule *s, const struct windows *windows, struct run run,
                           ptrdiff_t unit, ptrdiff_t first, ptrdiff_t last) {
    const struct job *job = s->call->job;
    const ptrdiff_t rows = windows->rows, all = s->segments.depth, group_channel = run.channel;
    uint8_t a[BLOCK_ROWS * BLOCK_DEPTH] __attribute__((aligned(CACHE_LINE)));
    int32_t sums[BLOCK_PANELS * BLOCK_ROWS * BLOCK] __attribute__((aligned(CACHE_LINE)));
    int32_t start[BLOCK], row_sums[MOST_ROWS];
    if (!job->filter.is_centred) memset(row_sums, 0, sizeof row_sums);

    for (ptrdiff_t from = 0; from < all; from += s->depth) {
        const ptrdiff_t depth = MIN(s->depth, all - from);
        gather_windows(windows, from, depth, a);
        if (!job->filter.is_centred) sum_rows((const int8_t *)a, rows, depth, row_sums);

        struct product p = {.a = a,
                            .start_step = from ? BLOCK : 0,
                            .rows = rows,
                            .depth = depth,
                            .is_partial = from + depth < all};
        for (ptrdiff_t panel = first; panel < last; panel++) {
            const struct header *header = header_of(s->call, unit + panel);
            p.b = (const char *)weights_of(header) + from * BLOCK;
            p.overflows = header->overflows;
            p.columns = MIN(BLOCK, job->out_channels - panel * BLOCK);
            p.sums = sums + (depth == all ? 0 : panel - first) * BLOCK_ROWS * BLOCK;
            p.start = from ? p.sums : start;
            run.channel = group_channel + panel * BLOCK;
            if (from == 0) starting_sums(s->call, header, run.channel, p.columns, start);
            if (p.is_partial) multiply(job->arithmetic, &p);
            else finish_panel(s, &p, run, row_sums);
        }
    }
}

static void run_task(const void *context, ptrdiff_t task, int thread) {
    const struct schedule *s = context;
    const struct job *job = s->call->job;
    const ptrdiff_t split = task % s->splits, group = task / s->splits % job->groups;
    const ptrdiff_t block = task / s->splits / job->groups;
    const ptrdiff_t series = block / s->blocks, row = block % s->blocks * s->block_rows;

    struct windows windows;
    windows.job = job, windows.segments = s->segments;
    windows.x = s->call->x + group * job->in_channels * item_bytes(job);
    windows.rows = MIN(s->block_rows, s->rows - row), windows.depth = s->depth;
    windows.readable = MAX(s->readable - (windows.x - s->call->x), 0);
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

// As many as fit in A, so long as each thread has a few blocks.
static ptrdiff_t block_rows(const struct job *job, ptrdiff_t depth, ptrdiff_t all_rows) {
    ptrdiff_t most = MIN(BLOCK_DEPTH / depth, MOST_ROWS / BLOCK_ROWS);
    if (job->threads > 1) most = MIN(most, all_rows / (4 * job->threads * BLOCK_ROWS));
    return MAX(most, 1) * BLOCK_ROWS;
}

static void run(const struct call *call) {
    const struct job *job = call->job;
    const ptrdiff_t series = job->batch.matrix_offsets ? job->images : 1, panels = panels_of(job);
    struct schedule s = {call, segments_of(job), .rows = job->images / series * out_pixels(job)};
    s.depth = MIN(even_part(s.segments.depth, BLOCK_DEPTH, 16), s.segments.depth);
    s.requantises = requantises_in_kernel(job) && job->filter.is_centred;
    if (is_integer(job) && job->filter.is_centred && has_dense_pixels(job) && series == 1)
        s.readable = job->images * job->depth.in * job->height.in * job->width.in * job->x_pitch;
    s.block_rows = block_rows(job, s.segments.depth, s.rows * series);
    s.blocks = ceil_div(s.rows, s.block_rows);
    const ptrdiff_t tasks = series * s.blocks * job->groups;
    s.panels = ceil_div(panels, splits_for(job, tasks, panels));
    s.splits = ceil_div(panels, s.panels);
    parallel_for(job->threads, tasks * s.splits, run_task, &s);
}

static ptrdiff_t units(const struct job *job) {
    return job->batch.matrices * job->groups * panels_of(job);
}

static ptrdiff_t weight_bytes(const struct job *job) { return segments_of(job).depth * BLOCK; }

const struct family *const IGEMM = &(struct family){units, weight_bytes, pack_panel, NULL, run};
