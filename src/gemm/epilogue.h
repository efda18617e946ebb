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

// The first scale of a row of B.
OCTAVO_BACK_END const char* b_scales_of(const Params& p, int weight, int b_row) {
  return p.b_scales.at(weight, p.b_scale_per_row ? b_row : b_row / kScaleBlock);
}

OCTAVO_BACK_END float bias_of(const Params& p, int weight, int half, int column) {
  if (p.bias.data == nullptr) return 0.0F;
  return read_float(p.bias.at(weight, 0, first_row_of(p, half) + column), p.bias.dtype, 0);
}

OCTAVO_BACK_END float ungated(const Params& p, float sum) {
  return p.epilogue == Epilogue::kReluSquared ? relu_squared(sum) : sum;
}

OCTAVO_BACK_END float gated(const Params& p, const GateFunction& function, float gate, float up) {
  if (!p.gate_by_erf) return function(gate, up);
  return 0.5F * gate * (1.0F + erff(activation::kSqrtHalf * gate)) * up;
}

}  // namespace
}  // namespace octavo::gemm
