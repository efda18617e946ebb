// Gated activations.
#pragma once

#include <cstdint>

#include "octavo/quant_scale.h"
#include "octavo/tensor.h"

namespace octavo {

enum class Activation : uint8_t {
  kSilu,
  kGelu,      ///< By the error function.
  kGeluTanh,  ///< The tanh approximation.
};

struct ActivationArgs {
  /// float32, float16 or bfloat16, with axes as NormArgs::x. Each row is a gate of `width`
  /// elements, then as many that it multiplies.
  Tensor x;
  Tensor out;  ///< [..., width]: the dtype of `x`, or FP8. May be either half of `x`.
  QuantScale quant_scale;
  Tensor num_rows;  ///< Optional: one integer on the device. Later tokens are left untouched.
};

/// out = activation(x[..., :width]) * x[..., width:], computed in float32.
void activate_and_mul(Activation activation, const ActivationArgs& args, Stream stream = nullptr);

}  // namespace octavo
