// The k best scores of each row, and their places in a paged or ragged KV cache.
#pragma once

#include <cstdint>

#include "octavo/tensor.h"

namespace octavo {

/// Index tensors are int32 or int64 on the device of the scores, with any strides.
struct TopKArgs {
  Tensor scores;  ///< [rows, width] of float32, float16 or bfloat16. NaN ranks as -inf.
  int64_t k = 0;
  Tensor indices;  ///< Output, [rows, k]. A row shorter than k is padded with -1.
  Tensor values;   ///< Optional output, [rows, k] with the dtype of the scores; padded with -inf.
  bool sorted = false;       ///< Best first, then by position. Default: by position.
  bool prefer_last = false;  ///< Among ties at the cut, take the last ones instead of the first.

  /// Optional, [rows] each: row i is scores[i, starts[i] : starts[i] + lengths[i]], and positions
  /// count from its start.
  Tensor starts;
  Tensor lengths;

  /// Optional, [rows]: position p is written as offsets[i] + p.
  Tensor offsets;

  /// Optional, [requests, pages]: position p is written as
  /// page_table[table_rows[i], table_starts[i] + p / page_size] * page_size + p % page_size.
  Tensor page_table;
  Tensor table_rows;    ///< Default: i.
  Tensor table_starts;  ///< Default: 0.
  int page_size = 1;

  Tensor positions;  ///< Optional output, as `indices`, without offsets or page table applied.
  Tensor num_rows;   ///< Optional, one integer on the device. Later rows are left untouched.
};

void top_k(const TopKArgs& args, Stream stream = nullptr);

}  // namespace octavo
