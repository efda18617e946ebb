// What a warp of a prefill kernel has of its 16 rows at the end of an item, and the merge of
// splits.
#pragma once

#include "attention/cuda/softmax.cuh"
#include "core/weigher.h"
#include "ptx/global.cuh"
#include "ptx/hints.cuh"

namespace octavo::attention::cuda {

// The output of 16 rows. Multiplying by `factors` normalises it.
template <int kDim>
struct RowResults {
  float (&out)[kDim / 2];
  float factors[2];
  float lse[2];

  __device__ __forceinline__ RowResults(float (&sums)[kDim / 2], float4 totals)
      : out(sums), factors{totals.x, totals.y}, lse{totals.z, totals.w} {}

  __device__ __forceinline__ RowResults(float (&sums)[kDim / 2], const Softmax& softmax,
                                        float scale_log2)
      : out(sums) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = row_sum(softmax.sum[half]);
      factors[half] = inverse_or_zero(sum);
      lse[half] = softmax.reference[half] * scale_log2 + __log2f(sum);
    }
  }
};

// Stores a split's result in the order of the registers. The last split to arrive gets the merged
// result and returns true. `item` has the fields of a PrefillItem that concern splits. `unit`
// counts the tile's pieces of 16 rows by kDim channels, and this one's rows start at `first_row`.
//
// Left alone, the slowest block would merge every unit, at the rate at which one SM reads. So a
// warp that is `idle`, because all items have been drawn, waits to be the last for some units.
// The first kAhead loads of each part are in flight together, at four registers each.
template <int kAhead = 0, int kDim, class Item>
__device__ __forceinline__ bool merge_splits(const RunParams& p, const Item& item, int unit,
                                             int first_row, RowResults<kDim>& rows,
                                             bool idle = false) {
  const int lane = ptx::opaque(threadIdx.x % 32);
  const Geometry& g = p.geometry;
  const auto partial = [&](int split) {
    return p.prefill_partials + (item.first_slot + split) * g.partial_floats(g.prefill_rows);
  };
  const auto quads = [&](int split) {
    return reinterpret_cast<float4*>(partial(split) + 16 * kDim * unit) + lane;
  };
  const auto lses = [&](int split) {
    return reinterpret_cast<float2*>(partial(split) + g.prefill_rows * g.tile_dim_v + first_row) +
           lane / 4;
  };
  float(&out)[kDim / 2] = rows.out;
#pragma unroll
  for (int j = 0; j < kDim / 8; ++j) {
    quads(item.split)[32 * j] = {out[4 * j] * rows.factors[0], out[4 * j + 1] * rows.factors[0],
                                 out[4 * j + 2] * rows.factors[1],
                                 out[4 * j + 3] * rows.factors[1]};
  }
  if (lane % 4 == 0) *lses(item.split) = {rows.lse[0], rows.lse[1]};
  __syncwarp();
  uint32_t* counter = p.plan.prefill_counters + item.first_slot * kCountersPerItem + unit;
  if (idle && unit % item.splits == item.split) {
    constexpr int kMostPolls = 1000;
    const volatile uint32_t* arrived = counter;
#pragma unroll 1
    for (int i = 0; i < kMostPolls && __any_sync(~0U, *arrived + 1 != item.splits);) ++i;
  }
  const bool last = lane == 0 && ptx::arrive_last(counter, item.splits);
  if (!__any_sync(~0U, last)) return false;
  __syncwarp();

  Weigher weighers[2] = {Weigher(1), Weigher(1)};
  const auto weigh = [&](int half, float lse) {
    return Weigher::is_empty(lse) ? Weigher::Weights{1, 0} : weighers[half].add(lse);
  };
#pragma unroll
  for (float& value : out) value = 0;
#pragma unroll 1
  for (int split = 0; split < item.splits; ++split) {
    const float2 lse = __ldcg(lses(split));
    float4 ahead[kAhead + 1];
#pragma unroll
    for (int j = 0; j < kAhead; ++j) ahead[j] = __ldcg(quads(split) + 32 * j);
    const Weigher::Weights weights[2] = {weigh(0, lse.x), weigh(1, lse.y)};
#pragma unroll
    for (int j = 0; j < kDim / 8; ++j) {
      const float4 quad = j < kAhead ? ahead[j] : __ldcg(quads(split) + 32 * j);
      const float values[4] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        out[4 * j + i] =
            out[4 * j + i] * weights[i / 2].of_total + values[i] * weights[i / 2].of_state;
      }
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    rows.factors[half] = weighers[half].normalizer();
    rows.lse[half] = weighers[half].lse();
  }
  return true;
}

}  // namespace octavo::attention::cuda
