// The two value warpgroups of the Hopper MLA kernel. A tile's output, 64 x 512 floats, fills their
// registers, so each keeps half of the channels. They have time to spare and know first when a
// block is free, so they also find the segments and load the keys.
#pragma once

#include "mla/sm90/meeting.cuh"
#include "mla/sm90/store.cuh"
#include "mla/sm90/widen.cuh"
#include "ptx/wgmma.cuh"

namespace octavo::mla::sm90 {

template <class T, Loader kLoader>
class ValueWarp {
 public:
  __device__ ValueWarp(const Args& args, Smem& smem) : args_(args), p_(args.run), smem_(smem) {}

  __device__ __forceinline__ void run() {
    smem_.walk.template start<kValueWarps>(p_, smem_.q_rotary, [] { sync(); });
    bool started = false;
    // One register holds the segment's turn, above the count of its blocks that are left.
    constexpr int kLeftBits = 24;
    static_assert(limits::kMaxSequenceLength / kBlockKeys < 1 << kLeftBits);
    for (uint32_t place = 0;; place = SegmentTurn{place >> kLeftBits}.next().bits << kLeftBits) {
      if (thread() == kValueThreads - 1) announce_from(SegmentTurn{place >> kLeftBits}.index());
      __syncwarp();
      const Segment& segment = smem_.wait_for_segment({place >> kLeftBits});
      if (uniform(segment.share.tile.rows) == 0) break;
      if (!started) fill_ring();
      started = true;
#pragma unroll
      for (float& value : out_) value = 0;
#pragma unroll 1
      for (place += uniform(blocks_of(segment)); place % (1 << kLeftBits) != 0;
           --place, turn_ = turn_.next()) {
        if constexpr (kLoader == Loader::kWiden) {
          step_widening();
        } else {
          step();
        }
      }
      end_segment(SegmentTurn{place >> kLeftBits}.index());
    }
    if (thread() == kValueThreads - 1) smem_.all_stored.arrive();
    // No copy may outlive the block, and those past the last key still write their zeros.
    if constexpr (kLoader != Loader::kTma) {
      ptx::commit_copies();
      ptx::wait_for_copies<0>();
    } else if (started) {
      for (int i = 0; i < kStages; ++i, turn_ = turn_.next()) smem_.wait_for_block(turn_);
    }
  }

 private:
  using BlockLoader =
      std::conditional_t<kLoader == Loader::kTma, BoxLoader,
                         std::conditional_t<kLoader == Loader::kGather, RowLoader, CodeLoader>>;

  static __device__ __forceinline__ void sync() { ptx::named_sync(kValueBarrier, kValueThreads); }
  static __device__ __forceinline__ bool loads() {
    return kLoader != Loader::kTma || uniform(threadIdx.x / 32) == 0;
  }

  // Makes sure of the segment at `first`, and of those that the loads reach while it lasts.
  __device__ __forceinline__ void announce_from(uint32_t first) {
#pragma unroll 1
    for (uint32_t index = first, ahead = 0; ahead <= kStages; index = (index + 1) % kSegments) {
      Segment& segment = smem_.segments[index];
      if (index == smem_.unannounced) {
        if (!smem_.walk.next(p_, segment)) segment = {};
        smem_.bad_keys[index] = -1;
        smem_.segment_ready[index].arrive();
        smem_.unannounced = (index + 1) % kSegments;
      }
      if (segment.share.tile.rows == 0) break;
      if (index != first) ahead += blocks_of(segment);
    }
  }

  __device__ __forceinline__ BlockLoader next_loader() {
    int left = 0;
    const RunParams::Place place = lookup_.take(p_, smem_, left);
    const BlockLoader loader(args_, place, left);
    lookup_.fetch(p_, smem_);
    return loader;
  }

  __device__ __forceinline__ void fill_ring() {
    if (!loads()) return;
    lookup_.start(p_, smem_);
    [[maybe_unused]] float first_scale = 0;
#pragma unroll 1
    for (uint32_t stage = 0; stage < kStages; ++stage) {
      const BlockLoader loader = next_loader();
      loader.start(args_, smem_, stage);
      if constexpr (kLoader == Loader::kWiden) {
        first_scale = scales_[0];
        scales_[0] = scales_[1];
        scales_[1] = loader.scale();
      }
    }
    if constexpr (kLoader == Loader::kWiden) {
#pragma unroll 1
      for (int piece = 0; piece < 3; ++piece) {
        if (piece == 0) wait_for_codes<2>();
        if (piece == 2) wait_for_codes<1>();
        widen_rows<T>(args_, smem_.block(piece / 2), piece % 2,
                      piece < 2 ? first_scale : scales_[0]);
        if (piece == 1) finish_block(0);
      }
    }
  }

  // The keys are looked up first: under the product, that would take issue slots from the softmax.
  __device__ __forceinline__ void step() {
    BlockLoader loader;
    if (loads()) loader = next_loader();
    issue_values();
    finish_values();
    if (loads()) loader.start(args_, smem_, turn_.index());
  }

  // Widening sets the pace, so half of each block is widened under the values' product, and half
  // under the scores'.
  __device__ __forceinline__ void step_widening() {
    const Turn next = turn_.next();
    issue_values();
    widen_rows<T>(args_, smem_.block(next.index()), 1, scales_[0]);
    finish_block(next.index());
    scales_[0] = scales_[1];
    const BlockLoader loader = next_loader();
    scales_[1] = loader.scale();
    finish_values();
    loader.start(args_, smem_, turn_.index());
    wait_for_codes<1>();
    widen_rows<T>(args_, smem_.block(next.next().index()), 0, scales_[0]);
  }

  template <int kPending>
  static __device__ __forceinline__ void wait_for_codes() {
    ptx::wait_for_copies<kPending>();
    __syncwarp();
  }

  __device__ __forceinline__ void finish_block(uint32_t stage) {
    __syncwarp();
    if (ptx::elect_one()) smem_.filled[stage].arrive();
  }

  __device__ __forceinline__ void issue_values() {
    const uint32_t block = smem_.block(turn_.index());
    const auto weights = ptx::Descriptor::at(block + kRotaryPanel * kPanelBytes);
    const auto values = ptx::Descriptor::at(
        block + uniform(thread() / 128) * (kRotaryPanel / 2) * kPanelBytes, kPanelBytes);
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
    __syncwarp();
    if (ptx::elect_one()) smem_.factors_read.arrive();
    if (uniform(tile_row(0) < share.tile.rows)) {
      ptx::scale_rows(out_, factors);
      if (uniform(share.parts) > 1) {
        store_partial(p_, share, out_);
      } else {
        store_output<T>(p_, share.tile, out_);
      }
    }
    if (uniform(share.parts) > 1) {
      sync();
      if (thread() == kValueThreads - 1) Meeting(p_.workers, share).arrive();
    }
    if (const int key = smem_.bad_keys[index]; key >= 0 && thread() == 0) {
      p_.place_of(segment.entry(p_, key), key, segment.request_index, p_.faults);
    }
    __syncwarp();
  }

  const Args& args_;
  const RunParams& p_;
  Smem& smem_;

  float out_[kLatent / 4];
  Lookup<kLoader> lookup_;
  float scales_[2] = {};  // Of the FP8 blocks that are not yet widened.
  Turn turn_;
};

}  // namespace octavo::mla::sm90
