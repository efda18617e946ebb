#include "sampling/cpu/passes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "sampling/cpu/passes.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstring>

#include "simd/convert-inl.h"
#include "simd/dispatch.h"
#include "simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::sampling::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
namespace sv = simd::HWY_NAMESPACE;

static_assert(sv::kLanes <= 16 && kGroupTokens % sv::kLanes == 0);
constexpr uint32_t kLaneBits[16] = {0x1,   0x2,   0x4,   0x8,   0x10,   0x20,   0x40,   0x80,
                                    0x100, 0x200, 0x400, 0x800, 0x1000, 0x2000, 0x4000, 0x8000};

template <class T>
HWY_INLINE sv::Floats load_or(const T* row, int token, int length, float fill) {
  const sv::Tag d;
  return token < length ? sv::load_n(d, row + token, length - token, fill) : hn::Set(d, fill);
}

// kPlain: a whole group with no mask and nothing to subtract.
template <bool kPlain, class T>
HWY_INLINE float stage_group(const Source& source, int first, float* staged, bool& saw_nan) {
  const sv::Tag d;
  const hn::RebindToUnsigned<sv::Tag> du;
  const auto* scores = static_cast<const T*>(source.scores);
  const auto* minus = static_cast<const T*>(source.minus);
  const sv::Floats nothing = hn::Set(d, -kInfinity);
  uint64_t allowed = ~uint64_t{0};
  if (!kPlain && source.allowed != nullptr) {
    std::memcpy(&allowed, source.allowed + first / 8,
                std::min(8, ceil_div(source.length - first, 8)));
  }
  sv::Floats best = nothing;
  auto all_numbers = hn::Eq(best, best);
  for (int i = 0; i < kGroupTokens; i += sv::kLanes) {
    sv::Floats x;
    if constexpr (kPlain) {
      x = sv::load(d, scores + first + i);
    } else {
      x = load_or(scores, first + i, source.length, -kInfinity);
      if (minus != nullptr) x = hn::Sub(x, load_or(minus, first + i, source.length, 0));
      const auto bits = hn::Set(du, static_cast<uint32_t>(allowed >> i));
      x = hn::IfThenElse(hn::RebindMask(d, hn::TestBit(bits, hn::LoadU(du, kLaneBits))), x,
                         nothing);
    }
    const auto is_number = hn::Eq(x, x);
    all_numbers = hn::And(all_numbers, is_number);
    x = hn::IfThenElse(is_number, x, nothing);
    best = hn::Max(best, x);
    hn::StoreU(x, d, staged + first + i);
  }
  saw_nan |= !hn::AllTrue(d, all_numbers);
  return sv::max_of_lanes(d, best);
}

template <class T>
bool stage_as(const Source& source, float* staged, float* group_max) {
  const bool plain = source.allowed == nullptr && source.minus == nullptr;
  bool saw_nan = false;
  for (int first = 0; first < source.length; first += kGroupTokens) {
    *group_max++ = plain && first + kGroupTokens <= source.length
                       ? stage_group<true, T>(source, first, staged, saw_nan)
                       : stage_group<false, T>(source, first, staged, saw_nan);
  }
  return saw_nan;
}

HWY_INLINE sv::Floats weights_of(sv::Floats scores, const Weigher& weigh) {
  const sv::Tag d;
  const auto x = hn::Mul(hn::Sub(scores, hn::Set(d, weigh.origin)), hn::Set(d, weigh.factor));
  return weigh.linear ? x : sv::exp2(d, x);
}

template <class T>
void write_as(const float* staged, int length, float floor, const Weigher* weigh, float factor,
              void* out) {
  const sv::Tag d;
  const sv::Floats dropped = hn::Set(d, weigh != nullptr ? 0.0F : -kInfinity);
  for (int i = 0; i < length; i += sv::kLanes) {
    const sv::Floats x = hn::LoadU(d, staged + i);
    const auto keeps = hn::Ge(x, hn::Set(d, floor));
    sv::Floats y = x;
    if (weigh != nullptr && !hn::AllFalse(d, keeps)) {
      y = hn::Mul(weights_of(x, *weigh), hn::Set(d, factor));
    }
    sv::store_n(d, hn::IfThenElse(keeps, y, dropped), static_cast<T*>(out) + i, length - i);
  }
}

}  // namespace

bool stage_row(const Source& source, float* staged, float* group_max) {
  return with_host_type(source.dtype,
                        [&]<class T>(T) { return stage_as<T>(source, staged, group_max); });
}

Mass weigh_row(const float* staged, const float* group_max, int num_groups, float floor,
               Weigher weigh, Mass* group_mass) {
  const sv::Tag d;
  Mass total = 0;
  for (int group = 0; group < num_groups; ++group, staged += kGroupTokens) {
    group_mass[group] = 0;
    if (group_max[group] < floor) continue;
    sv::Floats sum = hn::Zero(d);
    for (int i = 0; i < kGroupTokens; i += sv::kLanes) {
      const sv::Floats x = hn::LoadU(d, staged + i);
      sum = hn::Add(sum, hn::IfThenElseZero(hn::Ge(x, hn::Set(d, floor)), weights_of(x, weigh)));
    }
    total += group_mass[group] = to_mass(sv::sum_of_lanes(d, sum));
  }
  return total;
}

void write_row(const float* staged, int length, float floor, const Weigher* weigh, float factor,
               DType dtype, void* out) {
  with_host_type(dtype,
                 [&]<class T>(T) { write_as<T>(staged, length, floor, weigh, factor, out); });
}

}  // namespace octavo::sampling::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace octavo::sampling::cpu {

bool stage(const Source& source, float* staged, float* group_max) {
  return OCTAVO_SIMD_DISPATCH(stage_row)(source, staged, group_max);
}

Mass weigh_groups(const float* staged, const float* group_max, int num_groups, float floor,
                  const Weigher& weigh, Mass* group_mass) {
  return OCTAVO_SIMD_DISPATCH(weigh_row)(staged, group_max, num_groups, floor, weigh, group_mass);
}

void write_from(const float* staged, int length, float floor, const Weigher* weigh, float factor,
                DType dtype, void* out) {
  OCTAVO_SIMD_DISPATCH(write_row)(staged, length, floor, weigh, factor, dtype, out);
}

}  // namespace octavo::sampling::cpu
#endif
