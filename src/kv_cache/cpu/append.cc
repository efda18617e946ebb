#include "kv_cache/append.h"

#include <algorithm>
#include <cstring>

#include "core/parallel.h"

namespace octavo::kv_cache {

void append_on_cpu(const AppendParams& params) {
  // Enough to outweigh waking a thread.
  constexpr int64_t kBytesPerTask = 1 << 18;
  const KvView& cache = params.cache;
  const int64_t num_tokens = live_rows(params.num_rows, params.num_tokens);
  const int64_t step = ceil_div(kBytesPerTask, 2 * cache.num_heads * params.head_bytes);
  parallel_for(ceil_div(num_tokens, step), [&](int64_t task) {
    const int64_t end = std::min(num_tokens, (task + 1) * step);
    for (int64_t token = task * step; token < end; ++token) {
      const Place place = params.locator.find(token, params.faults);
      if (!place.valid()) continue;
      for (int64_t head = 0; head < cache.num_heads; ++head) {
        std::memmove(cache.k.row(place.page, place.offset, head), params.new_k.row(0, token, head),
                     params.head_bytes);
        std::memmove(cache.v.row(place.page, place.offset, head), params.new_v.row(0, token, head),
                     params.head_bytes);
      }
    }
  });
}

}  // namespace octavo::kv_cache
