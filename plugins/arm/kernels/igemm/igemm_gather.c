// Gathering windows of a channels-last x straight into tiles of A. No byte outside x is read.
#include "igemm/igemm.h"

INLINE bool is_padded(const struct axis *axis) {
    return axis->before > 0 || reach(axis, axis->out) - axis->before > axis->in;
}

INLINE bool fits(const struct axis *axis, ptrdiff_t corner) {
    return corner >= 0 && corner + reach(axis, 1) <= axis->in;
}

// Whether each segment must be put together from its taps.
INLINE bool has_gaps(const struct windows *w) {
    return w->segments.taps > 1 && !has_dense_pixels(w->job);
}

void locate_windows(struct windows *w, ptrdiff_t first) {
    const struct job *job = w->job;
    const struct axis depth = job->depth, height = job->height, width = job->width;
    const bool padded = is_padded(&depth) || is_padded(&height) || is_padded(&width) || has_gaps(w);
    const size_t pixel = job->x_pitch;
    const ptrdiff_t rows = w->rows, bytes = w->segments.bytes;
    w->is_matrix = !padded && taps_of(job) == 1 && width.stride == 1 && first + rows <= width.out &&
                   rows % TILE_ROWS == 0 && bytes % STEP == 0 && bytes % w->depth != STEP &&
                   bytes > STEP;
    memset(w->crosses, has_gaps(w), sizeof w->crosses);

    ptrdiff_t line = first / width.out, column = first % width.out;
    for (ptrdiff_t r = 0; r < rows; line++, column = 0) {
        const ptrdiff_t plane = line / height.out, image = plane / depth.out;
        const ptrdiff_t z = plane % depth.out * depth.stride - depth.before;
        const ptrdiff_t y = line % height.out * height.stride - height.before;
        ptrdiff_t x = column * width.stride - width.before;
        // Unsigned, since the offset of a window far out in the padding may wrap.
        size_t offset = ((((size_t)image * depth.in + z) * height.in + y) * width.in + x) * pixel;
        const ptrdiff_t end = MIN(rows, r + width.out - column);
        if (w->is_matrix) {
            w->offsets[0] = offset;
            return;
        }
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

// Up to 8 of the `bytes` of each row, from `k` on, filled up with zeros.
INLINE void put_words(uint8_t *to, const uint8_t *const from[TILE_ROWS], ptrdiff_t k,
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
    UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++) memcpy(to + STEP * r, words + r, 8);
}

// Two steps of a tile, from 16 bytes of each row.
INLINE void put_vectors(uint8_t *to, const uint8x16_t rows[TILE_ROWS], uint8_t flip) {
    uint8x16_t pairs[TILE_ROWS];
    UNROLLED_FOR (int i = 0; i < TILE_ROWS / 2; i++) {
        const int32x4_t upper = (int32x4_t)(rows[2 * i] ^ flip);
        const int32x4_t lower = (int32x4_t)(rows[2 * i + 1] ^ flip);
        pairs[i] = (uint8x16_t)low_halves(upper, lower);
        pairs[TILE_ROWS / 2 + i] = (uint8x16_t)high_halves(upper, lower);
    }
    UNROLLED_FOR (int i = 0; i < TILE_ROWS; i += 2) {
        TOGETHER(pairs[i], pairs[i + 1]);
        vst1q_u8(to + 16 * i, pairs[i]), vst1q_u8(to + 16 * i + 16, pairs[i + 1]);
    }
}

// Writes `bytes` of each of 6 rows into a tile.
INLINE void interleave(uint8_t *to, const uint8_t *const from[TILE_ROWS], ptrdiff_t bytes,
                       uint8_t flip) {
    ptrdiff_t k = 0;
    for (; k <= bytes - 16; k += 16, to += 16 * TILE_ROWS) {
        OPAQUE(to);
        uint8x16_t rows[TILE_ROWS];
        UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++) rows[r] = vld1q_u8(from[r] + k);
        put_vectors(to, rows, flip);
    }
    for (; k < bytes; k += STEP, to += STEP * TILE_ROWS) put_words(to, from, k, bytes, flip);
}

INLINE void put_strided_vectors(uint8_t *to, const uint8_t *from, ptrdiff_t pitch, uint8_t flip) {
    uint8x16_t rows[TILE_ROWS];
    UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++) rows[r] = take_strided(&from, pitch);
    put_vectors(to, rows, flip);
}

// Whole tiles of rows of at least 16 bytes. An odd last step goes with the one before it again.
INLINE void gather_matrix(uint8_t *to, const uint8_t *x, ptrdiff_t pitch, ptrdiff_t rows,
                          ptrdiff_t depth, uint8_t flip) {
    for (const uint8_t *end = to + rows * depth; to != end; x += TILE_ROWS * pitch) {
        const uint8_t *from = x, *last = x + depth - 16;
        uint8_t *step = to;
        for (; from < last; from += 16, step += 16 * TILE_ROWS) {
            OPAQUE(step);
            put_strided_vectors(step, from, pitch, flip);
        }
        to += TILE_ROWS * depth;
        OPAQUE(to);
        put_strided_vectors(to - 16 * TILE_ROWS, last, pitch, flip);
    }
}

