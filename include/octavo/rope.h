// Rotary position embedding, alone or fused with the Q/K norm before it and the append after it.
#pragma once

#include <optional>

#include "octavo/kv_cache.h"
#include "octavo/kv_layout.h"
#include "octavo/quant_scale.h"
#include "octavo/tensor.h"

namespace octavo {

/// Llama 3.1's scaling. A pair that turns fewer than `low_freq_factor` times over the original
/// context is scaled, one that turns more than `high_freq_factor` times is not, and those between
/// are blended.
struct Llama3Scaling {
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  double original_context = 8192;
};

/// Which angles turn which channels. Give `table` or `theta`; with `dim` 0, neither is needed.
struct Rotary {
  /// float32 [positions, dim]: the dim / 2 cosines of each position, then its sines.
  Tensor table;
  /// Pair i turns by position * theta^(-2i / dim) / scale. Angles are reduced in float64, so they
  /// stay accurate at any position.
  std::optional<double> theta;
  double scale = 1;
  std::optional<Llama3Scaling> llama3;
  /// The leading channels of a head that turn. Default: the table's width, or the whole head.
  std::optional<int> dim;
  /// Pair i is channels (2i, 2i + 1), as in GPT-J, instead of (i, i + dim / 2), as in GPT-NeoX.
  bool interleaved = false;
};

struct RopeArgs {
  /// float32, float16 or bfloat16: [tokens, heads, head_dim], or [tokens, heads * head_dim] when
  /// `head_dim` is given. The same holds for `k`, for the outputs and for values.
  Tensor q;
  Tensor k;
  Tensor q_out;  ///< Shaped as `q`: its dtype, or FP8. May be `q` itself.
  Tensor k_out;  ///< Likewise. Left out for `rope_append_kv`.
  std::optional<int> head_dim;
  /// [tokens], or with `indptr` the position of each request's first token. A position outside the
  /// table is a fault, and its token is not turned.
  Tensor positions;
  /// Optional, [requests + 1]: request i owns the tokens from indptr[i] to indptr[i + 1]. A token
  /// that no request owns is not turned.
  Tensor indptr;
  Rotary rotary;
  /// Optional, [head_dim]: the weights of an RMSNorm of each head, which comes before the turn.
  Tensor q_norm;
  Tensor k_norm;
  float eps = 1e-6F;
  float weight_offset = 0.0F;
  QuantScale q_scale;
  QuantScale k_scale;
  Tensor num_rows;  ///< Optional: one integer on the device. Later tokens are left untouched.
};

void rope(const RopeArgs& args, Stream stream = nullptr);

struct RopeAppendArgs {
  Tensor v;
  KvCache cache;  ///< Paged: the dtype of `q`, or FP8.
  KvPlaces places;
  QuantScale v_scale;
};

/// In one launch: writes the turned queries to `q_out`, and the turned keys and the values to the
/// cache. `k` and `v` are only read. A token that `places` skips may have any position.
void rope_append_kv(const RopeArgs& args, const RopeAppendArgs& append, Stream stream = nullptr);

}  // namespace octavo
