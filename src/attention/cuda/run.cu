// Chooses the kernels of a run.
#include "attention/backends.h"
#include "attention/cuda/decode/args.cuh"
#include "attention/cuda/variants.cuh"
#include "core/cuda/floats.cuh"
#include "core/cuda/launch.cuh"
#include "core/gpu.h"

namespace octavo::attention::cuda {
namespace {

bool is_aligned(const Rows& rows) {
  return gpu::all_aligned(16, rows.data, rows.row_stride, rows.head_stride);
}

bool is_aligned(const KvPlane& plane) {
  return gpu::all_aligned(16, plane.data, plane.page_stride, plane.token_stride, plane.head_stride);
}

bool is_aligned(const RunParams& p) {
  return is_aligned(p.q) && is_aligned(p.out) && is_aligned(p.kv.k) && is_aligned(p.kv.v) &&
         (!p.has_fp8_cache() || gpu::all_aligned(16, p.geometry.head_dim, p.geometry.head_dim_v));
}

// See decode::launch_for.
bool launch_decode(const RunParams& params, const DecodeRoom& room, const decode::Unplanned* batch,
                   Stream stream) {
  decode::Args args{{room.blocks, room.most_spread, room.by_team_size, {}, batch == nullptr},
                    KernelArgs(params),
                    batch != nullptr ? *batch : decode::Unplanned{}};
  bool started = false;
  gpu::with_half_type(params.dtype, [&]<class T>(T) {
    started = params.has_fp8_cache() ? decode::launch_for<T, true>(args, stream)
                                     : decode::launch_for<T, false>(args, stream);
  });
  return started;
}

}  // namespace

bool run_unplanned(const RunParams& params, const PlanParams& plan, Stream stream) {
  const batch::Lengths& lengths = plan.lengths;
  const Geometry& geometry = params.geometry;
  // The blocks count in 32 bits.
  const int64_t most_tiles =
      int64_t{lengths.max_kv_offset} * max_of(lengths.page_size, 1) / kDecodeKeys + 1;
  const int64_t units = int64_t{lengths.num_requests} * (geometry.num_packs / geometry.team_size);
  if (!geometry.is_decode(lengths.max_query_len) || lengths.global_kv_lens.present || units == 0 ||
      most_tiles > (int64_t{1} << 30) / units || params.custom_mask.form == MaskForm::kFlat ||
      !is_aligned(params)) {
    return false;
  }
  const decode::Unplanned batch{decode::Column(lengths.qo_indptr),
                                decode::Column(lengths.kv_indptr),
                                decode::Column(lengths.counts()),
                                lengths,
                                plan.resources.decode,
                                plan.mask,
                                plan.table_rank};
  return launch_decode(params, batch.room, &batch, stream);
}

void run(const RunParams& params, const DecodeRoom& room, Kinds kinds, Stream stream) {
  const bool hopper =
      kinds.prefill && gpu::is_hopper(gpu::current_device()) && sm90::can_prefill(params);
  // The portable prefill cannot take the taller tiles that Hopper plans for narrow heads.
  const bool too_tall = kinds.prefill && !hopper && params.geometry.prefill_rows > kPrefillRows;
  if (!is_aligned(params) || too_tall) return launch_generic(params, stream);
  // With no work of either kind, the decode kernel still fills the padding.
  const bool decodes = (kinds.decode && !params.batch_invariant) || !kinds.prefill;
  if (decodes) launch_decode(params, room, nullptr, stream);
  if (!kinds.prefill) return;
  const Turn turn{!decodes && !kinds.follows, stream};
  if (hopper) return sm90::launch_prefill(params, turn);
  gpu::with_half_type(
      params.dtype, [&]<class T>(T) { prefill::launch_for<T>(KernelArgs(params, turn), stream); });
}

std::string kernel_names(int device) {
  return std::string("decode: mma.sync + cp.async; prefill: ") +
         (gpu::is_hopper(device) ? "wgmma + TMA" : "mma.sync + cp.async");
}

}  // namespace octavo::attention::cuda
