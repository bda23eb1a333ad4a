// The shared relayout, compiled with NEON's conversions, and a quicker way to transpose bytes.
#include "shared.h"

enum { SIDE = 16, STRIP = 4 * SIDE };

// Matrices of bytes that are contiguous along one loop in x, and along another in out.
struct transposition {
    const struct box *box;
    const struct loop *read, *written;
    const uint8_t *from;
    uint8_t *to;
    ptrdiff_t strips[2];  // along each of the two
};

// A task covers a cache line each way. The last square along a loop overlaps the one before it,
// so the last task takes all that is left, and no two tasks write one byte.
static void transpose_task(const void *context, ptrdiff_t task, int thread) {
    const struct transposition *t = context;
    const struct loop read = *t->read, written = *t->written;
    ptrdiff_t first[2], end[2];
    for (int i = 0; i < 2; task /= t->strips[i++]) {
        const ptrdiff_t strip = task % t->strips[i];
        first[i] = strip * STRIP;
        end[i] = strip + 1 < t->strips[i] ? first[i] + STRIP : i ? read.count : written.count;
    }
    const uint8_t *x = t->from;
    uint8_t *out = t->to;
    for (const struct loop *loop = t->box->loops + t->box->loop_count - 2;
         loop-- != t->box->loops;) {
        x += task % loop->count * loop->from, out += task % loop->count * loop->to;
        task /= loop->count;
    }

    for (ptrdiff_t down = first[1]; down < end[1]; down += SIDE)
        for (ptrdiff_t across = first[0]; across < end[0]; across += SIDE) {
            const ptrdiff_t r = MIN(down, end[1] - SIDE), c = MIN(across, end[0] - SIDE);
            const uint8_t *from = x + r + c * written.from;
            uint8_t *to = out + r * read.to + c;
            int8x16_t v[SIDE];
            UNROLLED_FOR (int i = 0; i < SIDE; i++)
                v[i] = (int8x16_t)take_strided(&from, written.from);
            transpose_bytes(v);
            UNROLLED_FOR (int i = 0; i < SIDE; i++, to += read.to) {
                OPAQUE(to);
                vst1q_s8((int8_t *)to, v[i]);
            }
        }
}

static bool transposed_bytes(const struct relayout_job *job, const struct box *box,
                             const uintptr_t *pointers) {
    const struct loop *inner = box->loops + box->loop_count - 2;
    const struct loop *read = inner + (inner->from != 1), *written = inner + (inner->from == 1);
    if (box->kind != COPY_BITS || (job->to.element != I8 && job->to.element != U8) ||
        read->from != 1 || written->to != 1 || MIN(read->count, written->count) < SIDE)
        return false;
    const struct transposition t = {box,
                                    read,
                                    written,
                                    (const uint8_t *)pointers[0] + box->start.from,
                                    (uint8_t *)pointers[1] + box->start.to,
                                    {MAX(written->count / STRIP, 1), MAX(read->count / STRIP, 1)}};
    ptrdiff_t tasks = t.strips[0] * t.strips[1];
    for (const struct loop *loop = box->loops; loop != inner; loop++) tasks *= loop->count;
    parallel_for(job->threads, tasks, transpose_task, &t);
    return true;
}

static void run_boxes(const void *relayout, const uintptr_t *pointers, char *workspace) {
    struct relayout_job one = *(const struct relayout_job *)relayout;
    const struct box *end = one.boxes + one.box_count;
    for (one.box_count = 1; one.boxes != end; one.boxes++)
        if (!transposed_bytes(&one, one.boxes, pointers)) run_relayout(&one, pointers, workspace);
}

const job_runner RUN_RELAYOUT = run_boxes;
