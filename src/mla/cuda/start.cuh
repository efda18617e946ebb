// How a block of an MLA kernel finds its segments.
#pragma once

#include "mla/cuda/chores.cuh"
#include "ptx/hints.cuh"

namespace octavo::mla::cuda {

// A block's place in the batch. Lives in shared memory.
class Walk {
 public:
  // The block's first kWarps warps call this, and `sync` joins them. They borrow `room`, which is
  // shared memory for a Census each. They also fill the block's share of the padding.
  template <int kWarps, class Sync>
  __device__ void start(const RunParams& p, void* room, const Sync& sync) {
    if (threadIdx.x < 2 && blockIdx.x < p.workers.split_teams * p.workers.team_size) {
      p.workers.shares[2 * blockIdx.x + threadIdx.x] = {};
    }
    fill_padding<kWarps>(p, place<kWarps>(p, room, sync));
  }

  // One thread calls this. It also notes a split segment for whoever merges.
  __device__ bool next(const RunParams& p, Segment& segment) {
    if (!advance(p, segment)) return false;
    const Share share = segment.share;
    if (share.parts > 1) p.workers.shares[slot_of(blockIdx.x, share.part)] = share;
    return true;
  }

  // The steps of `start` and `next` that write no global memory.

  // Returns the census of all requests.
  template <int kWarps, class Sync>
  __device__ __forceinline__ Census place(const RunParams& p, void* room, const Sync& sync) {
    const PlanHeader batch{ptx::uniform(p.num_requests()), p.is_causal() ? 1 : 0};
    const auto read = [&](int i) { return p.request(i, Unreported{}); };
    return place<kWarps>(p, batch, read, room, sync, [](Cursor&) {});
  }

  // The same with request i from `read(i)`. If the block has work, one thread calls
  // `begin(cursor)`.
  template <int kWarps, class Read, class Sync, class Begin>
  __device__ __forceinline__ Census place(const RunParams& p, const PlanHeader& batch,
                                          const Read& read, void* room, const Sync& sync,
                                          const Begin& begin) {
    // Each thread adds up a run of requests, so one scan serves any batch.
    const int each = ceil_div<uint32_t>(batch.num_requests, 32 * kWarps);
    const int first = threadIdx.x * each;
    Census own;
#pragma unroll 1
    for (int i = first; i < min(first + each, batch.num_requests); ++i) {
      own = own + Census::of(p, read(i), batch.causal != 0);
    }
    if (threadIdx.x == 0) {
      num_requests_ = 0;
      cursor_ = Cursor({}, 0, {});
    }
    Census before;
    const Census all = batch::scan_in_warps<kWarps>(
        threadIdx.x, static_cast<Census*>(room), min(batch.num_requests, 32 * kWarps),
        [&](int) { return own; }, [&](int, const Census&, const Census& sum) { before = sum; },
        sync);
    const Line line(p.workers, all);
    if (Cursor::starts_at(line, p.workers.by_team_size.divide(blockIdx.x), own, before)) {
      Cursor cursor(line, first, before);
      begin(cursor);
      cursor_ = cursor;
      num_requests_ = batch.num_requests;
      causal_ = batch.causal;
    }
    sync();
    return all;
  }

  __device__ __forceinline__ bool advance(const RunParams& p, Segment& segment) {
    return cursor_.next(p, {num_requests_, causal_}, blockIdx.x, segment);
  }

 private:
  Cursor cursor_;
  int num_requests_;  // 0 if the block has no work.
  int causal_;
};

}  // namespace octavo::mla::cuda
