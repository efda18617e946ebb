// MLA with mma.sync and cp.async, for sm_80 and later: one block for each SM.
//
// Layout:    the 8 warps divide the channels (channels.cuh). Each holds its 64 latent channels of
//            the tile's queries and output in registers, and loads only those of the keys; the
//            first four add 16 rotary channels each. So no query lies in shared memory, and 99 KB
//            are enough.
// Pipeline:  a warp has its own ring of 16-key stages (load.cuh). In a step every warp posts its
//            share of the scores; the last four add those up, take the softmax of 8 rows each
//            (softmax.cuh) and post the weights, while one of the first finds the keys that refill
//            the stage; and every warp multiplies the weights into its channels, and starts its
//            copies.
// Invariant: a key that does not exist is not read. It is zeros in the ring, and its score is
//            masked.
#include "mla/cuda/portable.h"

#include "core/cuda/launch.cuh"
#include "mla/cuda/combine.h"
#include "mla/cuda/portable/channels.cuh"
#include "mla/cuda/portable/load.cuh"
#include "mla/cuda/portable/softmax.cuh"
#include "ptx/grid.cuh"

namespace octavo::mla::portable {
namespace {

template <class T>
__device__ void run_segment(const Args& args, const Segment& segment, Smem& smem) {
  const RunParams& p = args.p;
  Stage* ring = smem.ring[warp_index()];
  Finder finder(p, segment);
  if (warp_index() < kStages) finder.post_next(p, segment, smem.addresses[warp_index()]);
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < kStages; ++i) {
    start_copies(args, segment, segment.key_begin + i * kKeys, smem.addresses[i], ring[i]);
  }
  Channels<T> channels(p, segment.share.tile);
  Softmax<T> softmax(p, segment);

  int slot = 0;
  for (int key = segment.key_begin; key < segment.key_end; key += kKeys) {
    Stage& stage = ring[slot];
    ptx::wait_for_copies<kStages - 1>();
    __syncwarp();
    if (args.narrow_latent) widen<T>(args, stage);
    channels.post_scores(p, stage, smem.scores[warp_index()]);
    const uint32_t exists = smem.addresses[slot].exists;
    __syncthreads();
    if (softmax.is_active()) softmax.step(smem, key, exists);
    if (warp_index() == slot) finder.post_next(p, segment, smem.addresses[slot]);
    __syncthreads();
    channels.add_values(stage, smem.weights);
    __syncwarp();
    start_copies(args, segment, key + kStages * kKeys, smem.addresses[slot], stage);
    slot = slot + 1 == kStages ? 0 : slot + 1;
  }

  __syncthreads();
  if (softmax.is_active()) softmax.finish(p, segment.share, smem);
  __syncthreads();
  channels.store(p, segment.share, smem.weights);
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps, 1) mla_kernel(const __grid_constant__ Args args) {
  extern __shared__ uint4 memory[];
  Smem& smem = *reinterpret_cast<Smem*>(memory);
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  smem.walk.template start<kWarps>(args.p, smem.warp_sums, [] { __syncthreads(); });
  while (true) {
    if (threadIdx.x == 0) smem.has_segment = smem.walk.next(args.p, smem.segment);
    __syncthreads();
    if (!smem.has_segment) return;
    const Segment segment = smem.segment;
    run_segment<T>(args, segment, smem);
  }
}

}  // namespace

void run(const RunParams& p, Stream stream) {
  const Cache& cache = p.cache;
  const Args args{
      p, gpu::Widener::between(cache.latent_dtype, p.dtype), element_bytes(cache.latent_dtype) == 1,
      element_bytes(cache.rotary_dtype) == 1,
      cache.latent.is_aligned() && cache.rotary.is_aligned() && cache.scales.is_aligned()};
  const dim3 grid(p.workers.num_teams * p.workers.team_size);
  gpu::with_half_type(p.dtype, [&]<class T>(T) {
    gpu::launch<mla_kernel<T>>({grid, 32 * kWarps, sizeof(Smem), stream}, args);
  });
  cuda::combine(p, stream);
}

}  // namespace octavo::mla::portable
