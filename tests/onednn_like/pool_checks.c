// Checks of parallel_for, named on the command line. Link with --wrap=pthread_create.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime.h"

enum { MOST_TASKS = 100, MOST_THREADS = 5, CALLERS = 4 };

static enum { USUAL, NEVER_SCHEDULED, REFUSED } new_threads;

static void *never_start(void *unused) {
    for (;;) pause();
}

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*start)(void *), void *argument) {
    if (new_threads == REFUSED) return -1;
    return __real_pthread_create(thread, attributes, new_threads ? never_start : start, argument);
}

struct tally {
    int threads, runs[MOST_TASKS];
    _Atomic int is_busy[MOST_THREADS];
};

static void count_run(const void *context, ptrdiff_t task, int thread) {
    struct tally *tally = (struct tally *)context;
    assert(thread < tally->threads && !atomic_exchange(&tally->is_busy[thread], 1));
    if (task % 16 == 0) usleep(1);  // Other threads get their turn, even on one core.
    tally->runs[task]++;
    tally->is_busy[thread] = 0;
}

static void *each_task_runs_once(void *unused) {
    for (int call = 0; call < 3 * MOST_TASKS; call++) {
        struct tally tally = {.threads = 1 + call % 7 % MOST_THREADS};
        const int tasks = call % MOST_TASKS;
        parallel_for(tally.threads, tasks, count_run, &tally);
        for (int task = 0; task < MOST_TASKS; task++) assert(tally.runs[task] == (task < tasks));
    }
    return NULL;
}

struct meeting {
    _Atomic int arrived, finished;
    pthread_t worker;
};

// The worker is still in its task, and on no core, when the caller has nothing left to do.
static void meet(const void *context, ptrdiff_t task, int thread) {
    struct meeting *meeting = (struct meeting *)context;
    meeting->arrived++;
    while (meeting->arrived < 2) usleep(100);
    if (thread) meeting->worker = pthread_self(), usleep(20000);
    meeting->finished++;
}

static void a_stalled_worker_is_awaited_and_keeps_its_cpus(void) {
    for (int call = 0; call < 3; call++) {
        struct meeting meeting = {0};
        parallel_for(2, 2, meet, &meeting);
        cpu_set_t own, workers;
        sched_getaffinity(0, sizeof own, &own);
        pthread_getaffinity_np(meeting.worker, sizeof workers, &workers);
        assert(meeting.finished == 2 && CPU_EQUAL(&own, &workers));
        usleep(5000);  // It falls asleep, and the next call must wake it.
    }
}

static void a_child_gets_workers_of_its_own(void) {
    const pid_t child = fork();
    if (!child) {
        alarm(30);
        parallel_for(2, 2, meet, &(struct meeting){0});
        _exit(0);
    }
    int status;
    assert(waitpid(child, &status, 0) == child && status == 0);
}

int main(int count, char **arguments) {
    const char *check = arguments[1];
    if (!strcmp(check, "stalled")) {
        a_stalled_worker_is_awaited_and_keeps_its_cpus();
    } else if (!strcmp(check, "never scheduled") || !strcmp(check, "refused")) {
        new_threads = strcmp(check, "refused") ? NEVER_SCHEDULED : REFUSED;
        each_task_runs_once(NULL);
    } else {
        pthread_t callers[CALLERS];
        for (int i = 0; i < CALLERS; i++)
            pthread_create(&callers[i], NULL, each_task_runs_once, NULL);
        for (int i = 0; i < 5 && !strcmp(check, "fork"); i++) a_child_gets_workers_of_its_own();
        for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    }
    return 0;
}
