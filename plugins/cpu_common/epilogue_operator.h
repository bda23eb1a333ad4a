// The epilogue by itself, on sums that are an operand.
#pragma once

#include "epilogue.h"

enum { EPILOGUE_ROWS = 32, EPILOGUE_CHANNELS = 1024 };

struct epilogue_run {
    const struct epilogue_job *job;
    const uintptr_t *pointers;
};

OUTLINE void epilogue_task(const void *context, ptrdiff_t task, int thread) {
    const struct epilogue_run *run = context;
    const struct epilogue_job *job = run->job;
    const ptrdiff_t across = ceil_div(job->channels, EPILOGUE_CHANNELS);
    const ptrdiff_t row = task / across * EPILOGUE_ROWS,
                    channel = task % across * EPILOGUE_CHANNELS;
    struct patch p = {row, 1, MIN(EPILOGUE_ROWS, job->positions - row), channel,
                      MIN(EPILOGUE_CHANNELS, job->channels - channel)};
    if (job->epilogue.simple && job->sums.channel_stride == 4)
        apply_epilogue(&job->epilogue, run->pointers,
                       simple_address(&job->sums, run->pointers, row, channel),
                       job->sums.strides[0] / 4, p);
    else general_epilogue(&job->epilogue, run->pointers, &job->sums, NULL, 0, p);
}

// The job_runner of an epilogue_job.
OUTLINE void run_epilogue(const void *epilogue, const uintptr_t *pointers, char *workspace) {
    const struct epilogue_job *job = epilogue;
    const ptrdiff_t tasks =
        ceil_div(job->positions, EPILOGUE_ROWS) * ceil_div(job->channels, EPILOGUE_CHANNELS);
    parallel_for(job->threads, tasks, epilogue_task, &(struct epilogue_run){job, pointers});
}
