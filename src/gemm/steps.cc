#include "gemm/steps.h"

#include "core/gpu_switch.h"

namespace octavo::gemm {
namespace {

[[maybe_unused]] bool suits_hopper(const Params& p, int device) {
  const bool activates_fp8 = p.out.dtype != DType::kFloat8E4M3 || p.epilogue != Epilogue::kNone;
  return gpu::is_hopper(device) && !p.b_scale_per_row && !p.gate_by_erf &&
         activates_fp8 && p.k > 0 && sm90::can_run(p);
}

}  // namespace

Steps::Steps(const Checker& check, Stream stream)
    : op_(check.op()), device_(check.device()), stream_(stream), host_faults_(op_) {
  if (on_gpu()) scope_.emplace(device_);
}

Matrices Steps::unit_scales() const {
  static float one = 1.0F;
  float* address = &one;
  if constexpr (gpu::kBuilt) {
    if (on_gpu()) address = one_on_gpu();
  }
  return {.data = reinterpret_cast<char*>(address), .dtype = DType::kFloat32};
}

void Steps::quantize(const QuantizeParams& p) const {
  if (p.batches == 0 || p.rows == 0 || p.columns == 0) return;
  if (!on_gpu()) return quantize_on_cpu(p);
  if constexpr (gpu::kBuilt) quantize_on_gpu(p, stream_);
}

void Steps::find_offsets(const OffsetParams& p) const {
  if (on_gpu()) {
    if constexpr (gpu::kBuilt) offsets_on_gpu(p, stream_);
    return;
  }
  p.offsets[0] = 0;
  for (int64_t group = 0; group < p.lengths.size; ++group) {
    p.offsets[group + 1] = p.offsets[group] + p.length_after(group, p.offsets[group]);
  }
}

void Steps::multiply(const Params& p) const {
  if (p.rows == 0 || p.n == 0 || p.num_groups == 0) return;
  if (!on_gpu()) return multiply_on_cpu(p);
  if constexpr (gpu::kBuilt) {
    if (!suits_hopper(p, device_.index)) return multiply_on_any_gpu(p, stream_);
    sm90::launch(p, sm90::default_variant(p), stream_);
  }
}

}  // namespace octavo::gemm
