// The one way that CPU kernels use threads.
#pragma once

#include <cstdint>

namespace octavo {

// Threads that parallel_for would use now: OpenMP's setting, or 1 in a forked child.
int num_threads();

// OpenMP's threads do not survive a fork, and a parallel region in the child would wait for them.
// This keeps CPU kernels on the calling thread from now on. The library notices a fork by itself,
// unless it is loaded only afterwards.
void note_fork();

namespace detail {
void parallel_for(int64_t count, void (*task)(const void*, int64_t), const void* context);
}

// Calls body(i) for each i in [0, count), in rising order, on whichever thread is free. A count of
// 1 runs on the caller. `body` must not throw.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
  detail::parallel_for(
      count, [](const void* context, int64_t i) { (*static_cast<const Body*>(context))(i); },
      &body);
}

}  // namespace octavo
