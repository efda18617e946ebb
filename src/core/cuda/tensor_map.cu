#include "core/cuda/tensor_map.cuh"

#include <array>

#include "core/cuda/driver.cuh"

namespace octavo::gpu {

CUtensorMap make_tensor_map(const void* base, std::initializer_list<MapAxis> axes) {
  static const auto kEncode = OCTAVO_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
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
  call_driver("making a tensor map", [&] {
    return kEncode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(base),
                   sizes.data(), strides.data() + 1, box.data(), steps.data(),
                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
  return map;
}

}  // namespace octavo::gpu
