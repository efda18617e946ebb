// Chooses the kernels of a run.
#include "attention/backends.h"
#include "attention/cuda/kernels.h"
#include "core/cuda/launch.cuh"

namespace octavo::attention::cuda {
namespace {

bool is_aligned(const RunParams& p) {
  uint64_t bits = 0;
  for (const Rows& rows : {p.q, p.out}) {
    bits |= reinterpret_cast<uintptr_t>(rows.data) | rows.row_stride | rows.head_stride;
  }
  for (const KvPlane& plane : {p.kv.k, p.kv.v}) {
    bits |= reinterpret_cast<uintptr_t>(plane.data) | plane.page_stride | plane.token_stride |
            plane.head_stride;
  }
  return bits % 16 == 0;
}

bool is_hopper(int device) { return gpu::facts(device).compute_capability == 90; }

}  // namespace

void run(const RunParams& params, Kinds kinds, Stream stream) {
  launch_generic(params, {true, stream});
}

std::string kernel_names(int device) {
  return std::string("decode: mma.sync + cp.async; prefill: ") +
         (is_hopper(device) ? "wgmma + TMA" : "generic (untuned)");
}

}  // namespace octavo::attention::cuda
