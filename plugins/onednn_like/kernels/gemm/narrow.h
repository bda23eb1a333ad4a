// In place of the microkernel, for so few output channels that a panel would be mostly padding.
//
// Tile    NARROW_SIDE rows by as many channels, with the sum across the vectors' lanes.
// Packed  [channel][K lane]
// Needs   Each segment is a whole number of vectors.
#pragma once

#include "gemm/microkernel.h"

enum { NARROW_SIDE = 3 };

#define EACH(i) UNROLLED_FOR (int i = 0; i < NARROW_SIDE; i++)

// A tile that overhangs repeats the last row or channel.
INLINE void multiply_narrow_tile(int lane_type, const struct panel_product *p, ptrdiff_t row,
                                 ptrdiff_t channel, ptrdiff_t channels) {
    const ptrdiff_t bytes = 4 * p->k_lanes;
    const char *x[NARROW_SIDE], *w[NARROW_SIDE];
    vint sums[NARROW_SIDE][NARROW_SIDE];
    EACH (i)
        EACH (j) sums[i][j] = (vint){0};
    EACH (j) w[j] = p->panel + MIN(channel + j, channels - 1) * p->segments * bytes;
    for (ptrdiff_t segment = 0; segment < p->segments; segment++) {
        EACH (i) x[i] = p->table[segment * p->rows + MIN(row + i, p->rows - 1)];
        for (ptrdiff_t k = 0; k < bytes; k += sizeof(vint))
            EACH (i) {
                const vint inputs = load_int(x[i] + k);
                EACH (j) sums[i][j] = accumulate(lane_type, sums[i][j], inputs, load_int(w[j] + k));
            }
        EACH (j) w[j] += bytes;
    }
    EACH (i) {
        if (row + i >= p->rows) break;
        int32_t *kept = p->sums + (row + i) * p->pitch + channel;
        EACH (j) {
            const vint sum = splat_int(sum_of_lanes(lane_type, sums[i][j]));
            kept[j] = (p->resume ? add_sums(lane_type, sum, splat_int(kept[j])) : sum)[0];
        }
    }
}
#undef EACH

OUTLINE void multiply_narrow(int lane_type, const struct panel_product *p, ptrdiff_t channels) {
    for (ptrdiff_t row = 0; row < p->rows; row += NARROW_SIDE)
        for (ptrdiff_t channel = 0; channel < channels; channel += NARROW_SIDE) {
            if (lane_type == FLOATS) multiply_narrow_tile(FLOATS, p, row, channel, channels);
            else multiply_narrow_tile(WORDS, p, row, channel, channels);
        }
}
