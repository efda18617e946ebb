// Decode: at most 16 query rows for each KV head, so memory is the limit. One block is one member
// of a team, or with narrow heads of two, and walks the team's segments.
//
// Pipeline:  a step gives each warp its own few keys. A warp copies them into a private ring with
//            cp.async, kStages steps ahead and straight on into the next segment, so the main loop
//            has no block-wide barrier. cp.async rather than TMA: it takes any page size at the
//            same speed, fills with zeros, and needs no tensor map on the host.
// Crews:     heads above 128 would not fit a warp's registers. A crew of warps then shares the
//            keys, each with 128 channels, and adds up its products in shared memory.
// Merging:   each crew keeps its own maximum, sum and output. They meet once a segment, in the ring
//            slots just consumed. Of the blocks that share a request, the last to arrive merges.
// Invariant: keys outside a segment's range are never read. Their rows are zero and their scores
//            masked.
//
// Only types and head sizes are compiled in. The number of warps follows the GPU's shared memory,
// and logit options are uniform branches, which a kernel that waits for memory does not feel.
#pragma once

#include "attention/cuda/decode/load.cuh"
#include "attention/cuda/decode/math.cuh"
#include "attention/cuda/decode/store.cuh"
#include "attention/cuda/padding.cuh"
#include "attention/cuda/variants.cuh"
#include "ptx/grid.cuh"

namespace octavo::attention::cuda::decode {

template <class Cfg>
__device__ __forceinline__ void run_segments(const KernelArgs& args, Smem<Cfg>& smem,
                                             const Mask& mask, int first_word) {
  const RunParams& p = args.run;
  Loader<Cfg> loader(p, smem, mask, first_word);
  int stage = 0;
  int free_stages = Cfg::kStages;
  for (int q_stage = 0;; q_stage = next_stage<Cfg>(q_stage)) {
    const Work& work = smem.works[q_stage];
    Accumulator<Cfg> acc(args, smem, work);
    int step_key = -1;
    int key_end = 0;
    do {
      // The one call of load_step: short batches spend much of their time fetching instructions.
#pragma unroll 1
      for (; free_stages > 0; --free_stages, stage = next_stage<Cfg>(stage))
        loader.load_step(stage);
      free_stages = 1;
      ptx::wait_for_copies<Cfg::kStages - 1>();
      if (step_key < 0) {
        sync_team<Cfg>();
        acc.load_queries(smem.q[q_stage]);
        step_key = uniform(work.keys.begin);
        key_end = uniform(work.keys.end);
        if (p.general_logits) [[unlikely]] {
          if (threadIdx.x < kDecodeRows)
            smem.mask_rows[threadIdx.x] = work.mask_row(p, threadIdx.x);
          sync_team<Cfg>();
        }
      }
      __syncwarp();
      const int key = step_key + crew<Cfg>() * Cfg::kKeys;
      if (key < key_end) acc.add(stage, key, key_end);
      __syncwarp();
      step_key += num_crews<Cfg>() * Cfg::kKeys;
    } while (step_key < key_end);

    const int crews = min(ceil_div<uint32_t>(work.keys.size(), Cfg::kKeys), num_crews<Cfg>());
    if (crew<Cfg>() < crews) acc.publish(stage, work.rows.tokens * p.geometry.pack);
    const bool is_last = work.is_last;
    finish_segment(p, smem, work, {stage, crews, work.scale});
    if (is_last) return;
  }
}

template <class Cfg>
__global__ void __launch_bounds__(32 * kBlockWarps, 1)
    decode_kernel(const __grid_constant__ KernelArgs args) {
  extern __shared__ __align__(128) char raw_smem[];
  const RunParams& p = args.run;
  warm_cache<Cfg>(p);
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  const int first_word = fetch_word(p.plan.first_segments + team<Cfg>());
  const PlanHeader header = *p.plan.header;
  const Mask mask = p.mask_in_force(header);
  const int warps = blockDim.x / 32;
  if (__shfl_sync(~0U, first_word, offsetof(Segment, parts) / 4) != 0) {
    char* own = raw_smem + (Cfg::kTeams == 1 ? 0 : threadIdx.y * Smem<Cfg>::bytes(warps));
    run_segments(args, *reinterpret_cast<Smem<Cfg>*>(own), mask, first_word);
  }
  fill_padding(p, header, (team<Cfg>() * gridDim.x + member()) * warps + warp(),
               p.num_teams * gridDim.x * warps);
}

template <class Cfg>
void launch(const KernelArgs& args, Stream stream) {
  constexpr auto bytes = [](int warps) { return Cfg::kTeams * Smem<Cfg>::bytes(warps); };
  static_assert(bytes(max_of(Cfg::kSlices, 2)) <= gpu::kLeastSmemBytes);
  // Deeper rings measured about 2% slower.
  constexpr int kMostBytesInFlight = 128 * 1024;
  const int room = gpu::facts(gpu::current_device()).max_smem_bytes;
  int warps =
      min_of(kMostBytesInFlight / (Cfg::kStages * Cfg::kStepBytes), kBlockWarps) / Cfg::kTeams;
  while (bytes(warps) > room) warps -= Cfg::kSlices;
  const dim3 blocks(args.run.geometry.team_size, args.run.num_teams / Cfg::kTeams);
  gpu::launch<decode_kernel<Cfg>>({blocks, dim3(32 * warps, Cfg::kTeams), bytes(warps), stream},
                                  args);
}

template <class T, bool kFp8>
void launch_for(const KernelArgs& args, Stream stream) {
  with_tile_dims(args.run.geometry, [&]<int kDim, int kDimV>() {
    launch<Config<T, kFp8, kDim, kDimV>>(args, stream);
  });
}

}  // namespace octavo::attention::cuda::decode
