// Embeddings. Every index is checked before the first row is written.
#pragma once

#include "tiles.h"

enum { GATHER_RUN = 2048 };

INLINE int64_t index_at(const struct gather_job *job, const uintptr_t *pointers,
                        const position at) {
    return load_integer(address_at(&job->indices, pointers, at, job->walk.rank - 1),
                        job->indices.element);
}

INLINE void gather_row(const struct gather_job *job, int64_t index, char *to, char *from) {
    const int last = job->walk.rank - 1, bytes = bytes_of(job->table.element);
    const ptrdiff_t columns = job->walk.sizes[last];
    const ptrdiff_t step = job->table.strides[last], out_step = job->out.strides[last];
    if (job->keeps_bits) {
        if (step == bytes && out_step == bytes) memcpy(to, from, columns * bytes);
        else
            for (ptrdiff_t c = 0; c < columns; c++)
                move_element(to + c * out_step, from + c * step, bytes);
        return;
    }
    const float scale = job->scales ? job->scales[index] : job->table.scale;
    const int zero_point = job->scales ? job->zero_points[index] : job->table.zero_point;
    float tile[GATHER_RUN] ALIGNED;
    for (ptrdiff_t c = 0; c < columns; c += GATHER_RUN) {
        const ptrdiff_t count = MIN(GATHER_RUN, columns - c);
        load_reals(tile, count,
                   (struct block){from + c * step, job->table.element, 1, count, 0, step}, scale,
                   zero_point);
        store_reals((struct block){to + c * out_step, job->out.element, 1, count, 0, out_step},
                    tile, count, &job->out, EXACTLY);
    }
}

static void gather_task(const void *context, ptrdiff_t task, int thread) {
    const struct launch *launch = context;
    const struct gather_job *job = launch->job;
    const int last = job->walk.rank - 1;
    ptrdiff_t rows = job->walk.tile_rows;
    position at;
    unravel(at, &job->walk, 0, last, task * rows);
    do {
        int64_t index = index_at(job, launch->pointers, at);
        if (index < 0) index += job->entries;
        // Another thread of the caller's may have changed it since the check.
        if (index >= 0 && index < job->entries)
            gather_row(
                job, index, address_at(&job->out, launch->pointers, at, last),
                address_at(&job->table, launch->pointers, at, last) + index * job->entry_stride);
    } while (--rows && next_position(at, &job->walk, 0, last));
}

static void run_gather(const void *gather, const uintptr_t *pointers, char *workspace) {
    const struct gather_job *job = gather;
    const int last = job->walk.rank - 1;
    position at = {0};
    do {
        const int64_t index = index_at(job, pointers, at);
        if (index < -job->entries || index >= job->entries)
            return (void)memcpy(workspace, &index, sizeof index);
    } while (next_position(at, &job->walk, 0, last));
    const ptrdiff_t tasks = ceil_div(positions_in(&job->walk, 0, last), job->walk.tile_rows);
    parallel_for(job->threads, tasks, gather_task, &(struct launch){job, pointers});
}
