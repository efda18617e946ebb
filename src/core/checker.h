// Argument checks. A passing check builds no string, so checks can stay on the hot path.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>

#include "core/index_view.h"
#include "octavo/error.h"
#include "octavo/tensor.h"

namespace octavo {

// In a wanted shape: any length.
inline constexpr int64_t kAny = -1;

// In bytes. An axis of length 1 may carry any stride; 0 keeps it out of alignment tests.
inline int64_t byte_stride(const Tensor& tensor, int axis) {
  return tensor.shape[axis] > 1 ? tensor.strides[axis] * element_bytes(tensor.dtype) : 0;
}

std::string number_text(double value);
std::string shape_text(const Tensor& tensor);
std::string device_text(Device device);

// Every failure reads "<op>: <argument> must <wanted>, got <found>".
class Checker {
 public:
  // `op` is a string literal: device faults keep the pointer. `device` is where the op runs.
  Checker(const char* op, Device device) : op_(op), device_(device) {}

  const char* op() const { return op_; }
  Device device() const { return device_; }

  [[noreturn]] void fail(const std::string& name, const std::string& wanted,
                         const std::string& found, Error::Kind kind = Error::Kind::kValue) const;

  void present(const char* name, const Tensor& tensor) const;
  // `when` completes "must be left out ...".
  void absent(const char* name, const Tensor& tensor, const char* when) const;
  void on_device(const char* name, const Tensor& tensor) const;
  void dtype(const char* name, const Tensor& tensor, std::initializer_list<DType> wanted) const;
  void shape(const char* name, const Tensor& tensor, std::initializer_list<int64_t> wanted) const;
  void dense_last_axis(const char* name, const Tensor& tensor) const;
  // Refuses broadcast axes, whose elements several threads would write.
  void writable(const char* name, const Tensor& tensor) const;
  // low <= value <= high.
  void range(const char* name, int64_t value, int64_t low, int64_t high) const;
  void finite(const char* name, double value) const;
  // These two must be finite as well.
  void at_least(const char* name, double value, double low) const;
  void positive(const char* name, double value) const;

  // The usual checks of a data tensor: present, on the device, dtype, shape, dense last axis.
  void input(const char* name, const Tensor& tensor, std::initializer_list<DType> dtypes,
             std::initializer_list<int64_t> wanted_shape) const;
  // As `input`, and writable.
  void output(const char* name, const Tensor& tensor, std::initializer_list<DType> dtypes,
              std::initializer_list<int64_t> wanted_shape) const;

  // A vector of int32 or int64 on the device, with any stride.
  IndexView indices(const char* name, const Tensor& tensor, int64_t size = kAny) const;
  // The same, but it may also lie on the host.
  IndexView host_or_device_indices(const char* name, const Tensor& tensor,
                                   int64_t size = kAny) const;
  // The optional row count of a per-token op: one integer on the device. See `live_rows`.
  IndexView row_count(const char* name, const Tensor& tensor) const;

 private:
  const char* op_;
  Device device_;
};

}  // namespace octavo
