// The floating-point mode, and an OpenMP loop that survives fork.
#define _GNU_SOURCE
#include "runtime.h"

#include <omp.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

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

struct team_work {
    int threads;
    ptrdiff_t tasks;
    task_function function;
    const void *context;
};

// A kernel takes up to 90 KiB of stack. OMP_STACKSIZE may leave OpenMP's workers less.
static int has_stack_room(void) {
    enum { NEEDED = 112 << 10 };
    static __thread uintptr_t lowest;
    pthread_attr_t attributes;
    if (!lowest && !pthread_getattr_np(pthread_self(), &attributes)) {
        void *start;
        size_t size;
        if (!pthread_attr_getstack(&attributes, &start, &size)) lowest = (uintptr_t)start;
        pthread_attr_destroy(&attributes);
    }
    return (uintptr_t)__builtin_frame_address(0) - lowest >= NEEDED;
}

// Each thread starts on a share of its own, whose data its cache may still hold from the last call.
// Then it helps with the others', so that one on a slow or shared core holds up no other. This is
// in place of `omp for`, which no member of a team may skip.
static void run_team(struct team_work work) {
    enum { MOST_SHARES = 64 };
    const int count = MIN(MIN(work.threads, MOST_SHARES), work.tasks);
    const ptrdiff_t chunk = MAX(1, work.tasks / (8 * work.threads));
    struct { _Alignas(64) ptrdiff_t next; ptrdiff_t end; } shares[MOST_SHARES];
    for (int i = 0; i < count; i++)
        shares[i].next = work.tasks * i / count, shares[i].end = work.tasks * (i + 1) / count;
#pragma omp parallel num_threads(work.threads) firstprivate(work, count, chunk)
    if (omp_get_thread_num() == 0 || has_stack_room()) {
        const uint64_t mode = enter_default_mode();
        const int thread = omp_get_thread_num();
        for (int i = 0; i < count; i++) {
            ptrdiff_t *const next = &shares[(thread + i) % count].next, first;
            const ptrdiff_t end = shares[(thread + i) % count].end;
            while (__atomic_load_n(next, __ATOMIC_RELAXED) < end &&
                   (first = __atomic_fetch_add(next, chunk, __ATOMIC_RELAXED)) < end)
                for (ptrdiff_t task = first; task < MIN(first + chunk, end); task++)
                    work.function(work.context, task, thread);
        }
        restore_mode(mode);
    }
}

// libgomp keeps a pool for each thread that starts a team, and we share libgomp with PyTorch. After
// fork, the surviving thread's pool names workers that no longer exist, and a team would wait for
// them forever. So that thread hands its loops to a deputy, which gets a pool of its own.
static int forked;
static struct {
    int running;
    sem_t start, done;
    struct team_work work;
} deputy;

static void wait_for(sem_t *semaphore) {
    while (sem_wait(semaphore)) continue;  // A signal interrupted it.
}

static void *serve(void *unused) {
    for (;;) {
        wait_for(&deputy.start);
        run_team(deputy.work);
        sem_post(&deputy.done);
    }
    return unused;
}

static int delegate(struct team_work work) {
    if (!deputy.running) {
        pthread_t thread;
        sem_init(&deputy.start, 0, 0);
        sem_init(&deputy.done, 0, 0);
        if (pthread_create(&thread, NULL, serve, NULL)) return 0;
        pthread_detach(thread);
        deputy.running = 1;
    }
    deputy.work = work;
    sem_post(&deputy.start);
    wait_for(&deputy.done);
    return 1;
}

static void note_fork(void) {
    forked = 1;
    deputy.running = 0;
}

// The fork may have come before this library was loaded. Linux keeps a flag for that.
__attribute__((constructor)) static void watch_forks(void) {
    enum { FORKED_WITHOUT_EXEC = 0x40 };
    pthread_atfork(NULL, NULL, note_fork);
    FILE *status = fopen("/proc/self/stat", "re");
    if (!status) return;
    char line[512];
    unsigned flags;
    const char *after_name = fgets(line, sizeof line, status) ? strrchr(line, ')') : NULL;
    if (after_name && sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1)
        forked = flags & FORKED_WITHOUT_EXEC;
    fclose(status);
}

void parallel_for(int threads, ptrdiff_t tasks, task_function function, const void *context) {
    // A team keeps its size even for few tasks: libgomp ends the workers that a team leaves out.
    struct team_work work = {threads, tasks, function, context};
    if (threads > 1 && tasks > 1) {
        if (!forked || gettid() != getpid()) return run_team(work);
        if (delegate(work)) return;
    }
    for (ptrdiff_t task = 0; task < tasks; task++) function(context, task, 0);
}
