// Winograd F(2x2, 3x3) on integers, exactly: 16 products for 4 outputs, in place of 36.
//
// Y = A'[sum over inputs of (PgP') * (B'dB)]A. P holds halves, so the filter is transformed by 2P
// and Y comes out 4 times too large. |B'dB| <= 512 and |2P g 2P'| <= 9 * |w - zw|: both fit int16.
//
// Task    A batch of tiles is transformed once, and multiplied by each unit of 16 output channels.
// Matmul  For each of the 16 positions, 4 tiles by 16 outputs, with inputs in blocks of a vector:
//         8 in int16 (MK8) or 4 in float32 (MK4).
//         U is [position][input][16 outputs]; V is [position][tile / 4][block][4 tiles][inputs].
// Exact   int32 arithmetic is modular, so only 4Y itself must fit: Python checks that it does.
//         Floats hold every integer up to 2^24, and are moved to int32 before they could pass it.
#include "neon_epilogue.h"
#include "winograd/winograd_input.h"

enum { MOST_TILES = MOST_COLUMNS / 2, TILE_SUMS = POSITIONS * BLOCK, INPUT_REACH = 512 };

struct schedule {
    const struct call *call;
    ptrdiff_t down, across, tiles;  // of an image, and of all
    ptrdiff_t units, splits;        // of a task, and how many tasks share a batch of tiles
};

// The first output of a tile.
struct tile {
    ptrdiff_t image, y, x;
};

INLINE bool uses_floats(const struct job *job) { return job->arithmetic == ARM_FLOAT; }
INLINE ptrdiff_t group_units(const struct job *job) { return ceil_div(job->out_channels, BLOCK); }
INLINE ptrdiff_t padded_inputs(const struct job *job) { return round_up(job->in_channels, 8); }

// Of one tile, or one output channel, at one position.
INLINE ptrdiff_t input_bytes(const struct job *job) {
    return padded_inputs(job) * (uses_floats(job) ? 4 : 2);
}

// The extra line keeps the 16 positions from falling into one set of the cache.
INLINE ptrdiff_t position_bytes(const struct job *job) {
    return job->variant * input_bytes(job) + CACHE_LINE;
}

INLINE ptrdiff_t thread_bytes(const struct job *job) {
    return POSITIONS * position_bytes(job) + job->variant * TILE_SUMS * sizeof(int32_t);
}

INLINE void times_2p(int16x8_t to[4], int16x8_t a, int16x8_t b, int16x8_t c) {
    to[0] = a + a, to[1] = a + b + c, to[2] = a - b + c, to[3] = c + c;
}

static void pack(const struct job *job, const uint8_t *w, ptrdiff_t unit, struct header *header,
                 void *to) {
    const ptrdiff_t first = unit % group_units(job) * BLOCK;
    const ptrdiff_t channel = unit / group_units(job) * job->out_channels + first;
    const int channels = MIN(BLOCK, job->out_channels - first);
    for (ptrdiff_t input = 0; input < job->in_channels; input++) {
        int16x8_t g[2][9] = {0};
        for (int c = 0; c < channels; c++)
            UNROLLED_FOR (int tap = 0; tap < 9; tap++)
                g[c / 8][tap][c % 8] =
                    take_weight(job, w, channel + c, input, tap, header->weight_sums + c);
        for (int half = 0; half < 2; half++) {
            int16x8_t columns[3][4], u[4];
            UNROLLED_FOR (int x = 0; x < 3; x++)
                times_2p(columns[x], g[half][x], g[half][3 + x], g[half][6 + x]);
            UNROLLED_FOR (int y = 0; y < 4; y++) {
                times_2p(u, columns[0][y], columns[1][y], columns[2][y]);
                UNROLLED_FOR (int x = 0; x < 4; x++) {
                    const ptrdiff_t offset =
                        ((4 * y + x) * padded_inputs(job) + input) * BLOCK + 8 * half;
                    if (uses_floats(job)) {
                        vst1q_f32((float *)to + offset,
                                  vcvtq_f32_s32(vmovl_s16(vget_low_s16(u[x]))));
                        vst1q_f32((float *)to + offset + 4, vcvtq_f32_s32(vmovl_high_s16(u[x])));
                    } else {
                        vst1q_s16((int16_t *)to + offset, u[x]);
                    }
                }
            }
        }
    }
}

