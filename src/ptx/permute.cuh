// Byte permutations that __byte_perm cannot express.
#pragma once

#include <cstdint>

namespace octavo::ptx {

// Bytes kLow and kHigh of `word`, each sign-extended to 16 bits.
template <int kLow, int kHigh>
__device__ __forceinline__ uint32_t extend_bytes(uint32_t word) {
  constexpr int kSelector = 0x8080 + 0x1100 * kHigh + 0x11 * kLow;
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "n"(kSelector));
  return pair;
}

}  // namespace octavo::ptx
