// Arithmetic on a warp's 16 rows, in the accumulator layout that mma and wgmma share: a lane holds
// element i in row lane / 4 + 8 * half_of(i) and column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "ptx/math.cuh"

namespace octavo::ptx {

__device__ __forceinline__ constexpr int half_of(int i) { return i >> 1 & 1; }

// Across the four lanes of a row.
__device__ __forceinline__ float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0U, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0U, x, 2));
}

__device__ __forceinline__ float row_sum(float x) {
  x += __shfl_xor_sync(~0U, x, 1);
  return x + __shfl_xor_sync(~0U, x, 2);
}

// This lane's share of the maximum of one of its rows.
template <int N>
__device__ __forceinline__ float lane_max(const float (&scores)[N], int half) {
  float even = scores[2 * half];
  float odd = scores[2 * half + 1];
#pragma unroll
  for (int i = 4 + 2 * half; i < N; i += 4) {
    even = fmaxf(even, scores[i]);
    odd = fmaxf(odd, scores[i + 1]);
  }
  return fmaxf(even, odd);
}

// Hides the keys from `limits` on, by selection: the scores there may be NaN.
template <int N>
__device__ __forceinline__ void mask(float (&scores)[N], int first_key, const int (&limits)[2]) {
  const int first = first_key + 2 * (threadIdx.x % 4);
  const int room[2] = {limits[0] - first, limits[1] - first};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (8 * (i / 4) + i % 2 >= room[half_of(i)]) scores[i] = -kInfinity;
  }
}

template <int N>
__device__ __forceinline__ void scale_rows(float (&values)[N], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] *= factors[half_of(i)];
}

// Rounds to T. Each four registers are the A operand of 16 columns.
template <class T, int N>
__device__ __forceinline__ void narrow(const float* values, uint32_t (&pairs)[N]) {
#pragma unroll
  for (int j = 0; j < N; ++j) pairs[j] = pack_pair<T>(values[2 * j], values[2 * j + 1]);
}

// What to subtract in an exponent. A row that has seen no key has a maximum of -inf.
__device__ __forceinline__ float finite_or_zero(float top) { return top == -kInfinity ? 0 : top; }

// 1 / sum, or 0 for a row that has seen no key.
__device__ __forceinline__ float inverse_or_zero(float sum) {
  return sum == 0 ? 0 : __fdividef(1, sum);
}

__device__ __forceinline__ const char* shuffle_pointer(const char* pointer, int lane) {
  return reinterpret_cast<const char*>(__shfl_sync(~0U, reinterpret_cast<uint64_t>(pointer), lane));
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

}  // namespace octavo::ptx