INLINE void transform_inputs(const struct call *call, ptrdiff_t group, const struct tile *tiles,
                             ptrdiff_t count, char *v, enum layout layout, bool to_float) {
    const struct job *job = call->job;
    const ptrdiff_t height = job->height.in, width = job->width.in, plane = height * width;
    const ptrdiff_t inputs = job->in_channels;
    const ptrdiff_t image_bytes = plane * (layout == NHWC ? job->x_pitch : job->groups * inputs);
    const ptrdiff_t step = position_bytes(job), channel_bytes = layout == NHWC ? 1 : plane;
    const uint8_t padding = job->x_zero_point, flip = sign_flip(job->x_element);
    for (ptrdiff_t i = 0; i < count; i++) {
        const ptrdiff_t top = tiles[i].y - job->height.before,
                        left = tiles[i].x - job->width.before;
        const struct span rows = span_within(top, 4, height), columns = span_within(left, 4, width);
        const uint32_t in_rows = (1 << 4 * rows.end) - (1 << 4 * rows.begin);
        const uint32_t in_columns = 0x1111 * ((1 << columns.end) - (1 << columns.begin));
        const struct tile_source source = {top * width + left, width, in_rows & in_columns};
        struct channel_block block = {
            .x = call->x + tiles[i].image * image_bytes + group * inputs * channel_bytes,
            .pixel_step = layout == NHWC     ? job->x_pitch
                          : layout == NCHW44 ? 4
                                             : 1,
            .channel_step = layout == NCHW44 ? 4 * plane : plane};
        char *to = v + (i - i % GROUP_TILES) * input_bytes(job) + i % GROUP_TILES * 16;
        for (ptrdiff_t c = 0; c < inputs; c += 8, block.x += 8 * channel_bytes) {
            uint8x8_t d[4][4];
            block.count = MIN(8, inputs - c);
            load_tile(d, layout, &block, &source, padding);
            transform_tile(to, step, d, flip, to_float);
            to += (to_float ? 2 : 1) * GROUP_TILES * 16;
        }
    }
}

static void transform_batch(const struct call *call, ptrdiff_t group, const struct tile *tiles,
                            ptrdiff_t count, char *v) {
    const struct job *job = call->job;
    if (uses_floats(job)) transform_inputs(call, group, tiles, count, v, NCHW44, true);
    else if (job->layout == NHWC) transform_inputs(call, group, tiles, count, v, NHWC, false);
    else if (job->layout == NCHW) transform_inputs(call, group, tiles, count, v, NCHW, false);
    else transform_inputs(call, group, tiles, count, v, NCHW44, false);
}

// Inputs `lane` and `lane + 1` of a block.
#define SMLAL_PAIR(lane)                                                              \
    {                                                                                 \
        const int16x8x4_t w = TAKE(s16, 4, weights);                                  \
        SMLAL_LANE(w.val[0], w.val[1], lane) SMLAL_LANE(w.val[2], w.val[3], lane + 1) \
    }
#define SMLAL_LANE(low, high, lane)                                                 \
    UNROLLED_FOR (int t = 0; t < GROUP_TILES; t++) {                                \
        acc[t][0] = vmlal_laneq_s16(acc[t][0], vget_low_s16(low), x.val[t], lane);  \
        acc[t][1] = vmlal_high_laneq_s16(acc[t][1], low, x.val[t], lane);           \
        acc[t][2] = vmlal_laneq_s16(acc[t][2], vget_low_s16(high), x.val[t], lane); \
        acc[t][3] = vmlal_high_laneq_s16(acc[t][3], high, x.val[t], lane);          \
    }

