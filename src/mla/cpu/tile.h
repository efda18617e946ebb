// The unit of work on the CPU: some query vectors over one segment's keys, in float32 and base 2.
#pragma once

#include "mla/schedule.h"

namespace octavo::mla::cpu {

// With more, a thread's operands would pass 256 KiB of stack.
inline constexpr int kTileRows = 32;

// For each row: the values weighted by 2^(logit - max), and the sum of those weights.
struct Totals {
  alignas(64) float values[kTileRows][kLatent];
  float max[kTileRows];
  float sum[kTileRows];
};

void attend_segment(const RunParams& p, const Segment& segment, Totals& totals);

}  // namespace octavo::mla::cpu
