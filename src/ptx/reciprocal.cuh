// A reciprocal in one instruction.
#pragma once

namespace octavo::ptx {

// Within one unit in the last place, and 0 at infinity. Subnormal numbers count as 0.
__device__ __forceinline__ float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace octavo::ptx
