// Prefill on any GPU since Ampere, with mma.sync, in at most 99 KB of shared memory. Persistent
// blocks draw the plan's items.
//
// Pipeline:  there is one tile of keys and one of values. The values arrive during the first
//            product and the softmax, and the next keys during the second product. Where two
//            blocks share an SM, one's products hide the other's softmax.
// Invariant: keys outside an item's range are never read. Their rows are zero and their scores
//            masked. Tiles lie at multiples of their size and are taken in order, so an unsplit
//            row's bits do not depend on the item that it falls in.
#pragma once

#include "attention/cuda/padding.cuh"
#include "attention/cuda/prefill/load.cuh"
#include "attention/cuda/prefill/math.cuh"
#include "attention/cuda/variants.cuh"
#include "ptx/grid.cuh"

namespace octavo::attention::cuda::prefill {

template <class Cfg>
__device__ __forceinline__ void run_item(const KernelArgs& args, Smem<Cfg>& smem, Work& work) {
  const RunParams& p = args.run;
  Accumulator<Cfg> acc(p, smem, work);
  const int key_end = uniform(work.keys.end);
  if (key_end > 0) {
    int tile_key = uniform(work.keys.begin) & -Cfg::kKeys;
    Loader<Cfg> loader(args, smem, work, tile_key);
    load_queries(p, smem, work);
    loader.find_rows(tile_key);
    __syncthreads();
    loader.start_keys();
#pragma unroll 1
    for (; tile_key < key_end; tile_key += Cfg::kKeys) {
      loader.finish_keys();
      loader.start_values(tile_key);
      loader.find_rows(tile_key + Cfg::kKeys);
      // A warp without rows multiplies zeros, since a second branch would spill registers.
      typename Accumulator<Cfg>::Weights weights = {};
      if (__any_sync(~0U, Cfg::first_row() < work.rows.tokens * p.geometry.pack)) {
        typename Accumulator<Cfg>::Scores scores = {};
        acc.multiply_keys(scores, tile_key);
        acc.weigh(scores, tile_key, weights);
      }
      loader.finish_values();
      if (tile_key + Cfg::kKeys < key_end) loader.start_keys();
      acc.multiply_values(weights);
    }
    loader.report_bad_page();
  }
  acc.store();
}

template <class Cfg>
__global__ void __launch_bounds__(Cfg::kThreads, Cfg::kBlocksPerSm)
    prefill_kernel(const __grid_constant__ KernelArgs args) {
  extern __shared__ __align__(128) char raw_smem[];
  auto& smem = *reinterpret_cast<Smem<Cfg>*>(raw_smem);
  const RunParams& p = args.run;
  if (args.first) {
    ptx::wait_for_prior_grid();
    fill_padding(p, *p.plan.header, blockIdx.x * Cfg::kWarps + threadIdx.x / 32,
                 gridDim.x * Cfg::kWarps);
  } else {
    // The decode kernel has done the waiting, but this SM's L1 may still hold an older plan.
    __threadfence();
  }
  ptx::release_next_grid();
  for (int turn = 0;; turn ^= 1) {
    Work& work = smem.works[turn];
    if (threadIdx.x == 0) draw_work(p, work);
    __syncthreads();
    if (uniform(work.splits) == 0) break;
    run_item(args, smem, work);
  }
  // Whoever waits for this kernel must find the decode kernel finished too.
  if (blockIdx.x == 0) ptx::wait_for_prior_grid();
}

template <class Cfg>
void launch(const KernelArgs& args, Stream stream) {
  static_assert(sizeof(Smem<Cfg>) <= gpu::kLeastSmemBytes);
  // Blocks that find no room at first find no work later, and leave.
  const unsigned blocks = Cfg::kBlocksPerSm * gpu::facts(gpu::current_device()).num_sms;
  gpu::launch<prefill_kernel<Cfg>>({blocks, Cfg::kThreads, sizeof(Smem<Cfg>), stream}, args);
}

template <class T>
void launch_for(const KernelArgs& args, Stream stream) {
  with_tile_dims(args.run.geometry,
                 [&]<int kDim, int kDimV>() { launch<Config<T, kDim, kDimV>>(args, stream); });
}

}  // namespace octavo::attention::cuda::prefill
