// The public calls: checks first, then the back end.
#include "octavo/mla.h"

#include <algorithm>
#include <string>
#include <type_traits>

#include "batch/convert.h"
#include "batch/owner.h"
#include "core/gpu.h"
#include "mla/backends.h"
#include "mla/checks.h"
#include "octavo/limits.h"

namespace octavo {
namespace {

using mla::Room;
using mla::RunParams;
using mla::State;

static_assert(std::is_trivially_copyable_v<Mla>);

// Where a call's work goes. On a GPU, use it inside a gpu::Scope.
struct Site {
  const Checker& check;
  uint32_t fault_owner;
  Stream stream;

  void take_snapshot(const batch::Checked& checked, const MlaBatch& given, State state) const {
    mla::Snapshot snapshot{
        checked.lengths,
        {checked.lengths.num_requests, given.causal ? 1 : 0, given.page_table.rank},
        state,
        {}};
    if (!check.device().is_cuda()) {
      HostFaults faults(check.op());
      snapshot.faults = faults.sink();
      snapshot.take(0, 1);
      faults.throw_if_any();
    } else if constexpr (gpu::kBuilt) {
      snapshot.faults = gpu::fault_sink(check.op(), fault_owner);
      mla::cuda::take_snapshot(snapshot, checked.on_host, stream);
    }
  }

  void run(mla::Layer& layer, const Room& room) const {
    convert(layer.q);
    convert(layer.q_rope);
    HostFaults faults(check.op());
    if (!check.device().is_cuda()) {
      layer.params.faults = faults.sink();
      mla::cpu::run(layer.params, room);
    } else if constexpr (gpu::kBuilt) {
      layer.params.faults = gpu::fault_sink(check.op(), fault_owner);
      mla::cuda::run(layer.params, room, stream);
    }
    convert(layer.out);
    faults.throw_if_any();
  }

