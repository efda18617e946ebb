// MLA on Hopper for tiles of 16 or 32 query vectors, where memory is the limit. One persistent
// block for each SM takes steps of 32 keys with mma.sync.
//
// Pipeline:  two warps fill a ring of slots with keys (load.cuh), and run on from one segment into
//            the next. The score warps multiply them by the queries (scores.cuh). The value warps
//            read the same slots transposed, as values, and free them (values.cuh).
// Segments:  one thread finds them a few ahead, and tells the other blocks when a split one is
//            stored (segments.cuh). Split tiles are merged at the end (merge.cuh).
// Loads:     cp.async takes any page size at the same speed, and needs no tensor map. FP8 keys stay
//            as they are until they are in registers (codes.cuh).
//
// Two blocks must not fit one SM: a dependent launch would put two on those that come free first.
#pragma once

#include "mla/sm90/few/load.cuh"
#include "mla/sm90/few/merge.cuh"
#include "mla/sm90/few/scores.cuh"
#include "mla/sm90/few/segments.cuh"
#include "mla/sm90/few/start.cuh"
#include "mla/sm90/few/values.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace octavo::mla::few {

// One warp calls this.
template <class Cfg>
__device__ __forceinline__ void prepare(Smem<Cfg>& smem) {
  if constexpr (Cfg::kFp8) {
    for (int slot = lane() / kSlotRows; slot < Cfg::kSlots; slot += 32 / kSlotRows) {
      smem.scales[slot][lane() % kSlotRows] = {1, 1, 1, 1};
    }
  }
  if (!ptx::elect_one()) return;
  for (ptx::Barrier& barrier : smem.filled) barrier.init((32 + 1) * kKeyWarps);
  for (ptx::Barrier& barrier : smem.emptied) barrier.init(kGroupThreads);
  smem.queries_filled.init(32);
  smem.queries_emptied.init(kGroupThreads);
  for (ptx::Barrier& barrier : smem.scored) barrier.init(kGroupThreads);
  for (ptx::Barrier& barrier : smem.announced) barrier.init(1);
  for (ptx::Barrier& barrier : smem.finished) barrier.init(kThreads - 32);
  smem.all_finished.init(1);
  for (Share& share : smem.shares) share = {};
}

template <class Cfg>
__global__ void __launch_bounds__(kThreads, 1) few_kernel(const __grid_constant__ Args args) {
  // The three warpgroups start with 168 registers each, and may only trade them.
  constexpr int kMathRegisters = 224;
  constexpr int kSupplyRegisters = 3 * 168 - 2 * kMathRegisters;
  extern __shared__ __align__(128) char raw_smem[];
  auto& smem = *reinterpret_cast<Smem<Cfg>*>(raw_smem);
  const RunParams& p = args.run;
  const uint32_t warp = ptx::uniform(threadIdx.x / 32);
  const auto role = static_cast<Role>(warp / kGroupWarps);
  if (warp == 2 * kGroupWarps) prepare(smem);
  find_start(args, smem, role);

  if (role == Role::kSupply) {
    ptx::shrink_registers<kSupplyRegisters>();
    if (warp % kGroupWarps < kKeyWarps) {
      KeyWarp<Cfg>(args, smem).run();
    } else if (warp % kGroupWarps == kKeyWarps) {
      load_queries(p, smem);
    } else if (lane() == 0) {
      announce_segments(p, smem);
    }
    // No copy may outlive its thread.
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  } else {
    ptx::grow_registers<kMathRegisters>();
    if (role == Role::kScores) {
      ScoreWarp<Cfg>(args, smem).run();
    } else {
      cuda::fill_padding<kGroupWarps>(p, smem.all);
      // The last block has the least work.
      if (blockIdx.x + 1 == gridDim.x) [[unlikely]] {
        cuda::check_batch<kGroupWarps>(p, threadIdx.x, smem.warp_sums, [] { sync_values(); });
      }
      ValueWarp<Cfg>(args, smem).run();
    }
    merge_shares(p, smem);
  }
}

}  // namespace octavo::mla::few
