// Global memory: cache policies, prefetches, and ordering across the whole GPU.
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

// `address` and `bytes` are multiples of 16. Does nothing before sm_90.
__device__ __forceinline__ void prefetch_range_l2([[maybe_unused]] const void* address,
                                                  [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Whoever acquires after seeing this thread's later atomic sees all that the thread wrote or saw.
// The one-sided fences need sm_90.
__device__ __forceinline__ void fence_release() { asm volatile("fence.release.gpu;" ::: "memory"); }

// Only empties L1, where __threadfence also waits for the thread's stores.
__device__ __forceinline__ void fence_acquire() { asm volatile("fence.acquire.gpu;" ::: "memory"); }

__device__ __forceinline__ uint64_t load_acquire(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

}  // namespace octavo::ptx
