// The warp-wide matrix multiply of sm_80 and later.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace octavo::ptx {

// D (16 x 8) += A (16 x 16) B (16 x 8), for T = __half or __nv_bfloat16. With g = lane / 4 and
// c = lane % 4: d[i] is row g + 8 (i / 2), column 2c + i % 2; a[j] is row g + 8 (j % 2), the pair
// at k = 8 (j / 2) + 2c; b0 and b1 are column g, the pairs at k = 2c and 8 + 2c.
template <class T>
__device__ __forceinline__ void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define OCTAVO_MMA(type)                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "  \
      "{%0, %1, %2, %3};"                                    \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    OCTAVO_MMA("f16");
  } else {
    OCTAVO_MMA("bf16");
  }
#undef OCTAVO_MMA
}

}  // namespace octavo::ptx
