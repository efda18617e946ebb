// Memory of float, Half, BFloat16 or FP8 as vectors of float, for any float tag `d` and any
// alignment. Conversions match core/floats.h and core/float8.h. Include after hwy/highway.h.
#if defined(OCTAVO_SIMD_CONVERT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OCTAVO_SIMD_CONVERT_INL_H
#undef OCTAVO_SIMD_CONVERT_INL_H
#else
#define OCTAVO_SIMD_CONVERT_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <cstring>

#include "core/float8.h"
#include "core/floats.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// The widest vector of float.
using Tag = hn::ScalableTag<float>;
using Floats = hn::Vec<Tag>;
inline constexpr int kLanes = static_cast<int>(hn::MaxLanes(Tag{}));

// Highway's emulated float16 conversions truncate and lose infinities, so only F16C's are used.
inline constexpr bool kHasF16C = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;

namespace detail {

template <class D, class T>
HWY_INLINE hn::Vec<D> load_one_by_one(D d, const T* from) {
  float lanes[hn::MaxLanes(D{})];
  for (size_t i = 0; i < hn::Lanes(d); ++i) lanes[i] = to_float(from[i]);
  return hn::LoadU(d, lanes);
}

// Bytes, sign-extended to 16 bits.
template <class D>
HWY_INLINE auto load_bytes(D /*d*/, const void* from) {
  const auto bytes = hn::LoadU(hn::Rebind<int8_t, D>{}, static_cast<const int8_t*>(from));
  return hn::PromoteTo(hn::Rebind<int16_t, D>{}, bytes);
}

template <class D, class Bits>
HWY_INLINE hn::Vec<D> from_half_bits(D d, Bits bits) {
  return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>{}, bits));
}

// Rounds to nearest even, saturates at `largest` and keeps NaN, as the GPU's conversion does.
template <int kMantissaBits, int kBias, class D>
HWY_INLINE void store_float8(D d, hn::Vec<D> value, float largest, void* to) {
  constexpr int kDropped = 23 - kMantissaBits;
  const hn::RebindToSigned<D> di;
  const hn::Rebind<uint8_t, D> d8;
  const auto magnitude = hn::Min(hn::Abs(value), hn::Set(d, largest));
  const auto bits = hn::BitCast(di, magnitude);
  const auto odd = hn::And(hn::ShiftRight<kDropped>(bits), hn::Set(di, 1));
  const auto rebias = hn::Set(di, (1 << (kDropped - 1)) - 1 - ((127 - kBias) << 23));
  const auto normal = hn::ShiftRight<kDropped>(hn::Add(hn::Add(bits, rebias), odd));
  // Floats near this one are as far apart as the subnormals, so the addition does the rounding.
  const auto rounder = hn::Set(di, (128 - kBias + kDropped) << 23);
  const auto subnormal =
      hn::Sub(hn::BitCast(di, hn::Add(magnitude, hn::BitCast(d, rounder))), rounder);
  auto code = hn::IfThenElse(hn::Lt(bits, hn::Set(di, (128 - kBias) << 23)), subnormal, normal);
  code = hn::IfThenElse(hn::RebindMask(di, hn::Eq(value, value)), code, hn::Set(di, 0x7F));
  const auto sign = hn::And(hn::ShiftRight<24>(hn::BitCast(di, value)), hn::Set(di, 0x80));
  hn::StoreU(hn::DemoteTo(d8, hn::Or(code, sign)), d8, static_cast<uint8_t*>(to));
}

}  // namespace detail

template <class D>
HWY_INLINE hn::Vec<D> load(D d, const float* from) {
  return hn::LoadU(d, from);
}

template <class D>
HWY_INLINE hn::Vec<D> load(D d, const BFloat16* from) {
  const auto bits = hn::LoadU(hn::Rebind<uint16_t, D>{}, reinterpret_cast<const uint16_t*>(from));
  return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::Rebind<int32_t, D>{}, bits)));
}

template <class D>
HWY_INLINE hn::Vec<D> load(D d, const Half* from) {
  if constexpr (kHasF16C) {
    const auto bits = hn::LoadU(hn::Rebind<uint16_t, D>{}, reinterpret_cast<const uint16_t*>(from));
    return detail::from_half_bits(d, bits);
  } else {
    return detail::load_one_by_one(d, from);
  }
}

