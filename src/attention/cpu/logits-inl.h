// General logits, a vector at a time. Include after hwy/highway.h.
#if defined(OCTAVO_ATTENTION_CPU_LOGITS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OCTAVO_ATTENTION_CPU_LOGITS_INL_H
#undef OCTAVO_ATTENTION_CPU_LOGITS_INL_H
#else
#define OCTAVO_ATTENTION_CPU_LOGITS_INL_H
#endif

#include <hwy/highway.h>

#include "attention/logits.h"
#include "simd/convert-inl.h"
#include "simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::attention::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
namespace sv = simd::HWY_NAMESPACE;
using sv::Floats;
using sv::kLanes;

using IntTag = hn::RebindToSigned<sv::Tag>;

// Turns a vector of products into logits. `distance` is the key's position less the query's.
HWY_INLINE void make_logits(float* scores, LogitScale scale, Floats slope,
                            hn::Vec<IntTag> distance) {
  const sv::Tag d;
  Floats logits = hn::Mul(hn::Load(d, scores), hn::Set(d, scale.scale));
  if (scale.cap != 0) logits = hn::Mul(sv::tanh(d, logits), hn::Set(d, scale.cap));
  hn::Store(hn::MulAdd(slope, hn::ConvertTo(d, distance), logits), d, scores);
}

}  // namespace octavo::attention::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
