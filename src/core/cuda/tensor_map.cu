#include "core/cuda/tensor_map.cuh"

#include <array>
#include <string>

#include "core/cuda/launch.cuh"
#include "octavo/error.h"

namespace octavo::gpu {
namespace {

using Encode = decltype(&cuTensorMapEncodeTiled);

// Looked up at first use, so that the library loads on a machine without a driver.
Encode find_encoder() {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                              cudaEnableDefault),
             "looking up cuTensorMapEncodeTiled");
  if (function == nullptr) throw Error(Error::Kind::kRuntime, "the driver has no tensor maps");
  return reinterpret_cast<Encode>(function);
}

}  // namespace

CUtensorMap make_tensor_map(const void* base, std::initializer_list<MapAxis> axes) {
  static const Encode kEncode = find_encoder();
  std::array<cuuint64_t, 5> sizes{};
  std::array<cuuint64_t, 5> strides{};
  std::array<cuuint32_t, 5> box{};
  const std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};
  cuuint32_t rank = 0;
  for (const MapAxis& axis : axes) {
    sizes[rank] = axis.size;
    strides[rank] = axis.stride;
    box[rank++] = axis.box;
  }
  CUtensorMap map;
  const auto encode = [&] {
    return kEncode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(base),
                   sizes.data(), strides.data() + 1, box.data(), steps.data(),
                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = encode();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // The runtime binds its context to a new thread only in a call that needs one.
    check_cuda(cudaSetDevice(current_device()), "selecting the GPU");
    status = encode();
  }
  if (status != CUDA_SUCCESS) {
    throw Error(Error::Kind::kRuntime,
                "CUDA failed while making a tensor map: error " + std::to_string(status));
  }
  return map;
}

}  // namespace octavo::gpu
