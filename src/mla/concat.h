// What the back ends of concat_mla_keys receive. They copy bytes, so no dtype reaches them.
#pragma once

#include "core/index_view.h"
#include "core/row_view.h"

namespace octavo::mla {

struct ConcatParams {
  RowShape shape;  // Of `out`; its width counts bytes.
  RowView nope;
  RowView rope;  // Its head stride is 0.
  RowView out;
  int nope_bytes;
  IndexView num_rows;

  OCTAVO_HD int live_heads() const {
    return static_cast<int>(live_rows(num_rows, shape.tokens)) * shape.heads;
  }
};

void concat_on_gpu(const ConcatParams& params, Stream stream);

}  // namespace octavo::mla
