#include "batch/convert.h"

#include "core/gpu.h"

namespace octavo::batch {
namespace {

RowView rows_of(const Tensor& tensor) {
  return {static_cast<char*>(tensor.data), byte_stride(tensor, 0), byte_stride(tensor, 1),
          tensor.dtype};
}

}  // namespace

void check_wide_copy(const Checker& check, const char* name, const Tensor& narrow,
                     const char* wide_name, const Tensor& wide) {
  check.input(name, narrow, {DType::kFloat8E4M3, DType::kFloat8E5M2}, {kAny, kAny, kAny});
  check.output(wide_name, wide, {DType::kBFloat16, DType::kFloat16, DType::kFloat32},
               {narrow.shape[0], narrow.shape[1], narrow.shape[2]});
}

void convert(const Tensor& from, const Tensor& to, [[maybe_unused]] Stream stream) {
  if (from.numel() == 0) return;
  const auto size = [&](int axis) { return static_cast<int>(from.shape[axis]); };
  const ConvertParams params{
      {size(0), size(1), size(2), Divisor(size(1))}, rows_of(from), rows_of(to)};
  if (!from.device.is_cuda()) return cpu::convert(params);
  if constexpr (gpu::kBuilt) cuda::convert(params, stream);
}

}  // namespace octavo::batch
