// Non-owning tensor views: the currency of the C++ API.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace octavo {

enum class DType : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E4M3,
  kFloat8E5M2,
  kInt32,
  kInt64,
  kUInt8,
  kUInt32,
  kUInt64,
  kBool,
  kFloat64,
  kOther,  // Anything that no op takes. Ops refuse it by name.
};

/// Bytes in one element; 0 for kOther.
int element_bytes(DType dtype);
/// The name that torch gives the type, such as "bfloat16".
const char* dtype_name(DType dtype);

enum class DeviceType : uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  bool is_cuda() const { return type == DeviceType::kCuda; }
  bool operator==(const Device&) const = default;
};

/// A `cudaStream_t`. Null is the default stream. Ops on the CPU ignore it.
using Stream = void*;

/// A strided view of memory that the caller owns. A default-constructed view is "absent", which
/// is how optional arguments are left out.
struct Tensor {
  static constexpr int kMaxRank = 6;

  void* data = nullptr;
  DType dtype = DType::kOther;
  Device device;
  int rank = -1;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};  ///< In elements.

  /// A row-major view without gaps.
  static Tensor dense(void* data, DType dtype, std::initializer_list<int64_t> shape,
                      Device device = {});

  bool present() const { return rank >= 0; }
  int64_t numel() const;
  bool is_dense() const;
  /// The view at `index` along `axis`, without that axis.
  Tensor select(int axis, int64_t index) const;
  /// The view with a new axis of length 1 before `axis`.
  Tensor unsqueeze(int axis) const;
};

}  // namespace octavo
