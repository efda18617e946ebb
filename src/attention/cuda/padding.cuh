// The part of a run that belongs to no request.
#pragma once

#include "attention/run_params.h"

namespace octavo::attention::cuda {

// Gives rows without an owner output 0 and LSE -inf, and checks the plan against the run. Each of
// `num_warps` warps calls it. Elements are 16 bits wide, at any alignment.
__device__ inline void fill_padding(const RunParams& p, const PlanHeader& header, int warp,
                                    int num_warps) {
  const int lane = threadIdx.x % 32;
  if (warp == 0 && lane == 0) p.check_plan(header);
  const int heads = p.geometry.num_qo_heads;
  for (int vector = p.first_unowned_row(header) * heads + warp; vector < p.num_rows * heads;
       vector += num_warps) {
    const int row = vector / heads;
    const int head = vector - row * heads;
    if (!p.is_unowned(header, row)) continue;
    auto* out = reinterpret_cast<uint16_t*>(p.out.at(row, head));
    for (int i = lane; i < p.geometry.head_dim_v; i += 32) out[i] = 0;
    if (lane == 0 && p.lse.data != nullptr) {
      *reinterpret_cast<float*>(p.lse.at(row, head)) = -kInfinity;
    }
  }
}

}  // namespace octavo::attention::cuda
