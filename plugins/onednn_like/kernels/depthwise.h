// Depthwise convolution, with channels across the vectors' lanes.
//
// Tile    PIXELS outputs of one line by PANEL channels. Taps that meet padding are skipped.
// Input   Channels-last float32 is read where it lies. Anything else is staged as float32 into a
//         ring of lines, so that each value is converted once.
// Groups  of 2, 4 or 8 channels are depthwise too. Each member of a group has lines of its own in
//         the ring, where its value fills all the group's lanes, and taps of its own.
// Exact   Integers less their zero points are floats too: a product is below 2^16, so sums of
//         EXACT_TERMS are exact. Longer sums move to int32 as they go.
// Needs   A block of channels is at least a panel, unless it is the only one.
// Packed  [phase][panel][line of taps][member][tap][PANEL], as float32.
//         Any weights for sliding.h follow.
#pragma once

#include "gemm.h"
#include "sliding.h"

enum { PIXELS = 4, WAITING = 12, EXACT_TERMS = 256, MOST_ADJACENT = 56 };

INLINE ptrdiff_t tap_count(const struct convolution *conv) {
    return conv->axes[0].taps * conv->axes[1].taps * conv->axes[2].taps * conv->in_channels;
}

INLINE ptrdiff_t phase_bytes(const struct depthwise_job *job, const struct convolution *conv) {
    return ceil_div(job->channels, PANEL) * tap_count(conv) * PANEL_BYTES;
}

INLINE void pack_line(const struct depthwise_job *job, const struct convolution *conv, char *to,
                      char *w, ptrdiff_t line, ptrdiff_t width) {
    const ptrdiff_t member = take_digit(&line, conv->in_channels);
    const struct tap tap = {{line / conv->axes[1].taps, line % conv->axes[1].taps}};
    w += tap_offset(conv, tap) + member * conv->w_in_stride;
    struct block b = {w, job->factors.w_element, conv->axes[2].taps, width, conv->axes[2].w_stride,
                      job->w_channel_stride};
    // A transposed convolution's output channels are evenly spaced only within a group.
    if (conv->in_channels > 1) b.columns = conv->in_channels, b.column_stride = conv->w_out_stride;
    for (ptrdiff_t c = 0; c < width; c += b.columns, b.data += b.columns * job->w_channel_stride)
        load_block(to + 4 * c, PANEL, b);
}

static void pack_depthwise(const void *depthwise, const uintptr_t *at, char *packed) {
    const struct depthwise_job *job = depthwise;
    const struct factors *f = &job->factors;
    const float *const floats = (const float *)packed;
    for (const struct convolution *conv = job->phases; conv < job->phases + job->phase_count;
         conv++)
        for (ptrdiff_t next = 0; next < job->channels; next += PANEL) {
            const ptrdiff_t channel = panel_start(next, job->channels);
            const struct axis *across = &conv->axes[2];
            const ptrdiff_t width = MIN(PANEL, job->channels - channel), taps = tap_count(conv);
            char *const w = (char *)at[f->w_slot] + channel * job->w_channel_stride;
            if (width < PANEL) memset(packed, 0, taps * PANEL_BYTES);
            for (ptrdiff_t line = 0; line * across->taps < taps; line++)
                pack_line(job, conv, packed + line * across->taps * PANEL_BYTES, w, line, width);
            for (ptrdiff_t v = 0; job->tail.integer && v < 2 * taps; v++) {
                const vint zero_points = load_int(f->w_zero_points + channel + v % 2 * LANES);
                ((vfloat *)packed)[v] = to_float(((vint *)packed)[v] - zero_points);
            }
            packed += taps * PANEL_BYTES;
        }
    for (ptrdiff_t panel = 0; job->sliding_rows && panel * PANEL < job->channels; panel++)
        pack_sliding((vint(*)[2])packed + panel * SLIDING_CELLS, floats + panel * 9 * PANEL);
}

// A line of x that the output line meets. `pixels` is where its pixel 0 is, or would be.
struct source_line {
    const char *pixels;
    ptrdiff_t weights;  // the offset of its taps within a panel
};

// A stretch of outputs, for a block of channels.
struct depthwise_line {
    const struct source_line *lines;
    ptrdiff_t line_count, pixel_bytes, panel_bytes;
    const char *weights;
    const struct axis *across;
    ptrdiff_t column;
    struct patch patch;
    int32_t *sums;  // of up to WAITING pixels, for FINISH_LATER
};

