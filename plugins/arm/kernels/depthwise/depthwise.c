// Channels-last depthwise convolution, with any filter, stride, dilation and multiplier.
//
// Patch   The padded input of up to 64 columns and 16 channels is staged in L1, as
//         depthwise/depthwise_rows.h describes, so that the kernels know nothing of edges.
// SDOT    A staged line interleaves 4 rows of x, and one SDOT does 4 vertical taps. A window may
//         start at any row of a line, so weights are packed for each such phase. For filters up
//         to 3 high, lines start every 2 rows, and a window always lies within one.
// Needs   Weights without a zero point for SDOT. The int16 form takes it off as it packs.
#include "depthwise/depthwise_rows.h"
#include "neon_epilogue.h"

enum { LINE_UNITS = CACHE_LINE / BLOCK };  // Tasks take multiples, and seldom share a cache line.

struct staging {
    const struct call *call;
    ptrdiff_t pitch;  // rows of x from one line to the next, which is also the number of phases
    ptrdiff_t columns, line_bytes;
    struct tiling tiling;
    ptrdiff_t staged_bytes, spare_bytes;  // a thread has the first, and 4 times the second
    ptrdiff_t units, splits;              // of a task, and how many tasks share a patch
    rows_kernel kernel;
};

INLINE bool uses_sdot(const struct job *job) { return job->arithmetic == ARM_DOTPROD; }
INLINE ptrdiff_t half_bytes(const struct job *job) { return job->arithmetic == ARM_NEON ? 16 : 32; }
INLINE ptrdiff_t channels_of(const struct job *job) { return job->groups * job->out_channels; }

INLINE ptrdiff_t pitch_of(const struct job *job) {
    return !uses_sdot(job) ? 1 : reach(&job->height, 1) <= 3 ? 2 : 4;
}

// The lines that a window reads, if it starts at this row of the first.
INLINE ptrdiff_t window_lines(const struct job *job, ptrdiff_t phase) {
    return uses_sdot(job) ? ceil_div(phase + reach(&job->height, 1), 4) : job->height.kernel;
}

// The lines that this many rows of outputs read.
INLINE ptrdiff_t patch_lines(const struct job *job, ptrdiff_t rows) {
    const ptrdiff_t last = (rows - 1) * job->height.stride, pitch = pitch_of(job);
    return uses_sdot(job) ? last / pitch + window_lines(job, last % pitch)
                          : reach(&job->height, rows);
}

// Of the weights for 8 channels at one phase.
INLINE ptrdiff_t filter_bytes(const struct job *job) {
    return window_lines(job, pitch_of(job) - 1) * job->width.kernel * half_bytes(job);
}

static struct staging staging_of(const struct job *job) {
    struct staging s = {.pitch = pitch_of(job)};
    s.columns = reach(&job->width, round_up(patch_columns(job), PIXELS));
    s.line_bytes = 2 * half_bytes(job) * s.columns;
    s.tiling = tiling_for(job, STAGE_BYTES / s.line_bytes * s.pitch);
    s.staged_bytes = round_up(patch_lines(job, s.tiling.rows) * s.line_bytes, CACHE_LINE);
    s.spare_bytes = s.columns * BLOCK * item_bytes(job);
    return s;
}

static void pack(const struct job *job, const uint8_t *w, ptrdiff_t unit, struct header *header,
                 void *to) {
    const struct filter *f = &job->filter;
    const ptrdiff_t first = unit * BLOCK, width = job->width.kernel, bytes = filter_bytes(job);
    for (int c = 0; c < MIN(BLOCK, channels_of(job) - first); c++)
        for (ptrdiff_t tap = 0; tap < taps_of(job); tap++) {
            char *half = (char *)to + c / 8 * bytes;
            if (!is_integer(job)) {
                memcpy((float *)half + tap * 8 + c % 8, w + f->outs[first + c] + f->taps[tap], 4);
                continue;
            }
            const int weight = take_weight(job, w, first + c, 0, tap, header->weight_sums + c);
            if (!uses_sdot(job)) {
                ((int16_t *)half)[tap * 8 + c % 8] = weight;
                continue;
            }
            for (ptrdiff_t phase = 0; phase < pitch_of(job); phase++, half += 2 * bytes) {
                const ptrdiff_t row = phase + tap / width * job->height.dilation;
                half[((row / 4 * width + tap % width) * 8 + c % 8) * 4 + row % 4] = weight;
            }
        }
}

