#include "octavo/mla.h"

#include <string>

#include "binding/plans.h"

namespace octavo::binding {
namespace {

using Record = PlanRecord<Mla, 2>;

ContextRanks read_ranks(Call& call) { return {call.int32("dcp_world"), call.int32("dcp_rank")}; }

Mla read_mla(Call& call) {
  const MlaSpec spec{call.int32("num_heads"), call.int32("page_size"), call.int32("max_requests"),
                     read_ranks(call)};
  return {spec, read_device(call)};
}

// Fills in all but the rows of the requests.
void read_keys(Call& call, MlaBatch& batch) {
  batch.kv_lens = call.tensor("kv_lens");
  batch.page_table = call.tensor("page_table");
  batch.kv_indptr = call.tensor("kv_indptr");
  batch.last_page_lens = call.tensor("last_page_lens");
  batch.causal = call.flag("causal");
  batch.global_kv_lens = call.tensor("global_kv_lens");
}

MlaCache read_cache(Call& call) {
  return {call.tensor("kv_cache"), call.tensor("the rotary cache"), call.tensor("the block scales"),
          call.quant_scale("kv_scale"), static_cast<float>(call.real("k_rope_scale"))};
}

MlaArgs read_args(Call& call) {
  return {call.tensor("q"),          call.tensor("the rotary part of q"),
          read_cache(call),          call.tensor("out"),
          call.tensor("lse"),        call.tensor("wide_q"),
          call.tensor("wide_out"),   call.flag("lse_base2"),
          read_scale(call, "scale"), read_scale(call, "out_scale"),
          call.tensor("sinks")};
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
  const bool returns_fault = call.flag("on_fault");
  std::string fault;
  mla.plan(state, batch, call.stream(), returns_fault ? &fault : nullptr);
  if (!fault.empty()) call.give(fault);
}

OCTAVO_BIND(mla_run, "MLA.run") {
  const Mla& mla = Record::read(call, "MLA.run");
  const Tensor state = call.tensor("state");
  const Tensor scratch = call.tensor("scratch");
  const Tensor page_table = call.tensor("page_table");
  const auto causal = call.skip_none() ? std::nullopt : std::optional(call.flag("causal"));
  const MlaArgs args = read_args(call);
  mla.run(state, scratch, args, page_table, causal, call.stream());
}

OCTAVO_BIND(mla_attend, "mla_attend") {
  const MlaArgs args = read_args(call);
  const Tensor scratch = call.tensor("scratch");
  MlaBatch batch;
  read_rows_or_shares(call, batch);
  read_keys(call, batch);
  const ContextRanks dcp = read_ranks(call);
  mla_attend(batch, args, scratch, dcp, call.stream());
}

OCTAVO_BIND(mla_attend_sparse, "mla_attend_sparse") {
  const MlaArgs args = read_args(call);
  const Tensor scratch = call.tensor("scratch");
  const Tensor slots = call.tensor("slots");
  const Tensor counts = call.tensor("counts");
  mla_attend_sparse(args, slots, counts, scratch, call.stream());
}

OCTAVO_BIND(append_mla, "append_mla") {
  const Tensor latent = call.tensor("latent");
  const Tensor rope = call.tensor("rope");
  const MlaCache cache = read_cache(call);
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
