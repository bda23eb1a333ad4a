// Sharing the cores with another library's OpenMP threads, such as PyTorch's. We link no OpenMP.
//
// After each parallel region, those threads spin for milliseconds and never yield, so our workers
// would get half a core each at best. While they spin, they take our tasks instead.
//
// A region ends in a barrier for the whole team. So the team is used only if a member is seen on a
// core just before. Once it loses time to other programs, it is left alone for much longer.
//
// Only the main thread does this. Each other thread would get a team of its own, and OpenMP stops
// spinning once it has more threads than cores.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "threads.h"

enum { SEARCH_INTERVAL = 100 * MILLISECOND, MOST_LOST_TIME = 4 * MILLISECOND };
enum { PAUSE_FOR_LOST_TIME = 25 };

// Only the main thread touches this.
static struct {
    void (*parallel)(void (*member)(void *), void *argument, unsigned threads, unsigned flags);
    int (*max_threads)(void), (*in_parallel)(void), (*thread_number)(void);
    int known_size;     // of the team when we last met it
    clockid_t witness;  // the CPU clock of its second member
    int64_t witness_time, lost_time, paused_until, next_search;
} openmp;

// After fork, OpenMP still counts on threads that no longer exist, and a region would never end.
static bool forked;

// PyTorch makes its runtime's names global.
static void *find(const char *name) { return dlsym(RTLD_DEFAULT, name); }

static bool find_runtime(void) {
    return (openmp.max_threads = find("omp_get_max_threads")) &&
           (openmp.in_parallel = find("omp_in_parallel")) &&
           (openmp.thread_number = find("omp_get_thread_num")) &&
           (openmp.parallel = find("GOMP_parallel"));
}

static bool is_main_thread(void) {
    static _Thread_local pid_t own, process;
    if (!own) own = gettid(), process = getpid();
    return own == process;
}

static bool has_runtime(void) {
    if (openmp.parallel || now() < openmp.next_search) return openmp.parallel;
    openmp.next_search = now() + SEARCH_INTERVAL;
    return find_runtime();
}

static bool witness_has_run(void) {
    const int64_t before = openmp.witness_time;
    openmp.witness_time = read_clock(openmp.witness);
    return openmp.witness_time > before;
}

int spinning_team_size(void) {
    if (forked || !is_main_thread() || !has_runtime()) return 1;
    const int size = openmp.max_threads();
    if (size == 1 || openmp.in_parallel()) return 1;
    // The only way to learn who is in a team is to run it once.
    if (size != openmp.known_size) return size;
    if (now() < openmp.paused_until) return witness_has_run() ? size : 1;
    witness_has_run();
    return witness_has_run() ? size : 1;  // between two reads: it is on a core now
}

// OMP_STACKSIZE may leave a member less stack than a task takes.
static bool has_stack_room(void) {
    enum { NEEDED = 112 << 10 };
    static _Thread_local uintptr_t lowest;
    pthread_attr_t attributes;
    if (!lowest && !pthread_getattr_np(pthread_self(), &attributes)) {
        void *start;
        size_t size;
        if (!pthread_attr_getstack(&attributes, &start, &size)) lowest = (uintptr_t)start;
        pthread_attr_destroy(&attributes);
    }
    return (uintptr_t)__builtin_frame_address(0) - lowest >= NEEDED;
}

struct region {
    struct task_loop *loop;
    int64_t caller_done;
};

static void take_part(void *argument) {
    struct region *region = argument;
    const int thread = openmp.thread_number();
    if (thread == 1) pthread_getcpuclockid(pthread_self(), &openmp.witness);
    if (thread == 0 || (thread < region->loop->threads && has_stack_room()))
        work_on(region->loop, thread);
    if (thread == 0) region->caller_done = now();
}

// Occasional interruptions are forgiven, at an eighth of the time that the team works.
static void count_lost_time(int64_t lost, int64_t elapsed) {
    openmp.lost_time = MAX(0, openmp.lost_time + lost - elapsed / 8);
    if (openmp.lost_time < MOST_LOST_TIME) return;
    openmp.paused_until = now() + PAUSE_FOR_LOST_TIME * MIN(openmp.lost_time, 25 * MILLISECOND);
    openmp.lost_time = 0;
}

void work_with_team(struct task_loop *loop) {
    struct region region = {loop};
    const int64_t start = now();
    // Our workers do not stand in. They would push members onto this core, to PyTorch's cost.
    if (start < openmp.paused_until) return work_on(loop, 0);
    // The team keeps its size even for few tasks: libgomp ends threads that a region leaves out.
    openmp.known_size = openmp.max_threads();
    openmp.parallel(take_part, &region, 0, 0);

    const int64_t elapsed = now() - start, own_work = region.caller_done - start;
    // Uneven tasks explain a wait at the barrier of up to the caller's own share of the work.
    int64_t lost = elapsed - 2 * own_work;
    if (elapsed > MILLISECOND) {
        const int64_t witness_ran = read_clock(openmp.witness) - openmp.witness_time;
        lost = MAX(lost, elapsed - MAX(witness_ran, 0));
    }
    count_lost_time(MAX(lost, 0), elapsed);
}

static void note_fork(void) { forked = true; }

// The fork may have come before this library was loaded. Linux keeps a flag for that.
__attribute__((constructor)) static void watch_forks(void) {
    enum { FORKED_WITHOUT_EXEC = 0x40 };
    pthread_atfork(NULL, NULL, note_fork);
    FILE *status = fopen("/proc/self/stat", "re");
    char line[512];
    unsigned flags = FORKED_WITHOUT_EXEC;
    const char *after_name = status && fgets(line, sizeof line, status) ? strrchr(line, ')') : NULL;
    if (after_name) sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags);
    if (status) fclose(status);
    forked = flags & FORKED_WITHOUT_EXEC;
}
