// Runs the steps of one op on its device, each on the best back end that takes it.
#pragma once

#include <optional>

#include "core/checker.h"
#include "core/gpu.h"
#include "gemm/backends.h"

namespace octavo::gemm {

class Steps {
 public:
  Steps(const Checker& check, Stream stream);

  bool on_gpu() const { return device_.is_cuda(); }
  Stream stream() const { return stream_; }
  FaultSink faults() { return on_gpu() ? gpu::fault_sink(op_) : host_faults_.sink(); }
  // Scales that are all 1.
  Matrices unit_scales() const;

  void quantize(const QuantizeParams& p) const;
  void find_offsets(const OffsetParams& p) const;
  void multiply(const Params& p) const;

  // Raises what the CPU found.
  void finish() const { host_faults_.throw_if_any(); }

 private:
  const char* op_;
  Device device_;
  Stream stream_;
  std::optional<gpu::Scope> scope_;
  HostFaults host_faults_;
};

}  // namespace octavo::gemm
