// One vector of copy_indices, after its checks.
#pragma once

#include <cstdint>
#include <span>

#include "kv_cache/indexing.h"

namespace octavo::kv_cache {

struct VectorCopy {
  IndexView from;
  IndexOutput to;
  bool from_host = false;

  // Wrapping around could turn a bad index into a good one.
  OCTAVO_HD void put(int64_t i, int64_t value) const {
    to.set(i, to.wide ? value : clamp_to<int64_t>(value, INT32_MIN, INT32_MAX));
  }
};

// None is empty. Call inside a gpu::Scope.
void copy_on_gpu(std::span<const VectorCopy> copies, Stream stream);

}  // namespace octavo::kv_cache
