// Cuts a caller's scratch into the buffers of one call.
#pragma once

#include <cstdint>

#include "batch/checks.h"
#include "gemm/params.h"

namespace octavo::gemm {

// An op makes the same requests twice: of a default Scratch, which only adds them up, and then of
// the caller's memory.
class Scratch {
 public:
  Scratch() = default;
  // Checks that `memory` has the `needed` bytes. It may be absent if there are none.
  Scratch(const Checker& check, const Tensor& memory, size_t needed) {
    if (needed == 0 && !memory.present()) return;
    batch::check_bytes(check, "scratch", memory, static_cast<int64_t>(needed));
    base_ = round_up<uintptr_t>(reinterpret_cast<uintptr_t>(memory.data), kAlignment);
  }

  // With room to align any memory.
  size_t bytes() const { return used_ == 0 ? 0 : used_ + kAlignment; }

  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = base_ + used_;
    used_ += round_up<size_t>(count * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(address);
  }

  Matrices matrices(int64_t batches, int64_t rows, int64_t columns, DType dtype) {
    const int size = element_bytes(dtype);
    const int64_t row_bytes = round_up<int64_t>(columns * size, 16);
    return {take<char>(batches * rows * row_bytes), rows * row_bytes, row_bytes, size, dtype};
  }

  // One for each 128 columns of such matrices. Neighbouring rows' are neighbours, which loads best.
  Matrices scales(int64_t batches, int64_t rows, int64_t columns) {
    const int64_t column_bytes = round_up<int64_t>(rows, 4) * 4;
    const int64_t batch_bytes = ceil_div<int64_t>(columns, kScaleBlock) * column_bytes;
    return {take<char>(batches * batch_bytes), batch_bytes, 4, column_bytes, DType::kFloat32};
  }

 private:
  static constexpr size_t kAlignment = 256;

  uintptr_t base_ = 0;
  size_t used_ = 0;
};

}  // namespace octavo::gemm
