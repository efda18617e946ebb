// The 8-bit float types on the host. Every value, NaN and e5m2's infinities too, is also a Half.
#pragma once

#include <cstdint>

#include "core/floats.h"

namespace octavo {

struct Float8E4M3 {
  uint8_t bits;
};

struct Float8E5M2 {
  uint8_t bits;
};

inline float to_float(Float8E5M2 x) { return to_float(Half{static_cast<uint16_t>(x.bits << 8)}); }

inline float to_float(Float8E4M3 x) {
  // The same fields in a Half, whose bias is 8 more.
  const int rest = (x.bits & 0x7F) == 0x7F ? 0x7E00 : (x.bits & 0x7F) << 7;
  return 256.0F * to_float(Half{static_cast<uint16_t>((x.bits & 0x80) << 8 | rest)});
}

// As with_host_type, and for the two FP8 types as well.
template <class Body>
decltype(auto) with_stored_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat8E4M3) return body(Float8E4M3{});
  if (dtype == DType::kFloat8E5M2) return body(Float8E5M2{});
  return with_host_type(dtype, body);
}

}  // namespace octavo
