// The running softmax of the Hopper prefill kernel. A warp's step is one long chain of latencies,
// in which finding the maximum would take an eighth of the time. So this softmax weighs a tile
// against the maximum that it has, and looks for a new one only if the weights come out too large.
#pragma once

#include "attention/cuda/softmax.cuh"

namespace octavo::attention::sm90 {

// For a lane's two rows. Each row decides for itself, so its bits do not depend on the rows beside
// it, nor on tiles in which it sees no key.
class HopefulSoftmax {
 public:
  __device__ __forceinline__ const cuda::Softmax& rows() const { return rows_; }

  // Rounds the scores' weights to T. Returns whether the warp must multiply its output by `keep`.
  // `fresh` says that this is the object's first tile, which spares it a failed try.
  template <class T, int N>
  __device__ __forceinline__ bool add(const float (&scores)[N], float scale_log2, bool fresh,
                                      uint32_t (&weights)[N / 2], float (&keep)[2]) {
    if (fresh) {
      find_tops(scores, rows_.reference);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float offset = rows_.reference[half] * scale_log2;
        offsets_[half] = fabsf(offset) <= cuda::Softmax::kLargeOffset ? offset : kAlwaysFails;
      }
    }
    float sums[2];
    weigh<T>(scores, weights, sums,
             [&](float score, int half) { return fmaf(score, scale_log2, -offsets_[half]); });
    const bool fails[2] = {!(sums[0] <= kLargestSum), !(sums[1] <= kLargestSum)};
    const bool moves = __any_sync(~0U, fails[0] || fails[1]);
    if (moves) [[unlikely]] {
      float tops[2];
      find_tops(scores, tops);
      float shifts[2];
      float offsets[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float& reference = rows_.reference[half];
        const bool row_fails = (__ballot_sync(~0U, fails[half]) >> (threadIdx.x & 28) & 15) != 0;
        const bool moved = row_fails && tops[half] > reference;
        keep[half] = moved ? ptx::exp2((reference - tops[half]) * scale_log2) : 1;
        if (moved) reference = tops[half];
        rows_.sum[half] *= keep[half];
        const float offset = reference * scale_log2;
        const bool usual = fabsf(offset) <= cuda::Softmax::kLargeOffset;
        offsets_[half] = usual ? offset : kAlwaysFails;
        offsets[half] = usual ? offset : 0;
        shifts[half] = usual ? 0 : cuda::finite_or_zero(reference);
      }
      weigh<T>(scores, weights, sums, [&](float score, int half) {
        return fmaf(score - shifts[half], scale_log2, -offsets[half]);
      });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) rows_.sum[half] = __fadd_rn(rows_.sum[half], sums[half]);
    return moves;
  }

 private:
  // Of a lane's weights in one row of a tile. Both 16-bit types hold it.
  static constexpr float kLargestSum = 2048;
  // The offset of a row that has seen no key, or whose offset is too large to round.
  static constexpr float kAlwaysFails = -kInfinity;

  template <class T, int N, class Exponent>
  static __device__ __forceinline__ void weigh(const float (&scores)[N], uint32_t (&weights)[N / 2],
                                               float (&sums)[2], const Exponent& exponent) {
#pragma unroll
    for (int j = 0; j < N / 2; ++j) {
      const float low = ptx::exp2(exponent(scores[2 * j], j % 2));
      const float high = ptx::exp2(exponent(scores[2 * j + 1], j % 2));
      sums[j % 2] = (j < 2 ? low : sums[j % 2] + low) + high;
      weights[j] = ptx::pack_pair<T>(low, high);
    }
  }

  // In eight chains, since one comparison waits five clocks for the one before it.
  template <int N>
  static __device__ __forceinline__ void find_tops(const float (&scores)[N], float (&tops)[2]) {
    float chains[8];
#pragma unroll
    for (int i = 0; i < N; ++i) chains[i % 8] = i < 8 ? scores[i] : fmaxf(chains[i % 8], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) tops[half] = cuda::row_max(cuda::lane_max(chains, half));
  }

  cuda::Softmax rows_;
  float offsets_[2] = {kAlwaysFails, kAlwaysFails};  // reference * scale
};

}  // namespace octavo::attention::sm90
