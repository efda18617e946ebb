// Single floats whose type, float32, float16 or bfloat16, is known only at run time. For the few
// elements of a weight or a bias, where a template for each type would cost more than it saves.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "octavo/tensor.h"

#ifdef __CUDACC__
#include "core/cuda/floats.cuh"
#else
#include "core/floats.h"
#endif

namespace octavo {

#ifdef __CUDACC__
// The namespace keeps these symbols apart from the host's.
inline namespace on_device {

__device__ __forceinline__ float read_float(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return dtype == DType::kFloat16 ? __half2float(__ushort_as_half(bits))
                                  : __uint_as_float(uint32_t{bits} << 16);
}

__device__ __forceinline__ void write_float(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else if (dtype == DType::kFloat16) {
    static_cast<__half*>(data)[index] = gpu::from_float<__half>(value);
  } else {
    static_cast<__nv_bfloat16*>(data)[index] = gpu::from_float<__nv_bfloat16>(value);
  }
}

}  // namespace on_device
#else
inline float read_float(const void* data, DType dtype, int64_t index) {
  return with_host_type(dtype,
                        [&]<class T>(T) { return to_float(static_cast<const T*>(data)[index]); });
}

inline void write_float(void* data, DType dtype, int64_t index, float value) {
  with_host_type(dtype, [&]<class T>(T) { static_cast<T*>(data)[index] = from_float<T>(value); });
}
#endif

}  // namespace octavo
