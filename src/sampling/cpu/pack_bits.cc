#include <algorithm>

#include "core/parallel.h"
#include "sampling/pack_bits_params.h"

namespace octavo::sampling::cpu {

void pack_bits(const PackBitsParams& params) {
  constexpr int64_t kTaskBytes = 1 << 14;
  for (int64_t i = 0; i < params.num_segments(); ++i) params.check_segment(i, {params.faults});
  const int64_t tasks_per_row = ceil_div(params.row_bytes, kTaskBytes);
  parallel_for(params.num_rows * tasks_per_row, [&](int64_t task) {
    const int64_t first = task % tasks_per_row * kTaskBytes;
    const int64_t end = std::min(first + kTaskBytes, params.row_bytes);
    for (int64_t byte = first; byte < end; ++byte) params.pack(task / tasks_per_row, byte);
  });
}

}  // namespace octavo::sampling::cpu
