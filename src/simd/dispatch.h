// Run-time choice among the targets that Highway compiled. Only Highway's headers are used, so the
// library does not need libhwy when it runs.
//
// A kernel file defines HWY_TARGET_INCLUDE as its own path, includes hwy/foreach_target.h and
// hwy/highway.h, puts its functions in a namespace HWY_NAMESPACE, and under `#if HWY_ONCE` calls
// OCTAVO_SIMD_DISPATCH(function)(arguments...).
#pragma once

#include <cstdint>

namespace octavo::simd {

enum class Target : uint8_t { kBaseline, kAvx2, kAvx512 };

// The best that the CPU has. The environment variable OCTAVO_SIMD (baseline, avx2) can lower it.
Target target();
const char* target_name();

template <class Function>
Function* choose(Function* baseline, decltype(baseline) avx2, decltype(baseline) avx512) {
  if (avx512 != nullptr && target() >= Target::kAvx512) return avx512;
  if (avx2 != nullptr && target() >= Target::kAvx2) return avx2;
  return baseline;
}

}  // namespace octavo::simd

#define OCTAVO_SIMD_DISPATCH(function)                                              \
  ::octavo::simd::choose(&HWY_STATIC_DISPATCH(function), HWY_CHOOSE_AVX2(function), \
                         HWY_CHOOSE_AVX3(function))
