// Asking for a whole range of global memory with one instruction.
#pragma once

namespace octavo::ptx {

// `address` and `bytes` are multiples of 16. Does nothing before sm_90.
__device__ __forceinline__ void prefetch_range_l2([[maybe_unused]] const void* address,
                                                  [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

}  // namespace octavo::ptx