template <class D>
HWY_INLINE hn::Vec<D> load(D d, const Float8E5M2* from) {
  if constexpr (kHasF16C) {
    return detail::from_half_bits(d, hn::ShiftLeft<8>(detail::load_bytes(d, from)));
  } else {
    return detail::load_one_by_one(d, from);
  }
}

template <class D>
HWY_INLINE hn::Vec<D> load(D d, const Float8E4M3* from) {
  if constexpr (kHasF16C) {
    const hn::Rebind<int16_t, D> d16;
    // Bit 14 is a copy of the sign. It must be 0 in a number and 1 in NaN, the only code in which
    // adding one carries into it.
    const auto bits = hn::ShiftLeft<7>(detail::load_bytes(d, from));
    const auto flip = hn::And(hn::Add(bits, hn::Set(d16, 0x80)), hn::Set(d16, 0x4000));
    return hn::Mul(detail::from_half_bits(d, hn::Xor(bits, flip)), hn::Set(d, 256.0F));
  } else {
    return detail::load_one_by_one(d, from);
  }
}

template <class D>
HWY_INLINE void store(D d, hn::Vec<D> value, float* to) {
  hn::StoreU(value, d, to);
}

template <class D>
HWY_INLINE void store(D /*d*/, hn::Vec<D> value, BFloat16* to) {
  const hn::RebindToUnsigned<D> du;
  const hn::Rebind<uint16_t, D> d16;
  const auto bits = hn::BitCast(du, value);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1));
  const auto rounded = hn::Add(hn::Add(bits, hn::Set(du, 0x7FFF)), odd);
  const auto quiet_nan = hn::Or(bits, hn::Set(du, 0x400000));
  const auto high = hn::ShiftRight<16>(
      hn::IfThenElse(hn::RebindMask(du, hn::Eq(value, value)), rounded, quiet_nan));
  hn::StoreU(hn::DemoteTo(d16, hn::BitCast(hn::RebindToSigned<D>{}, high)), d16,
             reinterpret_cast<uint16_t*>(to));
}

template <class D>
HWY_INLINE void store(D d, hn::Vec<D> value, Half* to) {
  if constexpr (kHasF16C) {
    const hn::Rebind<uint16_t, D> d16;
    const auto halves = hn::DemoteTo(hn::Rebind<hwy::float16_t, D>{}, value);
    hn::StoreU(hn::BitCast(d16, halves), d16, reinterpret_cast<uint16_t*>(to));
  } else {
    float lanes[hn::MaxLanes(D{})];
    hn::StoreU(value, d, lanes);
    for (size_t i = 0; i < hn::Lanes(d); ++i) to[i] = from_float<Half>(lanes[i]);
  }
}

template <class D>
HWY_INLINE void store(D d, hn::Vec<D> value, Float8E4M3* to) {
  detail::store_float8<3, 7>(d, value, 448.0F, to);
}

template <class D>
HWY_INLINE void store(D d, hn::Vec<D> value, Float8E5M2* to) {
  detail::store_float8<2, 15>(d, value, 57344.0F, to);
}

// Reads the first `count` elements, at most a vector, and gives the other lanes `fill`.
template <class D, class T>
HWY_INLINE hn::Vec<D> load_n(D d, const T* from, int64_t count, float fill = 0.0F) {
  if (HWY_LIKELY(count >= static_cast<int64_t>(hn::Lanes(d)))) return load(d, from);
  T part[hn::MaxLanes(D{})] = {};
  std::memcpy(part, from, count * sizeof(T));
  return hn::IfThenElse(hn::FirstN(d, count), load(d, part), hn::Set(d, fill));
}

// Writes the first `count` lanes, at most a vector.
template <class D, class T>
HWY_INLINE void store_n(D d, hn::Vec<D> value, T* to, int64_t count) {
  if (HWY_LIKELY(count >= static_cast<int64_t>(hn::Lanes(d)))) return store(d, value, to);
  T part[hn::MaxLanes(D{})];
  store(d, value, part);
  std::memcpy(to, part, count * sizeof(T));
}

// to[i] = from[i] * scale for i below `count`.
template <class From, class To>
HWY_INLINE void convert_row(const From* from, To* to, int64_t count, float scale = 1.0F) {
  const Tag d;
  const Floats factor = hn::Set(d, scale);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(d, hn::Mul(load(d, from + i), factor), to + i);
  if (i < count) store_n(d, hn::Mul(load_n(d, from + i, count - i), factor), to + i, count - i);
}

}  // namespace octavo::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
