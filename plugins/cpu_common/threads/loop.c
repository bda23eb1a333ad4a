// parallel_for, and the floating-point mode in which its tasks run.
#define _GNU_SOURCE
#include <stdatomic.h>

#include "threads.h"

// It needs jobs.h first.

// Results are defined for round-to-nearest with subnormals, whatever the caller has switched on.
#if defined(__x86_64__)
#define DEFAULT_MODE 0x1F80
#define STATUS_BITS 0x3F
static uint64_t read_mode(void) { return __builtin_ia32_stmxcsr(); }
static void write_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
#define DEFAULT_MODE 0
#define STATUS_BITS 0
static uint64_t read_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void write_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

static uint64_t enter_default_mode(void) {
    uint64_t mode = read_mode();
    if ((mode & ~STATUS_BITS) != DEFAULT_MODE) write_mode(DEFAULT_MODE);
    return mode;
}

static void restore_mode(uint64_t mode) {
    if (read_mode() != mode) write_mode(mode);
}

void run_job(job_runner runner, const void *job, const uintptr_t *pointers, uintptr_t workspace) {
    uint64_t mode = enter_default_mode();
    runner(job, pointers, (char *)workspace);
    restore_mode(mode);
}

void run_jobs(const struct queued_job *jobs, int count, const uintptr_t *pointers) {
    for (const struct queued_job *each = jobs; each < jobs + count; each++)
        run_job(each->runner, each->job, pointers + each->first_slot, each->workspace);
}

void work_on(struct task_loop *loop, int thread) {
    const uint64_t mode = enter_default_mode();
    const ptrdiff_t chunk = loop->chunk;
    for (int i = 0; i < loop->share_count; i++) {
        const int share = (thread + i) % loop->share_count;
        _Atomic ptrdiff_t *const next = &loop->shares[share].next;
        const ptrdiff_t end = loop->shares[share].end;
        while (atomic_load_explicit(next, memory_order_relaxed) < end) {
            const ptrdiff_t first = atomic_fetch_add_explicit(next, chunk, memory_order_relaxed);
            for (ptrdiff_t task = first; task < MIN(first + chunk, end); task++)
                loop->function(loop->context, task, thread);
        }
    }
    restore_mode(mode);
}

void parallel_for(int threads, ptrdiff_t tasks, task_function function, const void *context) {
    threads = MIN(MIN(threads, MOST_THREADS), tasks);
    if (threads <= 1) {
        for (ptrdiff_t task = 0; task < tasks; task++) function(context, task, 0);
        return;
    }
    struct task_loop loop;  // An initialiser would clear all the unused shares.
    loop.function = function;
    loop.context = context;
    loop.chunk = MAX(1, tasks / (8 * threads));
    loop.threads = threads;
    loop.share_count = MIN(threads, MOST_SHARES);
    for (int i = 0; i < loop.share_count; i++) {
        atomic_init(&loop.shares[i].next, tasks * i / loop.share_count);
        loop.shares[i].end = tasks * (i + 1) / loop.share_count;
    }

    struct worker *workers[threads];
    const int team = spinning_team_size();
    const int count = offer_to_workers(&loop, team, workers);
    if (team > 1) work_with_team(&loop);
    else work_on(&loop, 0);
    release_workers(workers, count);
}