#define EACH_OUTPUT UNROLLED for (int i = 0; i < PIXELS; i++) UNROLLED for (int j = 0; j < 2; j++)

// Up to three adjacent taps. Bit c of `present` says whether the c-th input from `x` exists.
INLINE void adjacent_taps(vfloat sums[][2], const char *x, ptrdiff_t pixel_bytes, const char *w,
                          int taps, int stride, uint64_t present) {
    vfloat weights[3][2];
    UNROLLED for (int k = 0; k < 2 * taps; k++)
        weights[k / 2][k % 2] = load_float(w + k * sizeof(vfloat));
    UNROLLED for (int c = 0; c < (PIXELS - 1) * stride + taps; c++, x += pixel_bytes) {
        if (!__builtin_expect(present >> c & 1, 1)) continue;
        UNROLLED for (int j = 0; j < 2; j++) {
            const vfloat value = load_float(x + j * sizeof(vfloat));
            UNROLLED for (int i = 0; i < PIXELS; i++)
                if (c - i * stride >= 0 && c - i * stride < taps)
                    sums[i][j] = (vfloat)accumulate(FLOATS, (vint)sums[i][j], (vint)value,
                                                    (vint)weights[c - i * stride][j]);
        }
    }
}

INLINE void many_adjacent_taps(vfloat sums[][2], const char *x, ptrdiff_t pixel_bytes,
                               const char *w, int taps, int stride, uint64_t present) {
    for (; taps >= 3; taps -= 3, x += 3 * pixel_bytes, w += 3 * PANEL_BYTES, present >>= 3)
        adjacent_taps(sums, x, pixel_bytes, w, 3, stride, present);
    if (taps == 2) adjacent_taps(sums, x, pixel_bytes, w, 2, stride, present);
    else if (taps) adjacent_taps(sums, x, pixel_bytes, w, 1, stride, present);
}

// Any line of taps. `long_sums` receives integer sums before they outgrow a float.
INLINE void any_taps(vfloat sums[][2], const char *x, const struct depthwise_line *l, const char *w,
                     ptrdiff_t input, int count, vint (*long_sums)[2]) {
    const struct axis a = *l->across;
    const ptrdiff_t step = a.stride * l->pixel_bytes;
    const int inside = count == PIXELS && input >= 0 &&
                       input + (PIXELS - 1) * a.stride + (a.taps - 1) * a.dilation < a.inputs;
    for (ptrdiff_t first = 0; first < a.taps; first += EXACT_TERMS) {
        for (ptrdiff_t left = MIN(EXACT_TERMS, a.taps - first); left; left--) {
            const vfloat weights[2] = {load_float(w), load_float(w + sizeof(vfloat))};
#define ADD_PRODUCT \
    sums[i][j] = multiply_add(load_float(x + i * step + j * sizeof(vfloat)), weights[j], sums[i][j])
            if (inside) {
                EACH_OUTPUT ADD_PRODUCT;
            } else {
                UNROLLED for (int i = 0; i < PIXELS; i++)
                    if (i < count && (size_t)(input + i * a.stride) < (size_t)a.inputs)
                        UNROLLED for (int j = 0; j < 2; j++) ADD_PRODUCT;
            }
#undef ADD_PRODUCT
            w += PANEL_BYTES, x += a.dilation * l->pixel_bytes, input += a.dilation;
        }
        if (long_sums)
            EACH_OUTPUT {
                long_sums[i][j] = wrapping_add(long_sums[i][j], nearest_int(sums[i][j]));
                sums[i][j] = splat(0);
            }
    }
}

enum finish { FINISH_LATER, FINISH_FLOATS, FINISH_LEVELS };

// Lines of adjacent taps, at stride 1 or 2, load each input once for three of them.
enum line_kind { ANY_TAPS, THREE_BY_1, THREE_BY_2, MANY_BY_1, MANY_BY_2 };

