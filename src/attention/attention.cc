// The public calls: checks first, then the back end.
#include "octavo/attention.h"

#include <algorithm>
#include <limits>
#include <new>
#include <optional>
#include <type_traits>

#include "attention/backends.h"
#include "attention/checks.h"
#include "attention/launch.h"
#include "attention/layout.h"
#include "attention/prefixes.h"
#include "batch/convert.h"
#include "batch/owner.h"
#include "core/gpu.h"
#include "core/parallel.h"
#include "octavo/limits.h"
#include "simd/dispatch.h"

namespace octavo {
namespace {

using attention::CheckedBatch;
using attention::Layout;
using attention::Memory;
using attention::RunParams;
using attention::SharedPrefixes;
using attention::Site;
using attention::cuda::Kinds;

static_assert(std::is_trivially_copyable_v<Attention>);
static_assert(std::is_trivially_copyable_v<Layout>);

template <size_t kBytes>
const Layout& layout_in(const std::array<std::byte, kBytes>& storage) {
  static_assert(sizeof(Layout) <= kBytes);
  return *std::launder(reinterpret_cast<const Layout*>(storage.data()));
}

Layout layout_for(const AttentionSpec& spec, Device device) {
  if (!device.is_cuda()) return {spec, {.is_gpu = false, .num_workers = num_threads()}};
  const gpu::Facts& facts = gpu::facts(device.index);
  return {spec,
          {.is_gpu = true,
           .num_workers = facts.num_sms,
           .is_hopper = gpu::is_hopper(device.index),
           .overlaps = facts.compute_capability >= 90}};
}

// Calls start(host_faults) between the conversions of FP8 queries and outputs. On a GPU, call
// inside a gpu::Scope.
template <class Start>
void start_run(const Site& site, const AttentionArgs& args, const Start& start) {
  HostFaults faults(site.check.op());
  if (args.wide_q.present()) batch::convert(args.q, args.wide_q, site.stream);
  start(faults);
  if (args.wide_out.present()) batch::convert(args.wide_out, args.out, site.stream);
  faults.throw_if_any();
}

// Of two tables of one rank.
bool has_same_ids(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.dtype == b.dtype &&
         std::equal(a.strides.begin(), a.strides.begin() + a.rank, b.strides.begin());
}

AttentionSpec spec_of(const Checker& check, const AttentionBatch& batch, const Tensor& q,
                      const KvView& kv, const AttendOptions& options) {
  const auto narrow = [](int64_t value) {
    return static_cast<int>(std::min<int64_t>(value, std::numeric_limits<int>::max()));
  };
  const int64_t requests = attention::count_requests(batch);
  check.range("the number of requests", requests, 0, limits::kMaxRequests);
  const bool paged = batch.page_table.present();
  if (paged) check.range("the tokens of a page", kv.page_size, 1, limits::kMaxSequenceLength);
  const AttentionSpec spec{narrow(q.shape[1]), narrow(kv.num_heads),
                           narrow(q.shape[2]), paged ? narrow(kv.page_size) : 0,
                           narrow(requests),   options.max_query_len,
                           kv.head_dim_v,      options.dcp_world,
                           options.dcp_rank,   options.batch_invariant};
  attention::check_spec(check, spec);
  return spec;
}

}  // namespace

Attention::Attention(const AttentionSpec& spec, Device device) : spec_(spec), device_(device) {
  attention::check_spec(Checker("Attention", device), spec);
  const Layout& layout = *new (layout_.data()) Layout(layout_for(spec, device));
  state_bytes_ = layout.state_bytes();
  scratch_bytes_ = layout.scratch_bytes();
  if (spec.share_prefixes) {
    const SharedPrefixes prefixes(spec, layout);
    state_bytes_ = prefixes.state_bytes();
    scratch_bytes_ = prefixes.scratch_bytes();
  }
  fault_owner_ = batch::new_fault_owner();
}

void Attention::plan(const Tensor& state, const Tensor& scratch, const AttentionBatch& batch,
                     Stream stream, std::string* fault) {
  const Checker check("Attention.plan", device_);
  const Layout& layout = layout_in(layout_);
  batch::check_bytes(check, "state", state, static_cast<int64_t>(state_bytes_));
  const size_t offered = batch::check_bytes(check, "scratch", scratch, facts_.scratch_bytes);
  const size_t used = facts_.planned ? facts_.scratch_bytes : std::min(offered, scratch_bytes_);
  const CheckedBatch checked = attention::check_batch(check, spec_, layout.geometry(), batch, -1);

  const auto scope = batch::enter(device_);
  const bool capturing = device_.is_cuda() && gpu::is_capturing(stream);
  if (capturing) {
    batch::refuse_host_lengths(check, checked);
  } else {
    batch::surface_fault(fault_owner_, fault);
  }
  const Site site{check, layout, {state.data, scratch.data, used}, fault_owner_, stream};
  attention::start_plan(site, checked);
  const bool shares = spec_.share_prefixes && used == scratch_bytes_;
  if (shares) {
    SharedPrefixes(spec_, layout).plan(site, checked, batch.page_table);
    shared_table_ = batch.page_table;
  }
  facts_ = {.num_rows = checked.num_rows,
            .num_keys = checked.num_keys,
            .scratch_bytes = static_cast<int64_t>(used),
            .num_requests = checked.lengths.num_requests,
            .table_rank = batch.page_table.rank,
            .longest_keys = checked.longest_keys,
            .planned = true,
            .captured = facts_.captured || capturing,
            .may_decode = checked.kinds.decode,
            .may_prefill = checked.kinds.prefill};
}

void Attention::run(const Tensor& state, const Tensor& scratch, const AttentionArgs& args,
                    Stream stream) const {
  const Checker check("Attention.run", device_);
  if (!facts_.planned) check.fail("plan", "be called first", "no plan");
  const Layout& layout = layout_in(layout_);
  batch::check_bytes(check, "state", state, static_cast<int64_t>(state_bytes_));
  batch::check_bytes(check, "scratch", scratch, facts_.scratch_bytes);
  const attention::Needs needs =
      facts_.captured ? attention::Needs{-1, -1, 0, facts_.table_rank}
                      : attention::Needs{facts_.num_rows, facts_.num_keys, facts_.num_requests,
                                         facts_.table_rank, facts_.longest_keys};
  RunParams params = attention::check_run(check, spec_, layout, needs, args, args.page_table);

  const auto scope = batch::enter(device_);
  Kinds kinds{facts_.may_decode, facts_.may_prefill};
  // A captured run must serve any later plan, so it cannot leave out a kernel that this one spares.
  const bool spares = !kinds.decode || (!kinds.prefill && layout.may_prefill());
  if (spares && device_.is_cuda() && (facts_.captured || gpu::is_capturing(stream))) kinds = {};
  const Memory memory{state.data, scratch.data, static_cast<size_t>(facts_.scratch_bytes)};
  const Site site{check, layout, memory, fault_owner_, stream};
  const bool shares = shared_table_.present() && has_same_ids(shared_table_, args.page_table) &&
                      SharedPrefixes::suits(params);
  start_run(site, args, [&](HostFaults& faults) {
    if (!shares) return attention::start_pass(site, params, kinds, faults);
    SharedPrefixes(spec_, layout).run(site, params, kinds, faults);
  });
}

void attend(const AttentionBatch& batch, const AttentionArgs& args, const Tensor& scratch,
            const AttendOptions& options, Stream stream) {
  const Device device = args.q.device;
  const Checker check("attend", device);
  check.shape("q", args.q, {kAny, kAny, kAny});
  check.absent("the page table of the arguments", args.page_table, "in favour of the batch's");
  const KvView kv = view_kv(check, args.kv, batch.page_table.present(), true);
  AttentionSpec spec = spec_of(check, batch, args.q, kv, options);

  AttentionBatch shared = batch;
  if (!batch.qo_indptr.present()) {
    const int64_t rows = args.q.shape[0];
    check.range("the rows of q", rows, 0, limits::kMaxQueryVectors / spec.num_qo_heads);
    if (batch.query_len == AttentionBatch::kEqualShares) {
      const int requests = std::max(spec.max_requests, 1);
      if (rows % requests != 0) {
        check.fail("the rows of q",
                   "divide among " + std::to_string(spec.max_requests) + " requests",
                   std::to_string(rows));
      }
      shared.query_len = spec.max_requests > 0 ? static_cast<int>(rows / requests) : 0;
    }
    if (options.max_query_len == 0) spec.max_query_len = std::max(shared.query_len, 1);
  }

  const Layout layout = layout_for(spec, device);
  const size_t state_bytes = layout.state_bytes();
  const size_t bytes =
      batch::check_bytes(check, "scratch", scratch, static_cast<int64_t>(state_bytes));
  const CheckedBatch checked =
      attention::check_batch(check, spec, layout.geometry(), shared, kv.page_size);
  const attention::Needs needs{checked.num_rows, checked.num_keys, spec.max_requests,
                               batch.page_table.rank, checked.longest_keys};
  RunParams params = attention::check_run(check, spec, layout, needs, args, batch.page_table);

  const auto scope = batch::enter(device);
  if (device.is_cuda() && gpu::is_capturing(stream)) batch::refuse_host_lengths(check, checked);
  const Memory memory{scratch.data, static_cast<char*>(scratch.data) + state_bytes,
                      bytes - state_bytes};
  const Site site{check, layout, memory, 0, stream};
  start_run(site, args, [&](HostFaults& faults) {
    attention::start_plan_and_pass(site, checked, params, faults);
  });
}

size_t attend_scratch_bytes(const AttentionBatch& batch, const AttentionArgs& args,
                            const AttendOptions& options) {
  const Device device = args.q.device;
  const Checker check("attend", device);
  check.shape("q", args.q, {kAny, kAny, kAny});
  const KvView kv = view_kv(check, args.kv, batch.page_table.present(), true);
  const Layout layout = layout_for(spec_of(check, batch, args.q, kv, options), device);
  return layout.state_bytes() + layout.scratch_bytes();
}

std::string attention_kernels(Device device) {
  if (!device.is_cuda()) return std::string("Highway ") + simd::target_name();
  gpu::facts(device.index);  // Throws if there is no such GPU.
  if constexpr (gpu::kBuilt) return attention::cuda::kernel_names(device.index);
  return {};
}

}  // namespace octavo
