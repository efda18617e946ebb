// What the back ends of append_mla receive, and the rule that they share.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/row_view.h"
#include "kv_cache/locator.h"
#include "mla/params.h"

namespace octavo::mla {

struct AppendParams {
  RowView latent;
  RowView rotary;
  Cache cache;
  ScaleView scale;
  kv_cache::Locator locator;
  IndexView num_rows;
  int num_tokens;
  FaultSink faults;
};

// The least power of two that brings `largest` within the FP8 type's range. Dividing by it and
// multiplying again are exact, in bfloat16 too.
OCTAVO_HD float block_scale(float largest, DType dtype) {
  // The largest finite values are 1.75 * 2^8 and 1.75 * 2^15.
  constexpr int kMantissaUpToNextPower = 0x1FFFFF;
  const int top_exponent = dtype == DType::kFloat8E4M3 ? 8 : 15;
  int32_t bits = 0;
  memcpy(&bits, &largest, sizeof(bits));
  bits = max_of(((bits + kMantissaUpToNextPower) >> 23) - top_exponent, 1) << 23;
  float scale = 0;
  memcpy(&scale, &bits, sizeof(scale));
  return scale;
}

void append_on_cpu(const AppendParams& params);
void append_on_gpu(const AppendParams& params, Stream stream);

}  // namespace octavo::mla
