// Calls into the CUDA driver. Functions are looked up at first use, so that the library loads on a
// machine without one.
#pragma once

#include <cuda.h>

#include "core/cuda/launch.cuh"

namespace octavo::gpu {

void* find_driver_function(const char* name);

// Throws a runtime Error that names `what`.
[[noreturn]] void throw_driver_error(CUresult status, const char* what);

// Runs `call`, which returns a CUresult, inside a Scope.
template <class Call>
void call_driver(const char* what, const Call& call) {
  CUresult status = call();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // The runtime binds its context to a new thread only in a call that needs one.
    check_cuda(cudaSetDevice(current_device()), "selecting the GPU");
    status = call();
  }
  if (status != CUDA_SUCCESS) throw_driver_error(status, what);
}

}  // namespace octavo::gpu

#define OCTAVO_DRIVER_FUNCTION(name) \
  reinterpret_cast<decltype(&(name))>(::octavo::gpu::find_driver_function(#name))
