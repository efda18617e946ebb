#include "octavo/tensor.h"

#include <algorithm>

#include "core/checker.h"

namespace octavo {
namespace {

struct DTypeFacts {
  const char* name;
  int bytes;
};

// In the order of DType.
constexpr std::array<DTypeFacts, 13> kDTypes{{{"float32", 4},
                                              {"float16", 2},
                                              {"bfloat16", 2},
                                              {"float8_e4m3fn", 1},
                                              {"float8_e5m2", 1},
                                              {"int32", 4},
                                              {"int64", 8},
                                              {"uint8", 1},
                                              {"uint32", 4},
                                              {"uint64", 8},
                                              {"bool", 1},
                                              {"float64", 8},
                                              {"another dtype", 0}}};
static_assert(kDTypes.size() == static_cast<size_t>(DType::kOther) + 1);

void check_range(const char* name, int64_t value, int low, int high) {
  Checker("Tensor", {}).range(name, value, low, high);
}

}  // namespace

int element_bytes(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].bytes; }

const char* dtype_name(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].name; }

Tensor Tensor::dense(void* data, DType dtype, std::initializer_list<int64_t> shape, Device device) {
  check_range("rank", std::ssize(shape), 0, kMaxRank);
  Tensor view{data, dtype, device, static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), view.shape.begin());
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= view.shape[axis];
  }
  return view;
}

int64_t Tensor::numel() const {
  int64_t count = present() ? 1 : 0;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

bool Tensor::is_dense() const {
  int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != stride) return numel() == 0;
    stride *= shape[axis];
  }
  return true;
}

Tensor Tensor::select(int axis, int64_t index) const {
  check_range("axis", axis, 0, rank - 1);
  Tensor view = *this;
  if (data != nullptr) {
    view.data = static_cast<char*>(data) + index * strides[axis] * element_bytes(dtype);
  }
  --view.rank;
  for (int i = axis; i < view.rank; ++i) {
    view.shape[i] = shape[i + 1];
    view.strides[i] = strides[i + 1];
  }
  return view;
}

Tensor Tensor::unsqueeze(int axis) const {
  check_range("rank", rank + 1, 1, kMaxRank);
  check_range("axis", axis, 0, rank);
  Tensor view = *this;
  ++view.rank;
  for (int i = axis; i < rank; ++i) {
    view.shape[i + 1] = shape[i];
    view.strides[i + 1] = strides[i];
  }
  view.shape[axis] = 1;
  view.strides[axis] = 0;
  return view;
}

}  // namespace octavo
