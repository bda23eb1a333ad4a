// Depthwise convolution on NCHW44, for square filters of 2, 3 and 5 at stride 1 or 2.
//
// Patch   The padded input of 4 channels is staged as int16, so a vector is 2 pixels by 4 channels
//         and no pair of products can overflow. A tap's 4 weights are repeated to match.
// Tile    8 pixels of a row. Each staged vector is loaded once for all the taps that meet it.
#include "neon_epilogue.h"

enum { CHANNELS = 4, PIXELS = 8, MOST_PIXELS = 4 * MOST_COLUMNS };

struct staging {
    const struct call *call;
    ptrdiff_t columns;  // even
    struct tiling tiling;
    ptrdiff_t bytes;  // of one thread
};

static struct staging staging_of(const struct job *job) {
    const ptrdiff_t outputs = round_up(patch_columns(job), PIXELS);
    struct staging s = {.columns = round_up(reach(&job->width, outputs), 2)};
    const ptrdiff_t row_bytes = s.columns * CHANNELS * sizeof(int16_t);
    s.tiling = tiling_for(job, STAGE_BYTES / 2 / row_bytes);
    s.bytes = round_up(reach(&job->height, s.tiling.rows) * row_bytes, CACHE_LINE);
    return s;
}

static void pack(const struct job *job, const uint8_t *w, ptrdiff_t unit, struct header *header,
                 void *to) {
    int16_t *taps = to;
    for (ptrdiff_t tap = 0; tap < taps_of(job); tap++, taps += 2 * CHANNELS)
        for (int c = 0; c < CHANNELS; c++)
            taps[c] = taps[CHANNELS + c] =
                take_weight(job, w, unit * CHANNELS + c, 0, tap, header->weight_sums + c);
}

struct row {
    const int16_t *staged, *weights;
    ptrdiff_t pitch;  // between staged rows
    const int32_t *start;
    int32_t *sums;  // [pixels, rounded up to 8][4]
    ptrdiff_t pixels;
};

INLINE void convolve_row(int size, int stride, struct row r) {
    const int32x4_t start = vld1q_s32(r.start);
    for (; r.pixels > 0; r.pixels -= PIXELS) {
        int32x4_t acc[PIXELS];
        UNROLLED_FOR (int p = 0; p < PIXELS; p++) acc[p] = start;
        const int16_t *x = r.staged;
        UNROLLED_FOR (int line = 0; line < size; line++, x += r.pitch) {
            OPAQUE(x);
            UNROLLED_FOR (int k = 0; k < size; k++) {
                const int16x8_t w = vld1q_s16(r.weights + 8 * (line * size + k));
                UNROLLED_FOR (int p = 0; p < PIXELS; p++) {
                    const int column = p * stride + k;
                    const int16x8_t pair = vld1q_s16(x + column / 2 * 8);
                    acc[p] = column % 2 ? vmlal_high_s16(acc[p], pair, w)
                                        : vmlal_s16(acc[p], vget_low_s16(pair), vget_low_s16(w));
                }
            }
        }
        UNROLLED_FOR (int p = 0; p < PIXELS; p++) vst1q_s32(r.sums + p * CHANNELS, acc[p]);
        r.staged += PIXELS * stride * CHANNELS, r.sums += PIXELS * CHANNELS;
    }
}

#define SPECIALISE(size)                                                            \
    static void row_##size##_s1(const struct row *r) { convolve_row(size, 1, *r); } \
    static void row_##size##_s2(const struct row *r) { convolve_row(size, 2, *r); }
SPECIALISE(2)
SPECIALISE(3)
SPECIALISE(5)

static void (*const KERNELS[6][2])(const struct row *) = {
    [2] = {row_2_s1, row_2_s2}, [3] = {row_3_s1, row_3_s2}, [5] = {row_5_s1, row_5_s2}};

static ptrdiff_t units(const struct job *job) { return job->groups / CHANNELS; }

static void run_task(const void *context, ptrdiff_t task, int thread) {
    const struct staging *s = context;
    const struct call *call = s->call;
    const struct job *job = call->job;
    const ptrdiff_t patches = s->tiling.down * s->tiling.across, plane = task / patches;
    const ptrdiff_t unit = plane % units(job), stride = job->height.stride;
    const struct region patch = patch_of(job, &s->tiling, task % patches);
    const struct header *header = header_of(call, unit);

    int16_t *staged = (int16_t *)(call->scratch + thread * s->bytes);
    const uint8_t *x = call->x + plane * job->height.in * job->width.in * CHANNELS;
    const ptrdiff_t top = patch.top * stride - job->height.before;
    const ptrdiff_t left = patch.left * stride - job->width.before;
    for (ptrdiff_t y = 0; y < reach(&job->height, patch.rows); y++)
        stage_wide_row(job, staged + y * s->columns * CHANNELS, x, top + y, left, s->columns,
                       CHANNELS);

    int32_t start[BLOCK], sums[(MOST_PIXELS + PIXELS) * CHANNELS];
    starting_sums(call, header, unit * CHANNELS, CHANNELS, start);
    struct row row = {staged, weights_of(header), s->columns * CHANNELS, start,
                      sums,   patch.columns};
    const ptrdiff_t at_once = rows_at_once(&s->tiling, MOST_PIXELS);
    for (ptrdiff_t first = 0; first < patch.rows; first += at_once) {
        const ptrdiff_t rows = MIN(at_once, patch.rows - first);
        for (ptrdiff_t r = 0; r < rows; r++, row.staged += stride * row.pitch) {
            row.sums = sums + r * patch.columns * CHANNELS;
            KERNELS[job->width.kernel][stride - 1](&row);
        }
        const ptrdiff_t pixel = (patch.top + first) * job->width.out + patch.left;
        epilogue_quads(
            call, sums,
            &(struct run){plane / units(job), pixel, rows * patch.columns, unit * CHANNELS});
    }
}

static void run(const struct call *call) {
    const struct job *job = call->job;
    struct staging s = staging_of(job);
    s.call = call;
    const ptrdiff_t patches = s.tiling.down * s.tiling.across;
    parallel_for(job->threads, job->images * units(job) * patches, run_task, &s);
}

static ptrdiff_t weight_bytes(const struct job *job) { return taps_of(job) * sizeof(int16x8_t); }
static ptrdiff_t scratch(const struct job *job) { return job->threads * staging_of(job).bytes; }

const struct family *const CHANWISE = &(struct family){units, weight_bytes, pack, scratch, run};
