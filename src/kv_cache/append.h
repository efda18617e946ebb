// What the back ends of append_kv receive.
#pragma once

#include <cstdint>

#include "core/fault.h"
#include "core/index_view.h"
#include "core/kv_view.h"
#include "core/row_view.h"
#include "kv_cache/locator.h"

namespace octavo::kv_cache {

// The keys or the values.
struct AppendSide {
  KvPlane tokens;  // One page of `num_tokens`.
  KvPlane cache;
  ScaleView scale;
  int head_dim = 0;
};

struct AppendParams {
  AppendSide k;
  AppendSide v;
  Locator locator;
  IndexView num_rows;
  int64_t num_tokens = 0;
  int num_heads = 0;
  DType token_dtype = DType::kOther;
  DType cache_dtype = DType::kOther;
  bool converts = false;  // If not, bytes are copied.
  FaultSink faults;
};

void append_on_cpu(const AppendParams& params);
void append_on_gpu(const AppendParams& params, Stream stream);

}  // namespace octavo::kv_cache
