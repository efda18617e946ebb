// The end of an item in the Hopper prefill kernel. Each math warp finishes its own 16 rows, so
// nothing here waits for another warp.
#pragma once

#include "attention/sm90/prefill_shared.cuh"
#include "ptx/global.cuh"

namespace octavo::attention::sm90 {

// The output of 16 rows. Multiplying by `factors` normalises it.
template <int kDim>
struct RowResults {
  float (&out)[kDim / 2];
  float factors[2];
  float lse[2];
};

// Stores this split's result in the order of the registers. The last split to arrive gets the
// merged result and returns true.
template <int kDim>
__device__ __forceinline__ bool merge_splits(const RunParams& p, const Work& work, int warp,
                                             RowResults<kDim>& rows) {
  const int lane = threadIdx.x % 32;
  const auto partial = [&](int split) {
    return p.prefill_partials + (work.first_slot + split) * p.geometry.partial_floats(kPrefillRows);
  };
  const auto quads = [&](int split) {
    return reinterpret_cast<float4*>(partial(split) + 16 * kDim * warp) + lane;
  };
  const auto lses = [&](int split) {
    return reinterpret_cast<float2*>(partial(split) + kPrefillRows * kDim + 16 * warp) + lane / 4;
  };
  float(&out)[kDim / 2] = rows.out;
#pragma unroll
  for (int j = 0; j < kDim / 8; ++j) {
    quads(work.split)[32 * j] = {out[4 * j] * rows.factors[0], out[4 * j + 1] * rows.factors[0],
                                 out[4 * j + 2] * rows.factors[1],
                                 out[4 * j + 3] * rows.factors[1]};
  }
  if (lane % 4 == 0) *lses(work.split) = {rows.lse[0], rows.lse[1]};
  __syncwarp();
  uint32_t* counter = p.plan.prefill_counters + work.first_slot * kCountersPerItem + warp;
  const bool last = lane == 0 && ptx::arrive_last(counter, work.splits);
  if (!__any_sync(~0U, last)) return false;
  __syncwarp();

  cuda::MergeWeights weights[2];
#pragma unroll
  for (float& value : out) value = 0;
#pragma unroll 1
  for (int split = 0; split < work.splits; ++split) {
    const float2 lse = __ldcg(lses(split));
    const cuda::MergeWeights::Step steps[2] = {weights[0].add(lse.x), weights[1].add(lse.y)};
#pragma unroll
    for (int j = 0; j < kDim / 8; ++j) {
      const float4 quad = __ldcg(quads(split) + 32 * j);
      const float values[4] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        out[4 * j + i] = out[4 * j + i] * steps[i / 2].keep + values[i] * steps[i / 2].weight;
      }
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    rows.factors[half] = cuda::inverse_or_zero(weights[half].sum);
    rows.lse[half] = weights[half].lse();
  }
  return true;
}

// Goes through shared memory so that each lane stores 16 bytes of a whole row.
template <class Cfg>
__device__ __forceinline__ void store_rows(const RunParams& p, Smem<Cfg>& smem, const Work& work,
                                           int warp, RowResults<Cfg::kDim> results) {
  constexpr int kRowBytes = 2 * Cfg::kDim;
  constexpr int kChunks = kRowBytes / 16;
  const int lane = threadIdx.x % 32;
  const cuda::TileRows rows = work.rows;
  if (16 * warp >= rows.tokens * p.geometry.pack) return;
  if (work.splits > 1 && !merge_splits(p, work, warp, results)) return;

  const uint32_t staging = ptx::smem_address(smem.out[warp]);
  const float factors[2] = {results.factors[0] * p.out_scale, results.factors[1] * p.out_scale};
  __syncwarp();
#pragma unroll
  for (int d = 0; d < Cfg::kDim / 16; ++d) {
    uint32_t pairs[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      pairs[j] = ptx::pack_pair<typename Cfg::T>(results.out[8 * d + 2 * j] * factors[j % 2],
                                                 results.out[8 * d + 2 * j + 1] * factors[j % 2]);
    }
    ptx::store_matrices(staging + ptx::swizzled<kRowBytes>(lane % 16, 2 * d + lane / 16), pairs);
  }
  // Lane i works out where row i goes.
  const cuda::TileRows::Row own = rows.at(p, 16 * warp + lane % 16);
  const char* own_address = own.exists ? rows.address(p.out, own) : nullptr;
  __syncwarp();
  const int chunk = lane % kChunks;
#pragma unroll
  for (int i = 0; i < 16; i += 32 / kChunks) {
    const int row = i + lane / kChunks;
    const uint4 value = ptx::load_shared_16(staging + ptx::swizzled<kRowBytes>(row, chunk));
    char* to = const_cast<char*>(cuda::shuffle_pointer(own_address, row));
    if (to != nullptr && 8 * chunk < p.geometry.head_dim) {
      __stcg(reinterpret_cast<uint4*>(to) + chunk, value);
    }
  }
  if (p.lse.data == nullptr || lane % 4 != 0) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const cuda::TileRows::Row row = rows.at(p, 16 * warp + lane / 4 + 8 * half);
    if (row.exists) rows.store_lse(p, row, results.lse[half]);
  }
}

}  // namespace octavo::attention::sm90
