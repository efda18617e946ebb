// A kernel's view of an int32 or int64 index tensor.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace octavo {

struct IndexView {
  const void* data = nullptr;
  int64_t size = 0;
  int64_t stride = 1;  // In elements.
  bool wide = false;   // int64
  bool present = false;

  OCTAVO_HD int64_t operator[](int64_t i) const { return at_offset(i * stride); }
  OCTAVO_HD int64_t at_offset(int64_t offset) const {
    return wide ? static_cast<const int64_t*>(data)[offset]
                : static_cast<const int32_t*>(data)[offset];
  }
};

// The rows that a per-token op works on: all `rows`, or fewer when the caller gave a count.
OCTAVO_HD int64_t live_rows(const IndexView& count, int64_t rows) {
  return count.present ? clamp_to<int64_t>(count[0], 0, rows) : rows;
}

}  // namespace octavo
