// A fence for the optimiser.
#pragma once

namespace octavo::ptx {

// Returns `value`, but keeps what is computed from it from being hoisted out of loops, where it
// would hold registers. Emits no instruction.
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

}  // namespace octavo::ptx
