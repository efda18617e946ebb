// Scalar instructions that the compiler does not choose by itself.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace octavo::ptx {

// Exactly 0 at -inf and 1 at 0.
__device__ __forceinline__ float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Rounds two floats to T, __half or __nv_bfloat16, in one register.
template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Within one unit in the last place, and 0 at infinity. Subnormal numbers count as 0.
__device__ __forceinline__ float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Within 2^-11 of the true value, relatively. Exactly 1 at infinity.
__device__ __forceinline__ float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Sets `flag` if any value is NaN, at one comparison for two of them.
__device__ __forceinline__ void flag_nan(const float (&x)[8], int& flag) {
  asm("{.reg .pred p;\n"
      "setp.nan.f32 p, %1, %2;\n"
      "setp.nan.or.f32 p, %3, %4, p;\n"
      "setp.nan.or.f32 p, %5, %6, p;\n"
      "setp.nan.or.f32 p, %7, %8, p;\n"
      "@p mov.s32 %0, 1;}"
      : "+r"(flag)
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "f"(x[4]), "f"(x[5]), "f"(x[6]), "f"(x[7]));
}

// Bytes kLow and kHigh of `word`, each sign-extended to 16 bits.
template <int kLow, int kHigh>
__device__ __forceinline__ uint32_t extend_bytes(uint32_t word) {
  constexpr int kSelector = 0x8080 + 0x1100 * kHigh + 0x11 * kLow;
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "n"(kSelector));
  return pair;
}

}  // namespace octavo::ptx
