// Small helpers for code that compiles for both the host and the device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define OCTAVO_HD __host__ __device__ __forceinline__
#else
#define OCTAVO_HD inline
#endif

namespace octavo {

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;
inline constexpr float kInfinity = __builtin_huge_valf();

template <class T>
OCTAVO_HD constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
OCTAVO_HD constexpr T round_up(T a, T step) {
  return ceil_div(a, step) * step;
}

template <class T>
OCTAVO_HD constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <class T>
OCTAVO_HD constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

template <class T>
OCTAVO_HD constexpr T clamp_to(T x, T low, T high) {
  return min_of(max_of(x, low), high);
}

// Division by a run-time constant as a multiply and a shift, exact for 0 <= n < 2^31.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value) : value_(value) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    const uint64_t excess = (uint64_t{1} << shift_) - value;
    magic_ = static_cast<uint32_t>((excess << 32) / value + 1);
  }

  OCTAVO_HD int value() const { return value_; }
  OCTAVO_HD int divide(int n) const {
    const auto high = static_cast<uint32_t>((uint64_t{magic_} * static_cast<uint32_t>(n)) >> 32);
    return static_cast<int>((high + n) >> shift_);
  }

 private:
  int value_ = 1;
  uint32_t magic_ = 1;
  int shift_ = 0;
};

}  // namespace octavo
