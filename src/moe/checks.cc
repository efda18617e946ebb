#include "moe/checks.h"

#include "activation/params.h"
#include "gemm/checks.h"
#include "octavo/limits.h"

namespace octavo::moe {
namespace {

void take_per_expert(const Checker& check, const char* name, const Tensor& tensor, int64_t count,
                     gemm::PerWeight& number) {
  if (!tensor.present()) return;
  check.on_device(name, tensor);
  check.dtype(name, tensor, {DType::kFloat32});
  number.each = static_cast<const float*>(tensor.data);
  if (tensor.numel() == 1) return;
  check.shape(name, tensor, {count});
  number.stride = tensor.strides[0];
}

void take_activation(const Checker& check, const Experts& experts, gemm::Params& p) {
  using enum ExpertActivation;
  const auto take = [&](const char* name, const Tensor& tensor, gemm::PerWeight& number) {
    if (experts.activation != kSilu) check.absent(name, tensor, "unless the activation is SiLU");
    take_per_expert(check, name, tensor, p.num_weights, number);
  };
  take("alpha", experts.alpha, p.gate.alpha);
  take("beta", experts.beta, p.gate.beta);
  take("limit", experts.limit, p.gate.limit);
  if (experts.activation == kReluSquared) p.epilogue = gemm::Epilogue::kReluSquared;
  if (experts.activation == kReluSquared || experts.activation == kIdentity) return;

  if (p.n % 2 != 0) {
    check.fail("w1", "have an even number of rows for a gated activation",
               "shape " + shape_text(experts.w1));
  }
  p.n /= 2;
  p.epilogue = gemm::Epilogue::kGated;
  p.gate.up_first = experts.up_first;
  p.gate_by_erf = experts.activation == kGelu;
  if (experts.activation == kGeluTanh) {
    p.gate.alpha.value = activation::kTanhLinear;
    p.gate.cubic = activation::kTanhCubic;
  }
}

}  // namespace

Products check_experts(const Checker& check, const Experts& e) {
  Products products;
  check.dtype("w1", e.w1, {DType::kBFloat16, DType::kFloat16, DType::kFloat8E4M3});
  check.shape("w1", e.w1, {kAny, kAny, kAny});
  const int64_t count = e.w1.shape[0];
  check.range("the experts of w1", count, 1, limits::kMaxExperts);
  gemm::take_weights(check, {"w1", e.w1, "w1_scale", e.w1_scale, "w1_bias", e.w1_bias},
                     products.inward);
  take_activation(check, e, products.inward);
  check.range("the inner width of w1", products.inner(), 1, limits::kMaxGemmWidth);
  check.dtype("w2", e.w2, {e.w1.dtype});
  check.shape("w2", e.w2, {count, products.hidden(), products.inner()});
  gemm::take_weights(check, {"w2", e.w2, "w2_scale", e.w2_scale, "w2_bias", e.w2_bias},
                     products.outward);
  if (!products.in_float8()) check.absent("inner_gain", e.inner_gain, "for 16-bit experts");
  take_per_expert(check, "inner_gain", e.inner_gain, count, products.inward.out_factor);

  check.range("first", e.first, 0, INT32_MAX - count);
  products.first = e.first;
  products.total = e.total.value_or(e.first + products.count());
  check.range("total", products.total, e.first + count, INT32_MAX);
  return products;
}

void check_batch_size(const Checker& check, const Products& products, int64_t tokens,
                      int64_t top_k) {
  check.range("top_k", top_k, 1, limits::kMaxExpertsPerToken);
  check.range("the number of tokens", tokens, 0, limits::kMaxGemmRows / top_k);
  gemm::check_size(check, "the experts' input and output", tokens * top_k,
                   max_of(products.hidden(), products.inner()));
}

Layer check_layer(const Checker& check, const MoeArgs& args, const Experts& experts) {
  check.present("x", args.x);
  Layer layer{check_experts(check, experts)};
  const Products& products = layer.products;
  const int hidden = products.hidden();
  gemm::check_pairing(check, "x", args.x, experts.w1.dtype);
  check.shape("x", args.x, {kAny, hidden});
  check.dense_last_axis("x", args.x);
  const int64_t tokens = args.x.shape[0];
  const Tensor& ids = args.expert_ids;
  check.input("expert_ids", ids, {DType::kInt32, DType::kInt64}, {tokens, kAny});
  const int64_t top_k = ids.shape[1];
  check_batch_size(check, products, tokens, top_k);
  check.input("expert_weights", args.expert_weights, gemm::kFloatTypes, {tokens, top_k});
  if (!products.in_float8()) check.dtype("out", args.out, {args.x.dtype});
  check.output("out", args.out, {DType::kBFloat16, DType::kFloat16}, {tokens, hidden});

  layer.x = gemm::view_matrices(args.x);
  layer.x.column_stride = element_bytes(args.x.dtype);
  layer.x_scales = gemm::view_a_scales(check, "x_scale", args.x_scale, args.x);
  layer.sum.choices = {{ids.data, tokens, ids.strides[0], ids.dtype == DType::kInt64, true},
                       static_cast<int>(tokens),
                       Divisor(static_cast<int>(top_k)),
                       products.first,
                       products.count(),
                       products.total,
                       check.row_count("num_rows", args.num_rows)};
  layer.sum.weights = gemm::view_matrices(args.expert_weights);
  layer.sum.out = gemm::view_matrices(args.out);
  layer.sum.hidden = hidden;
  return layer;
}

}  // namespace octavo::moe
