// What the parts of parallel_for share: a loop of tasks, and the two kinds of thread that help.
#pragma once

#include <stdbool.h>
#include <time.h>

#include "../runtime.h"

enum { MOST_THREADS = 1024, MOST_SHARES = 64 };
enum { MICROSECOND = 1000, MILLISECOND = 1000 * MICROSECOND };

// Each thread starts on a share of its own, whose data its cache may still hold from the last call.
// Then it helps with the others', so that one that is slow or absent holds up no other.
struct task_loop {
    task_function function;
    const void *context;
    ptrdiff_t chunk;  // tasks that are claimed at once
    int threads, share_count;
    struct {
        _Alignas(64) _Atomic ptrdiff_t next;
        ptrdiff_t end;
    } shares[MOST_SHARES];
};

// Claims and runs tasks until none is left. No two threads may pass the same `thread`.
void work_on(struct task_loop *loop, int thread);

// pool.c. Offers the loop to idle workers, as threads `first` and up, and returns their number.
struct worker;
int offer_to_workers(struct task_loop *loop, int first, struct worker **workers);
// Withdraws the offers that were not taken up, and waits for the workers that did start.
void release_workers(struct worker **workers, int count);

// openmp.c. The size of the caller's OpenMP team if that is spinning, or else 1.
int spinning_team_size(void);
// Runs the loop on that team, as threads 0 and up, or alone if the cores are contended.
void work_with_team(struct task_loop *loop);

// In nanoseconds, or -1 for the clock of a thread that has ended.
INLINE int64_t read_clock(clockid_t clock) {
    struct timespec time;
    return clock_gettime(clock, &time) ? -1 : time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

INLINE int64_t now(void) { return read_clock(CLOCK_MONOTONIC); }
