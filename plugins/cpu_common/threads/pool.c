// The worker threads. A caller offers them its loop, and never waits for one that has not started.
//
// Offers  Each worker has a mailbox, which one caller owns at a time. So callers need no lock, and
//         many can have workers at once. A caller that finds none idle works alone.
// Idle    A worker spins for a moment, since a network's next layer follows at once. It yields
//         while it does, to any thread that wants its core. Then it sleeps on a futex.
// Stalls  A worker may lose its core in the middle of a task, for milliseconds. The caller, which
//         has nothing left to do, then moves that worker to its own core.
#define _GNU_SOURCE
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "threads.h"

enum { SPIN_TIME = 300 * MICROSECOND, STALL_CHECK_INTERVAL = 15 * MICROSECOND };
enum { STACK_BYTES = 2 << 20 };

enum state {
    IDLE,
    ASLEEP,   // idle, on the futex
    OFFERED,  // The worker moves on to RUNNING, unless the caller goes back to IDLE first.
    RUNNING,
    AWAITED,  // running, with the caller on the futex
};

struct worker {
    _Alignas(128) struct task_loop *_Atomic loop;  // Whoever sets it owns the worker.
    _Atomic uint32_t state;
    int thread;  // its number in the loop
    bool exists;
    pthread_t handle;
    clockid_t cpu_clock;
};

static struct worker pool[MOST_THREADS];
static cpu_set_t usable_cpus;
static _Atomic int usable_cpu_count;

static void sleep_while(struct worker *w, enum state state) {
    while (w->state == state) syscall(SYS_futex, &w->state, FUTEX_WAIT_PRIVATE, state, NULL);
}

static void wake(struct worker *w) { syscall(SYS_futex, &w->state, FUTEX_WAKE_PRIVATE, INT_MAX); }

static bool change_state(struct worker *w, uint32_t from, enum state to) {
    return atomic_compare_exchange_strong(&w->state, &from, to);
}

// Spins for a microsecond or two at most, and returns whether the state is still the same.
static bool spin_while(struct worker *w, enum state state) {
    for (int i = 0; i < 32; i++) {
        if (w->state != state) return false;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#else
        __asm__ volatile("isb");  // YIELD takes no time on most cores.
#endif
    }
    return true;
}

static void wait_for_offer(struct worker *w) {
    const int64_t deadline = now() + SPIN_TIME;
    while (spin_while(w, IDLE)) {
        if (now() < deadline) sched_yield();
        else if (change_state(w, IDLE, ASLEEP)) sleep_while(w, ASLEEP);
    }
}

static void *serve(void *worker) {
    struct worker *w = worker;
    for (;;) {
        wait_for_offer(w);
        if (!change_state(w, OFFERED, RUNNING)) continue;
        work_on(w->loop, w->thread);
        if (atomic_exchange(&w->state, IDLE) == AWAITED) wake(w);
    }
    return NULL;
}

void set_usable_cpus(const int *cpus, int count) {
    cpu_set_t set;
    CPU_ZERO(&set);
    for (int i = 0; i < count; i++) CPU_SET(cpus[i], &set);
    usable_cpus = set;
    usable_cpu_count = count;
}

// A thread inherits its creator's CPUs, and OMP_PROC_BIND may have pinned that to a single one.
static void unpin(const struct worker *w) {
    cpu_set_t inherited;
    if (sched_getaffinity(0, sizeof inherited, &inherited)) return;
    if (CPU_COUNT(&inherited) < w->loop->threads)
        pthread_setaffinity_np(w->handle, sizeof usable_cpus, &usable_cpus);
}

static bool start_worker(struct worker *w) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigset_t all, before;  // A thread inherits its mask, and signals belong to the program's own.
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    w->exists = !pthread_create(&w->handle, &attributes, serve, w);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (!w->exists) return false;

    unpin(w);
    pthread_getcpuclockid(w->handle, &w->cpu_clock);
    pthread_setname_np(w->handle, "plugdnn");
    return true;
}

int offer_to_workers(struct task_loop *loop, int first, struct worker **workers) {
    // However many callers there are, the pool grows only until it can fill the CPUs.
    const int size = MAX(loop->threads, usable_cpu_count) - 1;
    int count = 0;
    for (struct worker *w = pool; w < pool + size && first + count < loop->threads; w++) {
        struct task_loop *none = NULL;
        if (w->loop || !atomic_compare_exchange_strong(&w->loop, &none, loop)) continue;
        if (!w->exists && !start_worker(w)) {
            w->loop = NULL;
            break;
        }
        w->thread = first + count;
        workers[count++] = w;
        if (atomic_exchange(&w->state, OFFERED) == ASLEEP) wake(w);
    }
    return count;
}

// Sleeps until the worker is done, on this core if it can be moved here.
static void lend_core(struct worker *w) {
    cpu_set_t own, here;
    CPU_ZERO(&here);
    CPU_SET(sched_getcpu(), &here);
    const bool moved = !pthread_getaffinity_np(w->handle, sizeof own, &own) &&
                       !pthread_setaffinity_np(w->handle, sizeof here, &here);
    if (change_state(w, RUNNING, AWAITED)) sleep_while(w, AWAITED);
    if (moved) pthread_setaffinity_np(w->handle, sizeof own, &own);
}

// Linux brings a running thread's CPU clock up to date on each read.
static bool is_on_a_core(const struct worker *w) {
    const int64_t before = read_clock(w->cpu_clock);
    return read_clock(w->cpu_clock) > before;
}

static void wait_until_done(struct worker *w) {
    int64_t next_check = now() + STALL_CHECK_INTERVAL;
    while (spin_while(w, RUNNING)) {
        if (now() < next_check) continue;
        if (!is_on_a_core(w)) lend_core(w);
        next_check = now() + STALL_CHECK_INTERVAL;
    }
}

void release_workers(struct worker **workers, int count) {
    for (int i = 0; i < count; i++) change_state(workers[i], OFFERED, IDLE);
    for (int i = 0; i < count; i++) {
        wait_until_done(workers[i]);
        workers[i]->loop = NULL;
    }
}

// Only the thread that forks lives on in the child.
static void forget_workers(void) {
    for (struct worker *w = pool; w < pool + MOST_THREADS; w++)
        if (w->exists || w->loop) memset(w, 0, sizeof *w);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}
