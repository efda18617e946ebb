// FP8 queries and outputs. Kernels read and write a wider copy, which a pass of its own converts.
#pragma once

#include "core/checker.h"
#include "core/row_view.h"

namespace octavo::batch {

void check_wide_copy(const Checker& check, const char* name, const Tensor& narrow,
                     const char* wide_name, const Tensor& wide);

// The tensor that kernels use for `tensor`, [rows, heads, width]: itself, or if it is FP8, `wide`.
// The caller checks that an FP8 output is writable.
// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): both are fields of the call's arguments.
inline const Tensor& widened(const Checker& check, const char* name, const Tensor& tensor,
                             const char* wide_name, const Tensor& wide) {
  const bool narrow = tensor.dtype == DType::kFloat8E4M3 || tensor.dtype == DType::kFloat8E5M2;
  if (!narrow && !wide.present()) return tensor;
  check_wide_copy(check, name, tensor, wide_name, wide);
  return wide;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

// Between a pair that has passed `widened`, in either direction. FP8 rounds to nearest even and
// saturates. On a GPU, call inside a gpu::Scope.
void convert(const Tensor& from, const Tensor& to, Stream stream);

struct ConvertParams {
  RowShape shape;
  RowView from;
  RowView to;
};

namespace cpu {
void convert(const ConvertParams& params);
}
namespace cuda {
void convert(const ConvertParams& params, Stream stream);
}

}  // namespace octavo::batch
