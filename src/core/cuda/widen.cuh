// FP8 to __half or __nv_bfloat16 by moving bits, at four instructions a pair on any GPU. The format
// is a run-time value, so one kernel serves e4m3 and e5m2.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "octavo/tensor.h"
#include "ptx/math.cuh"

namespace octavo::gpu {

// Exact for every finite code. The others come out as the finite values that their fields spell,
// except from e5m2 to __half. Make it on the host: as a kernel parameter it takes no registers.
struct Widener {
  uint32_t shift;   // A power of two, which lines the mantissas up.
  uint32_t fields;  // Drops the copies of the sign.
  uint32_t bias;    // 2 to the difference of the exponents' biases, as a pair of the wide type.

  static constexpr Widener between(DType narrow, DType wide) {
    const bool e4m3 = narrow == DType::kFloat8E4M3;
    if (wide == DType::kFloat16) {
      return e4m3 ? Widener{128, 0xBF80BF80, 0x5C005C00} : Widener{256, 0xFF00FF00, 0x3C003C00};
    }
    return e4m3 ? Widener{16, 0x87F087F0, 0x7B807B80} : Widener{32, 0x8FE08FE0, 0x77807780};
  }

  // Bytes kLow and kHigh of `word`, as a pair of T.
  template <class T, int kLow, int kHigh>
  __device__ __forceinline__ uint32_t pair(uint32_t word) const {
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    const uint32_t bits = ptx::extend_bytes<kLow, kHigh>(word) * shift & fields;
    const Pair wide =
        __hmul2(reinterpret_cast<const Pair&>(bits), reinterpret_cast<const Pair&>(bias));
    return reinterpret_cast<const uint32_t&>(wide);
  }

  // Eight neighbouring elements, in their order.
  template <class T>
  __device__ __forceinline__ uint4 eight(uint32_t low, uint32_t high) const {
    return {pair<T, 0, 1>(low), pair<T, 2, 3>(low), pair<T, 0, 1>(high), pair<T, 2, 3>(high)};
  }
};

}  // namespace octavo::gpu
