// Mixture of experts: routing, and the fused layer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "octavo/tensor.h"

namespace octavo {

enum class Scoring : uint8_t { kSoftmax, kSigmoid };

struct RouteArgs {
  Tensor logits;      ///< [tokens, experts]: float32, float16 or bfloat16.
  Tensor bias;        ///< Optional, [experts], of any of those: added to scores for choosing only.
  Tensor expert_ids;  ///< Output, [tokens, top_k]: int32 or int64, the best first.
  Tensor expert_weights;  ///< Output, [tokens, top_k]: float32, float16 or bfloat16.
  int top_k = 0;
  Scoring scoring = Scoring::kSoftmax;
  /// Experts are chosen from the best `top_groups` of `num_groups` equal runs. A group is worth its
  /// best score or, with a bias, the sum of its best two.
  int num_groups = 1;
  std::optional<int> top_groups;  ///< By default all.
  bool renormalize = true;        ///< Divides a token's weights by their sum.
  float scale = 1.0F;             ///< Multiplies the weights last.
  Tensor num_rows;  ///< Optional: one integer on the device. Later tokens are left untouched.
};

/// Chooses the top_k experts of each token. Ties go to the lower id, and NaN comes last.
void route(const RouteArgs& args, Stream stream = nullptr);

/// The first three are gated.
enum class ExpertActivation : uint8_t { kSilu, kGelu, kGeluTanh, kReluSquared, kIdentity };

/// The experts that one rank holds. Scales and biases are as those of GemmArgs::b.
struct Experts {
  /// [experts, 2 * inner, hidden], a gate half and an up half; without a gate, [experts, inner,
  /// hidden]. float16, bfloat16 or float8_e4m3fn.
  Tensor w1;
  Tensor w2;  ///< [experts, hidden, inner], in the dtype of `w1`.
  Tensor w1_scale;
  Tensor w2_scale;
  Tensor w1_bias;  ///< Optional: [experts, rows of w1].
  Tensor w2_bias;  ///< Optional: [experts, hidden].
  ExpertActivation activation = ExpertActivation::kSilu;
  bool up_first = false;  ///< With a gate, the up half of `w1` comes before its gate half.
  /// Optional, for SiLU; float32, one or one for each expert. With g = min(gate, limit), the
  /// activation is g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + beta).
  Tensor alpha;
  Tensor beta;
  Tensor limit;
  /// Optional, for FP8; float32, one or one for each expert. The activation is multiplied by it and
  /// rounded to FP8, so `w2_scale` includes its inverse. Without it, blocks get their own scales.
  Tensor inner_gain;
  /// These are experts `first` and onward of `total`, which by default they complete.
  int first = 0;
  std::optional<int> total;
};

struct MoeArgs {
  /// [tokens, hidden]. With FP8 experts it is FP8, or has 16 bits and is quantised by rows.
  Tensor x;
  Tensor x_scale;  ///< As GemmArgs::a_scale.
  /// [tokens, top_k]: int32 or int64. Experts of other ranks, and -1, add nothing.
  Tensor expert_ids;
  Tensor expert_weights;  ///< [tokens, top_k]: float32, float16 or bfloat16.
  Tensor out;             ///< [tokens, hidden]: float16 or bfloat16. May be `x`.
  Tensor num_rows;        ///< Optional: one integer on the device. Later tokens are left untouched.
};

/// out[t] = the sum over j, in order, of expert_weights[t, j] * expert(expert_ids[t, j], x[t]).
/// `scratch` is dense uint8 with any content.
void fused_moe(const MoeArgs& args, const Experts& experts, const Tensor& scratch,
               Stream stream = nullptr);
/// Enough for any number of tokens up to `max_tokens`.
size_t fused_moe_scratch_bytes(const Experts& experts, int64_t max_tokens, int64_t top_k);

}  // namespace octavo
