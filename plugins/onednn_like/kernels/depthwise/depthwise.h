// Depthwise convolution, with channels across the vectors' lanes.
//
// Input   Channels-last float32 is read where it lies. Anything else is staged as float32 into a
//         ring of lines, so that each value is converted once.
// Groups  of 2, 4 or 8 channels are depthwise too. Each member of a group has lines of its own in
//         the ring, where its value fills all the group's lanes, and taps of its own.
// Needs   A block of channels is at least a panel, unless it is the only one.
// Packed  [phase][panel][line of taps][member][tap][PANEL], as float32.
//         Any integer weights for depthwise/ring.h follow, and then those for depthwise/sliding.h.
#pragma once

#include "depthwise/line.h"
#include "depthwise/ring.h"
#include "gemm/packing.h"
#include "depthwise/sliding_floats.h"
#include "depthwise/sliding_large.h"
#include "depthwise/nchw_transpose.h"

INLINE ptrdiff_t phase_bytes(const struct depthwise_job *job, const struct convolution *conv) {
    return ceil_div(job->channels, PANEL) * tap_count(conv) * PANEL_BYTES;
}

INLINE void pack_line(const struct depthwise_job *job, const struct convolution *conv, char *to,
                      char *w, ptrdiff_t line, ptrdiff_t width) {
    const ptrdiff_t member = take_digit(&line, conv->in_channels);
    const struct tap tap = {{line / conv->axes[1].taps, line % conv->axes[1].taps}};
    w += tap_offset(conv, tap) + member * conv->w_in_stride;
    struct block b = {w,     job->factors.w_element, conv->axes[2].taps,
                      width, conv->axes[2].w_stride, job->w_channel_stride};
    // A transposed convolution's output channels are evenly spaced only within a group.
    if (conv->in_channels > 1) b.columns = conv->in_channels, b.column_stride = conv->w_out_stride;
    for (ptrdiff_t c = 0; c < width; c += b.columns, b.data += b.columns * job->w_channel_stride)
        load_block(to + 4 * c, PANEL, b);
}

static void pack_depthwise(const void *depthwise, const uintptr_t *pointers, char *packed) {
    const struct depthwise_job *job = depthwise;
    const struct factors *f = &job->factors;
    const float *const floats = (const float *)packed;
    for (const struct convolution *conv = job->phases; conv < job->phases + job->phase_count;
         conv++)
        for (ptrdiff_t next = 0; next < job->channels; next += PANEL) {
            const ptrdiff_t channel = panel_start(next, job->channels);
            const struct axis *across = &conv->axes[2];
            const ptrdiff_t width = MIN(PANEL, job->channels - channel), taps = tap_count(conv);
            char *const w = (char *)pointers[f->w_slot] + channel * job->w_channel_stride;
            if (width < PANEL) memset(packed, 0, taps * PANEL_BYTES);
            for (ptrdiff_t line = 0; line * across->taps < taps; line++)
                pack_line(job, conv, packed + line * across->taps * PANEL_BYTES, w, line, width);
            for (ptrdiff_t v = 0; job->epilogue.integer && v < 2 * taps; v++) {
                const vint zero_points = load_int(f->w_zero_points + channel + v % 2 * LANES);
                ((vfloat *)packed)[v] = to_float(((vint *)packed)[v] - zero_points);
            }
            packed += taps * PANEL_BYTES;
        }
    for (ptrdiff_t panel = 0; job->packs_ring && panel * PANEL < job->channels; panel++) {
        pack_ring(f->lane_type, job->phases, (vint(*)[2])packed,
                  floats + panel * tap_count(job->phases) * PANEL);
        packed += ring_panel_bytes(f->lane_type, job->phases);
    }
    if (!job->sliding_rows || !job->epilogue.integer) return;
    for (ptrdiff_t panel = 0; panel * PANEL < job->channels; panel++)
        pack_sliding(f->lane_type, (vint(*)[2])packed + panel * SLIDING_K_LANES,
                     floats + panel * 9 * PANEL);
}

