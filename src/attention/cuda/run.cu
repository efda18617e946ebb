// Chooses the kernels of a run.
#include "attention/backends.h"
#include "attention/cuda/kernels.h"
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
  return is_aligned(p.q) && is_aligned(p.out) && is_aligned(p.kv.k) && is_aligned(p.kv.v);
}

}  // namespace

void run(const RunParams& params, Kinds kinds, Stream stream) {
  const Geometry& g = params.geometry;
  if (params.general_logits || params.has_head_values || params.kv.dtype != params.dtype ||
      g.tile_dim > 128 || g.head_dim_v != g.head_dim || g.dcp_world.value() > 1 ||
      params.batch_invariant ||
      (params.mask.window_left >= 0 && params.mask.window_left != kNoWindow) ||
      params.mask.chunk_size > 0) {
    return launch_generic(params, {true, stream});
  }
  const int device = gpu::current_device();
  if (!is_aligned(params) || !can_decode(device)) return launch_generic(params, {true, stream});
  // With no work of either kind, the decode kernel still fills the padding.
  const bool decodes = kinds.decode || !kinds.prefill;
  if (decodes) launch_decode(params, stream);
  if (!kinds.prefill) return;
  const Turn turn{!decodes, stream};
  if (gpu::is_hopper(device) && sm90::can_prefill(params)) {
    sm90::launch_prefill(params, turn);
  } else {
    launch_generic(params, turn);
  }
}

std::string kernel_names(int device) {
  if (!can_decode(device)) return "generic (untuned)";
  return std::string("decode: mma.sync + cp.async; prefill: ") +
         (gpu::is_hopper(device) ? "wgmma + TMA" : "generic (untuned)");
}

}  // namespace octavo::attention::cuda
