// A checked gated activation, and the back ends that run it.
#pragma once

#include "core/index_view.h"
#include "core/row_view.h"
#include "octavo/activation.h"

namespace octavo::activation {

struct Params {
  RowShape shape;  // Of the output.
  RowView x;
  RowView out;
  Activation kind = Activation::kSilu;
  ScaleView scale;
  IndexView num_rows;
};

// 0.5 (1 + tanh(u)) is the sigmoid of 2u, which does not cancel for negative u. In tanh-GELU,
// 2u = x (kTanhLinear + kTanhCubic x^2).
inline constexpr float kTanhLinear = 1.5957691216057308F;  // 2 sqrt(2 / pi)
inline constexpr float kTanhCubic = 0.044715F * kTanhLinear;
inline constexpr float kSqrtHalf = 0.7071067811865476F;

void run_on_cpu(const Params& params);
void run_on_gpu(const Params& params, Stream stream);

}  // namespace octavo::activation