INLINE void depthwise_tiles(const struct run *run, const struct depthwise_line *l, int kind,
                            int finish) {
    const int stride = kind >= MANY_BY_1 ? kind - THREE_BY_2 : kind;
    const int taps = kind >= MANY_BY_1 ? l->across->taps : 3;
    const struct tail *tail = &((const struct depthwise_job *)run->job)->tail;
    const struct axis *across = l->across;
    const struct patch p = l->patch;
    const int integer = finish == FINISH_LATER ? tail->integer : finish == FINISH_LEVELS;
    const int is_long = !stride && integer && l->line_count * across->taps > EXACT_TERMS;
    const ptrdiff_t pitch = round_up(p.channels, PANEL), out_step = p.step * tail->out.strides[0];
    const vfloat lowest = splat(tail->lowest), highest = splat(tail->highest);
    const int zero_point = tail->out.zero_point, is_signed = tail->out.element == I8;
    const float *scales = tail->scales + p.channel;
    const int32_t *bias =
        present(&tail->bias) ? (int32_t *)run->at[tail->bias.slot] + p.channel : NULL;

    for (ptrdiff_t first = 0; first < p.rows; first += PIXELS) {
        const int count = MIN(PIXELS, p.rows - first);
        const ptrdiff_t input = input_at(across, l->column + first, 0);
        const struct range met = meeting(input, (count - 1) * stride + taps, 1, across->inputs);
        const uint64_t inputs = (1ul << met.end) - (1ul << met.begin);
        char *out = simple_address(&tail->out, run->at, p.position + first * p.step, p.channel);
        const char *w = l->weights;

        for (ptrdiff_t next = 0; next < p.channels; next += PANEL, w += l->panel_bytes) {
            const ptrdiff_t channel = panel_start(next, p.channels);
            vfloat sums[PIXELS][2];
            vint long_sums[PIXELS][2];
            EACH_OUTPUT sums[i][j] = finish == FINISH_FLOATS && bias
                                         ? load_float(bias + channel + j * LANES) : splat(0);
            if (is_long) EACH_OUTPUT long_sums[i][j] = splat_int(0);
            for (const struct source_line *s = l->lines; s < l->lines + l->line_count; s++) {
                const char *x = s->pixels + input * l->pixel_bytes + 4 * channel;
                if (stride)
                    many_adjacent_taps(sums, x, l->pixel_bytes, w + s->weights, taps, stride,
                                       inputs);
                else any_taps(sums, x, l, w + s->weights, input, count, is_long ? long_sums : NULL);
            }
            if (integer) EACH_OUTPUT sums[i][j] = (vfloat)nearest_int(sums[i][j]);
            if (is_long) EACH_OUTPUT sums[i][j] = (vfloat)long_sums[i][j];
            if (finish == FINISH_LEVELS)
                UNROLLED for (int j = 0; j < 2; j++) {
                    const vint added = bias ? load_int(bias + channel + j * LANES) : splat_int(0);
                    const vfloat scale = load_float(scales + channel + j * LANES);
                    UNROLLED for (int i = 0; i < PIXELS; i++)
                        sums[i][j] = to_float(wrapping_add((vint)sums[i][j], added)) * scale;
                }
            if (finish != FINISH_LATER) EACH_OUTPUT sums[i][j] = clamp(sums[i][j], lowest, highest);
            UNROLLED for (int i = 0; i < PIXELS; i++) {
                char *to = finish == FINISH_LATER
                               ? (char *)(l->sums + (first % WAITING + i) * pitch + channel)
                               : out + i * out_step + channel * (integer ? 1 : 4);
                if (i >= count) break;
                if (finish == FINISH_LEVELS)
                    store_quantised(to, sums[i][0], sums[i][1], zero_point, is_signed);
                else
                    UNROLLED for (int j = 0; j < 2; j++)
                        store_float(to + j * sizeof(vfloat), sums[i][j]);
            }
        }
        const ptrdiff_t waiting = first % WAITING + count;
        if (finish == FINISH_LATER && (waiting == WAITING || first + count == p.rows))
            apply_tail(tail, run->at, l->sums, pitch,
                       (struct patch){p.position + (first + count - waiting) * p.step, p.step,
                                      waiting, p.channel, p.channels});
    }
}
#undef EACH_OUTPUT

typedef void (*line_kernel)(const struct run *, const struct depthwise_line *);

#define DEFINE_LINE(kind, finish)                                                              \
    static void line_##kind##_##finish(const struct run *run, const struct depthwise_line *l) { \
        depthwise_tiles(run, l, kind, finish);                                                 \
    }
