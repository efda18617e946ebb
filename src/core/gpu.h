// The host's dealings with GPUs. Needs no CUDA header; cuda/gpu.cu implements it, and in a CPU-only
// build no_gpu.cc does.
#pragma once

#include <cstdint>

#include "core/fault.h"
#include "octavo/tensor.h"

namespace octavo::gpu {

// Guard each call of a CUDA launcher with `if constexpr (gpu::kBuilt)`.
inline constexpr bool kBuilt = OCTAVO_WITH_CUDA != 0;

inline constexpr int kMaxDevices = 64;

struct Facts {
  int compute_capability = 0;
  int num_sms = 0;
  int max_smem_bytes = 0;  // Per block, opted in.
};

// Cached. Throws if the build or the machine has no such GPU.
const Facts& facts(int device);

// What a block may have on sm_86, sm_89 and sm_120.
inline constexpr int kLeastSmemBytes = 99 * 1024;

// Runs any GPU as the least capable of the supported ones: `facts` reports sm_80 and
// kLeastSmemBytes, and a launch that needs more fails as it would there. OCTAVO_PORTABLE=1 does so
// for a whole process. Returns the setting before. Plans do not outlive a change.
bool force_portable(bool on);

// Whether the kernels in the sm90 folders may run.
bool is_hopper(int device);

// Makes a GPU current until the end of the scope. Throws in a CPU-only build.
class Scope {
 public:
  explicit Scope(Device device);
  ~Scope();
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  [[maybe_unused]] int previous_ = -1;
};

bool is_capturing(Stream stream);

// Where kernels report faults. Owner 0 is every op that keeps no state. Call inside a Scope.
FaultSink fault_sink(const char* op, uint32_t owner = 0);
// Throws and forgets a fault of this owner, if one has arrived. Does not wait.
void throw_fault_of(uint32_t owner);

}  // namespace octavo::gpu
