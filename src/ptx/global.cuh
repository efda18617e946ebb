// Global memory: cache policies, and counters that order the writes around them.
#pragma once

#include <cstdint>

namespace octavo::ptx {

// An L2 policy for data that is read once.
__device__ __forceinline__ uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ uint64_t evict_normal_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// A hint with no effect on results, so it may precede wait_for_prior_grid.
__device__ __forceinline__ void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Counts one of `parties` arrivals, and returns whether it was the last. The last sees what the
// others wrote before arriving, and leaves the counter at 0.
__device__ __forceinline__ bool arrive_last(uint32_t* counter, uint32_t parties) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(parties - 1)
               : "memory");
  return before == parties - 1;
}

}  // namespace octavo::ptx