#define FOR_KIND(f, kind) f(kind, FINISH_LATER) f(kind, FINISH_FLOATS) f(kind, FINISH_LEVELS)
#define FOR_LINES(f)                                                              \
    FOR_KIND(f, ANY_TAPS) FOR_KIND(f, THREE_BY_1) FOR_KIND(f, THREE_BY_2) \
    FOR_KIND(f, MANY_BY_1) FOR_KIND(f, MANY_BY_2)
#define NAME_LINE(kind, finish) line_##kind##_##finish,
FOR_LINES(DEFINE_LINE)

INLINE line_kernel line_kernel_for(const struct tail *tail, const struct convolution *conv,
                                   ptrdiff_t channels) {
    static const line_kernel kernels[] = {FOR_LINES(NAME_LINE)};
    const struct axis *across = &conv->axes[2];
    const int adjacent = across->taps <= MOST_ADJACENT && across->dilation == 1 &&
                         across->stride <= 2 && (!tail->integer || tap_count(conv) <= EXACT_TERMS);
    const int kind =
        !adjacent ? ANY_TAPS : (across->taps == 3 ? THREE_BY_1 : MANY_BY_1) + across->stride - 1;
    const int plain = tail->simple && !present(&tail->z) && channels >= PANEL;
    const int levels = tail->integer && tail->out.element != F32 &&
                       (!present(&tail->bias) || tail->bias.element == I32);
    const int finish = plain && ending_of(tail) == TO_FLOATS ? FINISH_FLOATS
                       : plain && levels                    ? FINISH_LEVELS
                                                            : FINISH_LATER;
    return kernels[3 * kind + finish];
}

INLINE void stage_level_rows(char *to, ptrdiff_t stride, struct block b, int element,
                             int zero_point) {
    for (ptrdiff_t r = 0; r < b.rows; r++, to += stride, b.data += b.row_stride)
        for (ptrdiff_t next = 0; next < b.columns; next += PANEL) {
            const ptrdiff_t c = MIN(next, b.columns - PANEL);
            UNROLLED for (int j = 0; j < PANEL; j += LANES) {
                const vint levels = load_wide(b.data + c + j, element);
                store_float(to + 4 * (c + j), to_float(levels - zero_point));
            }
        }
}

// Stages pixels as float32, less the zero point, in whole panels.
OUTLINE void stage_floats(const struct factors *f, char *to, ptrdiff_t stride, struct block b) {
    const int integer = !is_float(b.element);
    if (integer && b.column_stride == 1 && b.columns >= PANEL) {
        if (b.row_stride == b.columns && stride == 4 * b.columns) b.columns *= b.rows, b.rows = 1;
        if (b.element == I8) stage_level_rows(to, stride, b, I8, f->x_zero_point);
        else stage_level_rows(to, stride, b, U8, f->x_zero_point);
        return;
    }
    if (b.columns % PANEL) memset(to, 0, b.rows * stride);
    load_block(to, stride / 4, b);
    for (char *v = to; integer && v < to + b.rows * stride; v += sizeof(vint))
        store_float(v, to_float(load_int(v) - f->x_zero_point));
}

// Turns the staged line at `first` into a line for each member of a group.
OUTLINE void spread_members(char *first, ptrdiff_t line_bytes, ptrdiff_t used, int members) {
    vint leaders;
    EACH_LANE(i) leaders[i] = i & -members;
    for (int member = members - 1; member >= 0; member--)
        for (char *v = first; v < first + used; v += sizeof(vint))
            store_int(v + member * line_bytes, __builtin_shuffle(load_int(v), leaders + member));
}

