// Channels-last depthwise convolution, with any filter, stride, dilation and multiplier.
//
// Patch   The padded input of up to 64 columns and 16 channels is staged in L1, as
//         depthwise_rows.h describes, so that the kernels know nothing of edges.
// SDOT    A staged line interleaves 4 rows of x, and one SDOT does 4 vertical taps. A window may
//         start at any row of a line, so weights are packed for each such phase. For filters up
//         to 3 high, lines start every 2 rows, and a window always lies within one.
// Needs   Weights without a zero point for SDOT. The int16 form takes it off as it packs.
#include "depthwise_rows.h"
#include "finish.h"

enum { TASK_UNITS = CACHE_LINE / BLOCK };  // so that threads seldom write to one cache line

struct staging {
    const struct call *call;
    ptrdiff_t pitch;  // rows of x from one line to the next, which is also the number of phases
    ptrdiff_t columns, line_bytes;
    struct tiling tiling;
    ptrdiff_t staged_bytes, spare_bytes;  // a thread has the first, and 4 times the second
    row_kernel kernel;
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
    return uses_sdot(job) ? last / pitch + window_lines(job, last % pitch) : reach(&job->height, rows);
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

// Lanes past the last channel may hold anything. Where they would lie beyond x, or a multiplier
// repeats channels, the row is first copied to `spare`.
INLINE struct source source_of(const struct call *call, const struct window *w, ptrdiff_t y,
                               uint8_t *spare) {
    const struct job *job = call->job;
    const ptrdiff_t count = w->inside.end - w->inside.begin;
    if (!is_within(y, job->height.in) || !count) return (struct source){w->padding, 0};
    const ptrdiff_t item = item_bytes(job), step = job->groups * item;
    const ptrdiff_t pixel = (w->image * job->height.in + y) * job->width.in + w->left + w->inside.begin;
    const ptrdiff_t pixels_after = job->images * job->height.in * job->width.in - (pixel + count);
    const uint8_t *from = call->x + pixel * step;
    if (job->out_channels == 1 && w->channel + BLOCK <= (pixels_after + 1) * job->groups)
        return (struct source){from + w->channel * item, step};

    for (int c = 0; c < MIN(BLOCK, channels_of(job) - w->channel); c++) {
        const uint8_t *input = from + (w->channel + c) / job->out_channels * item;
        if (item == 1) for (ptrdiff_t p = 0; p < count; p++) spare[p * BLOCK + c] = input[p * step];
        else for (ptrdiff_t p = 0; p < count; p++) memcpy(spare + 4 * (p * BLOCK + c), input + p * step, 4);
    }
    return (struct source){spare, BLOCK * item};
}

INLINE void stage_wide(char *to, ptrdiff_t half, struct source s, ptrdiff_t count, uint8_t flip) {
    const uint8x16_t middle = vdupq_n_u8(flip);
    int16_t *low = (int16_t *)to, *high = (int16_t *)(to + half);
    for (const int16_t *end = low + 8 * count; low != end; s.from += s.step, low += 8, high += 8) {
        const uint8x16_t bytes = vld1q_u8(s.from);
        if (flip) {
            vst1q_s16(low, (int16x8_t)vsubl_u8(vget_low_u8(bytes), vget_low_u8(middle)));
            vst1q_s16(high, (int16x8_t)vsubl_high_u8(bytes, middle));
        } else {
            vst1q_s16(low, vmovl_s8(vget_low_s8((int8x16_t)bytes)));
            vst1q_s16(high, vmovl_high_s8((int8x16_t)bytes));
        }
    }
}

INLINE void stage_interleaved(char *to, const struct source sources[4], ptrdiff_t count,
                              uint8_t flip) {
    struct source s[4] = {sources[0], sources[1], sources[2], sources[3]};
    for (const char *end = to + 64 * count; to != end; to += 64) {
        int8x16_t rows[4], columns[4];
        UNROLLED for (int r = 0; r < 4; r++) {
            rows[r] = (int8x16_t)(vld1q_u8(s[r].from) ^ flip);
            s[r].from += s[r].step;
        }
        interleave_bytes(columns, rows);
        UNROLLED for (int q = 0; q < 4; q++) vst1q_s8((int8_t *)to + 16 * q, columns[q]);
    }
}

// `count` columns of a line, from `first` on.
INLINE void stage_columns(const struct staging *s, char *line, const struct source *sources,
                          ptrdiff_t first, ptrdiff_t count, enum arithmetic arithmetic, uint8_t flip) {
    if (arithmetic == ARM_NEON) {
        stage_wide(line + 16 * first, s->line_bytes / 2, sources[0], count, flip);
    } else if (arithmetic == ARM_DOTPROD) {
        stage_interleaved(line + 64 * first, sources, count, flip);
    } else {
        for (ptrdiff_t p = 0; p < count; p++)
            memcpy(line + 64 * (first + p), sources[0].from + p * sources[0].step, 64);
    }
}

// The columns in the padding are the same for all channels, so they are written only if `fresh`.
INLINE void stage_lines(const struct staging *s, const struct window *w, ptrdiff_t lines, char *to,
                        bool fresh, enum arithmetic arithmetic, uint8_t flip) {
    const struct source pad = {w->padding, 0}, pads[4] = {pad, pad, pad, pad};
    const struct span inside = w->inside;
    uint8_t *spare = (uint8_t *)to + s->staged_bytes;
    for (ptrdiff_t line = 0; line < lines; line++, to += s->line_bytes) {
        struct source sources[4];
        for (int r = 0; r < (arithmetic == ARM_DOTPROD ? 4 : 1); r++)
            sources[r] = source_of(s->call, w, w->top + line * s->pitch + r, spare + r * s->spare_bytes);
        stage_columns(s, to, sources, inside.begin, inside.end - inside.begin, arithmetic, flip);
        if (!fresh) continue;
        stage_columns(s, to, pads, 0, inside.begin, arithmetic, flip);
        stage_columns(s, to, pads, inside.end, s->columns - inside.end, arithmetic, flip);
    }
}

static void stage(const struct staging *s, const struct window *w, ptrdiff_t lines, char *to,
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
                           const char *staged) {
    enum { MOST_PIXELS = 2 * MOST_COLUMNS };
    const struct job *job = s->call->job;
    const struct header *header = header_of(s->call, w->channel / BLOCK);
    const int channels = MIN(BLOCK, channels_of(job) - w->channel);
    int32_t start[BLOCK], sums[(MOST_PIXELS + PIXELS) * BLOCK] __attribute__((aligned(CACHE_LINE)));
    starting_sums(s->call, header, w->channel, channels, start);
    struct row row = {
        .half_bytes = job->arithmetic == ARM_NEON ? s->line_bytes / 2 : 32,
        .weight_half_bytes = filter_bytes(job),
        .line_step = s->line_bytes * (uses_sdot(job) ? 1 : job->height.dilation),
        .width = job->width.kernel, .stride = job->width.stride, .dilation = job->width.dilation,
        .start = start, .pixels = patch.columns};

    const ptrdiff_t at_once = rows_at_once(&s->tiling, MOST_PIXELS);
    for (ptrdiff_t first = 0; first < patch.rows; first += at_once) {
        const ptrdiff_t rows = MIN(at_once, patch.rows - first);
        for (ptrdiff_t r = 0; r < rows; r++) {
            const ptrdiff_t y = (first + r) * job->height.stride, phase = y % s->pitch;
            row.staged = staged + y / s->pitch * s->line_bytes;
            row.weights = (const char *)weights_of(header) + phase * 2 * row.weight_half_bytes;
            row.lines = window_lines(job, phase);
            row.sums = sums + r * patch.columns * BLOCK;
            s->kernel(&row);
        }
        const ptrdiff_t pixel = (patch.top + first) * job->width.out + patch.left;
        finish_channels(s->call, sums, &(struct run){w->image, pixel, rows * patch.columns, w->channel},
                        channels);
    }
}

static ptrdiff_t units(const struct job *job) { return ceil_div(channels_of(job), BLOCK); }

static void run_task(const void *context, ptrdiff_t task, int thread) {
    const struct staging *s = context;
    const struct job *job = s->call->job;
    const ptrdiff_t parts = ceil_div(units(job), TASK_UNITS);
    const ptrdiff_t patches = s->tiling.down * s->tiling.across;
    const struct region patch = patch_of(job, &s->tiling, task / parts % patches);
    char *staged = s->call->scratch + thread * (s->staged_bytes + 4 * s->spare_bytes);
    uint8_t padding[4 * BLOCK];
    memset(padding, job->x_zero_point, sizeof padding);

    struct window w = {.image = task / parts / patches, .padding = padding,
                       .top = patch.top * job->height.stride - job->height.before,
                       .left = patch.left * job->width.stride - job->width.before};
    w.inside = span_within(w.left, s->columns, job->width.in);
    const ptrdiff_t first = task % parts * TASK_UNITS;
    for (ptrdiff_t unit = first; unit < MIN(first + TASK_UNITS, units(job)); unit++) {
        w.channel = unit * BLOCK;
        stage(s, &w, patch_lines(job, patch.rows), staged, unit == first);
        convolve_patch(s, &w, patch, staged);
    }
}

static void run(const struct call *call) {
    const struct job *job = call->job;
    struct staging s = staging_of(job);
    s.call = call;
    s.kernel = !is_integer(job) ? fmla_kernel(job, true)
               : uses_sdot(job) ? sdot_kernel(job, s.pitch == 2)
                                : smlal_kernel(job, job->height.kernel == 3);
    const ptrdiff_t patches = job->images * s.tiling.down * s.tiling.across;
    parallel_for(job->threads, patches * ceil_div(units(job), TASK_UNITS), run_task, &s);
}

static ptrdiff_t weight_bytes(const struct job *job) { return pitch_of(job) * 2 * filter_bytes(job); }

static ptrdiff_t scratch(const struct job *job) {
    const struct staging s = staging_of(job);
    return job->threads * (s.staged_bytes + 4 * s.spare_bytes);
}

const struct method *const DEPTHWISE = &(struct method){units, weight_bytes, pack, scratch, run};