// Part of a segment, the same for every window.
struct piece {
    ptrdiff_t z, y, x;  // the segment's first tap, from the corner
    ptrdiff_t skip, bytes;
    ptrdiff_t offset;  // of the segment, from the corner
    ptrdiff_t depth;   // at which it lies in A
};

// Copies the part of a piece that these taps cover, where they do not adjoin in x.
OUTLINE void copy_taps(const struct windows *w, const struct piece *p, ptrdiff_t offset,
                       struct span taps, uint8_t *to) {
    const ptrdiff_t tap_bytes = w->job->in_channels * item_bytes(w->job);
    for (ptrdiff_t tap = taps.begin; tap < taps.end; tap++) {
        const ptrdiff_t first = tap * tap_bytes - p->skip;
        const struct span part = span_within(first, tap_bytes, p->bytes);
        if (part.begin < part.end)
            memcpy(to + first + part.begin, w->x + (offset + tap * w->job->x_pitch + part.begin),
                   part.end - part.begin);
    }
}

// The piece of a window that may cross the edge: in x, all `padding`, or put together in `spare`.
INLINE const uint8_t *piece_at_edge(const struct windows *w, ptrdiff_t row, const struct piece *p,
                                    const uint8_t *padding, uint8_t *spare) {
    const struct job *job = w->job;
    const ptrdiff_t x = w->corners[row].x + p->x, taps = w->segments.taps;
    if (!is_within(w->corners[row].z + p->z, job->depth.in) ||
        !is_within(w->corners[row].y + p->y, job->height.in))
        return padding;
    const ptrdiff_t offset = w->offsets[row] + p->offset;
    if (x >= 0 && x + taps <= job->width.in && !has_gaps(w)) return w->x + (offset + p->skip);

    const struct span inside = span_within(x, taps, job->width.in);
    const ptrdiff_t tap_bytes = job->in_channels * item_bytes(job);
    const ptrdiff_t begin = MAX(inside.begin * tap_bytes - p->skip, 0);
    const ptrdiff_t end = MIN(inside.end * tap_bytes - p->skip, p->bytes);
    if (begin >= end) return padding;
    memset(spare, job->x_zero_point, p->bytes);
    if (has_gaps(w)) copy_taps(w, p, offset, inside, spare);
    else memcpy(spare + begin, w->x + (offset + p->skip + begin), end - begin);
    return spare;
}

INLINE void gather_piece(const struct windows *w, const struct piece *p, const uint8_t *padding,
                         uint8_t *to, ptrdiff_t depth, uint8_t flip) {
    uint8_t spare[TILE_ROWS][BLOCK_DEPTH];
    const uintptr_t base = (uintptr_t)w->x + p->offset + p->skip;
    const ptrdiff_t tiles = ceil_div(w->rows, TILE_ROWS), bytes = p->bytes;
    const ptrdiff_t padded = round_up(bytes, STEP),
                    last = w->readable - (p->offset + p->skip + padded);
    to += TILE_ROWS * p->depth;
    for (ptrdiff_t tile = 0; tile < tiles; tile++, to += TILE_ROWS * depth) {
        const ptrdiff_t row = tile * TILE_ROWS;
        const uint8_t *from[TILE_ROWS];
        ptrdiff_t taken = bytes;
        if (w->crosses[tile]) {
            UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++)
                from[r] = piece_at_edge(w, row + r, p, padding, spare[r]);
        } else {
            UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++)
                from[r] = (const uint8_t *)(base + w->offsets[row + r]);
            if (w->offsets[row + TILE_ROWS - 1] <= last) taken = padded;
        }
        interleave(to, from, taken, flip);
    }
}

void gather_windows(const struct windows *w, ptrdiff_t from, ptrdiff_t depth, uint8_t *a) {
    const struct job *job = w->job;
    const bool flips = job->x_element == U8;
    if (w->is_matrix) {
        const uint8_t *x = w->x + w->offsets[0] + from;
        if (flips) gather_matrix(a, x, job->x_pitch, w->rows, depth, 0x80);
        else gather_matrix(a, x, job->x_pitch, w->rows, depth, 0);
        return;
    }
    const struct segments s = w->segments;
    uint8_t padding[BLOCK_DEPTH];
    memset(padding, job->x_zero_point, MIN(s.bytes, BLOCK_DEPTH));

    for (ptrdiff_t done = 0; done < depth;) {
        const ptrdiff_t tap = (from + done) / s.padded * s.taps, line = tap / job->width.kernel;
        struct piece p = {.z = line / job->height.kernel * job->depth.dilation,
                          .y = line % job->height.kernel * job->height.dilation,
                          .x = tap % job->width.kernel * job->width.dilation,
                          .skip = (from + done) % s.padded,
                          .depth = done};
        p.bytes = MIN(s.bytes - p.skip, depth - done);
        p.offset = (((size_t)p.z * job->height.in + p.y) * job->width.in + p.x) * job->x_pitch;
        if (flips) gather_piece(w, &p, padding, a, depth, 0x80);
        else gather_piece(w, &p, padding, a, depth, 0);
        done += round_up(p.bytes, STEP);
    }
}
