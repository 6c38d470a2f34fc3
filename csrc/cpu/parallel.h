// Parallel loops on the OpenMP thread pool that torch also uses.
#pragma once

#include "../core/complex.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace promea::cpu {

// One thread or all: libgomp terminates the threads that a smaller team does not use, and torch would restart them.
PROMEA_INLINE int select_thread_count(int thread_count, int64_t element_count) {
    return element_count < 16384 ? 1 : thread_count;
}

template <class Function>
void parallel_region(int thread_count, Function function) {
#ifdef _OPENMP
#pragma omp parallel num_threads(thread_count)
    function(omp_get_thread_num());
#else
    function(0);
#endif
}

// Call inside `parallel_region`; returns when all tasks are complete. The static schedule gives a thread the same index
// range in every loop, which keeps its data in its cache.
template <class Function>
void parallel_for(int64_t task_count, Function function) {
#pragma omp for schedule(static)
    for (int64_t task = 0; task < task_count; ++task) function(task);
}

// Runs tasks inside `parallel_region`: on all threads if `is_parallel`, otherwise on the calling thread.
struct TaskScheduler {
    bool is_parallel;

    template <class Function>
    void run_tasks(int64_t task_count, Function function) const {
        if (is_parallel) return parallel_for(task_count, function);
        for (int64_t task = 0; task < task_count; ++task) function(task);
    }
};

}  // namespace promea::cpu
