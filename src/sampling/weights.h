// Scores (logits or probabilities), their weights relative to the best token, and sums of weights.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/portable.h"

namespace octavo::sampling {

// A sum of weights in fixed point. Integer sums do not depend on their order, and a draw below the
// total always lands on a token. The longest row sums to at most 2^62.
using Mass = uint64_t;
inline constexpr float kMassOfBest = 0x1p40F;

OCTAVO_HD Mass to_mass(float weight) { return static_cast<Mass>(weight * kMassOfBest); }

// At least 1, so that the best token, which has nothing above it, stays below every share.
OCTAVO_HD Mass share_of(Mass whole, float share) {
  return max_of<Mass>(static_cast<Mass>(static_cast<double>(whole) * share), 1);
}

struct Token {
  int id;
  float score;
};

// score -> weight, for scores from Scale::lowest() up to the reference.
struct Weigher {
  float origin;
  float factor;
  bool linear;

  OCTAVO_HD float operator()(float score) const {
#ifdef __CUDA_ARCH__
    // Never fused with the caller's addition, so that every copy of a loop gives the same bits.
    float x = __fmul_rn(score - origin, factor);
    if (!linear) asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
#else
    float x = (score - origin) * factor;
    if (!linear) x = std::exp2(x);
#endif
    return x;
  }
};

// What the scores of a row mean.
struct Scale {
  float bits_per_logit = kLog2E;
  bool linear = false;  // They are probabilities.

  // Tokens below this score, and NaN, do not exist.
  OCTAVO_HD float lowest() const { return linear ? FLT_MIN : -FLT_MAX; }
  // Whether weights relative to `best` can be computed. If not, the first best token takes all.
  OCTAVO_HD bool can_weigh(float best) const { return best <= (linear ? 0x1p120F : FLT_MAX); }

  OCTAVO_HD Weigher relative_to(float reference) const {
#ifdef __CUDA_ARCH__
    float inverse = reference;
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(inverse));
#else
    const float inverse = 1.0F / reference;
#endif
    return {linear ? 0.0F : reference, linear ? inverse : bits_per_logit, linear};
  }

  // The score that has `weight`, from 0 to 1, relative to `best`.
  OCTAVO_HD float score_at(float weight, float best) const {
    return fmaxf(linear ? best * weight : best + log2f(weight) / bits_per_logit, lowest());
  }

  OCTAVO_HD float log_weight(float score, float best) const {
    return linear ? logf(score / best) : (score - best) * bits_per_logit * kLn2;
  }
};

}  // namespace octavo::sampling
