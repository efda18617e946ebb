// Asynchronous copies from global to shared memory, by each thread for itself.
#pragma once

#include <cstdint>

namespace octavo::ptx {

// Sixteen bytes, past L1. Writes zeros, and reads nothing, unless `valid`.
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, bool valid) {
  asm volatile(
      "{\n.reg .pred skip;\nsetp.eq.b32 skip, %2, 0;\n"
      "cp.async.cg.shared.global [%0], [%1], 16, skip;\n}" ::"r"(to),
      "l"(from), "r"(int{valid})
      : "memory");
}

__device__ __forceinline__ void copy_async(uint32_t to, const void* from, bool valid,
                                           uint64_t policy) {
  asm volatile(
      "{\n.reg .pred skip;\nsetp.eq.b32 skip, %2, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, skip, %3;\n}" ::"r"(to),
      "l"(from), "r"(int{valid}), "l"(policy)
      : "memory");
}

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

// copy_async for 4 bytes, through L1.
__device__ __forceinline__ void copy_word_async(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Closes this thread's group of copies, which may be empty.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Arrives on an mbarrier when this thread's copies so far have landed. The barrier's count must
// include this arrival.
__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

}  // namespace octavo::ptx
