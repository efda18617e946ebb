// How the blocks that share a tile wait for each other, so that each can merge a slice of it
// without a second kernel.
//
// They meet at one word of scratch, which may be dirty: the first to come stamps it, and the last
// to leave clears it. A block does not wait for long, since the others might need its SM to start.
// If one has left early, those that stay draw the slices from a counter. The last to arrive always
// stays.
#pragma once

#include "mla/schedule.h"
#include "ptx/global.cuh"

namespace octavo::mla::sm90 {

class Meeting {
 public:
  __device__ Meeting(const Workers& workers, const Share& share)
      : word_(workers.meetings + (blockIdx.x - share.part * workers.team_size)),
        parts_(share.parts) {
    // Else each atomic comes with a branch for shared memory, which waits for its answer.
    __builtin_assume(__isGlobal(word_));
  }

  // One thread of each block calls these, in this order. Any time before `arrive`:
  __device__ void prepare() const {
    uint64_t seen = 0;
    while (!is_stamped(seen) && !exchange(seen, kStamp << kStampShift)) {
    }
  }

  // After a barrier that follows the stores of the block's partial result.
  __device__ void arrive() const {
    ptx::fence_release();
    add(kArrived);
  }

  // Waits for the others, and gives up only once `has_arrived()` of this block. Another thread may
  // make this and the later calls, even before `prepare`.
  template <class HasArrived>
  __device__ void wait(const HasArrived& has_arrived) {
    constexpr int kPatience = 1 << 16;  // In clocks.
    for (const int64_t start = clock64();;) {
      const bool may_leave = clock64() - start > kPatience && has_arrived();
      uint64_t seen = ptx::load_acquire(word_);
      if (is_stamped(seen) && count(seen, kArrived) == parts_) {
        duty_ = (seen & kDeserted) != 0 ? Duty::kDraw : Duty::kOwnSlice;
        return;
      }
      if (may_leave && exchange(seen, (seen | kDeserted) + kLeft)) return;
    }
  }

  // The slice to merge, until the result is `parts` or more.
  __device__ int next_slice(int own) {
    if (duty_ == Duty::kNone) return parts_;
    const int slice = duty_ == Duty::kDraw ? count(add(kDrawn), kDrawn) : own;
    if (duty_ == Duty::kDraw && slice < parts_) return slice;
    on_leaving_ = add(kLeft);
    duty_ = Duty::kNone;
    return slice;
  }

  // Whether next_slice may yet give another.
  __device__ bool has_more() const { return duty_ != Duty::kNone; }

  // Apart from leaving, so that the merge need not wait for that answer.
  __device__ void finish() const {
    if (count(on_leaving_, kLeft) + 1 == parts_) clear();
  }

 private:
  enum class Duty { kNone, kOwnSlice, kDraw };

  // Three counts of 9 bits, a flag, and a stamp that is a NaN or no likely integer to other users
  // of the scratch.
  static constexpr uint64_t kArrived = 1;
  static constexpr uint64_t kLeft = 1 << 9;
  static constexpr uint64_t kDrawn = 1 << 18;
  static constexpr uint64_t kDeserted = 1 << 27;
  static constexpr int kStampShift = 28;
  static constexpr uint64_t kStamp = 0xFFA5FF9BD;

  static __device__ bool is_stamped(uint64_t word) { return word >> kStampShift == kStamp; }
  static __device__ int count(uint64_t word, uint64_t unit) { return word / unit % 512; }

  using Word = unsigned long long;  // NOLINT: the type that CUDA's atomics take.

  __device__ uint64_t add(uint64_t amount) const {
    return atomicAdd(reinterpret_cast<Word*>(word_), amount);
  }
  __device__ void clear() const { atomicExch(reinterpret_cast<Word*>(word_), 0); }
  // If the word is not `seen`, returns false and updates `seen`.
  __device__ bool exchange(uint64_t& seen, uint64_t wanted) const {
    const uint64_t expected = seen;
    seen = atomicCAS(reinterpret_cast<Word*>(word_), expected, wanted);
    return seen == expected;
  }

  uint64_t* word_;
  int parts_;  // At least 2.
  Duty duty_ = Duty::kNone;
  uint64_t on_leaving_ = 0;
};

}  // namespace octavo::mla::sm90