// One position of all tiles. `m` is [tile][position][16 outputs].
OUTLINE void multiply_mk8(const int16_t *u, const int16_t *v, ptrdiff_t inputs, ptrdiff_t tiles,
                          int32_t *m) {
    for (; tiles > 0; tiles -= GROUP_TILES) {
        int32x4_t acc[GROUP_TILES][4] = {0};
        const int16_t *weights = u, *end = v + GROUP_TILES * inputs;
        do {
            const int16x8x4_t x = TAKE(s16, 4, v);
            SMLAL_PAIR(0) SMLAL_PAIR(2) SMLAL_PAIR(4) SMLAL_PAIR(6)
        } while (v != end);
        UNROLLED_FOR (int t = 0; t < GROUP_TILES; t++, m += TILE_SUMS) {
            OPAQUE(m);
            UNROLLED_FOR (int q = 0; q < 4; q++) vst1q_s32(m + 4 * q, acc[t][q]);
        }
    }
}

#define FMLA_LANE(lane)                                                  \
    UNROLLED_FOR (int q = 0; q < 4; q++) {                               \
        const float32x4_t w = vld1q_f32(weights + lane * BLOCK + 4 * q); \
        UNROLLED_FOR (int t = 0; t < GROUP_TILES; t++)                   \
            acc[t][q] = vfmaq_laneq_f32(acc[t][q], w, x[t], lane);       \
    }

// The same in floats, which sum `exact_inputs` at a time.
OUTLINE void multiply_mk4(const float *u, const float *v, ptrdiff_t inputs, ptrdiff_t exact_inputs,
                          ptrdiff_t tiles, int32_t *m) {
    for (; tiles > 0; tiles -= GROUP_TILES, m += GROUP_TILES * TILE_SUMS) {
        const float *weights = u;
        for (ptrdiff_t done = 0; done < inputs; done += exact_inputs) {
            float32x4_t acc[GROUP_TILES][4] = {0};
            const float *end = v + GROUP_TILES * MIN(exact_inputs, inputs - done);
            do {
                float32x4_t x[GROUP_TILES];
                UNROLLED_FOR (int t = 0; t < GROUP_TILES; t++) x[t] = vld1q_f32(v + 4 * t);
                FMLA_LANE(0)
                FMLA_LANE(1) FMLA_LANE(2) FMLA_LANE(3) v += 4 * GROUP_TILES, weights += 4 * BLOCK;
            } while (v != end);
            UNROLLED_FOR (int t = 0; t < GROUP_TILES; t++)
                UNROLLED_FOR (int q = 0; q < 4; q++) {
                    int32_t *to = m + t * TILE_SUMS + 4 * q;
                    const int32x4_t whole = vcvtq_s32_f32(acc[t][q]);
                    vst1q_s32(to, done ? vaddq_s32(vld1q_s32(to), whole) : whole);
                }
        }
    }
}

// start + A'MA / 4 for consecutive tiles, as two rows of pixels.
static void transform_outputs(const int32_t *m, ptrdiff_t tiles, const int32_t *start,
                              int32_t *upper, int32_t *lower) {
    const int32x4x4_t from = vld1q_s32_x4(start);
    for (; tiles--; m += TILE_SUMS, upper += 2 * BLOCK, lower += 2 * BLOCK)
        UNROLLED_FOR (int q = 0; q < 4; q++) {
            uint32x4_t rows[2][4];
            UNROLLED_FOR (int x = 0; x < 4; x++) {
                uint32x4_t column[4];
                UNROLLED_FOR (int y = 0; y < 4; y++)
                    column[y] = (uint32x4_t)vld1q_s32(m + (4 * y + x) * BLOCK + 4 * q);
                rows[0][x] = column[0] + column[1] + column[2];
                rows[1][x] = column[1] - column[2] + column[3];
            }
            UNROLLED_FOR (int y = 0; y < 2; y++) {
                const uint32x4_t *r = rows[y];
                int32_t *to = (y ? lower : upper) + 4 * q;
                vst1q_s32(to, vsraq_n_s32(from.val[q], (int32x4_t)(r[0] + r[1] + r[2]), 2));
                vst1q_s32(to + BLOCK, vsraq_n_s32(from.val[q], (int32x4_t)(r[1] - r[2] + r[3]), 2));
            }
        }
}

