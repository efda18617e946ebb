// The two value warpgroups of the Hopper MLA kernel. A tile's output, 64 x 512 floats, fills their
// registers, so each keeps half of the channels. They know first when a stage is free, so they also
// fill the ring.
#pragma once

#include "mla/sm90/feed.cuh"
#include "mla/sm90/meeting.cuh"
#include "mla/sm90/store.cuh"
#include "ptx/hints.cuh"
#include "ptx/wgmma.cuh"

namespace octavo::mla::sm90 {

template <class T, Loader kLoader>
class ValueWarp {
 public:
  __device__ ValueWarp(const Args& args, Smem& smem)
      : p_(args.run), smem_(smem), feed_(args, smem) {}

  __device__ __forceinline__ void run() {
    // One register holds the segment's turn, above the count of its blocks that are left.
    constexpr int kLeftBits = 24;
    static_assert(limits::kMaxSequenceLength / kBlockKeys < 1 << kLeftBits);
    ptx::define(out_);
    smem_.wait_for_segment({});
    // A first round of empty stages fills the ring, and then come the first queries.
    constexpr uint32_t kNoSegment = 2 * kSegments;
    uint32_t place = ptx::opaque((kNoSegment << kLeftBits) + kStages + 1);
    for (;;) {
#pragma unroll 1
      for (; place % (1 << kLeftBits) != 0; --place) pass_turn();
      SegmentTurn current{};
      if (const SegmentTurn last{place >> kLeftBits}; last.bits != kNoSegment) {
        end_segment(last.index());
        current = last.next();
      }
      const Segment& segment = smem_.wait_for_segment(current);
      if (__all_sync(~0U, segment.share.tile.rows == 0)) break;
#pragma unroll
      for (int i = 0; i < kLatent / 4; ++i) out_[i] = 0;
      place = (current.bits << kLeftBits) + scalar(blocks_of(segment));
#pragma unroll 1
      for (; place % (1 << kLeftBits) != 0; --place) multiply_turn();
      ++place;  // The next queries' stage is refilled before the results are stored.
    }
    if (thread() == kValueThreads - 1) smem_.all_stored.arrive();
  }

 private:
  static __device__ __forceinline__ void sync() { ptx::named_sync(kValueBarrier, kValueThreads); }

  // For a stage without keys.
  __device__ __forceinline__ void pass_turn() {
    const auto next = feed_.prepare(turn_);
    smem_.weighed[turn_.index()].wait(turn_.parity());
    feed_.refill(turn_, next);
    turn_ = turn_.next();
  }

  // Where these warps set the pace, they look the next keys up under the product. Elsewhere that
  // would take issue slots from the softmax.
  __device__ __forceinline__ void multiply_turn() {
    if constexpr (kLoader == Loader::kWiden) issue_values();
    const auto next = feed_.prepare(turn_);
    if constexpr (kLoader != Loader::kWiden) issue_values();
    finish_values();
    feed_.refill(turn_, next);
    turn_ = turn_.next();
  }

  __device__ __forceinline__ void issue_values() {
    const uint32_t block = smem_.block(turn_.index());
    const auto weights = ptx::Descriptor::at(block + kRotaryPanel * kPanelBytes);
    const auto values =
        ptx::Descriptor::at(block + group_ * (kRotaryPanel / 2) * kPanelBytes, kPanelBytes);
    const uint16_t& own = smem_.halvings[turn_.index()][threadIdx.x % 128 / 4];
    smem_.weighed[turn_.index()].wait(turn_.parity());
    const uint32_t halvings = own;
    if (__any_sync(~0U, halvings != 0)) {
      ptx::scale_rows(out_, {ptx::exp2(-static_cast<float>(halvings & 0xFF)),
                             ptx::exp2(-static_cast<float>(halvings >> 8))});
    }
    ptx::pin(out_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kBlockKeys / 16; ++step) {
      ptx::wgmma<T, ptx::Major::kMn>(out_, weights + 32 * step, values + 16 * 128 * step, true);
    }
    ptx::wgmma_commit();
  }

  // Afterwards the block's stage is free.
  __device__ __forceinline__ void finish_values() {
    ptx::wgmma_wait<0>();
    ptx::pin(out_);
    sync();
  }

  __device__ __forceinline__ void end_segment(uint32_t index) {
    const Segment& segment = smem_.segments[index];
    const Share& share = segment.share;
    const float factors[2] = {smem_.factors[tile_row(0)], smem_.factors[tile_row(1)]};
    smem_.factors_read.arrive();
    if (ptx::uniform(tile_row(0) < share.tile.rows)) {
      ptx::scale_rows(out_, factors);
      if (ptx::uniform(share.parts) > 1) {
        store_partial(p_, share, out_);
      } else {
        store_output<T>(p_, share.tile, out_);
      }
    }
    if (ptx::uniform(share.parts) > 1) {
      sync();
      if (thread() == kValueThreads - 1) Meeting(p_.workers, share).arrive();
    }
    if (const int key = smem_.bad_keys[index]; key >= 0 && thread() == 0) {
      p_.place_of(segment.entry(p_, key), key, segment.request_index, p_.faults);
    }
    __syncwarp();
  }

  const RunParams& p_;
  Smem& smem_;

  float out_[kLatent / 4];
  Feed<T, kLoader> feed_;
  const uint32_t group_ = scalar(threadIdx.x / 128);
  Turn turn_{1};  // The round before the first, for which no barrier waits.
};

}  // namespace octavo::mla::sm90
