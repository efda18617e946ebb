// A tile's rows, which warps hold as fragments (ptx/fragment.cuh).
#pragma once

#include "attention/run_params.h"
#include "ptx/fragment.cuh"

namespace octavo::attention::cuda {

using ptx::finite_or_zero;
using ptx::half_of;
using ptx::inverse_or_zero;
using ptx::lane_max;
using ptx::narrow;
using ptx::row_max;
using ptx::row_sum;
using ptx::scale_rows;
using ptx::shuffle_pointer;

// The rows of a tile: `tokens` query tokens from row `first_row` of q, each with the heads of a
// pack.
struct TileRows {
  int first_row;
  int tokens;
  Pack pack;

  struct Row {
    int token;  // Within the tile.
    int head;
    bool exists;
  };
  __device__ Row at(const RunParams& p, int row) const {
    const int token = p.by_pack.divide(row);
    const int head = row - token * p.geometry.pack;
    return {token, pack.first_head + head, token < tokens && head < pack.num_heads};
  }

  __device__ char* address(const Rows& tensor, Row row) const {
    return tensor.at(first_row + row.token, row.head);
  }

  __device__ void store_lse(const RunParams& p, Row row, float lse_log2) const {
    if (p.lse.data != nullptr)
      *reinterpret_cast<float*>(address(p.lse, row)) = lse_log2 * p.lse_scale;
  }
};

}  // namespace octavo::attention::cuda
