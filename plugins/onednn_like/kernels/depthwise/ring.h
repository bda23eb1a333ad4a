// Depthwise convolution of any filter, from a ring of staged lines of K lanes.
//
// Task    A block of one image's outputs and channels. It goes down the block a panel at a time.
// Ring    The panel's padded input lines that the next output lines read. A K lane holds one
//         channel of adjacent pixels, the last in its lowest bits, so a line of five 8-bit taps
//         takes two VNNI products. At stride 2 only the even lanes are kept, so adjacent outputs
//         always read adjacent lanes.
// Tile    5 to 8 outputs of RING_LINES lines, which share their loads, by a vector of channels.
// Zero    Integers become unsigned and keep their zero point. The sums start by taking that off.
// Needs   Contiguous channels: at least a panel, or LANES with HAS_MASKS. Strides of 1 or 2, and no
//         dilation. Floats need HAS_MASKS and stride 1.
// Packed  Floats as depthwise/depthwise.h has them. Integers as [panel][line][K lane][PANEL], and
//         then each panel's sum of weights.
#pragma once

#include "depthwise/sliding.h"

enum { RING_LINES = LANES == 16 ? 2 : 1, LEAST_TILE = 5, MOST_TILE = 8 };

static_assert(LEAST_TILE == 5 && RING_LINES <= 2, "depthwise_ring.py sizes the ring");

INLINE ptrdiff_t lanes_of_taps(int lane_type, const struct convolution *conv) {
    return ceil_div(conv->axes[2].taps, 1 << lane_type);
}

INLINE ptrdiff_t ring_panel_bytes(int lane_type, const struct convolution *conv) {
    return (conv->axes[1].taps * lanes_of_taps(lane_type, conv) + (lane_type != FLOATS)) *
           PANEL_BYTES;
}

// From one panel's centred weights, in floats.
INLINE void pack_ring(int lane_type, const struct convolution *conv, vint (*to)[2],
                      const float *taps) {
    const int together = 1 << lane_type, bits = 32 >> lane_type;
    const ptrdiff_t lanes = lanes_of_taps(lane_type, conv), lines = conv->axes[1].taps;
    memset(to, 0, ring_panel_bytes(lane_type, conv));
    for (ptrdiff_t line = 0; line < lines; line++)
        for (ptrdiff_t tap = 0; tap < conv->axes[2].taps; tap++)
            for (int j = 0; j < 2; j++, taps += LANES) {
                const vint w = nearest_int(load_float(taps));
                const vuint highest = (vuint)w << (32 - bits);
                to[line * lanes + tap / together][j] |= (vint)(highest >> tap % together * bits);
                to[lines * lanes][j] += w;
            }
}

typedef vint lane_row[2];  // a panel's K lanes at one pixel

// A panel of one line of x, from pixel `next` on. Pixels before 0 and from `end` on are padding.
struct line_reader {
    const char *pixel, *padding;
    ptrdiff_t step, next, end, width;
    vwords flip, last, pairs[2];
};

// Reads one more pixel, and gives the K lanes that end with it.
INLINE void next_lanes(int lane_type, struct line_reader *r, lane_row lanes) {
    const char *const from = (size_t)r->next++ < (size_t)r->end ? r->pixel : r->padding;
    r->pixel += r->step;
    if (lane_type == FLOATS) {
        lanes[0] = load_int(from);
        lanes[1] = load_first(from + sizeof(vint), 4 * (r->width - LANES));
        return;
    }
    const vwords value = load_dealt_bytes(from, r->width) ^ r->flip;
    const vwords low = lane_type == WORDS ? value : r->last << 8 | value;
    const vwords high = lane_type == WORDS ? r->last : r->pairs[0];
    r->last = value, r->pairs[0] = r->pairs[1], r->pairs[1] = low;
    UNROLLED_FOR (int j = 0; j < 2; j++) lanes[j] = interleave(j, low, high);
}

INLINE void stage_lanes(int lane_type, int stride, lane_row *to, ptrdiff_t count,
                        struct line_reader r) {
    lane_row unwanted;
    UNROLLED_FOR (int i = stride; i < 1 << lane_type; i++) next_lanes(lane_type, &r, unwanted);
    for (const lane_row *end = to + count; to != end; to++) {
        if (stride == 2) next_lanes(lane_type, &r, unwanted);
        next_lanes(lane_type, &r, *to);
    }
}

// What the tiles of a line or two share.
struct ring_product {
    const char *const *table;  // for each input line and K lane of the filter, where column 0 reads
    ptrdiff_t steps, shift;    // in the table: of one output line, and to those of the next
    ptrdiff_t columns, half;
    const char *w;
    vint start;
    char *sums;  // [line][column][PANEL]
};

