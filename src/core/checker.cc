#include "core/checker.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace octavo {
namespace {

std::string list_text(const int64_t* values, size_t count) {
  std::string text = "[";
  for (size_t i = 0; i < count; ++i) {
    if (i > 0) text += ", ";
    text += values[i] == kAny ? "*" : std::to_string(values[i]);
  }
  return text + "]";
}

// Runs a failure's code out of line, so that a passing check saves no registers for its strings.
template <class Failure>
[[gnu::cold, gnu::noinline]] void out_of_line(Failure failure) {
  failure();
}

}  // namespace

std::string number_text(double value) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%g", value);
  return text.data();
}

std::string shape_text(const Tensor& tensor) {
  return tensor.present() ? list_text(tensor.shape.data(), tensor.rank) : "none";
}

std::string device_text(Device device) {
  return device.is_cuda() ? "cuda:" + std::to_string(device.index) : "cpu";
}

void Checker::fail(const std::string& name, const std::string& wanted, const std::string& found,
                   Error::Kind kind) const {
  throw Error(kind, std::string(op_) + ": " + name + " must " + wanted + ", got " + found);
}

void Checker::present(const char* name, const Tensor& tensor) const {
  if (tensor.present()) return;
  out_of_line([this, name] { fail(name, "be a tensor", "none", Error::Kind::kType); });
}

void Checker::absent(const char* name, const Tensor& tensor, const char* when) const {
  if (tensor.present()) {
    fail(name, std::string("be left out ") + when, "a tensor of shape " + shape_text(tensor));
  }
}

void Checker::on_device(const char* name, const Tensor& tensor) const {
  if (tensor.present() && tensor.device == device_) return;
  out_of_line([&] {
    present(name, tensor);
    fail(name, "be on " + device_text(device_), device_text(tensor.device));
  });
}

void Checker::dtype(const char* name, const Tensor& tensor,
                    std::initializer_list<DType> wanted) const {
  for (const DType one : wanted) {
    if (one == tensor.dtype && tensor.present()) return;
  }
  out_of_line([&] {
    present(name, tensor);
    std::string text = "have dtype ";
    for (const DType* it = wanted.begin(); it != wanted.end(); ++it) {
      if (it != wanted.begin()) text += it + 1 == wanted.end() ? " or " : ", ";
      text += dtype_name(*it);
    }
    fail(name, text, dtype_name(tensor.dtype), Error::Kind::kType);
  });
}

void Checker::shape(const char* name, const Tensor& tensor,
                    std::initializer_list<int64_t> wanted) const {
  const auto fits = [](int64_t want, int64_t got) { return want == kAny || want == got; };
  if (tensor.rank == static_cast<int>(wanted.size()) &&
      std::equal(wanted.begin(), wanted.end(), tensor.shape.begin(), fits)) {
    return;
  }
  out_of_line([&] {
    present(name, tensor);
    fail(name, "have shape " + list_text(wanted.begin(), wanted.size()), shape_text(tensor));
  });
}

void Checker::dense_last_axis(const char* name, const Tensor& tensor) const {
  const int last = tensor.rank - 1;
  if (last >= 0 && tensor.strides[last] != 1 && tensor.shape[last] > 1 && tensor.numel() > 0) {
    out_of_line(
        [&] { fail(name, "have a last stride of 1", std::to_string(tensor.strides[last])); });
  }
}

void Checker::writable(const char* name, const Tensor& tensor) const {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.strides[axis] == 0 && tensor.shape[axis] > 1 && tensor.numel() > 0) {
      out_of_line([&] {
        fail(name, "have no broadcast axis", "stride 0 on axis " + std::to_string(axis));
      });
    }
  }
}

void Checker::range(const char* name, int64_t value, int64_t low, int64_t high) const {
  if (value < low || value > high) {
    out_of_line([&] {
      fail(name, "be from " + std::to_string(low) + " to " + std::to_string(high),
           std::to_string(value));
    });
  }
}

void Checker::finite(const char* name, double value) const {
  if (!std::isfinite(value)) fail(name, "be finite", number_text(value));
}

void Checker::at_least(const char* name, double value, double low) const {
  finite(name, value);
  if (value < low) fail(name, "be at least " + number_text(low), number_text(value));
}

void Checker::positive(const char* name, double value) const {
  finite(name, value);
  if (value <= 0) fail(name, "be positive", number_text(value));
}

void Checker::input(const char* name, const Tensor& tensor, std::initializer_list<DType> dtypes,
                    std::initializer_list<int64_t> wanted_shape) const {
  on_device(name, tensor);
  dtype(name, tensor, dtypes);
  shape(name, tensor, wanted_shape);
  dense_last_axis(name, tensor);
}

void Checker::output(const char* name, const Tensor& tensor, std::initializer_list<DType> dtypes,
                     std::initializer_list<int64_t> wanted_shape) const {
  input(name, tensor, dtypes, wanted_shape);
  writable(name, tensor);
}

IndexView Checker::indices(const char* name, const Tensor& tensor, int64_t size) const {
  on_device(name, tensor);
  return host_or_device_indices(name, tensor, size);
}

IndexView Checker::host_or_device_indices(const char* name, const Tensor& tensor,
                                          int64_t size) const {
  if (tensor.device.is_cuda()) on_device(name, tensor);
  dtype(name, tensor, {DType::kInt32, DType::kInt64});
  shape(name, tensor, {size});
  return {tensor.data, tensor.shape[0], tensor.strides[0], tensor.dtype == DType::kInt64, true};
}

IndexView Checker::row_count(const char* name, const Tensor& tensor) const {
  if (!tensor.present()) return {};
  on_device(name, tensor);
  dtype(name, tensor, {DType::kInt32, DType::kInt64, DType::kUInt32});
  if (tensor.numel() != 1) fail(name, "have one element", "shape " + shape_text(tensor));
  return {tensor.data, 1, 1, tensor.dtype == DType::kInt64, true};
}

}  // namespace octavo
