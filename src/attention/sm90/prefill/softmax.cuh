// The running softmax of the Hopper prefill kernel. A warp's step is one long chain of latencies,
// in which finding the maximum would take an eighth of the time. So this softmax weighs a tile
// against the maximum that it has, and looks for a new one only if the weights come out too large.
#pragma once

#include <type_traits>

#include "attention/cuda/softmax.cuh"
#include "ptx/wgmma.cuh"

namespace octavo::attention::sm90 {

// For a lane's two rows, with N scores in a tile and weights of type T. Each row decides for
// itself, so its bits do not depend on the rows beside it, nor on tiles in which it sees no key.
template <class T, int N>
class HopefulSoftmax {
 public:
  __device__ __forceinline__ const cuda::Softmax& rows() const { return rows_; }

  // Before the object's first tile is added, this spares it a failed try.
  __device__ __forceinline__ void look_at(const float (&scores)[N], float scale_log2) {
    find_tops(scores, rows_.reference);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float offset = rows_.reference[half] * scale_log2;
      offsets_[half] = fabsf(offset) <= cuda::Softmax::kLargeOffset ? offset : kAlwaysFails;
    }
  }

  // Adds a tile. If this returns false in any lane, the warp must call `mend`. `weights` are not
  // written until `release` has returned, and kEarly scores are weighed before it is called.
  template <int kEarly, class Release>
  __device__ __forceinline__ bool try_to_add(const float (&scores)[N], float scale_log2,
                                             uint32_t (&weights)[N / 2], const Release& release) {
#pragma unroll
    for (int half = 0; half < 2; ++half) earlier_sums_[half] = rows_.sum[half];
    weigh<kEarly>(scores, weights, release,
                  [&](float score, int half) { return fmaf(score, scale_log2, -offsets_[half]); });
    return fits(0) && fits(1);
  }

  // Adds the tile anew. The warp must then multiply its output by `keep`.
  __device__ __forceinline__ void mend(const float (&scores)[N], float scale_log2,
                                       uint32_t (&weights)[N / 2], float (&keep)[2]) {
    float tops[2];
    find_tops(scores, tops);
    float shifts[2];
    float offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float& reference = rows_.reference[half];
      const bool row_fails = (__ballot_sync(~0U, !fits(half)) >> (threadIdx.x & 28) & 15) != 0;
      const bool moved = row_fails && tops[half] > reference;
      keep[half] = moved ? ptx::exp2((reference - tops[half]) * scale_log2) : 1;
      if (moved) reference = tops[half];
      earlier_sums_[half] *= keep[half];
      const float offset = reference * scale_log2;
      const bool usual = fabsf(offset) <= cuda::Softmax::kLargeOffset;
      offsets_[half] = usual ? offset : kAlwaysFails;
      offsets[half] = usual ? offset : 0;
      shifts[half] = usual ? 0 : cuda::finite_or_zero(reference);
    }
    const auto exponent = [&](float score, int half) {
      return fmaf(score - shifts[half], scale_log2, -offsets[half]);
    };
    weigh<0>(
        scores, weights, [] {}, exponent);
  }

 private:
  // Of a lane's weights in one row of a tile. float16 holds little more. bfloat16 has the range of
  // float32, most of which must be left for the values.
  static constexpr float kLargestSum = std::is_same_v<T, __half> ? 0x1p15F : 0x1p40F;
  // The offset of a row that has seen no key, or whose offset is too large to round.
  static constexpr float kAlwaysFails = -kInfinity;

  __device__ __forceinline__ bool fits(int half) const { return tile_sums_[half] <= kLargestSum; }

  template <int kEarly, class Release, class Exponent>
  __device__ __forceinline__ void weigh(const float (&scores)[N], uint32_t (&weights)[N / 2],
                                        const Release& release, const Exponent& exponent) {
    float exact[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i == kEarly) release();
      const int half = cuda::half_of(i);
      exact[i] = ptx::exp2(exponent(scores[i], half));
      tile_sums_[half] = i == 2 * half ? exact[i] : tile_sums_[half] + exact[i];
      if (i == kEarly - 1) ptx::pin(tile_sums_);
    }
    cuda::narrow<T>(exact, weights);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows_.sum[half] = __fadd_rn(earlier_sums_[half], tile_sums_[half]);
    }
  }

  // In eight chains, since one comparison waits five clocks for the one before it.
  static __device__ __forceinline__ void find_tops(const float (&scores)[N], float (&tops)[2]) {
    float chains[8];
#pragma unroll
    for (int i = 0; i < N; ++i) chains[i % 8] = i < 8 ? scores[i] : fmaxf(chains[i % 8], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) tops[half] = cuda::row_max(cuda::lane_max(chains, half));
  }

  cuda::Softmax rows_;
  float offsets_[2] = {kAlwaysFails, kAlwaysFails};  // reference * scale
  // This lane's share of the last tile's weights, and of those before it.
  float tile_sums_[2] = {};
  float earlier_sums_[2] = {};
};

}  // namespace octavo::attention::sm90
