// Runs the steps of one op on its device, each on the best back end that takes it.
#pragma once

#include <bit>
#include <optional>

#include "core/checker.h"
#include "core/gpu.h"
#include "gemm/backends.h"

namespace octavo::gemm {

// The tuner's size below that of `count`, or 0.
inline int smaller_bucket(int count) {
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(count - 1)));
}

class Steps {
 public:
  Steps(const Checker& check, Stream stream);

  bool on_gpu() const { return device_.is_cuda(); }
  Stream stream() const { return stream_; }
  FaultSink faults() { return on_gpu() ? gpu::fault_sink(op_) : host_faults_.sink(); }
  // Whether this thread is tuning, and may wait for the GPU; and whether it would time a product.
  bool tunes() const;
  bool would_tune(const Params& product) const;

  void quantize(const QuantizeParams& p) const;
  void find_offsets(const OffsetParams& p) const;
  // An FP8 operand without scales has the scale 1.
  void multiply(const Params& product) const;

  // Raises what the CPU found.
  void finish() const { host_faults_.throw_if_any(); }

 private:
  Params with_scales(Params p) const;

  const char* op_;
  Device device_;
  Stream stream_;
  std::optional<gpu::Scope> scope_;
  HostFaults host_faults_;
};

}  // namespace octavo::gemm
