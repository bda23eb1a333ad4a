// Packing weights as panels of B. Plain calls do this on every run, so it has fast paths for
// weights that are contiguous along either side. Unsigned bytes become signed.
#include "igemm/igemm.h"

// One tap of one panel.
struct tap_block {
    const uint8_t *from;
    const ptrdiff_t *outs, *ins;
    ptrdiff_t columns, inputs;
    uint8_t *to;
    size_t depth;  // where the tap starts
};

INLINE uint8_t *place(uint8_t *panel, size_t depth, ptrdiff_t column, size_t granule) {
    return panel + (depth / granule * BLOCK + column) * granule + depth % granule;
}

// 16 bytes of depth of the 4 columns from `column` on.
INLINE void put_quad(uint8_t *to, int column, const int8x16_t columns[4], size_t granule) {
    int32x4_t v[4];
    UNROLLED_FOR (int j = 0; j < 4; j++) v[j] = (int32x4_t)columns[j];
    int32_t *first = (int32_t *)place(to, 0, column, granule);
    if (granule == 4) {
        transpose_words(v);
        UNROLLED_FOR (int k = 0; k < 4; k++) vst1q_s32(first + k * BLOCK, v[k]);
    } else {
        UNROLLED_FOR (int j = 0; j < 4; j += 2)
            vst1q_s32(first + 2 * j, low_halves(v[j], v[j + 1]));
        UNROLLED_FOR (int j = 0; j < 4; j += 2)
            vst1q_s32(first + 2 * (BLOCK + j), high_halves(v[j], v[j + 1]));
    }
}

// The first `inputs` of a whole panel, 16 bytes of depth at a time, where they adjoin.
INLINE void pack_along(struct tap_block s, ptrdiff_t inputs, size_t item, size_t granule,
                       uint8_t flip) {
    for (int column = 0; column < BLOCK; column += 4) {
        const uint8_t *from[4];
        UNROLLED_FOR (int j = 0; j < 4; j++) from[j] = s.from + s.ins[0] + s.outs[column + j];
        uint8_t *to = place(s.to, s.depth, 0, granule);
        for (size_t k = 0; k < inputs * item; k += 16, to += 16 * BLOCK) {
            int8x16_t columns[4];
            UNROLLED_FOR (int j = 0; j < 4; j++)
                columns[j] = (int8x16_t)(vld1q_u8(from[j] + k) ^ flip);
            put_quad(to, column, columns, granule);
        }
    }
}

// The same where the columns adjoin.
INLINE void pack_across(struct tap_block s, ptrdiff_t inputs, size_t item, size_t granule,
                        uint8_t flip) {
    const uint8_t *from = s.from + s.outs[0];
    uint8_t *to = place(s.to, s.depth, 0, granule);
    if (item == 4) {
        for (ptrdiff_t i = 0; i < inputs; i++)
            memcpy(to + i * 4 * BLOCK, from + s.ins[i], 4 * BLOCK);
        return;
    }
    for (ptrdiff_t i = 0; i < inputs; i += 16, to += 16 * BLOCK) {
        int8x16_t v[16];
        UNROLLED_FOR (int k = 0; k < 16; k++)
            v[k] = (int8x16_t)(vld1q_u8(from + s.ins[i + k]) ^ flip);
        transpose_bytes(v);
        UNROLLED_FOR (int column = 0; column < BLOCK; column += 4)
            put_quad(to, column, v + column, granule);
    }
}

