// float, __half and __nv_bfloat16 on the device: conversions, and packs that move in one access.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "core/portable.h"

namespace octavo::gpu {

__device__ __forceinline__ float to_float(float x) { return x; }
__device__ __forceinline__ float to_float(__half x) { return __half2float(x); }
__device__ __forceinline__ float to_float(__nv_bfloat16 x) { return __bfloat162float(x); }

// Rounds to nearest even.
template <class T>
__device__ __forceinline__ T from_float(float x) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(x);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(x);
  } else {
    return x;
  }
}

// Elements in the widest access, of 16 bytes.
template <class T>
inline constexpr int kPackSize = 16 / sizeof(T);

// Whether every pointer and every count of bytes is a multiple of `alignment`, a power of two.
template <class... Values>
OCTAVO_HD bool all_aligned(int alignment, Values... values) {
  const auto bits = [](auto value) {
    if constexpr (std::is_pointer_v<decltype(value)>) {
      return reinterpret_cast<uintptr_t>(value);
    } else {
      return static_cast<uintptr_t>(value);
    }
  };
  return ((bits(values) | ...) & (alignment - 1)) == 0;
}

// N neighbouring elements, aligned to their size or to 16 bytes, whichever is less. Instantiating a
// kernel for N = 1 as well serves any alignment.
template <class T, int N = kPackSize<T>>
struct alignas(min_of<int>(N * sizeof(T), 16)) Pack {
  T items[N];

  static __device__ __forceinline__ Pack load(const void* from) {
    Pack pack;
    copy(pack.items, from);
    return pack;
  }

  __device__ __forceinline__ void store(void* to) const { copy(to, items); }

  static __device__ __forceinline__ Pack from_floats(const float (&values)[N]) {
    Pack pack;
    if constexpr (sizeof(T) == 2 && N % 2 == 0) {
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        if constexpr (std::is_same_v<T, __half>) {
          reinterpret_cast<__half2&>(pack.items[i]) = __floats2half2_rn(values[i], values[i + 1]);
        } else {
          reinterpret_cast<__nv_bfloat162&>(pack.items[i]) =
              __floats2bfloat162_rn(values[i], values[i + 1]);
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) pack.items[i] = from_float<T>(values[i]);
    }
    return pack;
  }

  __device__ __forceinline__ void to_floats(float (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = to_float(items[i]);
  }

 private:
  // Moves whole words: the compiler splits a copy of an array of halves into narrow accesses.
  static __device__ __forceinline__ void copy(void* to, const void* from) {
    constexpr int kBytes = N * sizeof(T);
    using Word = std::conditional_t<
        kBytes >= 16, uint4,
        std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, T>>>;
#pragma unroll
    for (int i = 0; i < kBytes / static_cast<int>(sizeof(Word)); ++i) {
      static_cast<Word*>(to)[i] = static_cast<const Word*>(from)[i];
    }
  }
};

template <class T, int N>
__device__ __forceinline__ void load_floats(const T* from, float (&values)[N]) {
  Pack<T, N>::load(from).to_floats(values);
}

template <class T, int N>
__device__ __forceinline__ void store_floats(const float (&values)[N], T* to) {
  Pack<T, N>::from_floats(values).store(to);
}

}  // namespace octavo::gpu
