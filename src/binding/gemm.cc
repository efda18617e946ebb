// Products, routing and the MoE layer. Given None as its scratch, an op that needs some does
// nothing but return how many bytes.
#include "octavo/gemm.h"

#include "binding/call.h"
#include "octavo/moe.h"

namespace {

using octavo::Tensor;
using octavo::binding::Call;

octavo::GemmArgs gemm_args(Call& call) {
  return {call.tensor("a"),    call.tensor("b"),   call.tensor("a_scale"), call.tensor("b_scale"),
          call.tensor("bias"), call.tensor("out"), call.tensor("num_rows")};
}

octavo::Experts experts(Call& call) {
  return {call.tensor("w1"),
          call.tensor("w2"),
          call.tensor("w1_scale"),
          call.tensor("w2_scale"),
          call.tensor("w1_bias"),
          call.tensor("w2_bias"),
          static_cast<octavo::ExpertActivation>(call.int32("activation")),
          call.flag("up_first"),
          call.tensor("alpha"),
          call.tensor("beta"),
          call.tensor("limit"),
          call.tensor("inner_gain"),
          call.int32("first"),
          call.optional_int32("total")};
}

template <class Needed, class Run>
void run_or_ask(Call& call, const Needed& needed, const Run& run) {
  const Tensor scratch = call.tensor("scratch");
  const size_t bytes = scratch.present() ? 0 : needed();
  if (bytes == 0) run(scratch);
  call.give(static_cast<int64_t>(bytes));
}

}  // namespace

OCTAVO_BIND(quantize_fp8, "quantize_fp8") {
  const octavo::QuantizeArgs args{call.tensor("x"), call.tensor("out"), call.tensor("scales"),
                                  call.flag("square"), call.tensor("num_rows")};
  octavo::quantize_fp8(args, call.stream());
}

OCTAVO_BIND(scaled_gemm, "scaled_gemm") {
  const octavo::GemmArgs args = gemm_args(call);
  run_or_ask(
      call, [&] { return octavo::scaled_gemm_scratch_bytes(args); },
      [&](const Tensor& scratch) { octavo::scaled_gemm(args, scratch, call.stream()); });
}

OCTAVO_BIND(grouped_gemm, "grouped_gemm") {
  const octavo::GemmArgs args = gemm_args(call);
  const octavo::RowGroups groups{call.tensor("indptr"), call.tensor("lengths"),
                                 call.tensor("weight_indices")};
  run_or_ask(
      call, [&] { return octavo::grouped_gemm_scratch_bytes(args, groups); },
      [&](const Tensor& scratch) { octavo::grouped_gemm(args, groups, scratch, call.stream()); });
}

OCTAVO_BIND(route, "route") {
  const octavo::RouteArgs args{
      call.tensor("logits"),     call.tensor("bias"),
      call.tensor("expert_ids"), call.tensor("expert_weights"),
      call.int32("top_k"),       static_cast<octavo::Scoring>(call.int32("scoring")),
      call.int32("num_groups"),  call.optional_int32("top_groups"),
      call.flag("renormalize"),  static_cast<float>(call.real("scale")),
      call.tensor("num_rows")};
  octavo::route(args, call.stream());
}

OCTAVO_BIND(fused_moe, "fused_moe") {
  const octavo::MoeArgs args{call.tensor("x"),          call.tensor("x_scale"),
                             call.tensor("expert_ids"), call.tensor("expert_weights"),
                             call.tensor("out"),        call.tensor("num_rows")};
  const octavo::Experts layer = experts(call);
  const Tensor& ids = args.expert_ids;
  // Without two axes there is no size to give, and running refuses them by name.
  run_or_ask(
      call,
      [&] {
        return ids.rank == 2 ? octavo::fused_moe_scratch_bytes(layer, ids.shape[0], ids.shape[1])
                             : 0;
      },
      [&](const Tensor& scratch) { octavo::fused_moe(args, layer, scratch, call.stream()); });
}

OCTAVO_BIND(fused_moe_scratch_bytes, "fused_moe_scratch_bytes") {
  const octavo::Experts layer = experts(call);
  const int64_t max_tokens = call.integer("max_tokens");
  const int64_t top_k = call.integer("top_k");
  call.give(static_cast<int64_t>(octavo::fused_moe_scratch_bytes(layer, max_tokens, top_k)));
}
