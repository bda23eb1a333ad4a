// Gathering windows of a channels-last x straight into tiles of A. No byte outside x is read.
#include "igemm/igemm.h"

INLINE bool is_padded(const struct axis *axis) {
    return axis->before > 0 || reach(axis, axis->out) - axis->before > axis->in;
}

INLINE bool fits(const struct axis *axis, ptrdiff_t corner) {
    return corner >= 0 && corner + reach(axis, 1) <= axis->in;
}

INLINE ptrdiff_t pixel_bytes(const struct job *job) {
    return job->groups * job->in_channels * item_bytes(job);
}

void locate_windows(struct windows *w, ptrdiff_t first) {
    const struct job *job = w->job;
    const struct axis depth = job->depth, height = job->height, width = job->width;
    const bool padded = is_padded(&depth) || is_padded(&height) || is_padded(&width);
    const size_t pixel = pixel_bytes(job);
    const ptrdiff_t rows = w->rows;
    memset(w->crosses, 0, sizeof w->crosses);

    ptrdiff_t line = first / width.out, column = first % width.out;
    for (ptrdiff_t r = 0; r < rows; line++, column = 0) {
        const ptrdiff_t plane = line / height.out, image = plane / depth.out;
        const ptrdiff_t z = plane % depth.out * depth.stride - depth.before;
        const ptrdiff_t y = line % height.out * height.stride - height.before;
        ptrdiff_t x = column * width.stride - width.before;
        // Unsigned, since the offset of a window far out in the padding may wrap.
        size_t offset = ((((size_t)image * depth.in + z) * height.in + y) * width.in + x) * pixel;
        const ptrdiff_t end = MIN(rows, r + width.out - column);
        if (padded) {
            const bool line_fits = fits(&depth, z) && fits(&height, y);
            for (ptrdiff_t i = r; i < end; i++, x += width.stride) {
                w->corners[i].z = z, w->corners[i].y = y, w->corners[i].x = x;
                if (!line_fits || !fits(&width, x)) w->crosses[i / TILE_ROWS] = true;
            }
        }
        for (; r < end; r++, offset += width.stride * pixel) w->offsets[r] = offset;
    }
    // The last tile is filled up with rows whose sums nobody reads.
    for (ptrdiff_t r = rows; r % TILE_ROWS; r++) {
        w->offsets[r] = w->offsets[rows - 1];
        if (padded) w->corners[r] = w->corners[rows - 1];
    }
}

// Where a tile's first row has this depth, a multiple of 8.
INLINE uint8_t *place(uint8_t *tile, size_t depth, size_t step) {
    return tile + depth / step * step * TILE_ROWS + depth % step;
}

// Up to 8 of the `bytes` of each row, from `k` on, filled up with zeros.
INLINE void put_words(uint8_t *to, int step, const uint8_t *const from[TILE_ROWS], ptrdiff_t k,
                      ptrdiff_t bytes, uint8_t flip) {
    const int count = MIN(8, bytes - k), spare = 8 - count;
    const uint64_t flips = 0x0101010101010101 * flip;
    uint64_t words[TILE_ROWS];
    if (bytes >= 8) {  // Read the 8 bytes that end here, and drop those already taken.
        UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++)
            words[r] = (load_bytes(from[r] + k - spare, 8) ^ flips) >> 8 * spare;
    } else {
        UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++)
            words[r] = load_bytes(from[r], count) ^ flips >> 8 * spare;
    }
    UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++) memcpy(to + step * r, words + r, 8);
}

// Writes `bytes` of each of 6 rows into a tile, from this depth on.
INLINE void interleave(uint8_t *tile, size_t depth, int step, const uint8_t *const from[TILE_ROWS],
                       ptrdiff_t bytes, uint8_t flip) {
    ptrdiff_t k = step == 16 ? depth & 8 : 0;
    if (k) put_words(place(tile, depth, step), step, from, 0, bytes, flip);
    for (uint8_t *to = place(tile, depth + k, step); k <= bytes - 16;
         k += 16, to += 16 * TILE_ROWS) {
        OPAQUE(to);
        int32x4_t rows[TILE_ROWS];
        UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++)
            rows[r] = (int32x4_t)(vld1q_u8(from[r] + k) ^ flip);
        if (step == 16) {
            UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++) vst1q_u8(to + 16 * r, (uint8x16_t)rows[r]);
            continue;
        }
        uint8x16_t pairs[TILE_ROWS];
        UNROLLED_FOR (int i = 0; i < TILE_ROWS / 2; i++) {
            pairs[i] = (uint8x16_t)low_halves(rows[2 * i], rows[2 * i + 1]);
            pairs[TILE_ROWS / 2 + i] = (uint8x16_t)high_halves(rows[2 * i], rows[2 * i + 1]);
        }
        UNROLLED_FOR (int i = 0; i < TILE_ROWS; i += 2) {
            TOGETHER(pairs[i], pairs[i + 1]);
            vst1q_u8(to + 16 * i, pairs[i]), vst1q_u8(to + 16 * i + 16, pairs[i + 1]);
        }
    }
    for (; k < bytes; k += 8) put_words(place(tile, depth + k, step), step, from, k, bytes, flip);
}

