// Checks that products and the MoE layer share.
#pragma once

#include <cstdint>

#include "core/checker.h"
#include "gemm/params.h"

namespace octavo::gemm {

inline constexpr std::initializer_list<DType> kFloatTypes = {DType::kBFloat16, DType::kFloat16,
                                                             DType::kFloat32};
inline constexpr std::initializer_list<DType> kOperandTypes = {
    DType::kBFloat16, DType::kFloat16, DType::kFloat8E4M3, DType::kFloat8E5M2};

inline bool is_float8(DType dtype) { return element_bytes(dtype) == 1; }

// Of a tensor with two or three axes.
Matrices view_matrices(const Tensor& tensor);

// Checks the size of an operand or output with `rows` in all.
void check_size(const Checker& check, const char* name, int64_t rows, int64_t columns);

// Checks that `a` has a dtype that can meet `b`.
void check_pairing(const Checker& check, const char* a_name, const Tensor& a, DType b);

// The scales of `a`, which only FP8 may have.
Matrices view_a_scales(const Checker& check, const char* name, const Tensor& scales,
                       const Tensor& a);

struct WeightArgs {
  const char* name;
  const Tensor& values;  // Of two or three axes.
  const char* scales_name;
  const Tensor& scales;
  const char* bias_name;
  const Tensor& bias;
};

// Checks B and what goes with it, and fills in their part of `p`. Its rows become `p.n`.
void take_weights(const Checker& check, const WeightArgs& weights, Params& p);

}  // namespace octavo::gemm
