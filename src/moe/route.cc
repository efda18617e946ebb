// Routing: checks and dispatch.
#include "core/gpu.h"
#include "gemm/checks.h"
#include "moe/route_params.h"
#include "octavo/limits.h"

namespace octavo {

void route(const RouteArgs& args, Stream stream) {
  const Checker check("route", args.logits.device);
  check.input("logits", args.logits, gemm::kFloatTypes, {kAny, kAny});
  const int64_t tokens = args.logits.shape[0];
  const int64_t experts = args.logits.shape[1];
  check.range("the tokens of logits", tokens, 0, limits::kMaxGemmRows);
  check.range("the experts of logits", experts, 1, limits::kMaxExperts);
  check.range("num_groups", args.num_groups, 1, limits::kMaxExpertGroups);
  if (experts % args.num_groups != 0) {
    check.fail("num_groups", "divide the " + std::to_string(experts) + " experts",
               std::to_string(args.num_groups));
  }
  const int top_groups = args.top_groups.value_or(args.num_groups);
  check.range("top_groups", top_groups, 1, args.num_groups);
  const int group_size = static_cast<int>(experts) / args.num_groups;
  const int top_k = args.top_k;
  check.range("top_k", top_k, 1, min_of(limits::kMaxExpertsPerToken, group_size * top_groups));
  check.output("expert_ids", args.expert_ids, {DType::kInt32, DType::kInt64}, {tokens, top_k});
  check.output("expert_weights", args.expert_weights, gemm::kFloatTypes, {tokens, top_k});
  if (args.bias.present()) check.input("bias", args.bias, gemm::kFloatTypes, {experts});
  check.finite("scale", args.scale);

  const routing::Params params{
      view_rows(check, "logits", args.logits),
      args.bias.present() ? view_rows(check, "bias", args.bias) : RowView{},
      view_rows(check, "expert_ids", args.expert_ids),
      view_rows(check, "expert_weights", args.expert_weights),
      static_cast<int>(tokens),
      static_cast<int>(experts),
      top_k,
      args.num_groups,
      top_groups,
      Divisor(group_size),
      args.scoring,
      args.renormalize,
      args.scale,
      check.row_count("num_rows", args.num_rows)};

  if (tokens == 0) return;
  if (!check.device().is_cuda()) return routing::run_on_cpu(params);
  const gpu::Scope scope(check.device());
  if constexpr (gpu::kBuilt) routing::run_on_gpu(params, stream);
}

}  // namespace octavo
