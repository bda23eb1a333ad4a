// Packing the weights of gemm/gemm.h into panels: all at once, or as a task needs them.
//
// Packed  [matrix][block of the sum][panel][K lane][PANEL], the order in which a task reads them.
//         With `halves`, they are as narrow as they came, and a panel is widened when it is needed.
#pragma once

#include "gemm/gather.h"

enum { PANELS_IN_A_PACK = 8 };

INLINE ptrdiff_t panel_count(const struct convolution *conv) {
    return ceil_div(conv->out_channels, PANEL);
}

INLINE ptrdiff_t panel_bytes(int lane_type, const struct product *p, struct depth d) {
    return (d.segments * d.k_lanes + (lane_type == BYTES)) * p->step_bytes;
}

// Where a block of the sum starts, in the packed weights.
INLINE ptrdiff_t packed_offset(int lane_type, const struct product *p, ptrdiff_t matrix,
                               ptrdiff_t block, struct depth d) {
    const ptrdiff_t before = d.segment * p->k_lanes + d.k_lane + (lane_type == BYTES) * block;
    return p->packed_offset + matrix * p->matrix_bytes +
           before * panel_count(&p->conv) * p->step_bytes;
}

// The offsets of one turn of the outer loops, and how many turns there are.
INLINE struct repeat repeat_at(const struct gemm_job *job, ptrdiff_t index, int weights_only) {
    struct repeat sum = {.count = 1};
    for (int i = job->repeat_count - 1; i >= 0; i--) {
        const struct repeat *r = &job->repeats[i];
        if (weights_only && !r->matrix) continue;
        const ptrdiff_t n = take_digit(&index, r->count);
        sum = (struct repeat){sum.count * r->count,
                              sum.x + n * r->x,
                              sum.w + n * r->w,
                              sum.matrix + n * r->matrix,
                              sum.position + n * r->position,
                              sum.channel + n * r->channel};
    }
    return sum;
}

OUTLINE void pack_panel(const struct run *run, const struct repeat *turn, struct depth d,
                        ptrdiff_t panel, char *to) {
    const struct factors *f = &((const struct gemm_job *)run->job)->factors;
    const struct product *p = run->part;
    const struct convolution *conv = &p->conv;
    const struct range channels = depth_channels(p, f->lane_type, d);
    const ptrdiff_t count = channels.end - channels.begin, first = panel * PANEL;
    const ptrdiff_t width = MIN(PANEL, conv->out_channels - first);
    const ptrdiff_t line = p->feed == FEED_LINES ? conv->axes[2].taps : 1;
    char *const w = (char *)run->pointers[f->w_slot] + turn->w + first * conv->w_out_stride +
                    channels.begin * conv->w_in_stride;
    char *const k_lanes = to + (f->lane_type == BYTES) * PANEL_BYTES;

    if (width < PANEL && !p->narrow) memset(to, 0, panel_bytes(f->lane_type, p, d));
    struct tap tap = first_tap(p, d);
    for (ptrdiff_t segment = 0; segment < d.segments; segment++, next_tap(p, &tap))
        for (ptrdiff_t i = 0; i < line; i++) {
            struct block b = {w + tap_offset(conv, tap) + i * conv->axes[2].w_stride,
                              f->w_element,
                              width,
                              count,
                              conv->w_out_stride,
                              conv->w_in_stride};
            if (p->narrow)
                stage(f->lane_type, to + 4 * segment * d.k_lanes, 4 * d.segments * d.k_lanes, &b,
                      f->w_zero_points + turn->channel, 1);
            else
                pack_weights(f, k_lanes + segment * d.k_lanes * PANEL_BYTES, i * count, b,
                             turn->channel + first);
        }
    if (VNNI && f->lane_type == BYTES)
        for (int half = 0; half < 2; half++) {
            vint total = {0};
            for (ptrdiff_t k = 0; k < d.segments * d.k_lanes; k++)
                total = accumulate(BYTES, total, splat_int(0x01010101),
                                   load_int(k_lanes + k * PANEL_BYTES + half * sizeof(vint)));
            store_int(to + half * sizeof(vint), total);
        }
}

