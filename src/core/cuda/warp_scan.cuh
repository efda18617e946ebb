// Prefix sums within a warp.
#pragma once

namespace octavo::gpu {

// The sum over this lane and all before it. The whole warp calls it, in a block of one dimension.
template <class T>
__device__ __forceinline__ T sum_through_lane(T value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const T earlier = __shfl_up_sync(~0U, value, step);
    if (threadIdx.x % 32 >= step) value += earlier;
  }
  return value;
}

}  // namespace octavo::gpu
