// Where and when a block runs. Before sm_90 kernels do not overlap, and the two calls of
// programmatic dependent launch do nothing.
#pragma once

#include <cstdint>

namespace octavo::ptx {

// Returns once the kernel before this one has finished and its writes are visible.
__device__ __forceinline__ void wait_for_prior_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or left.
__device__ __forceinline__ void release_next_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Only a hint: the numbers may have gaps, and a thread that is preempted may resume elsewhere.
__device__ __forceinline__ uint32_t sm_number() {
  uint32_t number;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(number));
  return number;
}

}  // namespace octavo::ptx
