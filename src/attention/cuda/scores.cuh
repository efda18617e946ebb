// Masks and general logits on a warp's scores, in the layout of fragments.cuh.
#pragma once

#include "attention/cuda/fragments.cuh"

namespace octavo::attention::cuda {

// The key of a lane's score `i` in either of its rows.
__device__ __forceinline__ int key_of(int first_key, uint32_t i) {
  return first_key + static_cast<int>(2 * (threadIdx.x % 4) + i / 2 * 8 + i % 2);
}

// Which of a lane's scores in one row lie in `keys`, from the lowest bit, in a tile of kKeys keys.
template <int kKeys>
__device__ __forceinline__ uint32_t bits_in(KeyRange keys, int first_key) {
  static_assert(kKeys <= 64);
  const auto before = [&](int key) {
    const uint32_t columns = clamp_to(key - first_key, 0, kKeys);
    const int in_pair = static_cast<int>(columns % 8 - 2 * (threadIdx.x % 4));
    return (1U << (columns / 8 * 2 + clamp_to(in_pair, 0, 2))) - 1;
  };
  return before(keys.end) & ~before(keys.begin);
}

// Those of them that the custom mask allows.
template <int kKeys>
__device__ __forceinline__ uint32_t bits_allowed(const RunParams& p, KeyRange keys, MaskRow row,
                                                 int first_key) {
  uint32_t bits = bits_in<kKeys>(keys, first_key);
  if (row.first_key >= first_key + kKeys) return bits;
  const int end = 32 - __clz(bits);
#pragma unroll 1
  for (int i = end - __popc(bits); i < end; ++i) {
    bits ^= (row.allows(p.custom_mask, key_of(first_key, i)) ? 0U : 1U) << i;
  }
  return bits;
}

// By selection, since the scores there may be NaN. `bits` has the lane's first row in its low 16
// bits, and its second in the others.
template <int N>
__device__ __forceinline__ void hide_all_but(float (&scores)[N], uint32_t bits) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if ((bits >> (16 * half_of(i) + i / 4 * 2 + i % 2) & 1) == 0) scores[i] = -kInfinity;
  }
}

// Turns products into general logits, which take a scale of 1 from here on. bias_of(half) gives the
// Bias of one of the lane's rows.
template <int N, class BiasOf>
__device__ __forceinline__ void make_logits(const RunParams& p, float (&scores)[N],
                                            LogitScale scale, const BiasOf& bias_of,
                                            int first_key) {
#pragma unroll
  for (float& score : scores) score *= scale.scale;
  if (scale.cap != 0) {
#pragma unroll
    for (float& score : scores) score = scale.cap * tanhf(score);
  }
  if (p.alibi_slopes.data == nullptr) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Bias bias = bias_of(half);
    const int distance = p.geometry.position_of(key_of(first_key, 0)) - bias.position;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const int further = (i / 2 * 8 + i % 2) * p.geometry.dcp_world.value();
      scores[i / 2 * 4 + 2 * half + i % 2] += bias.slope * static_cast<float>(distance + further);
    }
  }
}

}  // namespace octavo::attention::cuda
