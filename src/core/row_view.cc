#include "core/row_view.h"

#include <algorithm>
#include <cmath>

#include "octavo/limits.h"

namespace octavo {

RowShape row_shape(const Checker& check, const char* name, const Tensor& x) {
  check.dtype(name, x, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  if (x.rank == 0) check.fail(name, "have an axis", "a scalar");
  const int64_t width = x.shape[x.rank - 1];
  const int64_t tokens = x.rank > 1 ? x.shape[0] : 1;
  // In double, which is exact within the limits and cannot overflow beyond them.
  double heads = 1;
  for (int axis = 1; axis < x.rank - 1; ++axis) heads *= static_cast<double>(x.shape[axis]);
  const double rows = std::max(static_cast<double>(tokens), 1.0) * std::max(heads, 1.0);
  if (width > limits::kMaxRowWidth || rows > limits::kMaxRows ||
      rows * static_cast<double>(width) > limits::kMaxRowElements) {
    check.fail(name,
               "have at most " + std::to_string(limits::kMaxRows) + " rows, " +
                   std::to_string(limits::kMaxRowWidth) + " columns and " +
                   std::to_string(limits::kMaxRowElements) + " elements",
               "shape " + shape_text(x));
  }
  const int head_count = static_cast<int>(heads);
  return {static_cast<int>(tokens), head_count, static_cast<int>(width),
          Divisor(std::max(head_count, 1))};
}

RowView view_rows(const Checker& check, const char* name, const Tensor& tensor) {
  check.on_device(name, tensor);
  check.dense_last_axis(name, tensor);
  const int bytes = element_bytes(tensor.dtype);
  RowView view{static_cast<char*>(tensor.data), 0, 0, tensor.dtype};
  if (tensor.rank > 1) view.token_stride = byte_stride(tensor, 0);
  int64_t heads = 1;
  for (int axis = tensor.rank - 2; axis > 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t stride = tensor.strides[axis] * bytes;
    if (heads == 1) view.head_stride = stride;
    if (stride != heads * view.head_stride && tensor.numel() > 0) {
      check.fail(name, "have middle axes that can be viewed as one",
                 "stride " + std::to_string(tensor.strides[axis]) + " on axis " +
                     std::to_string(axis) + " of shape " + shape_text(tensor));
    }
    heads *= tensor.shape[axis];
  }
  return view;
}

RowView view_output_rows(const Checker& check, const char* name, const Tensor& out,
                         const Tensor& like) {
  check.dtype(name, out, {like.dtype, DType::kFloat8E4M3, DType::kFloat8E5M2});
  if (out.rank != like.rank ||
      !std::equal(like.shape.begin(), like.shape.begin() + like.rank, out.shape.begin())) {
    check.fail(name, "have shape " + shape_text(like), shape_text(out));
  }
  check.writable(name, out);
  return view_rows(check, name, out);
}

RowView view_weights(const Checker& check, const char* name, const Tensor& weights, DType dtype,
                     int width) {
  if (!weights.present()) return {};
  if (dtype == DType::kFloat32) check.dtype(name, weights, {dtype});
  check.input(name, weights, {dtype, DType::kFloat32}, {width});
  return view_rows(check, name, weights);
}

ScaleView view_scale(const Checker& check, const char* name, const QuantScale& scale, int heads) {
  check.positive(name, scale.value);
  if (!scale.tensor.present()) return {1.0F / scale.value};
  check.on_device(name, scale.tensor);
  check.dtype(name, scale.tensor, {DType::kFloat32});
  const Tensor& tensor = scale.tensor;
  const auto* data = static_cast<const float*>(tensor.data);
  if (tensor.numel() == 1) return {1.0F / scale.value, 0, data};
  if (tensor.rank != 1 || tensor.shape[0] != heads) {
    check.fail(name,
               "have one element" + (heads > 1 ? " or shape [" + std::to_string(heads) + "]" : ""),
               "shape " + shape_text(tensor));
  }
  if (std::abs(tensor.strides[0]) > INT32_MAX) {
    check.fail(name, "have a stride below 2^31", std::to_string(tensor.strides[0]));
  }
  return {1.0F / scale.value, static_cast<int>(tensor.strides[0]), data};
}

bool rows_aligned(const RowView& view, int elements) {
  const int64_t bits = reinterpret_cast<intptr_t>(view.data) | view.token_stride | view.head_stride;
  return (bits & (std::min(elements * element_bytes(view.dtype), 16) - 1)) == 0;
}

}  // namespace octavo
