// Packing weights as panels of B. Plain calls do this on every run, so it has fast paths for
// weights that are contiguous along either side. Unsigned bytes become signed.
#include "igemm.h"

// One tap of one panel.
struct slab {
    const uint8_t *from;
    const ptrdiff_t *outs, *ins;
    ptrdiff_t columns, inputs;
    uint8_t *to;
    size_t depth;  // where the tap starts
};

INLINE uint8_t *place(uint8_t *panel, size_t depth, ptrdiff_t column, size_t granule) {
    return panel + (depth / granule * BLOCK + column) * granule + depth % granule;
}

// One granule of each of 16 columns, from rows in which those columns are contiguous.
INLINE void pack_across(uint8_t *to, const uint8_t *from, const ptrdiff_t *ins, size_t item,
                        size_t granule, uint8_t flip) {
    if (item == 4) {
        memcpy(to, from + ins[0], 4 * BLOCK);
        return;
    }
    int8x16_t rows[4], columns[2][4];
    UNROLLED for (size_t half = 0; half < granule / 4; half++) {
        UNROLLED for (int r = 0; r < 4; r++)
            rows[r] = (int8x16_t)(vld1q_u8(from + ins[4 * half + r]) ^ flip);
        interleave_bytes(columns[half], rows);
    }
    UNROLLED for (int q = 0; q < 4; q++) {
        if (granule == 4) {
            vst1q_s8((int8_t *)to + 16 * q, columns[0][q]);
        } else {
            const int32x4_t first = (int32x4_t)columns[0][q], second = (int32x4_t)columns[1][q];
            vst1q_s32((int32_t *)to + 8 * q, vzip1q_s32(first, second));
            vst1q_s32((int32_t *)to + 8 * q + 4, vzip2q_s32(first, second));
        }
    }
}

INLINE void pack_slab(const struct filter *f, struct slab s, size_t item, size_t granule) {
    const uint8_t flip = sign_flip(f->element);
    const ptrdiff_t each = granule / item;
    const ptrdiff_t whole = s.depth % granule ? 0 : s.inputs / each * each;
    const bool across = f->outs_adjoin && s.columns == BLOCK;
    for (ptrdiff_t i = 0; i < whole; i += each) {
        uint8_t *to = place(s.to, s.depth + i * item, 0, granule);
        if (across) {
            pack_across(to, s.from + s.outs[0], s.ins + i, item, granule, flip);
            continue;
        }
        const bool adjoin = f->ins_adjoin || each == 1;
        ptrdiff_t ins[8];
        UNROLLED for (int k = 0; k < each; k++) ins[k] = s.ins[i + k];
        for (ptrdiff_t j = 0; j < s.columns; j++, to += granule) {
            const uint8_t *from = s.from + s.outs[j];
            uint64_t word = 0;
            if (adjoin) memcpy(&word, from + ins[0], granule);
            else UNROLLED for (int k = 0; k < each; k++) word |= (uint64_t)from[ins[k]] << 8 * k;
            word ^= 0x0101010101010101 * flip;
            memcpy(to, &word, granule);
        }
    }
    for (ptrdiff_t i = whole; i < s.inputs; i++)  // Only bytes can be left over.
        for (ptrdiff_t j = 0; j < s.columns; j++)
            *place(s.to, s.depth + i, j, granule) = s.from[s.outs[j] + s.ins[i]] ^ flip;
}

// The sum of each column's bytes.
static void sum_columns(const int8_t *panel, ptrdiff_t depth, int granule, int32_t sums[BLOCK]) {
    int32x4_t acc[8] = {0};
    for (const int8_t *end = panel + depth * BLOCK; panel != end; panel += 8 * BLOCK)
        UNROLLED for (int v = 0; v < 8; v++)
            acc[v] = vpadalq_s16(acc[v], vpaddlq_s8(vld1q_s8(panel + 16 * v)));
    UNROLLED for (int q = 0; q < 4; q++)
        vst1q_s32(sums + 4 * q, granule == 4 ? vaddq_s32(acc[q], acc[q + 4])
                                             : vpaddq_s32(acc[2 * q], acc[2 * q + 1]));
}

static uint32_t find_overflows(const int8_t *panel, ptrdiff_t depth) {
    int8x16_t least[8] = {0};  // of the greater weight of each pair
    for (const int8_t *end = panel + depth * BLOCK; panel != end; panel += DEPTH_STEP * BLOCK)
        UNROLLED for (int v = 0; v < 8; v++) {
            const int8_t *first = panel + 16 * v, *second = first + 8 * BLOCK;
            least[v] = vminq_s8(least[v], vmaxq_s8(vld1q_s8(first), vld1q_s8(second)));
        }
    uint32_t overflows = 0;
    UNROLLED for (int v = 0; v < 8; v++) {
        overflows |= (vminv_s8(vget_low_s8(least[v])) == INT8_MIN) << 2 * v;
        overflows |= (vminv_s8(vget_high_s8(least[v])) == INT8_MIN) << (2 * v + 1);
    }
    return overflows;
}

void pack_panel(const struct job *job, const uint8_t *w, ptrdiff_t unit, struct header *header,
                void *to) {
    const struct filter *f = &job->filter;
    const struct segments s = segments_of(job);
    const ptrdiff_t panels = panels_of(job), first = unit % panels * BLOCK;
    const ptrdiff_t channel = unit / panels % job->groups * job->out_channels + first;
    const int granule = granule_of(job->arithmetic);
    if (job->batch.matrix_offsets) w += job->batch.matrix_offsets[unit / panels / job->groups];

    struct slab slab = {.outs = f->outs + channel, .ins = f->ins, .inputs = job->in_channels,
                        .columns = MIN(BLOCK, job->out_channels - first), .to = to};
    for (ptrdiff_t tap = 0; tap < taps_of(job); tap++) {
        slab.from = w + f->taps[tap];
        slab.depth = tap / s.taps * s.padded + tap % s.taps * job->in_channels * item_bytes(job);
        if (!is_integer(job)) pack_slab(f, slab, 4, 4);
        else if (granule == 4) pack_slab(f, slab, 1, 4);
        else pack_slab(f, slab, 1, 8);
    }
    if (!is_integer(job)) return;

    sum_columns(to, s.depth, granule, header->weight_sums);
    const uint32_t terms = taps_of(job) * job->in_channels;
    for (ptrdiff_t j = 0; j < slab.columns; j++)
        header->weight_sums[j] -= terms * (f->zero_points[channel + j] - sign_flip(f->element));
    if (job->arithmetic == ARM_NEON) header->overflows = find_overflows(to, s.depth);
}