// The block of one phase that starts at `s` and `channel`.
OUTLINE void depthwise_block(const struct run *run, const struct convolution *conv,
                             const char *packed, struct stretch s, ptrdiff_t channel,
                             char *scratch) {
    const struct depthwise_job *job = run->job;
    const struct axis *deep = &conv->axes[0], *down = &conv->axes[1], *across = &conv->axes[2];
    struct source_line *lines = (struct source_line *)(scratch + job->scratch.table);
    const char **held = (const char **)(scratch + job->scratch.positions);  // by the ring's slots

    s.count = MIN(job->block_columns, across->outputs - s.index[2]);
    if (s.count <= 0 || s.index[0] >= deep->outputs) return;

    const ptrdiff_t channels = MIN(job->block_channels, job->channels - channel);
    const ptrdiff_t left = MAX(0, input_at(across, s.index[2], 0));
    const ptrdiff_t right =
        MIN(across->inputs, input_at(across, s.index[2] + s.count - 1, across->taps - 1) + 1);
    const char *const x = (const char *)run->at[0] + channel * conv->x_channel_stride;
    const line_kernel kernel = line_kernel_for(&job->tail, conv, channels);
    const ptrdiff_t panel_bytes = tap_count(conv) * PANEL_BYTES, members = conv->in_channels;
    struct depthwise_line l = {
        .lines = lines,
        .pixel_bytes = job->staged ? 4 * round_up(channels, PANEL) : across->x_stride,
        .panel_bytes = panel_bytes,
        .weights = packed + channel / PANEL * panel_bytes,
        .across = across,
        .column = s.index[2],
        .patch = {0, across->position_stride, s.count, channel, channels},
        .sums = (int32_t *)(scratch + job->scratch.sums)};
    memset(held, 0, deep->taps * down->taps * sizeof *held);

    const ptrdiff_t end = MIN(s.index[1] + job->block_rows, down->outputs);
    for (ptrdiff_t turned = 0; s.index[1] < end; s.index[1]++, turned += down->stride) {
        l.line_count = 0;
        for (ptrdiff_t d = 0; d < deep->taps && left < right; d++)
            for (ptrdiff_t h = 0; h < down->taps; h++) {
                const char *line = line_at(conv, x, &s, (struct tap){{d, h}});
                if (!line) continue;
                if (job->staged) {
                    const ptrdiff_t slot = d * down->taps + (turned + h) % down->taps;
                    char *to = scratch + job->scratch.staged + slot * members * job->line_bytes;
                    if (held[slot] != line) {
                        stage_floats(&job->factors, to, l.pixel_bytes,
                                     (struct block){(char *)line + left * across->x_stride,
                                                    job->factors.x_element, right - left, channels,
                                                    across->x_stride, conv->x_channel_stride});
                        if (members > 1)
                            spread_members(to, job->line_bytes, (right - left) * l.pixel_bytes,
                                           members);
                    }
                    held[slot] = line;
                    line = to - left * l.pixel_bytes;
                }
                for (ptrdiff_t m = 0; m < members; m++) {
                    const ptrdiff_t taps = ((d * down->taps + h) * members + m) * across->taps;
                    lines[l.line_count++] =
                        (struct source_line){line + m * job->line_bytes, taps * PANEL_BYTES};
                }
            }
        l.patch.position = position_of(conv, &s);
        kernel(run, &l);
    }
}

// A task has its block of every phase, since they all read the same inputs. The first is largest.
static void depthwise_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct depthwise_job *job = run->job;
    const struct axis *axes = job->phases->axes;
    THREAD_SCRATCH(scratch, job->scratch, run->workspace, thread);
    const ptrdiff_t block = take_digit(&task, ceil_div(job->channels, job->block_channels));
    const ptrdiff_t sizes[3] = {1, job->block_rows, job->block_columns};
    struct stretch s = {0};
    for (int a = 2; a >= 0; a--)
        s.index[a] = take_digit(&task, ceil_div(axes[a].outputs, sizes[a])) * sizes[a];
    s.image = task;
    const char *packed = run->packed;
    for (int phase = 0; phase < job->phase_count; packed += phase_bytes(job, job->phases + phase++))
        depthwise_block(run, job->phases + phase, packed, s, block * job->block_channels, scratch);
}

static void run_depthwise(const void *depthwise, const uintptr_t *at, char *workspace) {
    const struct depthwise_job *job = depthwise;
    const char *packed =
        packed_weights(&job->factors, &job->scratch, pack_depthwise, job, at, workspace);
    const struct convolution *conv = job->phases;
    if (can_slide(job, conv)) {
        parallel_for(job->scratch.threads,
                     conv->batch * ceil_div(conv->axes[1].outputs, job->sliding_rows), sliding_task,
                     &(struct run){job, at, workspace, packed + phase_bytes(job, conv), conv});
        return;
    }
    const ptrdiff_t tasks = conv->batch * conv->axes[0].outputs *
                            ceil_div(conv->axes[1].outputs, job->block_rows) *
                            ceil_div(conv->axes[2].outputs, job->block_columns) *
                            ceil_div(job->channels, job->block_channels);
    parallel_for(job->scratch.threads, tasks, depthwise_task,
                 &(struct run){job, at, workspace, packed});
}
