// What becomes of one sum, on the back ends that take every product.
#pragma once

#include <cmath>

#include "activation/params.h"
#include "core/any_float.h"
#include "gemm/params.h"

#ifdef __CUDACC__
#define OCTAVO_BACK_END __device__ __forceinline__
#else
#define OCTAVO_BACK_END inline
#endif

namespace octavo::gemm {
// Each back end compiles this for its own side, so the symbols must not meet.
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

// The first row of B behind `half` of the sums: the gate, or all of an ungated B, is half 0.
OCTAVO_BACK_END int first_row_of(const Params& p, int half) {
  if (!p.gated()) return 0;
  return half == 0 ? p.gate_row() : p.up_row();
}

OCTAVO_BACK_END float b_scale_of(const Params& p, int weight, int b_row, int block) {
  return *p.b_scales.at<float>(weight, p.b_scale_per_row ? b_row : b_row / kScaleBlock, block);
}

// `up` counts only in a gated product.
OCTAVO_BACK_END float finish(const Params& p, const GateFunction& gate, int weight, int column,
                             float sum, float up) {
  if (p.bias.data != nullptr) {
    const auto bias = [&](int half) {
      return read_float(p.bias.at(weight, 0, first_row_of(p, half) + column), p.bias.dtype, 0);
    };
    sum += bias(0);
    if (p.gated()) up += bias(1);
  }
  if (!p.gated()) return p.epilogue == Epilogue::kReluSquared ? relu_squared(sum) : sum;
  if (!p.gate_by_erf) return gate(sum, up);
  return 0.5F * sum * (1.0F + erff(activation::kSqrtHalf * sum)) * up;
}

}  // namespace
}  // namespace octavo::gemm
