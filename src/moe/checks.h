// The checks of an MoE layer.
#pragma once

#include "core/checker.h"
#include "moe/params.h"
#include "octavo/moe.h"

namespace octavo::moe {

// The products that experts stand for, still without their rows.
struct Products {
  gemm::Params inward;   // hidden -> inner, with the activation.
  gemm::Params outward;  // inner -> hidden.
  int first = 0;
  int total = 0;

  int hidden() const { return inward.k; }
  int inner() const { return inward.n; }
  int count() const { return inward.num_weights; }
  bool in_float8() const { return inward.b.dtype == DType::kFloat8E4M3; }
  bool scales_inner_blocks() const { return in_float8() && inward.out_factor.each == nullptr; }
};

struct Layer {
  Products products;
  gemm::Matrices x;
  gemm::Matrices x_scales;
  SumParams sum;
};

Products check_experts(const Checker& check, const Experts& experts);
void check_batch_size(const Checker& check, const Products& products, int64_t tokens,
                      int64_t top_k);
Layer check_layer(const Checker& check, const MoeArgs& args, const Experts& experts);

}  // namespace octavo::moe
