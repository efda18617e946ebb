// The end of an item in the Hopper prefill kernel. Each math warp finishes its own 16 rows, so
// nothing here waits for another warp.
#pragma once

#include "attention/cuda/softmax.cuh"
#include "attention/sm90/prefill_shared.cuh"

namespace octavo::attention::sm90 {

// A warp's part of a tile's output.
struct WarpPart {
  int warp;
  int first_row;
  int first_channel;
};

// Where a lane's two rows go, and what multiplies them.
struct RowTargets {
  char* addresses[2];  // Of the warp's first channel. Null for a row that does not exist.
  float factors[2];
  int channels;  // From there to the end of a row.

  // Two channels of block `block` of eight.
  template <class T, int N>
  __device__ __forceinline__ uint32_t pair(const float (&out)[N], int block, int half) const {
    const float* values = out + 4 * block + 2 * half;
    return ptx::pack_pair<T>(values[0] * factors[half], values[1] * factors[half]);
  }
};

// Each lane stores 16 bytes at a time, which it gets through a panel of 16 rows at `staging`.
template <class T, int N>
__device__ __forceinline__ void store_staged(const float (&out)[N], const RowTargets& targets,
                                             uint32_t staging, int lane) {
  const int chunk = lane & 7;
  const int quarter = lane >> 3 & 3;
  const char* rows[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    rows[i] = cuda::shuffle_pointer(targets.addresses[i / 2], 16 * (i % 2) + 4 * quarter);
  }
#pragma unroll
  for (int panel = 0; panel < N / 32; ++panel) {
    __syncwarp();
#pragma unroll
    for (int d = 0; d < 4; ++d) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j] = targets.pair<T>(out, 8 * panel + 2 * d + j / 2, j % 2);
      ptx::store_matrices(staging + ptx::swizzled<128>(lane & 15, 2 * d + quarter / 2), pairs);
    }
    __syncwarp();
    uint4 chunks[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      chunks[i] = ptx::load_shared_16(staging + ptx::swizzled<128>(4 * i + quarter, chunk));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (rows[i] == nullptr || 64 * panel + 8 * chunk >= targets.channels) continue;
      __stcg(reinterpret_cast<uint4*>(const_cast<char*>(rows[i])) + chunk + 8 * panel, chunks[i]);
    }
  }
}

// The same without shared memory, in twice the instructions.
template <class T, int N>
__device__ __forceinline__ void store_shuffled(const float (&out)[N], const RowTargets& targets,
                                               int lane) {
  const int chunk = lane & 3;
#pragma unroll
  for (int d = 0; d < N / 16; ++d) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j] = targets.pair<T>(out, 4 * d + j, half);
      ptx::transpose_in_quad(pairs);
      const uint4 value{pairs[0], pairs[1], pairs[2], pairs[3]};
      if (targets.addresses[half] == nullptr || 32 * d + 8 * chunk >= targets.channels) continue;
      __stcg(reinterpret_cast<uint4*>(targets.addresses[half]) + chunk + 4 * d, value);
    }
  }
}

// `idle`: the block has no further item.
template <class Cfg, int kDim>
__device__ __forceinline__ void store_rows(const RunParams& p, Smem<Cfg>& smem, const Work& work,
                                           WarpPart part, cuda::RowResults<kDim> results,
                                           bool idle) {
  // The registers of the scores are free by now, but a wide output leaves none to spare.
  constexpr int kAhead = kDim > 128 ? 0 : min_of(kDim, Cfg::kTileKeys) / 8;
  const int lane = ptx::opaque(threadIdx.x % 32);
  const cuda::TileRows& rows = work.rows;
  // Votes tell the compiler that the warp stays together.
  if (__any_sync(~0U, part.first_row >= rows.tokens * p.geometry.pack)) return;
  if (__any_sync(~0U, work.splits > 1) &&
      !cuda::merge_splits<kAhead>(p, work, part.warp, part.first_row, results, idle)) {
    return;
  }

  RowTargets targets{{}, {}, p.geometry.head_dim_v - part.first_channel};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const cuda::TileRows::Row row = rows.at(p, part.first_row + (lane >> 2) + 8 * half);
    const Finish finish = p.finish(rows.pack.kv_head, row.exists ? row.head : 0, results.lse[half]);
    if (row.exists && (lane & 3) == 0 && part.first_channel == 0) {
      rows.store_lse(p, row, finish.lse_log2);
    }
    targets.factors[half] = results.factors[half] * finish.factor;
    if (row.exists) targets.addresses[half] = rows.address(p.out, row) + 2 * part.first_channel;
  }
  using T = typename Cfg::T;
  if constexpr (Cfg::kStagesOutput) {
    store_staged<T>(results.out, targets, ptx::smem_address(smem.staging[part.warp]), lane);
  } else {
    store_shuffled<T>(results.out, targets, lane);
  }
}

}  // namespace octavo::attention::sm90