  void convert(const mla::Conversion& pass) const {
    if (pass.from.present()) batch::convert(pass.from, pass.to, stream);
  }
};

// The scratch behind its first `reserved` bytes.
Room check_room(const Checker& check, const Tensor& scratch, size_t reserved,
                const RunParams& params, int num_requests) {
  const size_t bytes =
      batch::check_bytes(check, "scratch", scratch, static_cast<int64_t>(reserved));
  const int64_t queries = std::max(ceil_div(params.num_rows, std::max(num_requests, 1)), 1);
  return {static_cast<char*>(scratch.data) + reserved, bytes - reserved,
          queries * params.num_heads.value(), num_requests};
}

void read_from(const State& state, int max_requests, bool has_global_lens, RunParams& params) {
  params.plan = state.header;
  params.global_lens = {state.global_lens, max_requests, 1, false, has_global_lens};
}

int equal_share(const Checker& check, const MlaBatch& batch, const Tensor& q, int rows) {
  if (q.rank == 4) return static_cast<int>(q.shape[1]);
  const int64_t requests = batch::count_requests(batch::tensors_of(batch));
  if (requests == 0) return 0;
  if (rows % requests != 0) {
    check.fail("the rows of q", "divide among " + std::to_string(requests) + " requests",
               std::to_string(rows));
  }
  return static_cast<int>(rows / requests);
}

}  // namespace

Mla::Mla(const MlaSpec& spec, Device device) : spec_(spec), device_(device) {
  mla::check_spec(Checker("MLA", device), spec);
  if (device.is_cuda()) gpu::facts(device.index);  // Throws if there is no such GPU.
  fault_owner_ = batch::new_fault_owner();
}

size_t Mla::state_bytes() const { return State::bytes(spec_.max_requests); }

void Mla::plan(const Tensor& state, const MlaBatch& batch, Stream stream, std::string* fault) {
  const Checker check("MLA.plan", device_);
  batch::check_bytes(check, "state", state, static_cast<int64_t>(state_bytes()));
  const batch::Checked checked = mla::check_batch(check, spec_, batch, batch.query_len);
  const bool has_global_lens = batch.global_kv_lens.present();
  if (facts_.planned && has_global_lens != facts_.has_global_lens) {
    check.fail("global_kv_lens", "be given in every plan or in none",
               has_global_lens ? "a tensor" : "none");
  }

  const auto scope = batch::enter(device_);
  const bool capturing = device_.is_cuda() && gpu::is_capturing(stream);
  if (capturing) {
    batch::refuse_host_lengths(check, checked);
  } else {
    batch::surface_fault(fault_owner_, fault);
  }
  Site{check, fault_owner_, stream}.take_snapshot(checked, batch,
                                                  State::in(state.data, spec_.max_requests));
  facts_ = {checked.num_rows,
            checked.lengths.num_requests,
            batch.page_table.rank,
            has_global_lens,
            true,
            facts_.captured || capturing};
}

void Mla::run(const Tensor& state, const Tensor& scratch, const MlaArgs& args,
              const Tensor& page_table, std::optional<bool> causal, Stream stream) const {
  const Checker check("MLA.run", device_);
  if (!facts_.planned) check.fail("plan", "be called first", "no plan");
  batch::check_bytes(check, "state", state, static_cast<int64_t>(state_bytes()));
  mla::Layer layer = mla::check_layer(check, args, spec_.dcp_world, spec_.dcp_rank);
  RunParams& params = layer.params;
  const auto expect = [&](const char* name, int found, int wanted, const char* what) {
    if (found == wanted) return;
    check.fail(name, "have " + std::to_string(wanted) + " " + what, std::to_string(found));
  };
  expect("q", params.num_heads.value(), spec_.num_heads, "heads");
  expect("kv_cache", params.cache.page_size.value(), spec_.page_size, "tokens a page");
  if (!facts_.captured) mla::check_rows(check, params, facts_.num_rows);
  batch::check_planned_table(check, page_table, facts_.table_rank,
                             facts_.captured ? 0 : facts_.num_requests);
  const Room room = check_room(check, scratch, 0, params, facts_.num_requests);
  mla::set_table(params, page_table);
  read_from(State::in(state.data, spec_.max_requests), spec_.max_requests, facts_.has_global_lens,
            params);
  params.causal = causal ? static_cast<int>(*causal) : -1;

  const auto scope = batch::enter(device_);
  Site{check, fault_owner_, stream}.run(layer, room);
}

void mla_attend(const MlaBatch& batch, const MlaArgs& args, const Tensor& scratch,
                const MlaAttendOptions& options, Stream stream) {
  const Device device = args.q.device;
  const Checker check("mla_attend", device);
  mla::check_ranks(check, options.dcp_world, options.dcp_rank);
  mla::Layer layer = mla::check_layer(check, args, options.dcp_world, options.dcp_rank);
  RunParams& params = layer.params;
  check.on_device("page_table", batch.page_table);
  const bool shares = !batch.qo_indptr.present() && batch.query_len == AttentionBatch::kEqualShares;
  const MlaSpec spec{params.num_heads.value(), params.cache.page_size.value(), limits::kMaxRequests,
                     options.dcp_world, options.dcp_rank};
  const batch::Checked checked = mla::check_batch(
      check, spec, batch,
      shares ? equal_share(check, batch, args.q, params.num_rows) : batch.query_len);
  mla::check_rows(check, params, checked.num_rows);
  const int requests = checked.lengths.num_requests;
  const bool carries = device.is_cuda() && checked.on_host.any();
  const Room room =
      check_room(check, scratch, carries ? State::bytes(requests) : 0, params, requests);
  mla::set_table(params, batch.page_table);
  params.lengths = checked.lengths;
  params.global_lens = checked.lengths.global_kv_lens;
  params.causal = batch.causal ? 1 : 0;

  const auto scope = batch::enter(device);
  const Site site{check, 0, stream};
  if (carries) {
    if (gpu::is_capturing(stream)) batch::refuse_host_lengths(check, checked);
    const State state = State::in(scratch.data, requests);
    site.take_snapshot(checked, batch, state);
    read_from(state, requests, batch.global_kv_lens.present(), params);
  }
  site.run(layer, room);
}

void mla_attend_sparse(const MlaArgs& args, const Tensor& slots, const Tensor& counts,
                       const Tensor& scratch, Stream stream) {
  const Checker check("mla_attend_sparse", args.q.device);
  mla::Layer layer = mla::check_layer(check, args);
  RunParams& params = layer.params;
  mla::check_slots(check, slots, counts, params);
  const Room room = check_room(check, scratch, 0, params, params.num_rows);
  const auto scope = batch::enter(check.device());
  Site{check, 0, stream}.run(layer, room);
}

size_t mla_scratch_bytes(Device device) {
  if (!device.is_cuda()) return mla::cpu::scratch_bytes();
  gpu::facts(device.index);  // Throws if there is no such GPU.
  size_t bytes = State::bytes(limits::kMaxRequests);
  if constexpr (gpu::kBuilt) bytes += mla::cuda::scratch_bytes(device.index);
  return bytes;
}

}  // namespace octavo
