#include "core/cuda/launch.cuh"
#include "kv_cache/indexing.h"
#include "ptx/grid.cuh"

namespace octavo::kv_cache {
namespace {

constexpr int kThreads = 128;

template <class Function>
__global__ void __launch_bounds__(kThreads)
    indexing_kernel(const __grid_constant__ Function function) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  if (i < function.count()) function(i);
}

}  // namespace

template <class Function>
void for_each_index_on_gpu(const Function& function, Stream stream) {
  gpu::launch<indexing_kernel<Function>>(
      {.grid = dim3(ceil_div<int64_t>(function.count(), kThreads)),
       .block = dim3(kThreads),
       .stream = stream},
      function);
}

template void for_each_index_on_gpu(const TokenPositions&, Stream);
template void for_each_index_on_gpu(const KvLengths&, Stream);

}  // namespace octavo::kv_cache
