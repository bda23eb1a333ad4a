// Many jobs in one call. It follows jobs.h, and cffi reads it too.

// A job with its workspace. Its slots start at `first_slot` of the queue's pointers.
struct queued_job {
    job_runner runner;
    const void *job;
    ptrdiff_t first_slot;
    uintptr_t workspace;
};

// Runs the jobs in turn, as `run_job` does.
void run_jobs(const struct queued_job *jobs, int count, const uintptr_t *pointers);
