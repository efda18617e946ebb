#include "simd/dispatch.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>

#include "core/checker.h"

namespace octavo::simd {
namespace {

constexpr std::array<const char*, 3> kNames{"baseline", "avx2", "avx512"};

Target best_of_cpu() {
#if defined(__x86_64__)
  // Every CPU with AVX2, FMA and BMI2 also has the F16C that Highway's AVX2 target uses.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return Target::kBaseline;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  return avx512 ? Target::kAvx512 : Target::kAvx2;
#else
  return Target::kBaseline;
#endif
}

Target chosen() {
  const char* cap = std::getenv("OCTAVO_SIMD");
  if (cap == nullptr || *cap == '\0') return best_of_cpu();
  const auto* named = std::find(kNames.begin(), kNames.end(), std::string(cap));
  if (named == kNames.end()) {
    Checker("octavo", {}).fail("OCTAVO_SIMD", "be baseline, avx2 or avx512", cap);
  }
  return std::min(best_of_cpu(), static_cast<Target>(named - kNames.begin()));
}

}  // namespace

Target target() {
  static const Target kTarget = chosen();
  return kTarget;
}

const char* target_name() { return kNames[static_cast<size_t>(target())]; }

}  // namespace octavo::simd
