// The end of an item in the Hopper prefill kernel. Each math warp finishes its own 16 rows. It
// leaves them in shared memory for the storing warp if there is room and the item is not split, and
// otherwise writes them itself.
#pragma once

#include "attention/cuda/row_results.cuh"
#include "attention/sm90/prefill/shared.cuh"
#include "ptx/tma.cuh"

namespace octavo::attention::sm90 {

// A warp's part of a tile's output.
struct WarpPart {
  int warp;
  int first_row;
  int first_channel;

  __device__ cuda::TileRows::Row row(const RunParams& p, const Work& work, int lane,
                                     int half) const {
    return work.rows.at(p, first_row + (lane >> 2) + 8 * half);
  }
};

// What becomes of a lane's sums. Even lanes hold that of their first row, and odd lanes the other.
struct RowTotals {
  float factor;  // Normalises the output.
  float lse;

  RowTotals() = default;
  __device__ __forceinline__ RowTotals(const cuda::Softmax& softmax, float scale_log2) {
    const bool odd = threadIdx.x % 2 != 0;
    float sum = odd ? softmax.sum[1] : softmax.sum[0];
    sum += __shfl_xor_sync(~0U, odd ? softmax.sum[0] : softmax.sum[1], 1);
    sum += __shfl_xor_sync(~0U, sum, 2);
    factor = cuda::inverse_or_zero(sum);
    lse = (odd ? softmax.reference[1] : softmax.reference[0]) * scale_log2 + __log2f(sum);
  }

  __device__ __forceinline__ float4 of_both_rows() const {
    return {__shfl_sync(~0U, factor, 0, 2), __shfl_sync(~0U, factor, 1, 2),
            __shfl_sync(~0U, lse, 0, 2), __shfl_sync(~0U, lse, 1, 2)};
  }
};

// Two channels of block `block` of eight, in one of a lane's rows.
template <class T, int kDim>
__device__ __forceinline__ uint32_t output_pair(const cuda::RowResults<kDim>& results, int block,
                                                int half) {
  const float* values = results.out + 4 * block + 2 * half;
  return ptx::pack_pair<T>(values[0] * results.factors[half], values[1] * results.factors[half]);
}

// Stores the LSE, and takes sinks and output scales into the factors.
template <int kDim>
__device__ __forceinline__ void finish_rows(const RunParams& p, const Work& work, WarpPart part,
                                            cuda::RowResults<kDim>& results, int lane) {
  if (p.lse.data == nullptr && !p.has_head_values) [[likely]] {
    for (float& factor : results.factors) factor *= p.out_scale;
    return;
  }
  // Even lanes take the first row and odd lanes the second.
  const int half = lane & 1;
  const cuda::TileRows::Row row = part.row(p, work, lane, half);
  const Finish finish = p.finish(work.rows.pack.kv_head, row.exists ? row.head : 0,
                                 half == 0 ? results.lse[0] : results.lse[1]);
  if (row.exists && (lane & 2) == 0 && part.first_channel == 0) {
    work.rows.store_lse(p, row, finish.lse_log2);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) results.factors[i] *= __shfl_sync(~0U, finish.factor, i, 4);
}

template <class Cfg, int kDim>
__device__ __forceinline__ void stage_rows(const cuda::RowResults<kDim>& results, uint32_t tile,
                                           int first_row, int lane) {
  const uint32_t first = tile + ptx::swizzled<128>(first_row + (lane & 15), lane >> 4);
#pragma unroll
  for (int d = 0; d < kDim / 16; ++d) {
    uint32_t pairs[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      pairs[j] = output_pair<typename Cfg::T>(results, 2 * d + j / 2, j % 2);
    }
    ptx::store_matrices((first ^ d % 4 * 32) + d / 4 * Cfg::kQPanelBytes, pairs);
  }
}

// Each lane writes 16 bytes at a time.
template <class T, int kDim>
__device__ __forceinline__ void write_rows(const RunParams& p, const Work& work, WarpPart part,
                                           const cuda::RowResults<kDim>& results, int lane) {
  const int chunk = lane & 3;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const cuda::TileRows::Row row = part.row(p, work, lane, half);
    auto* to = reinterpret_cast<uint4*>(work.rows.address(p.out, row) + 2 * part.first_channel);
    const int channels = row.exists ? p.geometry.head_dim_v - part.first_channel - 8 * chunk : 0;
#pragma unroll
    for (int d = 0; d < kDim / 32; ++d) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j] = output_pair<T>(results, 4 * d + j, half);
      ptx::transpose_in_quad(pairs);
      if (32 * d < channels) __stcg(to + chunk + 4 * d, {pairs[0], pairs[1], pairs[2], pairs[3]});
    }
  }
}

