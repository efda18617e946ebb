// Launching kernels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <atomic>
#include <type_traits>

#include "core/gpu.h"

namespace octavo::gpu {

// Throws a runtime Error that names `what`.
void check_cuda(cudaError_t status, const char* what);

// The GPU of the innermost Scope.
int current_device();

struct Launch {
  dim3 grid;
  dim3 block;
  int smem_bytes = 0;
  Stream stream = nullptr;
  int cluster = 1;  // Blocks along x; above 1 needs sm_90.
};

// What earlier launches of a kernel have settled.
struct KernelCache {
  std::atomic<cudaKernel_t> handle{nullptr};
  std::atomic<uint64_t> prepared_devices{0};
};

void launch_kernel(const void* kernel, const Launch& shape, const void* params, KernelCache& cache);

// Launches a kernel of one parameter. From sm_90 it may start while the kernel before it still runs
// (programmatic dependent launch), so it must call ptx::wait_for_prior_grid() before it touches
// global memory.
template <auto Kernel, class Params>
void launch(const Launch& shape, const Params& params) {
  static_assert(std::is_same_v<decltype(Kernel), void (*)(Params)>);
  static KernelCache cache;
  launch_kernel(reinterpret_cast<const void*>(Kernel), shape, &params, cache);
}

// Calls body(T{}) with the CUDA type of float16 or bfloat16.
template <class Body>
void with_half_type(DType dtype, Body&& body) {
  if (dtype == DType::kFloat16) return body(__half{});
  return body(__nv_bfloat16{});
}

// The same, with float32 too.
template <class Body>
void with_float_type(DType dtype, Body&& body) {
  if (dtype == DType::kFloat32) return body(float{});
  return with_half_type(dtype, body);
}

}  // namespace octavo::gpu
