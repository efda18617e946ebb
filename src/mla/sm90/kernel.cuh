// MLA on Hopper: one persistent block for each SM, with tiles of 64 query vectors by 64 keys.
//
// Warps:     0 to 3 find the block's work (cuda/start.cuh) and load (load.cuh, widen.cuh).
//            4 to 11 multiply (math.cuh) and store (store.cuh).
// Layout:    panels of 64 rows by 64 channels under the 128-byte swizzle. The keys' latent panels
//            are read a second time, transposed, as the values.
// Pipeline:  two buffers of keys, each refilled by halves as the products with its values finish.
#pragma once

#include "core/cuda/launch.cuh"
#include "mla/sm90/math.cuh"
#include "mla/sm90/widen.cuh"
#include "ptx/grid.cuh"

namespace octavo::mla::sm90 {

template <class T, Loader kLoader>
__device__ __forceinline__ void load_segments(const Args& args, Smem& smem) {
  const uint64_t policy =
      args.evict_first != 0 ? ptx::evict_first_policy() : ptx::evict_normal_policy();
  Buffers buffers(smem);
  smem.walk.start(args.run, [] { ptx::named_sync(1, kLoadThreads); });
  for (uint32_t count = 0;; ++count) {
    if (threadIdx.x == 0) smem.announce_segment(args.run, count);
    __syncwarp();
    const Segment& segment = smem.wait_for_segment(count);
    if (segment.share.tile.rows == 0) break;
    Lookup<kLoader> lookup(args, segment);
    smem.q_freed.wait(count % 2 ^ 1);
    load_queries(args.run, smem, segment.share.tile);
    buffers.start_segment();
    if constexpr (kLoader == Loader::kTma) {
      load_boxes(args, segment, lookup, buffers, policy);
    } else if constexpr (kLoader == Loader::kGather) {
      gather_rows(args, segment, lookup, buffers, policy);
    } else if (args.run.cache.scales.data != nullptr) {
      RowWidener<T, true>(args, lookup, buffers).run(blocks_of(segment));
    } else {
      RowWidener<T, false>(args, lookup, buffers).run(blocks_of(segment));
    }
    lookup.report_bad_entry();
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

template <class T, Loader kLoader>
__global__ void __launch_bounds__(kLoadThreads + kMathThreads, 1)
    mla_kernel(const __grid_constant__ Args args) {
  // The three warpgroups start with 168 registers each, and may only trade them.
  constexpr int kLoadRegisters = 88;
  constexpr int kMathRegisters = (3 * 168 - kLoadRegisters) / 2;
  extern __shared__ __align__(1024) char raw_smem[];
  auto& smem = *reinterpret_cast<Smem*>(raw_smem);
  const int group = __shfl_sync(~0U, threadIdx.x / 128, 0);
  if (threadIdx.x == 0) {
    for (ptx::Barrier& barrier : smem.segment_ready) barrier.init(1);
    smem.q_filled.init(kLoadThreads);
    smem.q_freed.init(kMathWarps);
    for (int i = 0; i < 4; ++i) {
      smem.filled[i / 2][i % 2].init(kFillers<kLoader>);
      smem.freed[i / 2][i % 2].init(kMathWarps / 2);
    }
    ptx::fence_async_proxy();
  } else if (kLoader == Loader::kTma && threadIdx.x == 32) {
    ptx::prefetch_map(args.latent_map);
    ptx::prefetch_map(args.rotary_map);
  }
  __syncthreads();
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();

  if (group == 0) {
    ptx::shrink_registers<kLoadRegisters>();
    load_segments<T, kLoader>(args, smem);
  } else {
    ptx::grow_registers<kMathRegisters>();
    MathWarp<T, kLoader>(args.run, smem, group - 1).run();
  }
}

template <Loader kLoader>
void launch(const Args& args, Stream stream) {
  const unsigned blocks = args.run.workers.num_teams * args.run.workers.team_size;
  gpu::with_half_type(args.run.dtype, [&]<class T>(T) {
    gpu::launch<mla_kernel<T, kLoader>>({blocks, kLoadThreads + kMathThreads, sizeof(Smem), stream},
                                        args);
  });
}

}  // namespace octavo::mla::sm90
