// Chooses the kernels of a run.
#include "attention/backends.h"
#include "attention/cuda/variants.cuh"
#include "core/cuda/floats.cuh"
#include "core/cuda/launch.cuh"
#include "core/gpu_switch.h"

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
         (!has_fp8_cache(p) || gpu::all_aligned(16, p.geometry.head_dim, p.geometry.head_dim_v));
}

void launch_decode(const RunParams& params, Stream stream) {
  const KernelArgs args(params);
  gpu::with_half_type(params.dtype, [&]<class T>(T) {
    if (has_fp8_cache(params)) return decode::launch_for<T, true>(args, stream);
    decode::launch_for<T, false>(args, stream);
  });
}

}  // namespace

void run(const RunParams& params, Kinds kinds, Stream stream) {
  const bool hopper =
      kinds.prefill && gpu::is_hopper(gpu::current_device()) && sm90::can_prefill(params);
  // The portable prefill cannot take the taller tiles that Hopper plans for narrow heads.
  const bool too_tall = kinds.prefill && !hopper && params.geometry.prefill_rows > kPrefillRows;
  if (!is_aligned(params) || too_tall) return launch_generic(params, stream);
  // With no work of either kind, the decode kernel still fills the padding.
  const bool decodes = (kinds.decode && !params.batch_invariant) || !kinds.prefill;
  if (decodes) launch_decode(params, stream);
  if (!kinds.prefill) return;
  const Turn turn{!decodes, stream};
  if (hopper) return sm90::launch_prefill(params, turn);
  gpu::with_half_type(
      params.dtype, [&]<class T>(T) { prefill::launch_for<T>(KernelArgs(params, turn), stream); });
}

std::string kernel_names(int device) {
  return std::string("decode: mma.sync + cp.async; prefill: ") +
         (gpu::is_hopper(device) ? "wgmma + TMA" : "mma.sync + cp.async");
}

}  // namespace octavo::attention::cuda
