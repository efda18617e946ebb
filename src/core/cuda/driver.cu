#include "core/cuda/driver.cuh"

#include <string>

#include "octavo/error.h"

namespace octavo::gpu {

void* find_driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableLegacyStream),
             "looking up a function of the driver");
  if (function == nullptr)
    throw Error(Error::Kind::kRuntime, std::string("the CUDA driver has no ") + name);
  return function;
}

void throw_driver_error(CUresult status, const char* what) {
  const char* text = nullptr;
  OCTAVO_DRIVER_FUNCTION(cuGetErrorString)(status, &text);
  throw Error(Error::Kind::kRuntime, std::string("CUDA failed while ") + what + ": " +
                                         (text != nullptr ? text : std::to_string(status)));
}

}  // namespace octavo::gpu
