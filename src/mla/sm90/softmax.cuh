// The running softmax of a score lane's two rows, in base 2.
//
// While the tensor cores work, other instructions issue only about every third clock, so a block
// has room for few. Most blocks therefore look for no maximum: they keep the rows' references, and
// start again only if the weights come out too large.
#pragma once

#include "ptx/fragment.cuh"
#include "ptx/shared.cuh"

namespace octavo::mla::sm90 {

// `address` is where store_matrices puts a lane's weights for the first 16 keys.
template <class T>
struct Softmax {
  float reference[2];
  float sum[2];  // This lane's share.

  // Whether all the warp's rows have a reference.
  __device__ __forceinline__ bool is_settled() const {
    return __all_sync(~0U, fminf(reference[0], reference[1]) != -kInfinity);
  }

  // For a settled warp. Returns false, and leaves the sums alone, if the references must move.
  __device__ __forceinline__ bool try_weights(const float (&scores)[32], float scale,
                                              uint32_t address) {
    constexpr float kLargestSum = 1024;  // Both 16-bit types hold such weights.
    float added[2] = {};
    store_weights(added, address,
                  [&](int i) { return fmaf(scores[i], scale, -reference[ptx::half_of(i)]); });
    if (!__all_sync(~0U, added[0] + added[1] <= kLargestSum)) return false;
    sum[0] += added[0];
    sum[1] += added[1];
    return true;
  }

  // A reference moves by whole steps, so the result is how often each row's earlier output must be
  // halved, in a byte each.
  __device__ __forceinline__ uint32_t move_references(const float (&scores)[32], float scale) {
    constexpr float kToZero = 255;
    uint32_t halvings = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = __fmul_rn(ptx::row_max(ptx::lane_max(scores, half)), scale);
      const float steps = top > reference[half] ? fminf(ceilf(top - reference[half]), kToZero) : 0;
      sum[half] *= ptx::exp2(-steps);
      reference[half] = steps == kToZero ? top : reference[half] + steps;
      halvings |= static_cast<uint32_t>(steps) << 8 * half;
    }
    return halvings;
  }

  // Not fused, so that a score that has become the reference weighs exactly 1.
  __device__ __forceinline__ void weigh(const float (&scores)[32], float scale, uint32_t address) {
    const float offsets[2] = {ptx::finite_or_zero(reference[0]), ptx::finite_or_zero(reference[1])};
    store_weights(sum, address,
                  [&](int i) { return __fmul_rn(scores[i], scale) - offsets[ptx::half_of(i)]; });
  }

 private:
  template <class Exponent>
  static __device__ __forceinline__ void store_weights(float (&sums)[2], uint32_t address,
                                                       const Exponent& exponent) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      float weights[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        weights[i] = ptx::exp2(exponent(8 * step + i));
        sums[ptx::half_of(i)] += weights[i];
      }
      uint32_t pairs[4];
      ptx::narrow<T>(weights, pairs);
      ptx::store_matrices(address ^ 32 * step, pairs);
    }
  }
};

}  // namespace octavo::mla::sm90
