#include "attention/options.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>

#include "octavo/limits.h"

namespace octavo::attention {
namespace {

constexpr int kIntMax = std::numeric_limits<int>::max();

int window_of(const Checker& check, int window_left) {
  check.range("window_left", window_left, -1, kIntMax);
  return window_left < 0 ? kNoWindow : std::min(window_left, kNoWindow);
}

int chunk_of(const Checker& check, int chunk_size) {
  check.range("chunk_size", chunk_size, 0, limits::kMaxSequenceLength);
  return chunk_size;
}

HeadValues head_values(const Checker& check, const char* name, const Tensor& tensor, int64_t heads,
                       bool may_be_one) {
  if (!tensor.present()) return {};
  check.on_device(name, tensor);
  check.dtype(name, tensor, {DType::kFloat32});
  const auto* data = static_cast<const float*>(tensor.data);
  if (may_be_one && tensor.numel() == 1) return {data, 0};
  check.shape(name, tensor, {heads});
  const int64_t step = heads > 1 ? tensor.strides[0] : 0;
  if (std::abs(step) > kIntMax / limits::kMaxHeads) {
    check.fail(name, "have a stride below 2^21", std::to_string(step));
  }
  return {data, static_cast<int>(step)};
}

// Kernels take the maximum before scaling, and mask with -inf: both need a positive scale.
void check_multiplier(const Checker& check, const char* name, float value) {
  if (!std::isfinite(value * kLog2E) || value <= 0) {
    check.fail(name, "be positive and finite", number_text(value));
  }
  constexpr float kLeast = std::numeric_limits<float>::min();
  if (value < kLeast) check.at_least(name, value, kLeast);
}

void check_scales(const Checker& check, const AttentionArgs& args, RunParams& p) {
  const float scale =
      args.scale ? args.scale->value : 1.0F / std::sqrt(static_cast<float>(p.geometry.head_dim));
  check_multiplier(check, "scale", scale);
  check_multiplier(check, "k_scale", args.k_scale.value);
  check_multiplier(check, "scale * k_scale", scale * args.k_scale.value);
  check.finite("v_scale", args.v_scale.value);
  p.scale_log2 = scale * args.k_scale.value * kLog2E;
  p.out_scale = args.out_scale.value * args.v_scale.value;
  check.finite("out_scale", p.out_scale);

  const auto values = [&](const char* name, const AttentionScale& given) {
    if (!given.tensor.present()) return HeadValues{};
    p.has_head_values = true;
    return head_values(check, name, given.tensor, p.kv.num_heads, true);
  };
  if (args.scale) p.logit_scales[0] = values("scale", *args.scale);
  p.logit_scales[1] = values("k_scale", args.k_scale);
  p.out_scales[0] = values("v_scale", args.v_scale);
  p.out_scales[1] = values("out_scale", args.out_scale);
}

// The form and the steps, in entries, that any mask has.
CustomMask view_mask(const Checker& check, const char* name, const Tensor& mask, MaskForm form) {
  check.on_device(name, mask);
  check.dtype(name, mask, {DType::kBool, DType::kUInt8});
  check.dense_last_axis(name, mask);
  const bool packed = mask.dtype == DType::kUInt8;
  const int64_t unit = packed ? 8 : 1;
  const auto step = [&](int axis) { return axis >= 0 ? mask.strides[axis] * unit : 0; };
  const auto count = [&](int axis) {
    return axis >= 0 ? static_cast<int>(std::min<int64_t>(mask.shape[axis], kIntMax)) : 1;
  };
  const int last = mask.rank - 1;
  auto end = reinterpret_cast<uintptr_t>(mask.data) + 1;
  for (int axis = 0; axis <= last; ++axis)
    end += (mask.shape[axis] - 1) * std::max<int64_t>(mask.strides[axis], 0);
  return {static_cast<const uint8_t*>(mask.data),
          step(last - 2),
          step(last - 1),
          mask.shape[last] * unit,
          count(last - 2),
          count(last - 1),
          form,
          packed,
          static_cast<uint32_t>(end)};
}

CustomMask check_custom_mask(const Checker& check, const Needs& needs, const AttentionArgs& args) {
  const Tensor& mask = args.mask;
  if (args.draft_mask.present()) {
    check.absent("mask", mask, "when draft_mask is given");
    check.shape("draft_mask", args.draft_mask, {args.q.shape[0], kAny});
    return view_mask(check, "draft_mask", args.draft_mask, MaskForm::kDraft);
  }
  if (mask.rank < 1 || mask.rank > 3) {
    check.fail("mask", "have 1, 2 or 3 axes", "shape " + shape_text(mask));
  }
  const CustomMask view =
      view_mask(check, "mask", mask, mask.rank == 1 ? MaskForm::kFlat : MaskForm::kDense);
  if (mask.rank > 1 && view.requests < needs.num_requests) {
    check.fail("mask", "cover " + std::to_string(needs.num_requests) + " requests",
               "shape " + shape_text(mask));
  }
  // Elsewhere, and for lengths on the device, the kernels check the size.
  if (needs.num_requests == 1 && needs.num_rows > 0 && needs.longest_keys >= 0) {
    const int64_t rows = needs.num_rows;
    const bool covers = mask.rank == 1 ? view.columns >= rows * needs.longest_keys
                                       : view.rows >= rows && view.columns >= needs.longest_keys;
    if (!covers) {
      check.fail("mask",
                 "cover " + std::to_string(rows) + " x " + std::to_string(needs.longest_keys) +
                     " queries and keys",
                 "shape " + shape_text(mask));
    }
  }
  return view;
}

}  // namespace

Mask check_mask(const Checker& check, const AttentionBatch& batch) {
  return {batch.causal ? 1 : 0, window_of(check, batch.window_left),
          chunk_of(check, batch.chunk_size)};
}

void check_options(const Checker& check, const Needs& needs, const AttentionArgs& args,
                   RunParams& params) {
  params.mask = {args.causal ? static_cast<int>(*args.causal) : kAsPlanned,
                 args.window_left ? window_of(check, *args.window_left) : kAsPlanned,
                 args.chunk_size ? chunk_of(check, *args.chunk_size) : kAsPlanned};
  params.lse_scale = args.lse_base2 ? 1.0F : kLn2;
  check_scales(check, args, params);

  const int heads = params.geometry.num_qo_heads;
  const HeadValues sinks = head_values(check, "sinks", args.sinks, heads, false);
  // The ranks' results are merged, which must count a sink once.
  if (params.geometry.dcp_rank == 0) params.sinks = sinks;
  params.has_head_values |= params.sinks.data != nullptr;

  if (args.soft_cap != 0) check_multiplier(check, "soft_cap", args.soft_cap);
  params.soft_cap = args.soft_cap;
  params.alibi_slopes = head_values(check, "alibi_slopes", args.alibi_slopes, heads, false);
  const bool masked = args.mask.present() || args.draft_mask.present();
  if (masked) params.custom_mask = check_custom_mask(check, needs, args);
  params.general_logits = args.soft_cap != 0 || args.alibi_slopes.present() || masked;
}

}  // namespace octavo::attention
