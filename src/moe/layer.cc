// The MoE layer: sort the pairs by expert, quantise the tokens if need be, multiply inward with the
// activation, multiply outward, and add up each token's results.
#include <random>
#include <vector>

#include "gemm/checks.h"
#include "gemm/scratch.h"
#include "gemm/steps.h"
#include "gemm/tuner.h"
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
  // The sum reports bad ids, with their token, and ignores their results. So the products get only
  // the low word of each id, and find any value legal.
  const IndexView low_words{choices.ids.data, top_k, choices.ids.wide ? 2 : 1, false, true};
  inward.groups_per_a = top_k;
  for (gemm::Matrices* rows :
       {&inward.out, &inward.out_scales, &outward.a, &outward.a_scales, &outward.out}) {
    rows->batch_stride = rows->row_stride;
  }
  for (gemm::Params* p : {&inward, &outward}) {
    p->rows = 1;
    p->num_groups = top_k;
    p->weight_ids = low_words;
    p->first_weight_id = choices.first;
    p->lowest_legal_id = INT32_MIN;
    p->num_rows = choices.num_rows;
  }
}

// The steps before the sum, for some choices of the layer's first tokens.
class ExpertPass {
 public:
  ExpertPass(const Layer& layer, const Buffers& buffers, const Choices& choices)
      : x_(layer.x),
        quantizes_(layer.products.in_float8() && !gemm::is_float8(layer.x.dtype)),
        sort_(buffers.sort),
        inward_(layer.products.inward),
        outward_(layer.products.outward) {
    sort_.choices = choices;
    inward_.a = quantizes_ ? buffers.x : layer.x;
    inward_.a_scales = quantizes_ ? buffers.x_scales : layer.x_scales;
    inward_.only_a_is_new = quantizes_;
    inward_.out = outward_.a = buffers.inner;
    if (layer.products.scales_inner_blocks()) {
      inward_.out_scales = outward_.a_scales = buffers.inner_scales;
    }
    outward_.out = buffers.results;
    outward_.out.dtype = layer.sum.out.dtype;
    outward_.only_a_is_new = true;
    inward_.faults = outward_.faults = layer.sum.faults;
    if (needs_sort(choices)) {
      group_by_expert(sort_, inward_, outward_);
    } else {
      group_by_pair(choices, inward_, outward_);
    }
  }

  bool would_tune(const gemm::Steps& steps) const {
    return steps.would_tune(inward_) || steps.would_tune(outward_);
  }

  void run(const gemm::Steps& steps) const {
    const Choices& choices = sort_.choices;
    if (needs_sort(choices) && !steps.on_gpu()) sort_on_cpu(sort_);
    if constexpr (gpu::kBuilt) {
      if (needs_sort(choices) && steps.on_gpu()) sort_on_gpu(sort_, steps.stream());
    }
    if (quantizes_) {
      steps.quantize(
          {1, choices.tokens, inward_.k, false, x_, inward_.a, inward_.a_scales, choices.num_rows});
    }
    steps.multiply(inward_);
    steps.multiply(outward_);
  }

 private:
  gemm::Matrices x_;
  bool quantizes_;
  SortParams sort_;
  gemm::Params inward_;
  gemm::Params outward_;
};

// Tunes the layer's size and each smaller one, in scratch alone. The choices are drawn at random,
// because the dummy tokens of an engine's warm-up often all choose the same experts.
void tune([[maybe_unused]] const gemm::Steps& steps, [[maybe_unused]] const Layer& layer,
          [[maybe_unused]] const Buffers& buffers) {
  if constexpr (gpu::kBuilt) {
    Choices choices = layer.sum.choices;
    const int top_k = choices.top_k.value();
    choices.num_rows = {};
    std::minstd_rand random;
    for (; choices.tokens > 0; choices.tokens = gemm::smaller_bucket(choices.tokens)) {
      if (!ExpertPass(layer, buffers, choices).would_tune(steps)) continue;
      std::vector<int32_t> ids(choices.tokens * top_k);
      for (int32_t& id : ids) id = static_cast<int32_t>(random() % choices.total);
      const gemm::tuning::TrialIndices on_gpu(ids, steps.stream());
      choices.ids = {on_gpu.data(), choices.tokens, top_k, false, true};
      ExpertPass(layer, buffers, choices).run(steps);
    }
  }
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
  if (steps.tunes()) moe::tune(steps, layer, buffers);
  moe::ExpertPass(layer, buffers, sum.choices).run(steps);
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
