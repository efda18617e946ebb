// Writes a math warp's 16 rows of half the channels: to the output, or to a partial result.
#pragma once

#include "mla/schedule.h"
#include "mla/sm90/mla.h"
#include "ptx/fragment.cuh"

namespace octavo::mla::sm90 {

// One of a math thread's two rows of the tile.
__device__ __forceinline__ int tile_row(int half) {
  return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
}

// Swaps rows and columns of the 4 x 4 words that a row's four lanes hold.
__device__ __forceinline__ void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int step = 1; step <= 2; ++step) {
    const bool upper = (threadIdx.x & step) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & step) != 0) continue;
      const uint32_t got = __shfl_xor_sync(~0U, upper ? words[low] : words[low + step], step);
      words[low] = upper ? got : words[low];
      words[low + step] = upper ? words[low + step] : got;
    }
  }
}

// `values` are weighted against `references`, and `sums` are the rows' whole weights.
template <class T>
__device__ __forceinline__ void store_results(const RunParams& p, const Share& share, int group,
                                              const float (&values)[kLatent / 4],
                                              const float (&references)[2],
                                              const float (&sums)[2]) {
  const int rows = share.tile.rows;
  if (threadIdx.x % 128 / 32 * 16 >= rows) return;
  const int quad_lane = threadIdx.x % 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = tile_row(half);
    const bool writes_lse = row < rows && group == 0 && quad_lane == 0;
    const float lse = references[half] + __log2f(sums[half]);
    float factor = ptx::inverse_or_zero(sums[half]);
    const float* own = values + 2 * half;
    if (share.parts > 1) {
      float* partial = partial_of(p.workers, slot_of(blockIdx.x, share.part));
      if (writes_lse) partial[kTileRows * kLatent + row] = lse;
      if (row >= rows) continue;
      auto* to = reinterpret_cast<float2*>(partial + row * kLatent + group * kLatent / 2);
#pragma unroll
      for (int i = 0; i < kLatent / 4; i += 4) {
        to[i + quad_lane] = {own[i] * factor, own[i + 1] * factor};
      }
      continue;
    }
    const int token = p.num_heads.divide(share.tile.first_vector + row);
    const int head = share.tile.first_vector + row - token * p.num_heads.value();
    if (writes_lse && p.lse.data != nullptr) {
      *reinterpret_cast<float*>(p.lse.at(token, head)) = lse * p.lse_scale;
    }
    factor *= p.out_scale.load();
    auto* to = reinterpret_cast<uint4*>(p.out.at(token, head) + group * kLatent) + quad_lane;
#pragma unroll
    for (int i = 0; i < kLatent / 4; i += 16) {
      uint32_t words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        words[j] = ptx::pack_pair<T>(own[i + 4 * j] * factor, own[i + 4 * j + 1] * factor);
      }
      transpose_in_quad(words);
      if (row < rows) to[i / 4] = {words[0], words[1], words[2], words[3]};
    }
  }
}

}  // namespace octavo::mla::sm90
