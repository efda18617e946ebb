// The running softmax of a warp's 16 rows.
#pragma once

#include "attention/cuda/tile_rows.cuh"

namespace octavo::attention::cuda {

// The running softmax of a lane's two rows. Each row decides for itself, so its bits do not depend
// on the rows beside it, nor on tiles in which it sees no key.
struct Softmax {
  // A row keeps its reference until a score exceeds it by this much in the exponent, so most steps
  // need no rescaling. Weights then reach 256, which both 16-bit types hold.
  static constexpr float kSlack = 8;
  // Beyond this, the rounding of reference * scale would show in the weights.
  static constexpr float kLargeOffset = 256;

  float reference[2] = {-kInfinity, -kInfinity};
  float sum[2] = {};  // This lane's share.

  // Turns scores into weights. Returns whether the warp must multiply its output by `keep`.
  template <int N>
  __device__ __forceinline__ bool add(float (&scores)[N], float scale_log2, float (&keep)[2]) {
    const float tops[2] = {lane_max(scores, 0), lane_max(scores, 1)};
    const auto exceeds = [&](float top, int half) {
      return (top - reference[half]) * scale_log2 > kSlack;
    };
    const bool moves = __any_sync(~0U, exceeds(tops[0], 0) || exceeds(tops[1], 1));
    if (moves) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float top = row_max(tops[half]);
        const bool moved = exceeds(top, half);
        keep[half] = moved ? ptx::exp2((reference[half] - top) * scale_log2) : 1;
        if (moved) reference[half] = top;
        sum[half] *= keep[half];
      }
    }
    exponentiate(scores, scale_log2);
    return moves;
  }

  template <int N>
  __device__ __forceinline__ void exponentiate(float (&scores)[N], float scale_log2) {
    float offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      offsets[half] = finite_or_zero(reference[half]) * scale_log2;
    }
    if (__any_sync(~0U, fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) > kLargeOffset)) {
      float shifts[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool large = fabsf(offsets[half]) > kLargeOffset;
        shifts[half] = large ? reference[half] : 0;
        if (large) offsets[half] = 0;
      }
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] -= shifts[half_of(i)];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = ptx::exp2(fmaf(scores[i], scale_log2, -offsets[half_of(i)]));
      sum[half_of(i)] += scores[i];
    }
  }
};

}  // namespace octavo::attention::cuda
