// How a block of an MLA kernel finds its segments.
#pragma once

#include "mla/cuda/chores.cuh"

namespace octavo::mla::cuda {

// A block's place in the batch. Lives in shared memory.
class Walk {
 public:
  // The block's first kWarps warps call this, and `sync` joins them. They borrow `room`, which is
  // shared memory for a Census each. They also fill the block's share of the padding.
  template <int kWarps, class Sync>
  __device__ void start(const RunParams& p, void* room, const Sync& sync) {
    // The shuffle tells the compiler that the warp stays together in the loops below.
    const PlanHeader batch{__shfl_sync(~0U, p.num_requests(), 0), p.is_causal() ? 1 : 0};
    const int team = blockIdx.x / p.workers.team_size;
    if (threadIdx.x == 0) {
      num_requests_ = batch.num_requests;
      causal_ = batch.causal;
      cursor_ = Cursor({}, batch.num_requests, {});
    } else if (threadIdx.x < 3 && team < p.workers.split_teams) {
      p.workers.shares[2 * blockIdx.x + threadIdx.x - 1].parts = 0;
    }

    // A second pass finds the start in a batch with more requests than threads. It shares the first
    // one's code, which runs from a cold instruction cache.
    Census all;
    Line line{};
    int own_index = -1;
    Census own;
    Census own_before;
#pragma unroll 1
    for (int pass = 0; pass < (batch.num_requests > 32 * kWarps ? 2 : 1); ++pass) {
      const auto count = [&](int i) {
        return Census::of(p, p.request(i, Unreported{}), batch.causal != 0);
      };
      const auto keep = [&](int i, const Census& one, const Census& before) {
        if (pass == 1 && !Cursor::starts_at(line, team, one, before)) return;
        own_index = i;
        own = one;
        own_before = before;
      };
      all = batch::scan_in_warps<kWarps>(threadIdx.x, static_cast<Census*>(room),
                                         batch.num_requests, count, keep, sync);
      line = Line(p.workers, all);
    }
    if (Cursor::starts_at(line, team, own, own_before)) {
      cursor_ = Cursor(line, own_index, own_before);
    }
    sync();
    fill_padding<kWarps>(p, all);
  }

  // One thread calls this. It also notes a split segment for whoever merges.
  __device__ bool next(const RunParams& p, Segment& segment) {
    if (!cursor_.next(p, {num_requests_, causal_}, blockIdx.x, segment)) return false;
    const Share share = segment.share;
    if (share.parts > 1) p.workers.shares[slot_of(blockIdx.x, share.part)] = share;
    return true;
  }

 private:
  Cursor cursor_;
  int num_requests_;
  int causal_;
};

}  // namespace octavo::mla::cuda
