// The scale of a quantised output.
#pragma once

#include "octavo/tensor.h"

namespace octavo {

/// An op stores its result divided by this, so the stored value times the scale gives the result
/// back. FP8 outputs round to nearest even and saturate at their largest finite value.
struct QuantScale {
  float value = 1.0F;  ///< Positive and finite.
  /// Optional: one float32 on the op's device, which multiplies `value`. RoPE and the appends also
  /// take one for each head.
  Tensor tensor;
};

}  // namespace octavo