// A math warp. `idle`: the block has no further item.
template <class Cfg, int N>
__device__ __forceinline__ void store_rows(const RunParams& p, Smem<Cfg>& smem, uint32_t item,
                                           WarpPart part, float (&out)[N], RowTotals totals,
                                           bool idle) {
  constexpr int kDim = 2 * N;
  cuda::RowResults<kDim> results(out, totals.of_both_rows());
  // The registers of the scores are free by now, but a wide output leaves none to spare.
  constexpr int kAhead = kDim > 128 ? 0 : min_of(kDim, Cfg::kTileKeys) / 8;
  const int lane = ptx::opaque(threadIdx.x % 32);
  const Work& work = smem.works[item % Smem<Cfg>::kWorks];
  // Votes tell the compiler that the warp stays together.
  const bool split = __any_sync(~0U, work.splits > 1);
  if constexpr (Cfg::kStagesOutput) smem.out_ring.wait_freed(item);
  if (Cfg::kStagesOutput && !split) [[likely]] {
    finish_rows(p, work, part, results, lane);
    stage_rows<Cfg>(results, smem.out_tile(), part.first_row, lane);
  } else if (__any_sync(~0U, part.first_row < work.rows.tokens * p.geometry.pack) &&
             (!split ||
              cuda::merge_splits<kAhead>(p, work, part.warp, part.first_row, results, idle))) {
    finish_rows(p, work, part, results, lane);
    write_rows<typename Cfg::T>(p, work, part, results, lane);
  }
  if constexpr (Cfg::kStagesOutput) {
    __syncwarp();
    if (lane == 0) smem.out_ring.filled[0].arrive();
  }
  smem.work_ring.free_as_thread(item);
}

// One thread: sends the staged output of every item on its way.
template <class Cfg>
__device__ void store_tiles(const PrefillArgs& args, Smem<Cfg>& smem) {
  const RunParams& p = args.run;
  for (uint32_t item = 0;; ++item) {
    const Work& work = smem.wait_for_work(item);
    if (work.num_tiles == 0) return;
    // As with tokens, the box starts so late that heads which the pack lacks lie outside the map.
    const cuda::TileRows& rows = work.rows;
    const int lacking = p.geometry.pack - rows.pack.num_heads;
    const ptx::RowBox box =
        ptx::row_box(p.out.at(rows.first_row, rows.pack.first_head - lacking) - p.out.data,
                     rows.tokens, p.geometry.tile_tokens, p.out.row_stride);
    const bool staged = work.splits == 1;
    smem.out_ring.filled[0].sleep_until(item % 2);
    if (staged) {
      ptx::fence_async_proxy();
#pragma unroll
      for (int panel = 0; panel < Cfg::kDimV / 64; ++panel) {
        ptx::store_tile(smem.out_tile() + panel * Cfg::kQPanelBytes, args.out_map, 64 * panel,
                        lacking, box.row, box.low, box.high, ptx::evict_normal_policy());
      }
      ptx::wait_for_tile_reads();
    }
    smem.out_ring.free_as_thread(item);
    smem.work_ring.free_as_thread(item);
  }
}

}  // namespace octavo::attention::sm90
