// Asynchronous copies of less than 16 bytes, which go through L1. They join the groups of
// cp_async.cuh.
#pragma once

#include <cstdint>

namespace octavo::ptx {

// Writes zeros, and reads nothing, unless `valid`.
__device__ __forceinline__ void copy_async_8(uint32_t to, const void* from, bool valid) {
  asm volatile(
      "{\n.reg .pred skip;\nsetp.eq.b32 skip, %2, 0;\n"
      "cp.async.ca.shared.global [%0], [%1], 8, skip;\n}" ::"r"(to),
      "l"(from), "r"(int{valid})
      : "memory");
}

}  // namespace octavo::ptx
