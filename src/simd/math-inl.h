// Vector exponentials and lane reductions, for any float tag `d`. Include after hwy/highway.h.
#if defined(OCTAVO_SIMD_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OCTAVO_SIMD_MATH_INL_H
#undef OCTAVO_SIMD_MATH_INL_H
#else
#define OCTAVO_SIMD_MATH_INL_H
#endif

#include <hwy/highway.h>

#include <initializer_list>

#include "core/portable.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

namespace detail {

// Adding this rounds a float to an integer n, and leaves n + 127 in the low bits of the sum.
inline constexpr float kRounder = 0x1.8p23F + 127;

// 2^(n + fraction), for |fraction| <= 0.5 and biased = n + kRounder with n from -127 to 128, which
// stand for 0 and infinity. The polynomial minimises the largest relative error.
template <class D>
HWY_INLINE hn::Vec<D> exp2_of_parts(D d, hn::Vec<D> biased, hn::Vec<D> fraction) {
  auto sum = hn::MulAdd(hn::Set(d, 1.32647271e-03F), fraction, hn::Set(d, 9.67151286e-03F));
  sum = hn::MulAdd(sum, fraction, hn::Set(d, 5.55073375e-02F));
  sum = hn::MulAdd(sum, fraction, hn::Set(d, 2.40222421e-01F));
  sum = hn::MulAdd(sum, fraction, hn::Set(d, 6.93146978e-01F));
  sum = hn::MulAdd(sum, fraction, hn::Set(d, 1.0F));
  const auto power = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<D>{}, biased));
  return hn::Mul(sum, hn::BitCast(d, power));
}

// Unlike Min and Max, keeps NaN on every target.
template <class D>
HWY_INLINE hn::Vec<D> clamp(D d, hn::Vec<D> x, float low, float high) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  // These instructions give their second operand when either is NaN.
  return hn::Min(hn::Set(d, high), hn::Max(hn::Set(d, low), x));
#else
  x = hn::IfThenElse(hn::Lt(x, hn::Set(d, low)), hn::Set(d, low), x);
  return hn::IfThenElse(hn::Gt(x, hn::Set(d, high)), hn::Set(d, high), x);
#endif
}

#if HWY_TARGET != HWY_SCALAR
// Stores the sum of the blocks of four lanes.
template <class D>
HWY_INLINE void store_sum_of_blocks(D d, hn::Vec<D> x, float* to) {
  if constexpr (hn::MaxLanes(D{}) == 4) {
    hn::StoreU(x, d, to);
  } else {
    const hn::Half<D> half;
    store_sum_of_blocks(half, hn::Add(hn::LowerHalf(half, x), hn::UpperHalf(half, x)), to);
  }
}

// In each block: a0 + a2, b0 + b2, a1 + a3, b1 + b3.
template <class V>
HWY_INLINE V fold_pair(V a, V b) {
  const hn::DFromV<V> d;
  return hn::Add(hn::InterleaveLower(d, a, b), hn::InterleaveUpper(d, a, b));
}
#endif

}  // namespace detail

// 2^x within a relative 3e-7. Exactly 1 at 0; exactly 0 below -126.5, -inf included; infinite above
// 127.5; NaN for NaN.
template <class D>
HWY_INLINE hn::Vec<D> exp2(D d, hn::Vec<D> x) {
  const auto rounder = hn::Set(d, detail::kRounder);
  x = detail::clamp(d, x, -127.0F, 128.0F);
  const auto biased = hn::Add(x, rounder);
  return detail::exp2_of_parts(d, biased, hn::Sub(x, hn::Sub(biased, rounder)));
}

// e^x, as accurate as exp2. Exactly 0 below -87.7; infinite above 88.4.
template <class D>
HWY_INLINE hn::Vec<D> exp(D d, hn::Vec<D> x) {
  // ln 2 in two parts, the first so short that its product with n is exact.
  constexpr float kLn2High = 0.693359375F;
  constexpr float kLn2Low = -2.12194440e-4F;
  const auto rounder = hn::Set(d, detail::kRounder);
  const auto log2e = hn::Set(d, kLog2E);
  x = detail::clamp(d, x, -127 * kLn2, 128 * kLn2);
  const auto biased = hn::MulAdd(x, log2e, rounder);
  const auto n = hn::Sub(biased, rounder);
  const auto rest =
      hn::NegMulAdd(n, hn::Set(d, kLn2Low), hn::NegMulAdd(n, hn::Set(d, kLn2High), x));
  return detail::exp2_of_parts(d, biased, hn::Mul(rest, log2e));
}

// tanh x within a relative 1e-6, near 0 too, where a large soft cap puts every logit.
template <class D>
HWY_INLINE hn::Vec<D> tanh(D d, hn::Vec<D> x) {
  const auto one = hn::Set(d, 1.0F);
  const auto size = hn::Abs(x);
  const auto decay = exp2(d, hn::Mul(size, hn::Set(d, -2 * kLog2E)));
  const auto far = hn::CopySignToAbs(hn::Div(hn::Sub(one, decay), hn::Add(one, decay)), x);
  const auto square = hn::Mul(x, x);
  auto series = hn::MulAdd(hn::Set(d, 62.0F / 2835), square, hn::Set(d, -17.0F / 315));
  series = hn::MulAdd(series, square, hn::Set(d, 2.0F / 15));
  series = hn::MulAdd(series, square, hn::Set(d, -1.0F / 3));
  const auto near = hn::MulAdd(hn::Mul(series, square), x, x);
  return hn::IfThenElse(hn::Lt(size, hn::Set(d, 0.35F)), near, far);
}

template <class D>
HWY_INLINE float sum_of_lanes(D d, hn::Vec<D> x) {
  return hn::GetLane(hn::SumOfLanes(d, x));
}

// Stores the sum of the lanes of each of four whole vectors, with half the work of four calls
// above.
template <class V>
HWY_INLINE void store_four_sums(V a, V b, V c, V d, float* to) {
#if HWY_TARGET == HWY_SCALAR
  for (const V x : {a, b, c, d}) *to++ = hn::GetLane(x);
#else
  const V blocks = detail::fold_pair(detail::fold_pair(a, c), detail::fold_pair(b, d));
  detail::store_sum_of_blocks(hn::DFromV<V>{}, blocks, to);
#endif
}

template <class D>
HWY_INLINE float max_of_lanes(D d, hn::Vec<D> x) {
  return hn::GetLane(hn::MaxOfLanes(d, x));
}

}  // namespace octavo::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