// 16 channels of consecutive pixels.
struct source {
    const uint8_t *from;
    ptrdiff_t step;
};

// What of x a patch reads, for 16 output channels.
struct window {
    ptrdiff_t image, top, left, channel;
    struct span inside;      // among the staged columns
    const uint8_t *padding;  // one pixel of it
};

// In pixels from the start of x, the first of row `y` that the window reads.
INLINE ptrdiff_t first_pixel(const struct job *job, const struct window *w, ptrdiff_t y) {
    return (w->image * job->height.in + y) * job->width.in + w->left + w->inside.begin;
}

// Lanes past the last channel may hold anything. Rows are read in place up to the one in which
// such lanes would lie beyond x, unless a multiplier repeats channels or pixels have gaps.
INLINE ptrdiff_t rows_in_place(const struct job *job, const struct window *w) {
    if (job->out_channels > 1) return 0;
    if (w->channel + BLOCK <= job->groups) return job->height.in;
    if (!has_dense_pixels(job)) return 0;
    const ptrdiff_t read = w->inside.end - w->inside.begin + (w->channel + BLOCK - 1) / job->groups;
    const ptrdiff_t pixels = job->images * job->height.in * job->width.in;
    const ptrdiff_t to_spare = pixels - first_pixel(job, w, 0) - read;
    return to_spare < 0 ? 0 : MIN(to_spare / job->width.in + 1, job->height.in);
}

OUTLINE struct source copy_row(const struct call *call, const struct window *w, ptrdiff_t y,
                               uint8_t *spare) {
    const struct job *job = call->job;
    const ptrdiff_t count = w->inside.end - w->inside.begin;
    const ptrdiff_t item = item_bytes(job), step = job->x_pitch;
    const uint8_t *from = call->x + first_pixel(job, w, y) * step;
    for (int c = 0; c < MIN(BLOCK, channels_of(job) - w->channel); c++) {
        const uint8_t *input = from + (w->channel + c) / job->out_channels * item;
        if (item == 1)
            for (ptrdiff_t p = 0; p < count; p++) spare[p * BLOCK + c] = input[p * step];
        else
            for (ptrdiff_t p = 0; p < count; p++)
                memcpy(spare + 4 * (p * BLOCK + c), input + p * step, 4);
    }
    return (struct source){spare, BLOCK * item};
}

// `count` columns, each from one source, or with SDOT from four.
INLINE void stage_columns(int8_t **low, int8_t **high, struct source *s, int count,
                          enum arithmetic arithmetic, uint8_t flip) {
    int8x16_t vectors[4];  // two for each half
    if (arithmetic == ARM_NEON) {
        const uint8x16_t middle = vdupq_n_u8(flip);
        UNROLLED_FOR (int i = 0; i < count; i++) {
            const uint8x16_t u = take_strided(&s->from, s->step);
            vectors[i] = flip ? (int8x16_t)vsubl_u8(vget_low_u8(u), vget_low_u8(middle))
                              : (int8x16_t)vmovl_s8(vget_low_s8((int8x16_t)u));
            vectors[2 + i] =
                flip ? (int8x16_t)vsubl_high_u8(u, middle) : (int8x16_t)vmovl_high_s8((int8x16_t)u);
        }
    } else if (arithmetic == ARM_DOTPROD) {
        int8x16_t rows[4];
        UNROLLED_FOR (int r = 0; r < 4; r++)
            rows[r] = (int8x16_t)(take_strided(&s[r].from, s[r].step) ^ flip);
        interleave_bytes(vectors, rows);
    } else {
        load_vectors(vectors, 4, (const int8_t *)s->from);
        s->from += s->step;
    }
    const int each = arithmetic == ARM_NEON ? count : 2;
    UNROLLED_FOR (int v = 0; v < each; v++) vst1q_s8(*low + 16 * v, vectors[v]);
    UNROLLED_FOR (int v = 0; v < each; v++) vst1q_s8(*high + 16 * v, vectors[2 + v]);
    *low += 16 * each, *high += 16 * each;
    OPAQUE(*low);
    OPAQUE(*high);
}