INLINE void stage_level_rows(char *to, ptrdiff_t stride, struct block b, int element,
                             int zero_point) {
    for (ptrdiff_t r = 0; r < b.rows; r++, to += stride, b.data += b.row_stride)
        for (ptrdiff_t next = 0; next < b.columns; next += PANEL) {
            const ptrdiff_t c = MIN(next, b.columns - PANEL);
            UNROLLED_FOR (int j = 0; j < PANEL; j += LANES) {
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
    EACH_LANE (i) leaders[i] = i & -members;
    for (int member = members - 1; member >= 0; member--)
        for (char *v = first; v < first + used; v += sizeof(vint))
            store_int(v + member * line_bytes, permute(load_int(v), leaders + member));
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
    const char *const x = (const char *)run->pointers[0] + channel * conv->x_channel_stride;
    const line_kernel kernel = line_kernel_for(&job->epilogue, conv, channels);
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
    for (ptrdiff_t rotation = 0; s.index[1] < end; s.index[1]++, rotation += down->stride) {
        l.line_count = 0;
        for (ptrdiff_t d = 0; d < deep->taps && left < right; d++)
            for (ptrdiff_t h = 0; h < down->taps; h++) {
                const char *line = line_at(conv, x, &s, (struct tap){{d, h}});
                if (!line) continue;
                if (job->staged) {
                    const ptrdiff_t slot = d * down->taps + (rotation + h) % down->taps;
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

INLINE void slide_all(struct run run, task_function task) {
    const struct depthwise_job *job = run.job;
    const struct convolution *conv = job->phases;
    if (job->epilogue.integer) run.packed += phase_bytes(job, conv);
    if (job->packs_ring)
        run.packed +=
            ceil_div(job->channels, PANEL) * ring_panel_bytes(job->factors.lane_type, conv);
    parallel_for(job->scratch.threads,
                 conv->batch * ceil_div(conv->axes[1].outputs, job->sliding_rows), task, &run);
}

static void run_depthwise(const void *depthwise, const uintptr_t *pointers, char *workspace) {
    const struct depthwise_job *job = depthwise;
    struct depthwise_job careful;
    if (has_nan_bias(&job->epilogue, pointers) || has_nan_bias(&job->nhwc_epilogue, pointers))
        careful = *job, careful.epilogue.simple = careful.nhwc_epilogue.simple = 0, job = &careful;
    const char *packed =
        packed_weights(&job->factors, &job->scratch, pack_depthwise, job, pointers, workspace);
    const struct convolution *conv = job->phases;
    const struct run run = {job, pointers, workspace, packed, conv};
    if (can_slide_levels(job, conv)) return slide_all(run, sliding_levels_task);
    if (can_slide_floats(job, conv)) return slide_all(run, sliding_floats_task);
    if (can_slide_large(job)) return run_sliding_large(&run);
    if (job->ring.rows) {
        packed += job->packs_ring * phase_bytes(job, conv);
        return run_ring(&(struct run){job, pointers, workspace, packed});
    }
    if (job->nhwc_epilogue.simple) {
        const struct convolution nhwc_conv = nhwc_convolution(job);
        struct depthwise_job transposed = *job;
        transposed.epilogue = job->nhwc_epilogue;
        if (can_slide_levels(&transposed, &nhwc_conv))
            return slide_all((struct run){&transposed, pointers, workspace, packed, &nhwc_conv},
                             nchw_transpose_task);
    }
    const ptrdiff_t tasks = conv->batch * conv->axes[0].outputs *
                            ceil_div(conv->axes[1].outputs, job->block_rows) *
                            ceil_div(conv->axes[2].outputs, job->block_columns) *
                            ceil_div(job->channels, job->block_channels);
    parallel_for(job->scratch.threads, tasks, depthwise_task, &run);
}
