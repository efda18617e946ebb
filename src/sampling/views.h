// How the sampling kernels see their small arguments and results.
#pragma once

#include <cstdint>

#include "core/fault.h"
#include "core/index_view.h"
#include "core/portable.h"
#include "octavo/tensor.h"

namespace octavo::sampling {

struct FloatPerRow {
  const float* data = nullptr;
  int64_t stride = 0;
  float value = 0;  // Without `data`.

  OCTAVO_HD float operator[](int64_t row) const {
    return data != nullptr ? data[row * stride] : value;
  }
};

// Without branches, so that a kernel's loads of several such values are in flight together.
struct IntPerRow {
  const int32_t* narrow = nullptr;
  const int64_t* wide = nullptr;
  int64_t stride = 0;
  int64_t value = 0;  // 0 with either pointer.

  OCTAVO_HD int64_t operator[](int64_t row) const {
    const int32_t from_narrow = narrow != nullptr ? narrow[row * stride] : 0;
    return from_narrow + (wide != nullptr ? wide[row * stride] : value);
  }
};

// An int32 or int64 vector or matrix with any strides.
struct IndexMatrix {
  void* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  bool wide = false;
  bool present = false;

  OCTAVO_HD int64_t get(int64_t row, int64_t column = 0) const {
    const int64_t at = row * row_stride + column * column_stride;
    return wide ? static_cast<const int64_t*>(data)[at] : static_cast<const int32_t*>(data)[at];
  }

  OCTAVO_HD void set(int64_t row, int64_t column, int64_t value) const {
    const int64_t at = row * row_stride + column * column_stride;
    if (wide) {
      static_cast<int64_t*>(data)[at] = value;
    } else {
      static_cast<int32_t*>(data)[at] = static_cast<int32_t>(value);
    }
  }
};

// Rows with a dense last axis.
struct Rows {
  void* data = nullptr;
  int64_t stride = 0;  // In elements of the type that `row` is asked for.

  template <class T>
  OCTAVO_HD T* row(int64_t index) const {
    return data == nullptr ? nullptr : static_cast<T*>(data) + index * stride;
  }
};

// A range check that many threads make on the same value, and one of them reports.
struct Guard {
  const FaultSink& sink;
  bool reports = true;

  OCTAVO_HD bool expect(FaultKind kind, int64_t item, int64_t found, int64_t low,
                        int64_t high) const {
    const bool fits = found >= low && found <= high;
    if (reports && !fits) sink.report({kind, item, found, low, high});
    return fits;
  }
};

}  // namespace octavo::sampling
