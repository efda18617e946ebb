// gpu.h for a CPU-only build.
#include "core/gpu.h"
#include "octavo/error.h"
#include "octavo/runtime.h"

namespace octavo {
namespace gpu {
namespace {

[[noreturn]] void refuse() {
  throw Error(Error::Kind::kRuntime,
              "this build of Octavo has no CUDA kernels; build it again with nvcc on PATH");
}

}  // namespace

const Facts& facts(int /*device*/) { refuse(); }
bool force_portable(bool /*on*/) { return false; }
bool is_hopper(int /*device*/) { refuse(); }
Scope::Scope(Device /*device*/) { refuse(); }
Scope::~Scope() = default;
bool is_capturing(Stream /*stream*/) { return false; }
FaultSink fault_sink(const char* /*op*/, uint32_t /*owner*/) { refuse(); }
void throw_fault_of(uint32_t /*owner*/) {}

}  // namespace gpu

void check(bool /*wait*/) {}
std::vector<GpuInfo> gpus() { return {}; }

}  // namespace octavo
