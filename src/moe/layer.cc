// The MoE layer: sort the pairs by expert, quantise the tokens if need be, multiply inward with the
// activation, multiply outward, and add up each token's results.
#include "gemm/checks.h"
#include "gemm/scratch.h"
#include "gemm/steps.h"
#include "moe/checks.h"

namespace octavo {
namespace moe {
namespace {

struct Buffers {
  SortParams sort;
  gemm::Matrices x;  // Quantised.
  gemm::Matrices x_scales;
  gemm::Matrices inner;
  gemm::Matrices inner_scales;
  gemm::Matrices results;

  Buffers(const Products& products, int64_t tokens, int64_t top_k, gemm::Scratch& scratch) {
    const int64_t pairs = tokens * top_k;
    sort.offsets = scratch.take<int32_t>(products.count() + 1);
    sort.token_of_row = scratch.take<int32_t>(pairs);
    sort.row_of_pair = scratch.take<int32_t>(pairs);
    inner = scratch.matrices(1, pairs, products.inner(), products.inward.b.dtype);
    results = scratch.matrices(1, pairs, products.hidden(), DType::kBFloat16);
    if (!products.in_float8()) return;
    x = scratch.matrices(1, tokens, products.hidden(), DType::kFloat8E4M3);
    x_scales = scratch.scales(1, tokens, products.hidden());
    inner_scales = scratch.scales(1, pairs, products.inner());
  }
};

size_t scratch_bytes(const Products& products, int64_t tokens, int64_t top_k) {
  gemm::Scratch counter;
  const Buffers buffers(products, tokens, top_k, counter);
  return counter.bytes();
}

// One token has nothing to share a pass over an expert with, so it spares the sort.
bool needs_sort(const Choices& choices) { return choices.tokens > 1; }

// Each expert's pairs are one group.
void group_by_expert(const SortParams& sort, gemm::Params& inward, gemm::Params& outward) {
  const Choices& choices = sort.choices;
  inward.source_rows = sort.token_of_row;
  for (gemm::Params* p : {&inward, &outward}) {
    p->rows = choices.tokens * choices.top_k.value();
    p->num_groups = choices.count;
    p->offsets = {sort.offsets, choices.count + 1, 1, false, true};
    p->likely_group_rows = choices.tokens;
  }
}

// Each pair of the one token is a matrix of one row.
void group_by_pair(const Choices& choices, gemm::Params& inward, gemm::Params& outward) {
  const int top_k = choices.top_k.value();
  inward.groups_per_a = top_k;
  for (gemm::Matrices* rows :
       {&inward.out, &inward.out_scales, &outward.a, &outward.a_scales, &outward.out}) {
    rows->batch_stride = rows->row_stride;
  }
  for (gemm::Params* p : {&inward, &outward}) {
    p->rows = 1;
    p->num_groups = top_k;
    p->weight_ids = {choices.ids.data, top_k, 1, choices.ids.wide, true};
    p->first_weight_id = choices.first;
    p->lowest_legal_id = INT32_MIN;  // The sum reports bad ids, with their token.
    p->num_rows = choices.num_rows;
  }
}

// All but the sum.
void run_experts(gemm::Steps& steps, const Layer& layer, const Buffers& buffers) {
  const Choices& choices = layer.sum.choices;
  gemm::Params inward = layer.products.inward;
  gemm::Params outward = layer.products.outward;
  const bool quantizes = layer.products.in_float8() && !gemm::is_float8(layer.x.dtype);
  inward.a = quantizes ? buffers.x : layer.x;
  inward.a_scales = quantizes ? buffers.x_scales : layer.x_scales;
  inward.only_a_is_new = quantizes;
  inward.out = outward.a = buffers.inner;
  outward.out = buffers.results;
  outward.out.dtype = layer.sum.out.dtype;
  outward.only_a_is_new = true;
  inward.faults = outward.faults = layer.sum.faults;
  if (layer.products.scales_inner_blocks()) {
    inward.out_scales = outward.a_scales = buffers.inner_scales;
  } else if (layer.products.in_float8()) {
    outward.a_scales = steps.unit_scales();
  }

  if (needs_sort(choices)) {
    SortParams sort = buffers.sort;
    sort.choices = choices;
    if (!steps.on_gpu()) {
      sort_on_cpu(sort);
    } else if constexpr (gpu::kBuilt) {
      sort_on_gpu(sort, steps.stream());
    }
    group_by_expert(sort, inward, outward);
  } else {
    group_by_pair(choices, inward, outward);
  }
  if (quantizes) {
    steps.quantize({1, choices.tokens, inward.k, false, layer.x, inward.a, inward.a_scales,
                    choices.num_rows});
  }
  steps.multiply(inward);
  steps.multiply(outward);
}

}  // namespace
}  // namespace moe

void fused_moe(const MoeArgs& args, const Experts& experts, const Tensor& scratch, Stream stream) {
  const Checker check("fused_moe", args.x.device);
  moe::Layer layer = moe::check_layer(check, args, experts);
  moe::SumParams& sum = layer.sum;
  const int tokens = sum.choices.tokens;
  const int top_k = sum.choices.top_k.value();
  gemm::Scratch memory(check, scratch, moe::scratch_bytes(layer.products, tokens, top_k));
  const moe::Buffers buffers(layer.products, tokens, top_k, memory);
  if (tokens == 0 || sum.hidden == 0) return;

  gemm::Steps steps(check, stream);
  sum.faults = steps.faults();
  sum.results = buffers.results;
  if (moe::needs_sort(sum.choices)) sum.row_of_pair = buffers.sort.row_of_pair;
  moe::run_experts(steps, layer, buffers);
  if (!steps.on_gpu()) {
    moe::sum_on_cpu(sum);
  } else if constexpr (gpu::kBuilt) {
    moe::sum_on_gpu(sum, stream);
  }
  steps.finish();
}

size_t fused_moe_scratch_bytes(const Experts& experts, int64_t max_tokens, int64_t top_k) {
  const Checker check("fused_moe", experts.w1.device);
  const moe::Products products = moe::check_experts(check, experts);
  moe::check_batch_size(check, products, max_tokens, top_k);
  return moe::scratch_bytes(products, max_tokens, top_k);
}

}  // namespace octavo