INLINE void pack_block(const struct filter *f, struct tap_block s, size_t item, size_t granule) {
    const uint8_t flip = item == 1 ? sign_flip(f->element) : 0;
    ptrdiff_t i = 0;
    if (s.columns == BLOCK && s.depth % granule == 0 && (f->ins_adjoin || f->outs_adjoin)) {
        i = s.inputs & -(ptrdiff_t)(16 / item);
        if (f->ins_adjoin) pack_along(s, i, item, granule, flip);
        else pack_across(s, i, item, granule, flip);
    }
    const ptrdiff_t bytes = granule, each = bytes / item;
    for (; s.depth % bytes == 0 && i + each <= s.inputs; i += each) {
        uint8_t *to = place(s.to, s.depth + i * item, 0, granule);
        const bool adjoin = f->ins_adjoin || each == 1;
        ptrdiff_t ins[8];
        UNROLLED_FOR (int k = 0; k < each; k++) ins[k] = s.ins[i + k];
        for (ptrdiff_t j = 0; j < s.columns; j++, to += granule) {
            const uint8_t *from = s.from + s.outs[j];
            uint64_t word = 0;
            if (adjoin) memcpy(&word, from + ins[0], bytes);
            else
                UNROLLED_FOR (int k = 0; k < each; k++) word |= (uint64_t)from[ins[k]] << 8 * k;
            word ^= 0x0101010101010101 * flip;
            memcpy(to, &word, bytes);
        }
    }
    for (; i < s.inputs; i++)  // Only bytes can be left over.
        for (ptrdiff_t j = 0; j < s.columns; j++)
            *place(s.to, s.depth + i, j, granule) = s.from[s.outs[j] + s.ins[i]] ^ flip;
}

// The sum of each column's bytes. A granule of all 16 columns is as many vectors as it has bytes.
INLINE void sum_columns(const int8_t *panel, ptrdiff_t depth, int granule, int32_t sums[BLOCK]) {
    int32x4_t acc[8] = {0};
    for (const int8_t *end = panel + depth * BLOCK; panel != end; panel += granule * BLOCK)
        UNROLLED_FOR (int v = 0; v < granule; v++)
            acc[v] = vpadalq_s16(acc[v], vpaddlq_s8(vld1q_s8(panel + 16 * v)));
    if (granule > 4)
        UNROLLED_FOR (int v = 0; v < 4; v++) acc[v] = vpaddq_s32(acc[2 * v], acc[2 * v + 1]);
    UNROLLED_FOR (int q = 0; q < 4; q++) vst1q_s32(sums + 4 * q, acc[q]);
}

// Rearranges a panel for plain NEON, and says whether some pair of its products could overflow.
static bool split_granules(int16_t *panel, ptrdiff_t depth) {
    int8x16_t least = {0};  // of the greater weight of each pair
    for (const int16_t *end = panel + depth * BLOCK / 2; panel != end; panel += 16) {
        const int16x8x2_t halves = vld2q_s16(panel);
        vst1q_s16_x2(panel, halves);
        least = vminq_s8(least, vmaxq_s8((int8x16_t)halves.val[0], (int8x16_t)halves.val[1]));
    }
    return vminvq_s8(least) == INT8_MIN;
}

void pack_panel(const struct job *job, const uint8_t *w, ptrdiff_t unit, struct header *header,
                void *to) {
    const struct filter *f = &job->filter;
    const struct segments s = segments_of(job);
    const ptrdiff_t panels = panels_of(job), first = unit % panels * BLOCK;
    const ptrdiff_t channel = unit / panels % job->groups * job->out_channels + first;
    const int granule = granule_of(job->arithmetic);
    if (job->batch.matrix_offsets) w += job->batch.matrix_offsets[unit / panels / job->groups];

    struct tap_block block = {.outs = f->outs + channel,
                              .ins = f->ins,
                              .inputs = job->in_channels,
                              .columns = MIN(BLOCK, job->out_channels - first),
                              .to = to};
    for (ptrdiff_t tap = 0; tap < taps_of(job); tap++) {
        block.from = w + f->taps[tap];
        block.depth = tap / s.taps * s.padded + tap % s.taps * job->in_channels * item_bytes(job);
        if (!is_integer(job)) pack_block(f, block, 4, 4);
        else if (granule == 4) pack_block(f, block, 1, 4);
        else pack_block(f, block, 1, 8);
    }
    if (!is_integer(job)) return;

    if (granule == 4) sum_columns(to, s.depth, 4, header->weight_sums);
    else sum_columns(to, s.depth, 8, header->weight_sums);
    const uint32_t terms = taps_of(job) * job->in_channels;
    for (ptrdiff_t j = 0; j < block.columns; j++)
        header->weight_sums[j] -= terms * weight_zero_point(job, channel + j);
    if (job->arithmetic == ARM_NEON) header->overflows = split_granules(to, s.depth);
}
