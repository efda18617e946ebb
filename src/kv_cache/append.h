// What the back ends of append_kv receive. They copy bytes, so no dtype reaches them.
#pragma once

#include <cstdint>

#include "core/fault.h"
#include "core/index_view.h"
#include "core/kv_view.h"
#include "kv_cache/locator.h"

namespace octavo::kv_cache {

struct AppendParams {
  KvPlane new_k;  // One page of `num_tokens`.
  KvPlane new_v;
  KvView cache;
  Locator locator;
  IndexView num_rows;
  int64_t num_tokens = 0;
  int head_bytes = 0;
  FaultSink faults;
};

void append_on_cpu(const AppendParams& params);
void append_on_gpu(const AppendParams& params, Stream stream);

}  // namespace octavo::kv_cache
