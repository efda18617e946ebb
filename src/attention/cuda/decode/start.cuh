// The start of the decode kernel, with a plan or without. It is much of a small batch's time.
#pragma once

#include "attention/cuda/decode/load.cuh"
#include "attention/cuda/decode/own_plan.cuh"
#include "attention/cuda/decode/prefetch.cuh"
#include "ptx/grid.cuh"

namespace octavo::attention::cuda::decode {

// What a warp needs of the plan, as one word in each lane: its first segment, then the header.
class PlanWords {
 public:
  PlanWords() = default;
  // `segment` is null for a team that cannot have work.
  __device__ PlanWords(const Segment* segment, const PlanHeader* header) {
    static_assert(kSegmentWords + kHeaderWords <= 32);
    const bool of_segment = lane() < kSegmentWords;
    const int* from = of_segment ? reinterpret_cast<const int*>(segment) + lane()
                                 : reinterpret_cast<const int*>(header) + (lane() - kSegmentWords);
    if (of_segment ? segment != nullptr : lane() < kSegmentWords + kHeaderWords) word_ = *from;
  }

  __device__ int word() const { return word_; }
  __device__ bool has_work() const { return at(offsetof(Segment, parts)) != 0; }

  __device__ Mask mask(const RunParams& p) const {
    return p.mask_in_force({.causal = of_header(offsetof(PlanHeader, causal)),
                            .window_left = of_header(offsetof(PlanHeader, window_left)),
                            .chunk_size = of_header(offsetof(PlanHeader, chunk_size))});
  }
  __device__ int spread() const { return of_header(offsetof(PlanHeader, spread)); }
  __device__ int decode_blocks() const { return of_header(offsetof(PlanHeader, decode_blocks)); }
  // The fields that fill_padding reads.
  __device__ PlanHeader rows() const {
    return {.num_requests = of_header(offsetof(PlanHeader, num_requests)),
            .num_rows = of_header(offsetof(PlanHeader, num_rows)),
            .has_gaps = of_header(offsetof(PlanHeader, has_gaps)),
            .table_rank = of_header(offsetof(PlanHeader, table_rank))};
  }

 private:
  static constexpr int kHeaderWords = sizeof(PlanHeader) / 4;

  __device__ int at(int offset) const { return __shfl_sync(~0U, word_, offset / 4); }
  __device__ int of_header(int offset) const { return at(sizeof(Segment) + offset); }

  int word_ = 0;
};

// Beside a prefill only the first `busy` blocks have work. They must lie evenly among the GPU's
// groups of SMs, which share a path to L2, or a mixed batch takes up to a third longer. A launch
// places blocks as it likes, but SMs are numbered around the groups. So blocks take new numbers:
// from the front if their SM's is low, and else from the back. The whole block calls this.
__device__ __forceinline__ int take_seat(uint32_t* seats, uint32_t busy, int& posted) {
  if (threadIdx.x == 0) {
    const bool in_front = ptx::sm_number() < busy;
    const uint32_t taken = atomicAdd(seats, in_front ? 1 : 1 << 16);
    const uint32_t front = taken % (1 << 16);
    const uint32_t back = taken >> 16;
    if (front + back + 1 == gridDim.x) *seats = 0;
    posted = in_front ? front : gridDim.x - 1 - back;
  }
  __syncthreads();
  return uniform(posted);
}

// Waits for the prior kernel. Leaves `member` and `loader` ready for the first segment.
template <class Cfg>
__device__ __forceinline__ PlanWords start_planned(const Args& args, Member<Cfg>& member,
                                                   Loader<Cfg>& loader) {
  const RunParams& p = args.run;
  prefetch_planned(args, member);
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  PlanWords words;
  int block = blockIdx.x;
#pragma unroll 1
  for (bool is_seated = false;; is_seated = true) {
    const bool exists = member.team() < p.num_teams;
    words = PlanWords(exists ? p.plan.first_segments + member.team() : nullptr, p.plan.header);
    const int spread = words.spread();
    const int busy = words.decode_blocks();
    if (is_seated || (spread == member.spread() && busy == 0)) break;
    if (busy != 0) block = take_seat(&p.plan.header->seats, busy, warp_smem<Cfg>(0).seat);
    member = {args, block, member.warp_in_block(), spread};
  }
  if (words.has_work()) loader.start(words.word(), words.mask(p), p.plan.segments);
  return words;
}

// Likewise. The block plans before the wait, and again after it only if the lengths have changed.
template <class Cfg>
__device__ __forceinline__ PlanWords start_unplanned(const Args& args, Member<Cfg>& member,
                                                     Loader<Cfg>& loader) {
  const RunParams& p = args.run;
  auto& own = *reinterpret_cast<OwnPlan*>(block_smem() +
                                          smem_bytes<Cfg>(blockDim.x / 32, 1 << args.most_spread));
  OwnPlanner planner(args, own);
  const Segment* first = nullptr;
#pragma unroll 1
  for (bool trusted = false;; trusted = true) {
    planner.update(trusted);
    member = {args, static_cast<int>(blockIdx.x), member.warp_in_block(),
              uniform(own.header.spread)};
    first = own.first_segments + (member.team() - first_team_of_block(args, member.spread()));
    if (trusted) break;
    prefetch_keys(p, member, *first, p.mask_in_force(own.header));
    ptx::wait_for_prior_grid();
    ptx::release_next_grid();
  }
  const PlanWords words(first, &own.header);
  if (words.has_work()) loader.start(words.word(), words.mask(p), own.segments);
  return words;
}

}  // namespace octavo::attention::cuda::decode
