// MLA on Hopper: one persistent block for each SM, with tiles of 64 query vectors by 64 keys.
//
// Warps:     0 to 7 fill the ring (feed.cuh) and multiply the weights by the values (values.cuh); 8
//            to 11 make the weights (scores.cuh). In the end all merge split tiles (merge.cuh).
//            With the queries in registers, shared memory has room for three blocks of keys.
// Layout:    panels of 64 rows by 64 channels under the 128-byte swizzle. The keys' latent panels
//            are read a second time, transposed, as the values.
// Pipeline:  while one block is scored, the one before it meets its weights and the next one loads.
//            The ring runs on from one segment into the next, whose queries take one turn in it.
// Barriers:  each thread arrives for itself, since racecheck does not follow a __syncwarp to the
//            arrival of one lane.
#pragma once

#include "core/cuda/launch.cuh"
#include "mla/sm90/merge.cuh"
#include "mla/sm90/prefetch.cuh"
#include "mla/sm90/scores.cuh"
#include "mla/sm90/values.cuh"
#include "ptx/grid.cuh"

namespace octavo::mla::sm90 {

template <class T, Loader kLoader>
__global__ void __launch_bounds__(kThreads, 1) mla_kernel(const __grid_constant__ Args args) {
  // The three warpgroups start with 168 registers each, and may only trade them.
  constexpr int kValueRegisters = 160;
  constexpr int kScoreRegisters = 3 * 168 - 2 * kValueRegisters;
  extern __shared__ __align__(1024) char raw_smem[];
  auto& smem = *reinterpret_cast<Smem*>(raw_smem);
  const int group = ptx::uniform(threadIdx.x / 128);
  if (threadIdx.x == 0) {
    for (ptx::Barrier& barrier : smem.segment_ready) barrier.init(1);
    for (ptx::Barrier& barrier : smem.filled) barrier.init(Feed<T, kLoader>::kArrivals);
    for (ptx::Barrier& barrier : smem.weighed) barrier.init(kScoreThreads);
    smem.pair_ready.init(2);
    smem.factors_read.init(kValueThreads);
    smem.all_stored.init(1);
    smem.unannounced = 0;
    ptx::fence_async_proxy();
    if (kLoader == Loader::kTma) ptx::fence_barrier_init();
  } else if (kLoader == Loader::kTma && threadIdx.x == 32) {
    ptx::prefetch_map(args.latent_map);
    ptx::prefetch_map(args.rotary_map);
  }
  __syncthreads();
  if (kLoader == Loader::kTma && args.paired) {
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
  }
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();

  if (group == 2) {
    ptx::grow_registers<kScoreRegisters>();
    prefetch_likely_keys<kLoader>(args);
    // The last block has the least work, and its score warps wait for their first keys anyway.
    if (blockIdx.x + 1 == gridDim.x) [[unlikely]] {
      cuda::check_batch<kScoreWarps>(args.run, threadIdx.x % kScoreThreads, smem.q_strip,
                                     [] { ptx::named_sync(kScoreBarrier, kScoreThreads); });
    }
    ptx::named_sync(kStartBarrier, kThreads);
    ScoreWarp<T, kLoader>(args, smem.at_scalar_address()).run();
  } else {
    ptx::shrink_registers<kValueRegisters>();
    smem.walk.template start<kValueWarps>(args.run, smem.q_rotary,
                                          [] { ptx::named_sync(kValueBarrier, kValueThreads); });
    ptx::named_arrive(kStartBarrier, kThreads);
    ValueWarp<T, kLoader>(args, smem.at_scalar_address()).run();
  }
  merge_shares<T>(args.run, smem);
}

template <Loader kLoader>
void launch(const Args& args, Stream stream) {
  const unsigned blocks = args.run.workers.num_teams * args.run.workers.team_size;
  gpu::with_half_type(args.run.dtype, [&]<class T>(T) {
    gpu::launch<mla_kernel<T, kLoader>>(
        {blocks, kThreads, sizeof(Smem), stream, args.paired ? 2 : 1}, args);
  });
}

}  // namespace octavo::mla::sm90
