// How the blocks that share a tile wait for each other, so that each can merge a slice of it
// without a second kernel.
//
// They meet at one word of scratch, which may be dirty: the first to come stamps it, and the last
// to leave clears it. A block does not wait for long, since the others might need its SM to start.
// If one has left early, those that stay draw the slices from a counter. The last to arrive always
// stays.
#pragma once

#include <cuda/atomic>

#include "mla/cuda/merge.cuh"
#include "mla/sm90/shared.cuh"

namespace octavo::mla::sm90 {

class Meeting {
 public:
  __device__ Meeting(const Workers& workers, const Share& share)
      : word_(workers.meetings[blockIdx.x - share.part * workers.team_size]), parts_(share.parts) {}

  // One thread of each block calls these, in this order. Any time before `arrive`:
  __device__ void prepare() const {
    uint64_t seen = 0;
    while (seen >> kStampShift != kStamp &&
           !word_.compare_exchange_strong(seen, kStamp << kStampShift, kRelaxed)) {
    }
  }

  // After a barrier that follows the stores of the block's partial result.
  __device__ void arrive() const { word_.fetch_add(kArrived, ::cuda::std::memory_order_release); }

  // Waits for the others, and gives up only once `has_arrived()` of this block.
  template <class HasArrived>
  __device__ void wait(const HasArrived& has_arrived) {
    constexpr int kPatience = 1 << 16;  // In clocks.
    for (const int64_t start = clock64();;) {
      const bool may_leave = clock64() - start > kPatience && has_arrived();
      uint64_t seen = word_.load(::cuda::std::memory_order_acquire);
      if (count(seen, kArrived) == parts_) {
        duty_ = (seen & kDeserted) != 0 ? Duty::kDraw : Duty::kOwnSlice;
        return;
      }
      if (may_leave && word_.compare_exchange_strong(seen, (seen | kDeserted) + kLeft, kRelaxed))
        return;
    }
  }

  // The slice to merge, until the result is `parts` or more.
  __device__ int next_slice(int own) {
    if (duty_ == Duty::kNone) return parts_;
    const int slice = duty_ == Duty::kDraw ? count(word_.fetch_add(kDrawn, kRelaxed), kDrawn) : own;
    if (duty_ == Duty::kOwnSlice || slice >= parts_) {
      duty_ = Duty::kNone;
      on_leaving_ = word_.fetch_add(kLeft, kRelaxed);
    }
    return slice;
  }

  // Apart from leaving, so that the merge need not wait for that answer.
  __device__ void finish() const {
    if (count(on_leaving_, kLeft) + 1 == parts_) word_.store(0, kRelaxed);
  }

 private:
  enum class Duty { kNone, kOwnSlice, kDraw };

  static constexpr auto kRelaxed = ::cuda::std::memory_order_relaxed;
  // Three counts of 9 bits, a flag, and a stamp that is a NaN or no likely integer to other users
  // of the scratch.
  static constexpr uint64_t kArrived = 1;
  static constexpr uint64_t kLeft = 1 << 9;
  static constexpr uint64_t kDrawn = 1 << 18;
  static constexpr uint64_t kDeserted = 1 << 27;
  static constexpr int kStampShift = 28;
  static constexpr uint64_t kStamp = 0xFFA5FF9BD;

  static __device__ int count(uint64_t word, uint64_t unit) { return word / unit % 512; }

  ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_device> word_;
  int parts_;  // At least 2.
  Duty duty_ = Duty::kNone;
  uint64_t on_leaving_ = 0;
};

// The score warps call this after their last segment, whose room for queries it borrows.
template <class T>
__device__ __forceinline__ void merge_shares(const RunParams& p, Smem& smem) {
  if (blockIdx.x >= p.workers.split_teams * p.workers.team_size) return;
  const auto sync = [] { ptx::named_sync(kScoreBarrier, kScoreThreads); };
  const int thread = threadIdx.x % kScoreThreads;
  const cuda::SliceMerger<T, kScoreWarps, 18, decltype(sync)> merger{
      p, thread, reinterpret_cast<cuda::Total*>(smem.q_rotary), sync};
  auto& posted = *reinterpret_cast<int*>(smem.q_strip);
#pragma unroll 1
  for (int slot = 2 * blockIdx.x; slot < 2 * blockIdx.x + 2; ++slot) {
    const Share share = p.workers.shares[slot];
    if (share.parts == 0) continue;
    Meeting meeting(p.workers, share);
    if (thread == 0) meeting.wait([&] { return smem.all_stored.has_ended(0); });
    for (;;) {
      sync();
      if (thread == 0) posted = meeting.next_slice(share.part);
      sync();
      const int slice = posted;
      if (slice >= share.parts) break;
      merger.merge(blockIdx.x, share, slice);
    }
    if (thread == 0) meeting.finish();
  }
}

}  // namespace octavo::mla::sm90
