// RMSNorm and LayerNorm over the last axis.
#pragma once

#include "octavo/quant_scale.h"
#include "octavo/tensor.h"

namespace octavo {

/// All arithmetic is float32. At the same alignment, a row gives the same bits in any batch.
struct NormArgs {
  /// float32, float16 or bfloat16: [width], [tokens, width] or [tokens, heads, width]. More axes
  /// are taken if those between the first and the last can be viewed as one.
  Tensor x;
  /// Optional, shaped and typed as `x`. Becomes x + residual, and that sum is what is normalised.
  Tensor residual;
  Tensor weight;  ///< [width]: the dtype of `x`, or float32.
  Tensor bias;    ///< Optional, [width]: the dtype of `weight`.
  Tensor out;     ///< Shaped as `x`: its dtype, or FP8. May be `x` itself.
  float eps = 1e-6F;
  float weight_offset = 0.0F;  ///< Added to each weight: 1 for Gemma.
  QuantScale quant_scale;
  Tensor num_rows;  ///< Optional: one integer on the device. Later tokens are left untouched.
};

/// out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset) + bias
void rms_norm(const NormArgs& args, Stream stream = nullptr);

/// The same on x - mean(x).
void layer_norm(const NormArgs& args, Stream stream = nullptr);

}  // namespace octavo
