// The arithmetic of merging attention states, on the host and the device.
#pragma once

#include <cmath>

#include "core/portable.h"

namespace octavo {

// A running softmax over the LSEs of the states.
class Weigher {
 public:
  // The new total is total * of_total + v * of_state.
  struct Weights {
    float of_total;
    float of_state;
  };

  OCTAVO_HD explicit Weigher(float to_base2) : to_base2_(to_base2) {}

  static OCTAVO_HD bool is_empty(float lse) { return fabsf(lse) == kInfinity; }

  // Takes a state that is not empty.
  OCTAVO_HD Weights add(float lse) {
    const float lesser = exp2f(-fabsf(lse - max_) * to_base2_);
    const Weights weights = lse > max_ ? Weights{lesser, 1.0F} : Weights{1.0F, lesser};
    max_ = max_of(max_, lse);
    sum_ = sum_ * weights.of_total + weights.of_state;
    return weights;
  }

  // Turns the total into the merged values.
  OCTAVO_HD float normalizer() const { return sum_ == 0.0F ? 0.0F : 1.0F / sum_; }
  OCTAVO_HD float lse() const { return max_ + log2f(sum_) / to_base2_; }

 private:
  float to_base2_;
  float max_ = -kInfinity;
  float sum_ = 0.0F;
};

}  // namespace octavo
