// Memory of float, Half or BFloat16 as vectors of float, for any float tag `d` and any alignment.
// Conversions match those of core/floats.h. Include after hwy/highway.h.
#if defined(OCTAVO_SIMD_CONVERT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OCTAVO_SIMD_CONVERT_INL_H
#undef OCTAVO_SIMD_CONVERT_INL_H
#else
#define OCTAVO_SIMD_CONVERT_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <cstring>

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
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>{}, bits));
  } else {
    float lanes[hn::MaxLanes(D{})];
    for (size_t i = 0; i < hn::Lanes(d); ++i) lanes[i] = to_float(from[i]);
    return hn::LoadU(d, lanes);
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
