// What every CPU kernel builds on: the shared jobs, and threads to run them on.
#pragma once

#include <assert.h>
#include <stddef.h>
#include <stdint.h>

#include "jobs.h"
#include "operators/operator_jobs.h"

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline, unused))

// Goes before a loop whose count is a constant, of at most `most`, once its function is inlined.
// Clang acts on a count before it inlines, and then keeps the loop, with its sums in memory.
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"  // A few such loops also serve a variable count.
#define UNROLLED(most) PRAGMA(clang loop unroll(full))
#else
#define UNROLLED(most) PRAGMA(GCC unroll most)
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

INLINE ptrdiff_t ceil_div(ptrdiff_t a, ptrdiff_t b) { return (a + b - 1) / b; }
INLINE ptrdiff_t round_up(ptrdiff_t a, ptrdiff_t b) { return ceil_div(a, b) * b; }

typedef void (*task_function)(const void *context, ptrdiff_t task, int thread);

// Calls `function` once for each task below `tasks`, in any order, with `thread` below `threads`.
// The caller takes part, and does all the tasks if no other thread turns up, so a task must never
// wait for another. Tasks run in the default floating-point mode, and may use 90 KiB of stack.
// It may be called from many threads at once, and after fork.
void parallel_for(int threads, ptrdiff_t tasks, task_function function, const void *context);