static void epilogue_tiles(const struct call *call, const struct tile *tiles, ptrdiff_t count,
                           const int32_t *m, const struct header *header, ptrdiff_t channel,
                           int channels) {
    const ptrdiff_t height = call->job->height.out, width = call->job->width.out;
    int32_t start[BLOCK], sums[2][2 * MOST_TILES * BLOCK];
    starting_sums(call, header, channel, channels, start);
    for (ptrdiff_t i = 0, in_row; i < count; i += in_row) {
        const struct tile first = tiles[i];
        in_row = MIN(count - i, ceil_div(width - first.x, 2));
        transform_outputs(m + i * TILE_SUMS, in_row, start, sums[0], sums[1]);
        for (ptrdiff_t y = 0; y < MIN(2, height - first.y); y++) {
            const struct run run = {first.image, (first.y + y) * width + first.x,
                                    MIN(2 * in_row, width - first.x), channel};
            epilogue_channels(call, sums[y], &run, channels);
        }
    }
}

static void run_task(const void *context, ptrdiff_t task, int thread) {
    const struct schedule *s = context;
    const struct job *job = s->call->job;
    const ptrdiff_t split = task % s->splits, group = task / s->splits % job->groups;
    const ptrdiff_t first = task / s->splits / job->groups * job->variant;
    const ptrdiff_t count = MIN(job->variant, s->tiles - first), inputs = padded_inputs(job);
    const ptrdiff_t exact_inputs = (1 << 24) / (INPUT_REACH * 9 * job->filter.reach) / 4 * 4;
    char *v = s->call->scratch + thread * thread_bytes(job);
    int32_t *m = (int32_t *)(v + POSITIONS * position_bytes(job));

    struct tile tiles[MOST_TILES];
    for (ptrdiff_t i = 0; i < count; i++) {
        const ptrdiff_t row = (first + i) / s->across;
        tiles[i] = (struct tile){row / s->down, row % s->down * 2, (first + i) % s->across * 2};
    }
    transform_batch(s->call, group, tiles, count, v);

    const ptrdiff_t end = MIN(group_units(job), (split + 1) * s->units);
    const ptrdiff_t u_step = BLOCK * input_bytes(job), v_step = position_bytes(job);
    for (ptrdiff_t unit = split * s->units; unit < end; unit++) {
        const struct header *header = header_of(s->call, group * group_units(job) + unit);
        for (int p = 0; p < POSITIONS; p++) {
            const void *left = (const char *)weights_of(header) + p * u_step,
                       *right = v + p * v_step;
            if (uses_floats(job))
                multiply_mk4(left, right, inputs, exact_inputs, count, m + p * BLOCK);
            else multiply_mk8(left, right, inputs, count, m + p * BLOCK);
        }
        epilogue_tiles(s->call, tiles, count, m, header, group * job->out_channels + unit * BLOCK,
                       MIN(BLOCK, job->out_channels - unit * BLOCK));
    }
}

static void run(const struct call *call) {
    const struct job *job = call->job;
    struct schedule s = {call, ceil_div(job->height.out, 2), ceil_div(job->width.out, 2)};
    s.tiles = job->images * s.down * s.across;
    const ptrdiff_t tasks = ceil_div(s.tiles, job->variant) * job->groups;
    s.units = ceil_div(group_units(job), splits_for(job, tasks, group_units(job)));
    s.splits = ceil_div(group_units(job), s.units);
    parallel_for(job->threads, tasks * s.splits, run_task, &s);
}

static ptrdiff_t units(const struct job *job) { return job->groups * group_units(job); }
static ptrdiff_t weight_bytes(const struct job *job) {
    return POSITIONS * BLOCK * input_bytes(job);
}
static ptrdiff_t scratch(const struct job *job) { return job->threads * thread_bytes(job); }

const struct family *const WINOGRAD = &(struct family){units, weight_bytes, pack, scratch, run};