// Columns `begin` to `end` of a line.
INLINE void stage_span(int8_t *line, ptrdiff_t line_bytes, struct source *sources, struct span span,
                       enum arithmetic arithmetic, uint8_t flip) {
    const int at_once = arithmetic == ARM_NEON ? 2 : 1, column_bytes = 32 / at_once;
    int8_t *low = line + span.begin * column_bytes, *high = low + line_bytes / 2;
    const int8_t *end = line + span.end * column_bytes;
    if ((span.end - span.begin) % at_once) stage_columns(&low, &high, sources, 1, arithmetic, flip);
    while (low != end) stage_columns(&low, &high, sources, at_once, arithmetic, flip);
}

// Padding is the same for all channels, so where it has whole columns or lines it is written only
// if the patch is `fresh`.
INLINE void stage_lines(const struct staging *s, const struct window *w, ptrdiff_t lines,
                        int8_t *to, bool fresh, enum arithmetic arithmetic, uint8_t flip) {
    const struct job *job = s->call->job;
    const struct source pad = {w->padding, 0};
    const struct span inside = w->inside;
    const ptrdiff_t line_bytes = s->line_bytes, pitch = s->pitch;
    const ptrdiff_t item = item_bytes(job), step = job->x_pitch, row_step = job->width.in * step;
    const ptrdiff_t height = inside.begin < inside.end ? job->height.in : 0;
    const ptrdiff_t in_place = height ? rows_in_place(job, w) : 0;
    const uintptr_t origin =
        (uintptr_t)s->call->x + first_pixel(job, w, 0) * step + w->channel * item;
    const int line_rows = arithmetic == ARM_DOTPROD ? 4 : 1;
    uint8_t *spare = (uint8_t *)to + s->staged_bytes;

    for (ptrdiff_t top = w->top; lines--; top += pitch, to += line_bytes) {
        struct source sources[4], pads[4] = {pad, pad, pad, pad};
        if (line_rows == 1 && !fresh && !is_within(top, height)) continue;
        UNROLLED_FOR (int r = 0; r < line_rows; r++) {
            const ptrdiff_t y = top + r;
            if (is_within(y, in_place))
                sources[r] = (struct source){(uint8_t *)origin + y * row_step, step};
            else if (is_within(y, height))
                sources[r] = copy_row(s->call, w, y, spare + r * s->spare_bytes);
            else sources[r] = pad;
        }
        stage_span(to, line_bytes, sources, inside, arithmetic, flip);
        if (!fresh) continue;
        stage_span(to, line_bytes, pads, (struct span){0, inside.begin}, arithmetic, flip);
        stage_span(to, line_bytes, pads, (struct span){inside.end, s->columns}, arithmetic, flip);
    }
}

OUTLINE void stage(const struct staging *s, const struct window *w, ptrdiff_t lines, int8_t *to,
                   bool fresh) {
    const struct job *job = s->call->job;
    const bool flips = job->x_element == U8;
    if (!is_integer(job)) stage_lines(s, w, lines, to, fresh, ARM_FLOAT, 0);
    else if (uses_sdot(job) && flips) stage_lines(s, w, lines, to, fresh, ARM_DOTPROD, 0x80);
    else if (uses_sdot(job)) stage_lines(s, w, lines, to, fresh, ARM_DOTPROD, 0);
    else if (flips) stage_lines(s, w, lines, to, fresh, ARM_NEON, 0x80);
    else stage_lines(s, w, lines, to, fresh, ARM_NEON, 0);
}

