// How a product is cut into tiles, and which kernel multiplies them.
#pragma once

#include "gemm/params.h"

namespace octavo::gemm::sm90 {

// A tile is some rows of one group by two halves, of 64 or 128 rows each, of its weight. In a gated
// product they are the gate and the linear half of the same columns. A step is 128 bytes of k.
inline constexpr int kStepBytes = 128;
inline constexpr int kRowUnit = 16;

enum class Kernel : uint8_t {
  kFewRows,   // Bound by memory.
  kManyRows,  // 16-bit, bound by the tensor cores.
  kManyRowsFp8,
};

inline constexpr int kFewRows = 64;
inline constexpr int kManyRows = 160;
inline constexpr int kManyRowsFp8 = 128;
inline constexpr int kMaxStages = 8;
inline constexpr int kMaxStagesOfManyRows = 6;

struct Plan {
  Kernel kernel = Kernel::kFewRows;
  int tile_rows = 0;  // At most; a multiple of kRowUnit.
  int half_rows = 0;
  // A cluster does one of these, or is a single block.
  int splits = 1;   // Blocks that share the k of one tile. Each cluster then has one tile at most.
  int sharers = 1;  // Blocks, 1 or 2, whose tiles have the same weights and load them together.
  int blocks = 0;
  int stages = 0;  // Fewer if they do not fit.
  // A tile's rows of A are one TMA box; but up to `short_rows` of them come in boxes of `box_rows`.
  int short_rows = 0;
  int box_rows = kRowUnit;
  int prefetch_steps = 0;  // Of weights, brought into L2 while the prior grid ends.
  bool reads_weights_once = false;
  bool leaves_room = false;  // For a block of the next kernel on the same SM.

  OCTAVO_HD int cluster() const { return splits * sharers; }
  OCTAVO_HD int stage_bytes() const { return (2 * half_rows + tile_rows) * kStepBytes; }
};

inline int tile_columns(const Params& p, const Plan& plan) {
  return p.gated() ? plan.half_rows : 2 * plan.half_rows;
}

inline int num_steps(const Params& p) {
  return ceil_div(p.k, kStepBytes / element_bytes(p.a.dtype));
}

void launch_few_rows(const Params& p, const Plan& plan, Stream stream);
void launch_many_rows(const Params& p, const Plan& plan, Stream stream);
void launch_many_rows_fp8(const Params& p, const Plan& plan, Stream stream);

}  // namespace octavo::gemm::sm90
