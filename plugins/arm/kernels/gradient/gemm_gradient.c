// The weight gradient as a GEMM: M = output channels, N = (tap, input channel), K = pixels.
//
// Block   48 output channels of 128 pixels of dy are packed as A, and stay in L1 while up to 8
//         panels of x's windows are gathered as B.
// Bias    Its gradient is one more column of B, all ones.
// Layout  Any strides. Channels that adjoin are moved as vectors.
// Memory  About 66 KiB of each thread's stack.
#include "gradient/gradient.h"
#include "igemm/gemm.h"

enum { ROWS = 8 * TILE_ROWS, PIXELS = 128, PANELS = 8 };

struct pixels {
    ptrdiff_t count;
    ptrdiff_t dy[PIXELS], x[PIXELS];  // offsets, the second of the window's first tap
    struct point corners[PIXELS];
};

static void locate_pixels(const struct gradient_job *job, ptrdiff_t first, struct pixels *p) {
    ptrdiff_t line = first / job->width.out, column = first % job->width.out;
    for (ptrdiff_t i = 0; i < p->count; line++, column = 0) {
        const ptrdiff_t plane = line / job->height.out, image = plane / job->depth.out;
        struct point out = {plane % job->depth.out, line % job->height.out, column};
        for (; i < p->count && out.x < job->width.out; i++, out.x++) {
            p->corners[i] =
                (struct point){input_of(&job->depth, out.z, 0), input_of(&job->height, out.y, 0),
                               input_of(&job->width, out.x, 0)};
            p->x[i] = offset_of(&job->x, image, p->corners[i]);
            p->dy[i] = offset_of(&job->dy, image, out);
        }
    }
}

// A step of a tile is two pixels of each of its channels. What is missing of one is zero.
static void pack_dy(const char *dy, ptrdiff_t stride, ptrdiff_t rows, const struct pixels *p,
                    float *a) {
    for (ptrdiff_t row = 0; row < rows; row += TILE_ROWS, dy += TILE_ROWS * stride)
        for (ptrdiff_t i = 0; i < p->count; i += 2, a += 2 * TILE_ROWS) {
            if (stride == sizeof *a && row + TILE_ROWS <= rows && i + 1 < p->count) {
                const float *even = (const float *)(dy + p->dy[i]);
                const float *odd = (const float *)(dy + p->dy[i + 1]);
                vst2q_f32(a, ((float32x4x2_t){{vld1q_f32(even), vld1q_f32(odd)}}));
                vst2_f32(a + 8, ((float32x2x2_t){{vld1_f32(even + 4), vld1_f32(odd + 4)}}));
                continue;
            }
            memset(a, 0, 2 * TILE_ROWS * sizeof *a);
            for (int k = 0; k < MIN(2, p->count - i); k++)
                for (int r = 0; r < MIN(TILE_ROWS, rows - row); r++)
                    a[2 * r + k] = *(const float *)(dy + p->dy[i + k] + r * stride);
        }
}

// The columns of a panel that belong to one tap, or the bias's column.
struct piece {
    bool is_bias;
    struct point tap;
    ptrdiff_t channel, count;
};

INLINE struct piece piece_at(const struct gradient_job *job, ptrdiff_t column) {
    const ptrdiff_t tap = column / job->in_channels, channel = column % job->in_channels;
    if (tap == filter_taps(job)) return (struct piece){.is_bias = true, .count = 1};
    const ptrdiff_t count = MIN(job->in_channels - channel, BLOCK - column % BLOCK);
    return (struct piece){false, tap_of(job, tap), channel, count};
}

INLINE void copy_floats(char *to, ptrdiff_t to_stride, const char *from, ptrdiff_t from_stride,
                        ptrdiff_t count) {
    if (count == BLOCK && to_stride == 4 && from_stride == 4) memcpy(to, from, 4 * BLOCK);
    else
        for (ptrdiff_t c = 0; c < count; c++) memcpy(to + c * to_stride, from + c * from_stride, 4);
}

// `b` holds zeros beforehand, which stay for the padding.
static void gather_piece(const struct gradient_job *job, const char *x, struct piece piece,
                         const struct pixels *p, float *b) {
    if (piece.is_bias) {
        for (ptrdiff_t i = 0; i < p->count; i++) b[i * BLOCK] = 1;
        return;
    }
    const struct point size = {job->depth.in, job->height.in, job->width.in};
    const struct point shift = {piece.tap.z * job->depth.dilation,
                                piece.tap.y * job->height.dilation,
                                piece.tap.x * job->width.dilation};
    const ptrdiff_t stride = job->x.channel, count = p->count;
    const uintptr_t first = (uintptr_t)x + offset_of(&job->x, 0, shift) + piece.channel * stride;
    for (ptrdiff_t i = 0; i < count; i++, b += BLOCK) {
        const struct point corner = p->corners[i];
        if (is_within(corner.z + shift.z, size.z) && is_within(corner.y + shift.y, size.y) &&
            is_within(corner.x + shift.x, size.x))
            copy_floats((char *)b, 4, (const char *)(first + p->x[i]), stride, piece.count);
    }
}