// Part of a segment, the same for every window.
struct piece {
    ptrdiff_t z, y, x;  // the segment's first tap, from the corner
    ptrdiff_t skip, bytes;
    ptrdiff_t offset;  // of the piece's first byte, from the corner
    ptrdiff_t depth;   // at which it lies in A
};

// The piece of a window that may cross the edge: in x, all `padding`, or put together in `spare`.
INLINE const uint8_t *piece_at_edge(const struct windows *w, ptrdiff_t row, const struct piece *p,
                                    const uint8_t *padding, uint8_t *spare) {
    const struct job *job = w->job;
    const ptrdiff_t x = w->corners[row].x + p->x, taps = w->segments.taps;
    if (!is_within(w->corners[row].z + p->z, job->depth.in) ||
        !is_within(w->corners[row].y + p->y, job->height.in))
        return padding;
    const ptrdiff_t offset = w->offsets[row] + p->offset;
    if (x >= 0 && x + taps <= job->width.in) return w->x + offset;

    const struct span inside = span_within(x, taps, job->width.in);
    const ptrdiff_t tap_bytes = job->in_channels * item_bytes(job);
    const ptrdiff_t begin = MAX(inside.begin * tap_bytes - p->skip, 0);
    const ptrdiff_t end = MIN(inside.end * tap_bytes - p->skip, p->bytes);
    if (begin >= end) return padding;
    memset(spare, job->x_zero_point, p->bytes);
    memcpy(spare + begin, w->x + (offset + begin), end - begin);
    return spare;
}

INLINE void gather_piece(const struct windows *w, const struct piece *p, const uint8_t *padding,
                         uint8_t *to, ptrdiff_t depth, int step, uint8_t flip) {
    uint8_t spare[TILE_ROWS][BLOCK_DEPTH];
    const uintptr_t base = (uintptr_t)w->x + p->offset;
    const ptrdiff_t tiles = ceil_div(w->rows, TILE_ROWS), bytes = p->bytes, offset = p->depth;
    for (ptrdiff_t tile = 0; tile < tiles; tile++, to += TILE_ROWS * depth) {
        const ptrdiff_t row = tile * TILE_ROWS;
        const uint8_t *from[TILE_ROWS];
        if (w->crosses[tile]) {
            UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++)
                from[r] = piece_at_edge(w, row + r, p, padding, spare[r]);
        } else {
            UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++)
                from[r] = (const uint8_t *)(base + w->offsets[row + r]);
        }
        interleave(to, offset, step, from, bytes, flip);
    }
}

void gather_windows(const struct windows *w, ptrdiff_t from, ptrdiff_t depth, uint8_t *a) {
    const struct job *job = w->job;
    const struct segments s = w->segments;
    const int step = step_of(job->arithmetic);
    const bool flips = job->x_element == U8;
    uint8_t padding[BLOCK_DEPTH];
    memset(padding, job->x_zero_point, MIN(s.bytes, BLOCK_DEPTH));

    const ptrdiff_t used = MIN(depth, s.count * s.padded - from);
    for (ptrdiff_t done = 0; done < used;) {
        const ptrdiff_t tap = (from + done) / s.padded * s.taps, line = tap / job->width.kernel;
        struct piece p = {.z = line / job->height.kernel * job->depth.dilation,
                          .y = line % job->height.kernel * job->height.dilation,
                          .x = tap % job->width.kernel * job->width.dilation,
                          .skip = (from + done) % s.padded,
                          .depth = done};
        p.bytes = MIN(s.bytes - p.skip, used - done);
        p.offset = (((size_t)p.z * job->height.in + p.y) * job->width.in + p.x) * pixel_bytes(job) +
                   p.skip;
        if (step == 8 && flips) gather_piece(w, &p, padding, a, depth, 8, 0x80);
        else if (step == 8) gather_piece(w, &p, padding, a, depth, 8, 0);
        else if (flips) gather_piece(w, &p, padding, a, depth, 16, 0x80);
        else gather_piece(w, &p, padding, a, depth, 16, 0);
        done += round_up(p.bytes, 8);
    }
    if (used < depth)  // by half a step of 16
        for (ptrdiff_t row = 0; row < w->rows; row += TILE_ROWS)
            UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++)
                memset(place(a + row * depth, used, 16) + 16 * r, 0, 8);
}
