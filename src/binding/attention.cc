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
  batch.kv_lens = call.tensor("kv_lens");
  batch.page_table = call.tensor("page_table");
  batch.kv_indptr = call.tensor("kv_indptr");
  batch.last_page_lens = call.tensor("last_page_lens");
  batch.causal = call.flag("causal");
  if (!call.skip_none()) batch.window_left = call.int32("window_left");
  if (!call.skip_none()) batch.chunk_size = call.int32("chunk_size");
  batch.global_kv_lens = call.tensor("global_kv_lens");
}

AttentionArgs read_args(Call& call) {
  return {call.tensor("q"),
          call.kv_cache(),
          call.tensor("page_table"),
          call.tensor("out"),
          call.tensor("lse"),
          call.flag("lse_base2"),
          call.skip_none() ? std::nullopt : std::optional(call.flag("causal")),
          call.skip_none() ? std::nullopt : std::optional(call.int32("window_left")),
          call.skip_none() ? std::nullopt : std::optional(call.int32("chunk_size")),
          call.skip_none() ? std::nullopt : std::optional(read_scale(call, "scale")),
          read_scale(call, "k_scale"),
          read_scale(call, "v_scale"),
          read_scale(call, "out_scale"),
          call.skip_none() ? 0 : static_cast<float>(call.real("soft_cap")),
          call.tensor("sinks"),
          call.tensor("alibi_slopes"),
          call.tensor("mask"),
          call.tensor("draft_mask"),
          call.tensor("wide_q"),
          call.tensor("wide_out")};
}

}  // namespace

OCTAVO_BIND(attention_record_bytes, "Attention") { call.give(sizeof(Record)); }

OCTAVO_BIND(attention_state_bytes, "Attention") {
  call.give(static_cast<int64_t>(read_attention(call).state_bytes()));
}

OCTAVO_BIND(attention_scratch_bytes, "Attention") {
  call.give(static_cast<int64_t>(read_attention(call).scratch_bytes()));
}

OCTAVO_BIND(attention_create, "Attention") {
  Record::create(call, "Attention", read_attention);
}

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
  const AttentionArgs args = read_args(call);
  attention.run(state, scratch, args, call.stream());
}

OCTAVO_BIND(attend, "attend") {
  const AttentionArgs args = read_args(call);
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
