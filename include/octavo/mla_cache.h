// The paged cache of multi-head latent attention (MLA), and the ops that prepare its keys.
#pragma once

#include "octavo/kv_cache.h"
#include "octavo/quant_scale.h"
#include "octavo/tensor.h"

namespace octavo {

/// A token has a latent of 512 channels, which is its key and its value for every head, and a
/// rotary part of 64 or 0, which only its key has. The forms are:
///
///   joint    `latent` alone, [pages, page_size, 576 or 512]
///   split    `latent` [pages, page_size, 512] and `rope` [pages, page_size, 64 or 0]
///   packed   `latent` alone, bytes [pages, page_size, 656]: 512 of float8_e4m3fn, then 4 float32
///            block scales, then 64 bfloat16
///
/// Elements are float32, float16, bfloat16 or FP8. Any tensor may have a head axis of length 1
/// before or after its token axis.
struct MlaCache {
  Tensor latent;
  Tensor rope;
  /// Optional with an FP8 latent: float32 [pages, page_size, 4]. Each multiplies 128 channels.
  Tensor block_scales;
  QuantScale scale;         ///< Multiplies everything that is stored.
  float rope_scale = 1.0F;  ///< A further factor of an FP8 rotary part.
};

/// Writes `latent` [tokens, 512] and `rope` [tokens, 64] to the cache, divided by its scales and
/// rounded to its dtypes. A block scale becomes the least power of two with which its channels fit.
/// `rope` may be left out if the cache has no rotary part. Otherwise as `append_kv`.
void append_mla(const Tensor& latent, const Tensor& rope, const MlaCache& cache,
                const KvPlaces& places, const Tensor& num_rows = {}, Stream stream = nullptr);

/// The keys for prefill without the cache: `out` [tokens, heads, a + b] gets each head of `k_nope`
/// [tokens, heads, a], followed by the token's `k_rope`, [tokens, b] or [tokens, 1, b].
void concat_mla_keys(const Tensor& k_nope, const Tensor& k_rope, const Tensor& out,
                     const Tensor& num_rows = {}, Stream stream = nullptr);

}  // namespace octavo
