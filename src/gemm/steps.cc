#include "gemm/steps.h"

#include "core/gpu.h"
#include "gemm/tuner.h"
#include "gemm/tuning.h"

namespace octavo::gemm {
namespace {

[[maybe_unused]] bool suits_hopper(const Params& p, int device) {
  return gpu::is_hopper(device) && sm90::can_run(p);
}

}  // namespace

Steps::Steps(const Checker& check, Stream stream)
    : op_(check.op()), device_(check.device()), stream_(stream), host_faults_(op_) {
  if (on_gpu()) scope_.emplace(device_);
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

Params Steps::with_scales(Params p) const {
  if (element_bytes(p.b.dtype) != 1) return p;
  for (Matrices* scales : {&p.a_scales, &p.b_scales}) {
    if (scales->data != nullptr) continue;
    static float one = 1.0F;
    float* address = &one;
    if constexpr (gpu::kBuilt) {
      if (on_gpu()) address = one_on_gpu();
    }
    *scales = {.data = reinterpret_cast<char*>(address), .dtype = DType::kFloat32};
  }
  return p;
}

bool Steps::tunes() const { return tuning::is_on() && on_gpu() && !gpu::is_capturing(stream_); }

bool Steps::would_tune(const Params& product) const {
  if constexpr (gpu::kBuilt) {
    const Params p = with_scales(product);
    return tunes() && suits_hopper(p, device_.index) && tuning::lacks(p);
  }
  return false;
}

void Steps::multiply(const Params& product) const {
  if (product.rows == 0 || product.n == 0 || product.num_groups == 0) return;
  const Params p = with_scales(product);
  if (!on_gpu()) return multiply_on_cpu(p);
  if constexpr (gpu::kBuilt) {
    if (!suits_hopper(p, device_.index)) return multiply_on_any_gpu(p, stream_);
    if (tunes()) {
      // The first rows of a batch stand for each smaller size. The real launch rewrites them.
      for (Params trial = p; trial.rows > 0; trial.rows = smaller_bucket(trial.rows)) {
        if (tuning::lacks(trial)) tuning::tune(trial, stream_);
        if (p.offsets.present) break;
      }
    }
    sm90::launch(p, tuning::variant_for(p), stream_);
  }
}

}  // namespace octavo::gemm