static void convolve_patch(const struct staging *s, const struct window *w, struct region patch,
                           const int8_t *staged) {
    enum { MOST_PIXELS = 2 * MOST_COLUMNS };
    const struct job *job = s->call->job;
    const struct axis *height = &job->height, *width = &job->width;
    const struct header *header = header_of(s->call, w->channel / BLOCK);
    const int channels = MIN(BLOCK, channels_of(job) - w->channel);
    int32_t start[BLOCK], sums[(MOST_PIXELS + PIXELS) * BLOCK] __attribute__((aligned(CACHE_LINE)));
    starting_sums(s->call, header, w->channel, channels, start);
    struct rows rows = {.staged = staged,
                        .weights = weights_of(header),
                        .line_bytes = s->line_bytes,
                        .weight_half_bytes = filter_bytes(job),
                        .line_step = s->line_bytes * (uses_sdot(job) ? 1 : height->dilation),
                        .pitch_shift = __builtin_ctzl(s->pitch),
                        .height = height->kernel,
                        .extent = reach(height, 1),
                        .row_stride = height->stride,
                        .width = width->kernel,
                        .stride = width->stride,
                        .dilation = width->dilation,
                        .start = start,
                        .sums = sums,
                        .pixels = patch.columns};

    const ptrdiff_t at_once = rows_at_once(&s->tiling, MOST_PIXELS);
    for (ptrdiff_t first = 0; first < patch.rows; first += at_once) {
        const ptrdiff_t count = MIN(at_once, patch.rows - first);
        rows.top = first * height->stride, rows.bottom = (first + count) * height->stride;
        s->kernel(&rows);
        const struct run run = {w->image, (patch.top + first) * width->out + patch.left,
                                count * patch.columns, w->channel};
        epilogue_channels(s->call, sums, &run, channels);
    }
}

static ptrdiff_t units(const struct job *job) { return ceil_div(channels_of(job), BLOCK); }

static void run_task(const void *context, ptrdiff_t task, int thread) {
    const struct staging *s = context;
    const struct job *job = s->call->job;
    const ptrdiff_t patches = s->tiling.down * s->tiling.across;
    const struct region patch = patch_of(job, &s->tiling, task / s->splits % patches);
    int8_t *staged = (int8_t *)s->call->scratch + thread * (s->staged_bytes + 4 * s->spare_bytes);
    uint8_t padding[4 * BLOCK];
    memset(padding, job->x_zero_point, sizeof padding);

    struct window w = {.image = task / s->splits / patches,
                       .padding = padding,
                       .top = patch.top * job->height.stride - job->height.before,
                       .left = patch.left * job->width.stride - job->width.before};
    w.inside = span_within(w.left, s->columns, job->width.in);
    const ptrdiff_t first = task % s->splits * s->units, end = MIN(first + s->units, units(job));
    const ptrdiff_t lines = patch_lines(job, patch.rows);
    for (ptrdiff_t unit = first; unit < end; unit++) {
        w.channel = unit * BLOCK;
        stage(s, &w, lines, staged, unit == first);
        convolve_patch(s, &w, patch, staged);
    }
}

static void run(const struct call *call) {
    const struct job *job = call->job;
    struct staging s = staging_of(job);
    s.call = call;
    s.kernel = (!is_integer(job) ? fmla_kernel : uses_sdot(job) ? sdot_kernel : smlal_kernel)(job);
    const ptrdiff_t patches = job->images * s.tiling.down * s.tiling.across;
    s.units = round_up(ceil_div(units(job), splits_for(job, patches, units(job))), LINE_UNITS);
    s.splits = ceil_div(units(job), s.units);
    parallel_for(job->threads, patches * s.splits, run_task, &s);
}

static ptrdiff_t weight_bytes(const struct job *job) {
    return pitch_of(job) * 2 * filter_bytes(job);
}

static ptrdiff_t scratch(const struct job *job) {
    const struct staging s = staging_of(job);
    return job->threads * (s.staged_bytes + 4 * s.spare_bytes);
}

const struct family *const DEPTHWISE = &(struct family){units, weight_bytes, pack, scratch, run};