// Packs whole panels whose output channels are contiguous, a few lines at a time across them all.
// One panel by itself would take a single cache line from each page.
INLINE void pack_across(const struct run *run, const struct repeat *turn, struct depth d,
                        int element, ptrdiff_t panel, ptrdiff_t count, char *to) {
    enum { LINES = 8 };
    const struct factors *f = &((const struct gemm_job *)run->job)->factors;
    const struct product *p = run->part;
    const int lane_type = is_float(element) ? FLOATS : WORDS, size = PANEL * size_of(element);
    const ptrdiff_t bytes = panel_bytes(lane_type, p, d), stride = p->conv.w_in_stride,
                    step = stride * (1 << lane_type);
    const char *const w =
        (char *)run->pointers[f->w_slot] + turn->w + panel * size + d.k_lane * step;
    struct tap tap = first_tap(p, d);
    for (ptrdiff_t segment = 0; segment < d.segments; segment++, next_tap(p, &tap))
        for (ptrdiff_t top = 0; top < d.k_lanes; top += LINES)
            for (ptrdiff_t i = 0; i < count; i++) {
                const char *from = w + tap_offset(&p->conv, tap) + top * step + i * size;
                char *row = to + i * bytes + (segment * d.k_lanes + top) * PANEL_BYTES;
                const int32_t *zero_points = f->w_zero_points + turn->channel + (panel + i) * PANEL;
                vint k_lanes[2], shifts[2];
                UNROLLED_FOR (int j = 0; j < 2 && lane_type == WORDS; j++)
                    shifts[j] = (load_int(zero_points + j * LANES) & 0xFFFF) * 0x10001;
                for (int left = MIN(LINES, d.k_lanes - top); left;
                     left--, from += step, row += PANEL_BYTES) {
                    prefetch(from + LINES * step);
                    load_panel_row(k_lanes, from, stride, element);
                    UNROLLED_FOR (int j = 0; j < 2; j++) {
                        if (lane_type == WORDS)
                            k_lanes[j] = (vint)((vwords)k_lanes[j] - (vwords)shifts[j]);
                        store_int(row + j * sizeof(vint), k_lanes[j]);
                    }
                }
            }
}

OUTLINE void pack_panels(const struct run *run, const struct repeat *turn, struct depth d,
                         ptrdiff_t panel, ptrdiff_t end, char *to) {
    const struct factors *f = &((const struct gemm_job *)run->job)->factors;
    const struct product *p = run->part;
    const struct convolution *conv = &p->conv;
    const int across =
        conv->w_out_stride == size_of(f->w_element) && p->feed != FEED_LINES &&
        (f->lane_type == FLOATS || (f->lane_type == WORDS && conv->in_channels % 2 == 0));
    const ptrdiff_t whole = across ? MIN(end, conv->out_channels / PANEL) - panel : 0;
    if (whole) switch (f->w_element) {
#define CASE(element) \
    case element: pack_across(run, turn, d, element, panel, whole, to); break;
            CASE(F32)
            CASE(F16)
            CASE(BF16)
            CASE(E4M3)
            CASE(E5M2)
            CASE(I8)
            CASE(U8)
#undef CASE
        }
    for (ptrdiff_t i = whole; panel + i < end; i++)
        pack_panel(run, turn, d, panel + i, to + i * panel_bytes(f->lane_type, p, d));
}

static void pack_gemm_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct gemm_job *job = run->job;
    const struct product *p = run->part;
    const int lane_type = job->factors.lane_type;
    const ptrdiff_t panels = panel_count(&p->conv), block = take_digit(&task, depth_blocks(p));
    const ptrdiff_t panel =
        take_digit(&task, ceil_div(panels, PANELS_IN_A_PACK)) * PANELS_IN_A_PACK;
    const struct repeat turn = repeat_at(job, task, 1);
    const struct depth d = depth_block(p, block);
    pack_panels(run, &turn, d, panel, MIN(panels, panel + PANELS_IN_A_PACK),
                run->workspace + packed_offset(lane_type, p, turn.matrix, block, d) +
                    panel * panel_bytes(lane_type, p, d));
}

// The weights as a run finds them: packed already, packed now into the workspace, or NULL.
INLINE const char *packed_weights(const struct factors *f, const struct scratch *scratch,
                                  job_runner pack, const void *job, const uintptr_t *pointers,
                                  char *workspace) {
    if (f->packed || !scratch->shared) return f->packed;
    pack(job, pointers, cache_aligned(workspace));
    return cache_aligned(workspace);
}
