// A checked norm, and the back ends that run it.
#pragma once

#include "core/index_view.h"
#include "core/row_view.h"

namespace octavo::norm {

struct Params {
  RowShape shape;
  RowView x;
  RowView residual;  // Optional.
  RowView out;
  RowView weight;
  RowView bias;          // Optional.
  float per_column = 0;  // 1 / width
  float eps = 0;
  float weight_offset = 0;
  bool centred = false;  // LayerNorm.
  ScaleView scale;
  IndexView num_rows;
};

void run_on_cpu(const Params& params);
void run_on_gpu(const Params& params, Stream stream);

}  // namespace octavo::norm
