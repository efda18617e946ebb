#include "core/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <atomic>

namespace octavo {
namespace {

std::atomic<bool> forked{false};
[[maybe_unused]] const int kForkHook = pthread_atfork(nullptr, nullptr, note_fork);

}  // namespace

void note_fork() { forked = true; }

int num_threads() { return forked ? 1 : omp_get_max_threads(); }

void detail::parallel_for(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  if (count <= 1 || num_threads() == 1) {
    for (int64_t i = 0; i < count; ++i) task(context, i);
    return;
  }
#pragma omp parallel for schedule(dynamic)
  for (int64_t i = 0; i < count; ++i) task(context, i);
}

}  // namespace octavo
