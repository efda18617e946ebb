// Makes the small operands that a caller may leave out: offsets from lengths, and a scale of 1.
#include "core/cuda/launch.cuh"
#include "core/cuda/rows.cuh"
#include "core/cuda/warp_scan.cuh"
#include "gemm/backends.h"

namespace octavo::gemm {
namespace {

// One warp scans 32 lengths at a time. If any of them is bad, its first lane redoes them in turn.
__global__ void __launch_bounds__(gpu::kWarpThreads)
    add_up_lengths(const __grid_constant__ OffsetParams p) {
  const int lane = threadIdx.x;
  const int groups = static_cast<int>(p.lengths.size);
  gpu::wait_for_turn();
  int offset = 0;
  if (lane == 0) p.offsets[0] = 0;
  for (int first = 0; first < groups; first += gpu::kWarpThreads) {
    const int group = first + lane;
    const int64_t length = group < groups ? p.lengths[group] : 0;
    const int end = gpu::sum_through_lane(length < 0 || length > p.rows ? p.rows + 1
                                                                        : static_cast<int>(length));
    const int total = offset + __shfl_sync(~0U, end, gpu::kWarpThreads - 1);
    if (total <= p.rows) {
      if (group < groups) p.offsets[group + 1] = offset + end;
      offset = total;
      continue;
    }
    for (int i = first; lane == 0 && i < min(first + gpu::kWarpThreads, groups); ++i) {
      p.offsets[i + 1] = offset += static_cast<int>(p.length_after(i, offset));
    }
    offset = __shfl_sync(~0U, offset, 0);
  }
}

__device__ float one = 1.0F;

}  // namespace

void offsets_on_gpu(const OffsetParams& p, Stream stream) {
  gpu::launch<add_up_lengths>({.block = dim3(gpu::kWarpThreads), .stream = stream}, p);
}

float* one_on_gpu() {
  void* address = nullptr;
  gpu::check_cuda(cudaGetSymbolAddress(&address, one), "finding a constant");
  return static_cast<float*>(address);
}

}  // namespace octavo::gemm
