// Ways to steer the optimiser. Neither changes a value.
#pragma once

namespace octavo::ptx {

// Returns `value`, but keeps what is computed from it from being hoisted out of loops, where it
// would hold registers. Emits no instruction.
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Lane 0's `value`, for a converged warp. It tells the compiler what it cannot see: that all lanes
// hold the same. Branches on the result keep the warp together, and it may live in a uniform
// register.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(~0U, value, 0);
}

}  // namespace octavo::ptx