static void store_piece(const struct gradient_call *call, struct piece piece, ptrdiff_t channel,
                        ptrdiff_t rows, const float *totals) {
    const struct strided *out = piece.is_bias ? &call->job->dbias : &call->job->dw;
    char *to = origin_of(out, call->pointers) + offset_of(out, channel, piece.tap) +
               piece.channel * out->channel;
    for (ptrdiff_t r = 0; r < rows; r++, to += out->outer, totals += BLOCK)
        copy_floats(to, out->channel, (const char *)totals, 4, piece.count);
}

INLINE ptrdiff_t columns_of(const struct gradient_job *job) {
    return filter_taps(job) * job->in_channels + (job->dbias.slot >= 0);
}

// Adds a block of pixels to the totals of the panel that starts at this column.
static void add_panel(const struct gradient_job *job, const char *x, const struct pixels *p,
                      const float *a, ptrdiff_t rows, ptrdiff_t column, float *totals) {
    static const int32_t zeros[BLOCK];
    float b[PIXELS * BLOCK] __attribute__((aligned(CACHE_LINE))), sums[ROWS * BLOCK];
    const ptrdiff_t depth = round_up(p->count * sizeof *a, STEP);
    const int columns = MIN(BLOCK, columns_of(job) - column);
    memset(b, 0, depth * BLOCK);
    for (int lane = 0; lane < columns;) {
        const struct piece piece = piece_at(job, column + lane);
        gather_piece(job, x, piece, p, b + lane);
        lane += piece.count;
    }
    multiply(ARM_FLOAT, &(struct product){a, b, zeros, 0, (int32_t *)sums, rows, depth, columns});
    for (ptrdiff_t i = 0; i < rows * BLOCK; i += BLOCK)
        UNROLLED_FOR (int c = 0; c < BLOCK; c += 4)
            if (c < columns)
                vst1q_f32(totals + i + c, vld1q_f32(totals + i + c) + vld1q_f32(sums + i + c));
}

static void run_task(const void *context, ptrdiff_t task, int thread) {
    const struct gradient_call *call = context;
    const struct gradient_job *job = call->job;
    const ptrdiff_t blocks = ceil_div(job->out_channels, ROWS), block = task / call->shares;
    const ptrdiff_t group = block / blocks, row = block % blocks * ROWS;
    const ptrdiff_t channel = group * job->out_channels + row,
                    rows = MIN(ROWS, job->out_channels - row);
    const ptrdiff_t first = task % call->shares * call->share;
    const ptrdiff_t columns = MIN(call->share, columns_of(job) - first);
    const char *x = origin_of(&job->x, call->pointers) + group * job->in_channels * job->x.channel;
    const char *dy = origin_of(&job->dy, call->pointers) + channel * job->dy.channel;

    float a[ROWS * PIXELS] __attribute__((aligned(CACHE_LINE))), totals[PANELS][ROWS * BLOCK];
    for (ptrdiff_t c = 0; c < columns; c += BLOCK)
        memset(totals[c / BLOCK], 0, rows * BLOCK * sizeof *a);
    const ptrdiff_t all = job->images * job->depth.out * job->height.out * job->width.out;
    struct pixels pixels;
    for (ptrdiff_t done = 0; done < all; done += PIXELS) {
        pixels.count = MIN(PIXELS, all - done);
        locate_pixels(job, done, &pixels);
        pack_dy(dy, job->dy.channel, rows, &pixels, a);
        for (ptrdiff_t c = 0; c < columns; c += BLOCK)
            add_panel(job, x, &pixels, a, rows, first + c, totals[c / BLOCK]);
    }
    for (ptrdiff_t c = 0; c < columns;) {
        const struct piece piece = piece_at(job, first + c);
        store_piece(call, piece, channel, rows, totals[c / BLOCK] + c % BLOCK);
        c += piece.count;
    }
}

static void run(const void *gradient, const uintptr_t *pointers, char *workspace) {
    const struct gradient_job *job = gradient;
    const ptrdiff_t blocks = job->groups * ceil_div(job->out_channels, ROWS);
    const ptrdiff_t panels = ceil_div(columns_of(job), BLOCK);
    const ptrdiff_t most = MIN(PANELS, ceil_div(panels, ceil_div(job->threads, blocks)));
    const ptrdiff_t share = even_part(panels, most, 1);
    const struct gradient_call call = {job, pointers, share * BLOCK, ceil_div(panels, share)};
    parallel_for(job->threads, blocks * call.shares, run_task, &call);
}

const job_runner RUN_WEIGHT_GRADIENT = run;
