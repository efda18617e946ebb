// One thread a byte.
#include "core/cuda/launch.cuh"
#include "ptx/grid.cuh"
#include "sampling/pack_bits_params.h"

namespace octavo::sampling::cuda {
namespace {

constexpr int kBlock = 256;
constexpr int64_t kMaxBlocks = 1 << 16;

__global__ void __launch_bounds__(kBlock)
    pack_bits_kernel(const __grid_constant__ PackBitsParams p) {
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  const int64_t first = int64_t{blockIdx.x} * kBlock + threadIdx.x;
  const int64_t stride = int64_t{gridDim.x} * kBlock;
  for (int64_t i = first; i < p.num_segments(); i += stride) p.check_segment(i, {p.faults});
  for (int64_t i = first; i < p.num_rows * p.row_bytes; i += stride) {
    p.pack(i / p.row_bytes, i % p.row_bytes);
  }
}

}  // namespace

void pack_bits(const PackBitsParams& params, Stream stream) {
  const int64_t items = max_of(params.num_rows * params.row_bytes, params.num_segments());
  const int64_t blocks = clamp_to<int64_t>(ceil_div<int64_t>(items, kBlock), 1, kMaxBlocks);
  gpu::launch<pack_bits_kernel>({dim3(static_cast<unsigned>(blocks)), dim3(kBlock), 0, stream},
                                params);
}

}  // namespace octavo::sampling::cuda
