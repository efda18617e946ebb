// Spreads the rows of a per-layer op over the CPU's threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/parallel.h"
#include "core/portable.h"

namespace octavo {

// Calls body(begin, end) for runs of rows that are each long enough to be worth waking a thread.
template <class Body>
void parallel_rows(int64_t rows, int64_t elements_per_row, const Body& body) {
  constexpr int64_t kElementsPerTask = 1 << 15;
  const int64_t run = ceil_div(kElementsPerTask, elements_per_row);
  parallel_for(ceil_div(rows, run), [&](int64_t task) {
    body(static_cast<int>(task * run), static_cast<int>(std::min((task + 1) * run, rows)));
  });
}

}  // namespace octavo
