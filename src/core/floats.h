// The 16-bit float types on the host. Conversions round to nearest even and keep NaN, infinities
// and subnormals.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "octavo/tensor.h"

namespace octavo {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

inline float to_float(float x) { return x; }

inline float to_float(BFloat16 x) { return std::bit_cast<float>(uint32_t{x.bits} << 16); }

inline float to_float(Half x) {
  const uint32_t sign = (x.bits & 0x8000U) << 16;
  const uint32_t rest = x.bits & 0x7FFFU;
  uint32_t magnitude = (rest << 13) + ((127 - 15) << 23);
  if (rest >= 0x7C00) magnitude |= 0x7F800000;
  if (rest < 0x0400) magnitude = std::bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24F);
  return std::bit_cast<float>(sign | magnitude);
}

template <class T>
T from_float(float x) {
  static_assert(std::is_same_v<T, float>);
  return x;
}

template <>
inline BFloat16 from_float<BFloat16>(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  const bool nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  return {static_cast<uint16_t>((nan ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
}

template <>
inline Half from_float<Half>(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  uint32_t rest = 0;
  if (magnitude >= std::bit_cast<uint32_t>(0x1p16F)) {
    rest = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  } else if (magnitude < std::bit_cast<uint32_t>(0x1p-14F)) {
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    rest = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7FF;
  } else {
    rest = (magnitude - ((127 - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  }
  return {static_cast<uint16_t>((bits >> 16 & 0x8000) | rest)};
}

// Calls body(T{}) with the host type of float32, float16 or bfloat16.
template <class Body>
decltype(auto) with_host_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat16) return body(Half{});
  return body(BFloat16{});
}

}  // namespace octavo
