// Asynchronous copies for narrow rows. They join the groups of cp_async.cuh.
#pragma once

#include <cstdint>

namespace octavo::ptx {

// Eight bytes, through L1. Writes zeros, and reads nothing, unless `valid`.
__device__ __forceinline__ void copy_async_8(uint32_t to, const void* from, bool valid) {
  asm volatile(
      "{\n.reg .pred skip;\nsetp.eq.b32 skip, %2, 0;\n"
      "cp.async.ca.shared.global [%0], [%1], 8, skip;\n}" ::"r"(to),
      "l"(from), "r"(int{valid})
      : "memory");
}

// As copy_async, and has L2 fetch all of the 128-byte line.
__device__ __forceinline__ void copy_async_with_line(uint32_t to, const void* from, bool valid) {
  asm volatile(
      "{\n.reg .pred skip;\nsetp.eq.b32 skip, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip;\n}" ::"r"(to),
      "l"(from), "r"(int{valid})
      : "memory");
}

}  // namespace octavo::ptx
