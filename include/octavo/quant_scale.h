// The scale of a quantised output.
#pragma once

#include "octavo/tensor.h"

namespace octavo {

/// An op stores its result divided by this, so the stored value times the scale gives the result
/// back. FP8 outputs round to nearest even and saturate at their largest finite value.
struct QuantScale {
  float value = 1.0F;  ///< Positive and finite.
  Tensor tensor;       ///< Optional: one float32 on the op's device, which multiplies `value`.
};

}  // namespace octavo
