// Prefill on Hopper, where the tensor cores are the limit. One persistent block for each SM.
//
// Warps:     0 draws items (schedule.cuh). 1 loads keys and queries, and 2 values (load.cuh).
//            3 fills padding rows and stores (store.cuh). With an FP8 cache, the next four widen
//            tiles (widen.cuh). The rest multiply (math.cuh).
// Layout:    a tile is a row of panels, each 128 bytes wide and under the 128-byte swizzle.
// Invariant: keys past an item's end, and pages before its begin, are never read. Their rows are
//            zero and their scores masked. Query rows past its end may hold anything, and are never
//            stored.
#pragma once

#include "attention/cuda/padding.cuh"
#include "attention/sm90/prefill/load.cuh"
#include "attention/sm90/prefill/math.cuh"
#include "attention/sm90/prefill/schedule.cuh"
#include "attention/sm90/prefill/widen.cuh"
#include "core/cuda/launch.cuh"
#include "ptx/global.cuh"
#include "ptx/grid.cuh"

namespace octavo::attention::sm90 {

template <class Cfg>
__global__ void __launch_bounds__(Cfg::kThreads, 1)
    prefill_kernel(const __grid_constant__ PrefillArgs args) {
  extern __shared__ __align__(1024) char raw_smem[];
  auto& smem = *reinterpret_cast<Smem<Cfg>*>(raw_smem);
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) {
    smem.init(args);
    ptx::fence_async_proxy();
  } else if (threadIdx.x == 32) {
    ptx::prefetch_map(args.q_map);
    if (!args.gathers()) {
      for (const CUtensorMap& map : args.kv_maps) ptx::prefetch_map(map);
    }
    if (Cfg::kStagesOutput) ptx::prefetch_map(args.out_map);
  }
  __syncthreads();
  if (args.first) {
    ptx::wait_for_prior_grid();
  } else {
    // The decode kernel has done the waiting, but this SM's L1 may still hold an older plan.
    ptx::fence_acquire();
  }
  ptx::release_next_grid();

  if (warp < Cfg::kFirstMathWarp) {
    ptx::shrink_registers<Cfg::kLoadRegisters>();
    if (warp == 0) {
      schedule(args, smem);
    } else if (warp < 3 && args.gathers()) {
      load_side<Cfg, RowLoader<Cfg>>(args, smem, warp - 1);
    } else if (warp < 3) {
      load_side<Cfg, BoxLoader<Cfg>>(args, smem, warp - 1);
    } else if (warp > 3) {
      if constexpr (Cfg::kFp8) widen_tiles(args, smem);
    } else {
      if (args.first) cuda::fill_padding(args.run, *args.run.plan.header, blockIdx.x, gridDim.x);
      __syncwarp();
      if constexpr (Cfg::kStagesOutput) {
        if (ptx::elect_one()) store_tiles(args, smem);
      }
      // Whoever waits for this kernel must find the decode kernel finished too. That wait holds up
      // the whole warp, so no lane may run ahead into it.
      __syncwarp();
      if (!args.first && blockIdx.x == 0) ptx::wait_for_prior_grid();
    }
  } else {
    ptx::grow_registers<Cfg::kMathRegisters>();
    MathWarp<Cfg>(args, smem, warp - Cfg::kFirstMathWarp).run();
  }
}

template <int kIndex>
void launch_tiling(const PrefillArgs& args, Stream stream) {
  const unsigned blocks = gpu::facts(gpu::current_device()).num_sms;
  const auto start = [&]<class Cfg>(Cfg) {
    static_assert(sizeof(Smem<Cfg>) <= 227 * 1024);
    gpu::launch<prefill_kernel<Cfg>>({blocks, Cfg::kThreads, sizeof(Smem<Cfg>), stream}, args);
  };
  gpu::with_half_type(args.run.dtype, [&]<class T>(T) {
    if constexpr (kTilings[kIndex].general_keys != 0) {
      if (args.run.general_logits) return start(Config<T, kIndex, true>{});
    }
    start(Config<T, kIndex, false>{});
  });
}

}  // namespace octavo::attention::sm90
