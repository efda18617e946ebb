// Writing to a paged KV cache, and the index arithmetic around it. Index tensors are int32 or int64
// with any strides, on the op's device.
#pragma once

#include <cstdint>
#include <span>

#include "octavo/kv_layout.h"
#include "octavo/quant_scale.h"
#include "octavo/tensor.h"

namespace octavo {

/// Where each token goes in a paged cache, in one of these ways:
///
///   flat         slots
///   dense table  batch_indices, positions, page_table [requests, pages]
///   CSR table    batch_indices, positions, page_table [pages], kv_indptr
///
/// A slot or batch index of -1 skips the token.
struct KvPlaces {
  Tensor slots;          ///< [tokens]: page id * page size + place in the page.
  Tensor batch_indices;  ///< [tokens]: the request that owns the token.
  Tensor positions;      ///< [tokens]: its place in that request's sequence.
  Tensor page_table;
  Tensor kv_indptr;  ///< [requests + 1].
};

/// What keys and values are divided by on their way into a cache. A tensor may hold one scale for
/// each head.
struct KvScales {
  QuantScale k;
  QuantScale v;
};

/// Writes `k` and `v`, each [tokens, heads, dim], into `cache`. They have the cache's dtype or, if
/// that is FP8, float32, float16 or bfloat16. A token with a bad index is skipped and reported as a
/// fault. With `num_rows`, one integer on the device, tokens from there on are skipped.
void append_kv(const Tensor& k, const Tensor& v, const KvCache& cache, const KvPlaces& places,
               const KvScales& scales = {}, const Tensor& num_rows = {}, Stream stream = nullptr);

/// Writes the request and position of each new token, given that request i owns the tokens from
/// qo_indptr[i] to qo_indptr[i + 1], which are the last of its kv_lens[i]. A token that no request
/// owns gets batch index -1 and position 0. Tokens from `num_rows` on are left untouched, and
/// requests from `num_requests` on are not read.
void token_positions(const Tensor& qo_indptr, const Tensor& kv_lens, const Tensor& batch_indices,
                     const Tensor& positions, const Tensor& num_rows = {},
                     const Tensor& num_requests = {}, Stream stream = nullptr);

/// Writes the tokens of each request in a CSR table to `out`. A request with no pages has none.
void kv_lengths(const Tensor& kv_indptr, const Tensor& last_page_lens, int64_t page_size,
                const Tensor& out, Stream stream = nullptr);

struct IndexCopy {
  Tensor buffer;
  Tensor values;  ///< On the buffer's device or the host, and no longer than it.
};

/// Copies index vectors to the front of their buffers, which share a device, without waiting for
/// it. Values on the host are consumed before this returns, and are refused under graph capture.
/// Values too large for an int32 buffer saturate. A buffer may be its own source, but overlap
/// nothing else.
void copy_indices(std::span<const IndexCopy> copies, Stream stream = nullptr);

}  // namespace octavo