// Adds the table's steps `from` up to `end` to the output lines from `top` to `bottom`.
INLINE void add_steps(int lane_type, int pixels, int top, int bottom, vint sums[][MOST_TILE],
                      const struct ring_product *p, ptrdiff_t offset, ptrdiff_t from,
                      ptrdiff_t end) {
    for (; from < end; from++) {
        const char *const x = hidden(p->table[from] + offset);
        vint weights[2];
        UNROLLED_FOR (int n = top; n <= bottom; n++)
            weights[n] = load_int(p->w + (from - n * p->shift) * PANEL_BYTES);
        UNROLLED_FOR (int i = 0; i < pixels; i++) {
            const vint lane = load_int(x + i * PANEL_BYTES);
            UNROLLED_FOR (int n = top; n <= bottom; n++)
                sums[n][i] = accumulate(lane_type, sums[n][i], lane, weights[n]);
        }
    }
}

// The last tile overlaps the one before it.
INLINE void ring_tiles(int lane_type, int lines, int pixels, const struct ring_product p) {
    for (ptrdiff_t next = 0; next < p.columns; next += pixels) {
        const ptrdiff_t offset =
            MIN(next, p.columns - pixels) * PANEL_BYTES + p.half * sizeof(vint);
        vint sums[2][MOST_TILE];
        UNROLLED_FOR (int n = 0; n < lines; n++)
            UNROLLED_FOR (int i = 0; i < pixels; i++) sums[n][i] = p.start;
#define ADD(top, bottom, from, end) \
    add_steps(lane_type, pixels, top, bottom, sums, &p, offset, from, end)
        ADD(0, 0, 0, lines == 1 ? p.steps : MIN(p.shift, p.steps));
        if (lines == 2) {
            ADD(0, 1, p.shift, p.steps);
            ADD(1, 1, MAX(p.shift, p.steps), p.shift + p.steps);
        }
#undef ADD
        UNROLLED_FOR (int n = 0; n < lines; n++) {
            char *const to = hidden(p.sums + n * p.columns * PANEL_BYTES + offset);
            UNROLLED_FOR (int i = 0; i < pixels; i++) store_int(to + i * PANEL_BYTES, sums[n][i]);
        }
    }
}

INLINE void ring_lines(int lane_type, int lines, int pixels, const struct ring_product *p) {
#define CASE(n)                                                 \
    case n:                                                     \
        if (lines == 1) return ring_tiles(lane_type, 1, n, *p); \
        return ring_tiles(lane_type, RING_LINES, n, *p)
    switch (pixels) {
        CASE(5);
        CASE(6);
        CASE(7);
        CASE(8);
    }
#undef CASE
}

// Sums of `lines` lines from that of `s`, with `pitch` columns each.
INLINE void finish_lines(const struct run *run, struct stretch s, ptrdiff_t lines, ptrdiff_t pitch,
                         const int32_t *sums, ptrdiff_t channel, ptrdiff_t channels) {
    const struct depthwise_job *job = run->job;
    const struct axis *down = &job->phases->axes[1], *across = down + 1;
    struct patch p = {position_of(job->phases, &s), across->position_stride, s.count, channel,
                      channels};
    if (pitch == s.count && pitch * p.step == down->position_stride) p.rows *= lines, lines = 1;
    for (; lines; lines--, sums += pitch * PANEL, p.position += down->position_stride)
        apply_epilogue(&job->epilogue, run->pointers, sums, PANEL, p);
}

// A task's outputs are `rows` lines from those of `corner`.
struct ring {
    struct stretch corner;
    ptrdiff_t rows, columns, lanes, slots;
    ptrdiff_t count;     // staged K lanes in a line
    const char **table;  // as struct ring_product has it, twice round the ring
    char *sums;
};

