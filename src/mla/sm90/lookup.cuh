// RunParams::place_of for the value warps, whose speed is set by their count of instructions: split
// into a fetch and a later use, in 32 bits, and without branches.
#pragma once

#include "mla/sm90/shared.cuh"

namespace octavo::mla::sm90 {

// The row of a place that exists. `takes` has seen to it that the strides fit.
__device__ __forceinline__ const char* row_of(const Plane& plane, RunParams::Place place) {
  const auto times = [](uint32_t count, uint32_t stride) { return uint64_t{count} * stride; };
  return plane.data + times(place.page, plane.outer_stride) +
         times(place.token, plane.inner_stride);
}

// Walks through the blocks of all segments. Four lanes look up each row, or all the first.
template <Loader kLoader>
class Lookup {
 public:
  __device__ __forceinline__ void start(const RunParams& p, Smem& smem) {
    position_ = smem.segments[0].key_begin;
    fetch(p, smem);
  }

  // A page of -1 holds no key. `left` keys of the segment start at this block. Moves on to the
  // next.
  __device__ __forceinline__ RunParams::Place take(const RunParams& p, Smem& smem, int& left) {
    const Segment& segment = smem.segments[turn().index()];
    left = segment.key_end - first_key();
    const uint32_t page_size = p.cache.page_size.value();
    const int key = first_key() + own_row();
    const int slot = p.sparse ? low_ : key;
    const int quotient = p.cache.page_size.divide(slot);
    const bool wanted = own_row() < left;
    const bool in_pool = high_ == 0 && low_ < p.cache.num_pages * (p.sparse ? page_size : 1);
    const bool is_padding = p.sparse && low_ == ~0U && high_ == (p.table.wide ? ~0U : 0);
    if (wanted && !in_pool && !is_padding) smem.bad_keys[turn().index()] = key;
    const int page = p.sparse ? quotient : low_;
    const RunParams::Place place{wanted && in_pool ? page : -1,
                                 static_cast<int>(slot - quotient * page_size)};
    position_ += kBlockKeys;
    if (__all_sync(~0U, left <= kBlockKeys) && uniform(segment.share.tile.rows) != 0) {
      const SegmentTurn next = turn().next();
      position_ = uniform(smem.wait_for_segment(next).key_begin) + next.bits;
    }
    return place;
  }

  // The entry stays as raw words until it is used, since even widening it would wait for the load.
  __device__ __forceinline__ void fetch(const RunParams& p, Smem& smem) {
    const Segment& segment = smem.segments[turn().index()];
    const int key = first_key() + own_row();
    const uint64_t step = uint64_t{static_cast<uint32_t>(p.entry_keys.divide(key))} *
                          static_cast<uint32_t>(p.table.stride);
    const auto* words = static_cast<const uint32_t*>(p.table.data) +
                        (segment.first_entry + step) * (p.table.wide ? 2U : 1U);
    if (key < segment.key_end) low_ = words[0];
    if (key < segment.key_end && p.table.wide) high_ = words[1];
  }

 private:
  static __device__ __forceinline__ int own_row() {
    return kLoader == Loader::kTma ? 0 : threadIdx.x / 4;
  }

  __device__ __forceinline__ int first_key() const { return position_ - turn().bits; }
  __device__ __forceinline__ SegmentTurn turn() const { return {position_ % kBlockKeys}; }

  uint32_t position_;  // The block's first key and its segment's turn, in one register.
  uint32_t low_ = 0;
  uint32_t high_ = 0;
};

}  // namespace octavo::mla::sm90
