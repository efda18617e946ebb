#include "octavo/mla.h"

#include <string>

#include "binding/plans.h"

namespace octavo::binding {
namespace {

using Record = PlanRecord<Mla, 2>;

Mla read_mla(Call& call) {
  const MlaSpec spec{call.int32("num_heads"), call.int32("page_size"), call.int32("max_requests"),
                     call.int32("dcp_world"), call.int32("dcp_rank")};
  return {spec, read_device(call)};
}

void read_keys(Call& call, MlaBatch& batch) {
  batch.kv_lens = call.tensor("kv_lens");
  batch.page_table = call.tensor("page_table");
  batch.causal = call.flag("causal");
}

void read_rare_keys(Call& call, MlaBatch& batch) {
  batch.kv_indptr = call.tensor("kv_indptr");
  batch.last_page_lens = call.tensor("last_page_lens");
  batch.global_kv_lens = call.tensor("global_kv_lens");
}

void read_cache_scales(Call& call, MlaCache& cache) {
  cache.block_scales = call.tensor("the block scales");
  cache.scale = call.quant_scale("kv_scale");
  cache.rope_scale = static_cast<float>(call.real("k_rope_scale"));
}

void read_layer(Call& call, MlaArgs& args) {
  args.q = call.tensor("q");
  args.cache.latent = call.tensor("kv_cache");
  args.out = call.tensor("out");
  args.scale = read_scale(call, "scale");
}

// Every argument costs host time, so a call may end before any of these groups.
void read_options(Call& call, MlaArgs& args) {
  if (!call.has_more()) return;
  args.q_rope = call.tensor("the rotary part of q");
  args.cache.rope = call.tensor("the rotary cache");
  if (!call.has_more()) return;
  args.lse = call.tensor("lse");
  args.lse_base2 = call.flag("lse_base2");
  args.out_scale = read_scale(call, "out_scale");
  args.sinks = call.tensor("sinks");
  if (!call.has_more()) return;
  read_cache_scales(call, args.cache);
  args.wide_q = call.tensor("wide_q");
  args.wide_out = call.tensor("wide_out");
}

}  // namespace

OCTAVO_BIND(mla_record_bytes, "MLA") { call.give(sizeof(Record)); }

OCTAVO_BIND(mla_state_bytes, "MLA") {
  call.give(static_cast<int64_t>(read_mla(call).state_bytes()));
}

OCTAVO_BIND(mla_scratch_bytes, "mla_scratch_bytes") {
  call.give(static_cast<int64_t>(mla_scratch_bytes(read_device(call))));
}

OCTAVO_BIND(mla_create, "MLA") { Record::create(call, "MLA", read_mla); }

OCTAVO_BIND(mla_plan, "MLA.plan") {
  Mla& mla = Record::read(call, "MLA.plan");
  const Tensor state = call.tensor("state");
  MlaBatch batch;
  read_rows(call, batch);
  read_keys(call, batch);
  read_rare_keys(call, batch);
  const bool returns_fault = call.flag("on_fault");
  std::string fault;
  mla.plan(state, batch, call.stream(), returns_fault ? &fault : nullptr);
  if (!fault.empty()) call.give(fault);
}

OCTAVO_BIND(mla_run, "MLA.run") {
  const Mla& mla = Record::read(call, "MLA.run");
  const Tensor state = call.tensor("state");
  const Tensor scratch = call.tensor("scratch");
  MlaArgs args;
  read_layer(call, args);
  const Tensor page_table = call.tensor("page_table");
  const auto causal = call.skip_none() ? std::nullopt : std::optional(call.flag("causal"));
  read_options(call, args);
  mla.run(state, scratch, args, page_table, causal, call.stream());
}

OCTAVO_BIND(mla_attend, "mla_attend") {
  MlaArgs args;
  read_layer(call, args);
  const Tensor scratch = call.tensor("scratch");
  MlaBatch batch;
  read_rows_or_shares(call, batch);
  read_keys(call, batch);
  read_options(call, args);
  MlaAttendOptions options;
  if (call.has_more()) {
    read_rare_keys(call, batch);
    options = {call.int32("dcp_world"), call.int32("dcp_rank")};
  }
  mla_attend(batch, args, scratch, options, call.stream());
}

OCTAVO_BIND(mla_attend_sparse, "mla_attend_sparse") {
  MlaArgs args;
  read_layer(call, args);
  const Tensor scratch = call.tensor("scratch");
  const Tensor slots = call.tensor("slots");
  const Tensor counts = call.tensor("counts");
  read_options(call, args);
  mla_attend_sparse(args, slots, counts, scratch, call.stream());
}

OCTAVO_BIND(append_mla, "append_mla") {
  const Tensor latent = call.tensor("latent");
  const Tensor rope = call.tensor("rope");
  MlaCache cache{call.tensor("kv_cache"), call.tensor("the rotary cache")};
  read_cache_scales(call, cache);
  const KvPlaces places{call.tensor("slots"), call.tensor("batch_indices"),
                        call.tensor("positions"), call.tensor("page_table"),
                        call.tensor("kv_indptr")};
  const Tensor num_rows = call.tensor("num_rows");
  append_mla(latent, rope, cache, places, num_rows, call.stream());
}

OCTAVO_BIND(concat_mla_keys, "concat_mla_keys") {
  const Tensor k_nope = call.tensor("k_nope");
  const Tensor k_rope = call.tensor("k_rope");
  const Tensor out = call.tensor("out");
  const Tensor num_rows = call.tensor("num_rows");
  concat_mla_keys(k_nope, k_rope, out, num_rows, call.stream());
}

}  // namespace octavo::binding