INLINE void ring_panel(int lane_type, const struct run *run, const struct ring r,
                       ptrdiff_t channel) {
    const struct depthwise_job *job = run->job;
    const struct convolution *conv = job->phases;
    const struct axis down = conv->axes[1], across = conv->axes[2];
    const int flip = job->factors.x_element == I8 ? 0x80 : 0, zero = job->factors.x_zero_point;
    const int pixels = MAX(LEAST_TILE, ceil_div(r.columns, ceil_div(r.columns, MOST_TILE)));
    // The last panel ends with the last channel, and so may start with some that are done.
    const ptrdiff_t start = panel_start(channel, job->channels), done = channel - start;
    const ptrdiff_t width = HAS_MASKS ? MIN(PANEL, job->channels) : PANEL;
    const ptrdiff_t left = input_at(&across, r.corner.index[2], 0),
                    top = input_at(&down, r.corner.index[1], 0);
    const char *const x = (const char *)run->pointers[0] + r.corner.image * conv->x_batch_stride +
                          start * conv->x_channel_stride + left * across.x_stride;
    const char *const w = run->packed + channel / PANEL * ring_panel_bytes(lane_type, conv);
    char padding[PANEL_BYTES];
    memset(padding, zero, sizeof padding);

    struct ring_product p = {NULL, down.taps * r.lanes, down.stride * r.lanes, r.columns};
    struct stretch waiting = r.corner;
    for (ptrdiff_t row = 0, staged = 0, oldest = 0, held = 0; row < r.rows; row += RING_LINES) {
        const int lines = MIN(RING_LINES, r.rows - row);
        const ptrdiff_t base = row * down.stride,
                        end = base + (lines - 1) * down.stride + down.taps;
        p.table = r.table + oldest * r.lanes;
        for (staged = MAX(staged, base); staged < end; staged++) {
            const struct line_reader reader = {x + (top + staged) * down.x_stride,
                                               padding,
                                               across.x_stride,
                                               left,
                                               within(&down, top + staged) ? across.inputs : 0,
                                               width,
                                               (int16_t)flip + (vwords){0}};
            lane_row *const line = (lane_row *)p.table[(staged - base) * r.lanes];
            if (lane_type != FLOATS && across.stride == 2)
                stage_lanes(lane_type, 2, line, r.count, reader);
            else stage_lanes(lane_type, 1, line, r.count, reader);
        }
        p.sums = r.sums + held * r.columns * PANEL_BYTES;
        for (p.half = done / LANES; p.half * LANES < width; p.half++) {
            p.w = w + p.half * sizeof(vint);
            if (lane_type != FLOATS)
                p.start = load_int(p.w + p.steps * PANEL_BYTES) * -(zero + flip);
            ring_lines(lane_type, lines, pixels, &p);
        }
        for (oldest += RING_LINES * down.stride; oldest >= r.slots;) oldest -= r.slots;
        if ((held += lines) < job->ring.waiting_rows && row + lines < r.rows) continue;
        finish_lines(run, waiting, held, r.columns, (int32_t *)r.sums + done, channel,
                     width - done);
        waiting.index[1] += held, held = 0;
    }
}

#define DEFINE_PANEL(lane_type)                                                      \
    OUTLINE void ring_panel_##lane_type(const struct run *run, const struct ring *r, \
                                        ptrdiff_t c) {                               \
        ring_panel(lane_type, run, *r, c);                                           \
    }
DEFINE_PANEL(FLOATS)
DEFINE_PANEL(WORDS)
DEFINE_PANEL(BYTES)
#undef DEFINE_PANEL

static void ring_task(const void *context, ptrdiff_t task, int thread) {
    const struct run *run = context;
    const struct depthwise_job *job = run->job;
    const struct ring_blocks *blocks = &job->ring;
    const struct axis *down = &job->phases->axes[1], *across = down + 1;
    const int lane_type = job->factors.lane_type, strided = across->stride == 2;
    THREAD_SCRATCH(scratch, job->scratch, run->workspace, thread);

    const ptrdiff_t first =
        take_digit(&task, ceil_div(job->channels, blocks->channels)) * blocks->channels;
    struct ring r = {.table = (const char **)(scratch + job->scratch.table),
                     .sums = scratch + job->scratch.sums};
    r.corner.index[2] =
        take_digit(&task, ceil_div(across->outputs, blocks->columns)) * blocks->columns;
    r.corner.index[1] = take_digit(&task, ceil_div(down->outputs, blocks->rows)) * blocks->rows;
    r.corner.count = MIN(blocks->columns, across->outputs - r.corner.index[2]);
    r.corner.image = task;
    r.rows = MIN(blocks->rows, down->outputs - r.corner.index[1]);
    r.columns = MAX(r.corner.count, LEAST_TILE);
    r.lanes = lanes_of_taps(lane_type, job->phases);
    r.slots = down->taps + (RING_LINES - 1) * down->stride;
    r.count = r.columns + ((r.lanes - 1) << lane_type >> strided);

    const lane_row *line = (const lane_row *)(scratch + job->scratch.staged);
    for (ptrdiff_t slot = 0; slot < r.slots; slot++) {
        for (ptrdiff_t k = 0; k < r.lanes; k++) {
            const ptrdiff_t tap = k << lane_type, entry = slot * r.lanes + k;
            r.table[entry] = r.table[entry + r.slots * r.lanes] =
                (const char *)(line + (tap >> strided));
        }
        line += r.count;
    }
    for (ptrdiff_t c = first; c < MIN(first + blocks->channels, job->channels); c += PANEL) {
        if (HAS_MASKS && lane_type == FLOATS) ring_panel_FLOATS(run, &r, c);
        else if (VNNI && lane_type == BYTES) ring_panel_BYTES(run, &r, c);
        else ring_panel_WORDS(run, &r, c);
    }
}

INLINE void run_ring(const struct run *run) {
    const struct depthwise_job *job = run->job;
    const struct convolution *conv = job->phases;
    const ptrdiff_t tasks = conv->batch * ceil_div(conv->axes[1].outputs, job->ring.rows) *
                            ceil_div(conv->axes[2].outputs, job->ring.columns) *
                            ceil_div(job->channels, job->ring.channels);
    parallel_for(job->scratch.threads, tasks, ring_task, run);
}
