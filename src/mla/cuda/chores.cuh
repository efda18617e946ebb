// How a kernel's warps do the chores of mla/chores.h.
#pragma once

#include "batch/cuda/block_crew.cuh"
#include "core/cuda/floats.cuh"
#include "mla/chores.h"

namespace octavo::mla::cuda {

// Gives the rows that no request owns output 0 and LSE -inf. Elements are 16 bits wide. The first
// kWarps warps of every block call it.
template <int kWarps>
__device__ __forceinline__ void fill_padding(const RunParams& p, const Census& all) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int row = first_unowned_row(all) + blockIdx.x; row < p.num_rows; row += gridDim.x) {
    if (!is_unowned(p, all, row)) continue;
#pragma unroll 1
    for (int head = threadIdx.x / 32; head < p.num_heads.value(); head += kWarps) {
      char* out = p.out.at(row, head);
      if (gpu::all_aligned(16, out)) {
        reinterpret_cast<uint4*>(out)[lane] = reinterpret_cast<uint4*>(out)[32 + lane] = {};
      } else {
#pragma unroll 1
        for (int i = lane; i < kLatent; i += 32) reinterpret_cast<uint16_t*>(out)[i] = 0;
      }
      if (lane == 0 && p.lse.data != nullptr) {
        *reinterpret_cast<float*>(p.lse.at(row, head)) = -kInfinity;
      }
    }
  }
  __syncwarp();
}

// Keeps the first fault that it is told of, so that a kernel has the code for reporting only once.
class FirstFault {
 public:
  __device__ void report(const Fault& fault) const {
    if (!found_) fault_ = fault;
    found_ = true;
  }
  __device__ bool expect(FaultKind kind, int64_t item, int64_t found, int64_t low,
                         int64_t high) const {
    if (found >= low && found <= high) return true;
    report({kind, item, found, low, high});
    return false;
  }
  __device__ void pass_to(const FaultSink& sink) const {
    if (found_) sink.report(fault_);
  }

 private:
  mutable Fault fault_;
  mutable bool found_ = false;
};

// Reports bad lengths. kWarps warps of one block call it: `sync` joins them, `thread` counts among
// them, and `room` is shared memory for a Census each.
template <int kWarps, class Sync>
__device__ __forceinline__ void check_batch(const RunParams& p, int thread, void* room,
                                            const Sync& sync) {
  FirstFault faults;
  if (thread == 0) check_run(p, faults);
  Request request;
  const auto read = [&](int i) {
    request = p.request(i, faults);
    return Census::of(p, request, false);
  };
  const auto check = [&](int i, const Census&, const Census& before) {
    check_request(p, i, request, before, faults);
  };
  batch::scan_in_warps<kWarps>(thread, static_cast<Census*>(room),
                               __shfl_sync(~0U, p.num_requests(), 0), read, check, sync);
  faults.pass_to(p.faults);
  __syncwarp();
}

}  // namespace octavo::mla::cuda
