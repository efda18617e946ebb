#include "octavo/attention.h"

#include <string>

#include "binding/plans.h"

namespace octavo::binding {
namespace {

using Record = PlanRecord<Attention, 1>;

Attention read_attention(Call& call) {
  const AttentionSpec spec{call.int32("num_qo_heads"),
                           call.int32("num_kv_heads"),
                           call.int32("head_dim"),
                           read_optional_size(call, "Attention", "page_size"),
                           call.int32("max_requests"),
                           read_optional_size(call, "Attention", "max_query_len"),
                           read_optional_size(call, "Attention", "head_dim_v"),
                           call.int32("dcp_world"),
                           call.int32("dcp_rank"),
                           call.flag("batch_invariant"),
                           call.flag("share_prefixes")};
  return {spec, read_device(call)};
}

// Fills in all but the rows of the requests.
void read_keys(Call& call, AttentionBatch& batch) {
  call.tensor("kv_lens", batch.kv_lens);
  call.tensor("page_table", batch.page_table);
  call.tensor("kv_indptr", batch.kv_indptr);
  call.tensor("last_page_lens", batch.last_page_lens);
  batch.causal = call.flag("causal");
  if (!call.skip_none()) batch.window_left = call.int32("window_left");
  if (!call.skip_none()) batch.chunk_size = call.int32("chunk_size");
  call.tensor("global_kv_lens", batch.global_kv_lens);
}

// A run may leave out all the arguments after v_scale, which most have no use for.
void read_args(Call& call, AttentionArgs& args) {
  args.kv.layout = call.flag("layout") ? KvLayout::kHND : KvLayout::kNHD;
  call.tensor("q", args.q);
  call.tensor("k", args.kv.k);
  call.tensor("v", args.kv.v);
  call.tensor("page_table", args.page_table);
  call.tensor("out", args.out);
  if (!call.skip_none()) args.causal = call.flag("causal");
  if (!call.skip_none()) args.window_left = call.int32("window_left");
  if (!call.skip_none()) args.soft_cap = static_cast<float>(call.real("soft_cap"));
  if (!call.skip_none()) args.scale = read_scale(call, "scale");
  if (!call.skip_none()) args.k_scale = read_scale(call, "k_scale");
  if (!call.skip_none()) args.v_scale = read_scale(call, "v_scale");
  if (!call.has_more()) return;
  if (!call.skip_none()) args.out_scale = read_scale(call, "out_scale");
  call.tensor("lse", args.lse);
  args.lse_base2 = call.flag("lse_base2");
  if (!call.skip_none()) args.chunk_size = call.int32("chunk_size");
  call.tensor("sinks", args.sinks);
  call.tensor("alibi_slopes", args.alibi_slopes);
  call.tensor("mask", args.mask);
  call.tensor("draft_mask", args.draft_mask);
  call.tensor("wide_q", args.wide_q);
  call.tensor("wide_out", args.wide_out);
}

}  // namespace

OCTAVO_BIND(attention_record_bytes, "Attention") { call.give(sizeof(Record)); }

OCTAVO_BIND(attention_state_bytes, "Attention") {
  call.give(static_cast<int64_t>(read_attention(call).state_bytes()));
}

OCTAVO_BIND(attention_scratch_bytes, "Attention") {
  call.give(static_cast<int64_t>(read_attention(call).scratch_bytes()));
}

OCTAVO_BIND(attention_create, "Attention") { Record::create(call, "Attention", read_attention); }

OCTAVO_BIND(attention_plan, "Attention.plan") {
  Attention& attention = Record::read(call, "Attention.plan");
  const Tensor state = call.tensor("state");
  const Tensor scratch = call.tensor("scratch");
  AttentionBatch batch;
  read_rows(call, batch);
  read_keys(call, batch);
  const bool returns_fault = call.flag("on_fault");
  std::string fault;
  attention.plan(state, scratch, batch, call.stream(), returns_fault ? &fault : nullptr);
  if (!fault.empty()) call.give(fault);
}

OCTAVO_BIND(attention_run, "Attention.run") {
  const Attention& attention = Record::read(call, "Attention.run");
  const Tensor state = call.tensor("state");
  const Tensor scratch = call.tensor("scratch");
  AttentionArgs args;
  read_args(call, args);
  attention.run(state, scratch, args, call.stream());
}

OCTAVO_BIND(attend, "attend") {
  AttentionArgs args;
  read_args(call, args);
  AttentionBatch batch;
  read_rows_or_shares(call, batch);
  read_keys(call, batch);
  const AttendOptions options{read_optional_size(call, "attend", "max_query_len"),
                              call.int32("dcp_world"), call.int32("dcp_rank"),
                              call.flag("batch_invariant")};
  // Without scratch, the answer is how much to bring.
  if (call.skip_none()) {
    return call.give(static_cast<int64_t>(attend_scratch_bytes(batch, args, options)));
  }
  const Tensor scratch = call.tensor("scratch");
  attend(batch, args, scratch, options, call.stream());
}

}  // namespace octavo::binding
