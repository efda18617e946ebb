// The tensors of per-layer ops, reduced to rows that a token and a head address.
#pragma once

#include <cstdint>

#include "core/checker.h"
#include "core/portable.h"
#include "octavo/quant_scale.h"

namespace octavo {

struct RowIndex {
  int token;
  int head;
};

// The limits keep tokens * heads within an int.
struct RowShape {
  int tokens = 0;
  int heads = 0;
  int width = 0;
  Divisor by_heads;

  OCTAVO_HD int rows() const { return tokens * heads; }
  OCTAVO_HD bool empty() const { return rows() == 0 || width == 0; }
  OCTAVO_HD RowIndex index(int row) const {
    const int token = by_heads.divide(row);
    return {token, row - token * heads};
  }
};

// Strides are in bytes. An absent tensor has no data.
struct RowView {
  char* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  DType dtype = DType::kOther;

  template <class T = char>
  OCTAVO_HD T* row(RowIndex at) const {
    return reinterpret_cast<T*>(data + at.token * token_stride + at.head * head_stride);
  }
};

struct ScaleView {
  float inverse = 1.0F;
  int head_stride = 0;  // In floats; 0 when the heads share a scale.
  const float* on_device = nullptr;

  // What results are multiplied by.
  OCTAVO_HD float factor(int head = 0) const {
    if (on_device == nullptr) return inverse;
    const float scale = on_device[int64_t{head} * head_stride];
#ifdef __CUDA_ARCH__
    return __fdividef(inverse, scale);  // Exact division would cost a call and its registers.
#else
    return inverse / scale;
#endif
  }
};

// Checks that `x` is float data within the limits.
RowShape row_shape(const Checker& check, const char* name, const Tensor& x);
// Checks the device and the strides.
RowView view_rows(const Checker& check, const char* name, const Tensor& tensor);
// Checks that `out` is writable, shaped as `like`, and has its dtype or an FP8 one.
RowView view_output_rows(const Checker& check, const char* name, const Tensor& out,
                         const Tensor& like);
// Checks an optional vector of `width` weights for data of type `dtype`.
RowView view_weights(const Checker& check, const char* name, const Tensor& weights, DType dtype,
                     int width);
// Checks a scale whose tensor has one element or, if `heads` is given, one for each.
ScaleView view_scale(const Checker& check, const char* name, const QuantScale& scale,
                     int heads = 1);

// Whether each row starts on a boundary of `elements` elements, a power of two, or of 16 bytes.
bool rows_aligned(const RowView& view, int elements);

}  // namespace octavo
