// Scores as integers that sort the same way.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace octavo::sampling::cuda {

// Both zeros get key 0, a key keeps the low zero bits of its score, and NaN lies beyond infinity.
__device__ __forceinline__ int key_of(float score) {
  const int bits = __float_as_int(score);
  return bits < 0 ? INT32_MIN - bits : bits;
}

__device__ __forceinline__ float score_of(int key) {
  return __int_as_float(key < 0 ? INT32_MIN - key : key);
}

// The low bits of a key that are always zero.
template <class T>
inline constexpr int kSpareKeyBits = sizeof(T) == 4              ? 0
                                     : std::is_same_v<T, __half> ? 13
                                                                 : 16;

// A token as one number: a better score is larger, and then an earlier token.
using Entry = int64_t;

__device__ __forceinline__ Entry entry_of(float score, int token) {
  return int64_t{key_of(score)} << 32 | ~static_cast<uint32_t>(token);
}

__device__ __forceinline__ float entry_score(Entry entry) {
  return score_of(static_cast<int>(entry >> 32));
}

__device__ __forceinline__ int entry_token(Entry entry) { return ~static_cast<int>(entry); }

}  // namespace octavo::sampling::cuda
