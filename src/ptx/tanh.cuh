// The hyperbolic tangent as one instruction.
#pragma once

namespace octavo::ptx {

// Within 2^-11 of the true value, relatively. Exactly 1 at infinity.
__device__ __forceinline__ float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace octavo::ptx
