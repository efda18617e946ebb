// RunParams::place_of for the value warps, whose speed is set by their count of instructions: for
// four blocks at once, split into a fetch and a later use, and in 32 bits.
#pragma once

#include "mla/sm90/shared.cuh"

namespace octavo::mla::sm90 {

// Of a place that exists. `takes` has seen to it that the strides fit.
__device__ __forceinline__ uint64_t offset_of(const Plane& plane, RunParams::Place place) {
  const auto times = [](uint32_t count, uint32_t stride) { return uint64_t{count} * stride; };
  return times(place.page, plane.outer_stride) + times(place.token, plane.inner_stride);
}

// Calls body with Args::has_one_layout as a constant.
template <class Body>
__device__ __forceinline__ auto with_layout(const Args& args, const Body& body) {
  return args.has_one_layout ? body(std::true_type{}) : body(std::false_type{});
}

// Walks through what the ring is to hold: each segment's queries, then its blocks of keys. After
// the last segment it stays at the queries of the one without rows.
//
// A warp knows the places of its own 8 rows of each block. Lane 8 * b + r has row r of block b.
class Lookup {
 public:
  __device__ __forceinline__ bool is_at_queries() const { return (position_ & kAtQueries) != 0; }
  __device__ __forceinline__ uint32_t segment_index() const { return turn().index(); }
  __device__ __forceinline__ int keys_left() const { return key_end_ - first_key(); }
  __device__ __forceinline__ int first_key() const { return position_ / kBlockKeys * kBlockKeys; }

  // At a block of keys, this comes before `row` and `present`.
  __device__ __forceinline__ void resolve(const Args& args, Smem& smem) {
    if ((position_ & kUnresolved) == 0) return;
    const RunParams& p = args.run;
    position_ -= kUnresolved;
    const uint32_t page_size = p.cache.page_size.value();
    const int key = own_key();
    const int slot = p.sparse ? low_ : key;
    const int quotient = p.cache.page_size.divide(slot);
    const bool wanted = key < key_end_;
    const bool in_pool = high_ == 0 && low_ < p.cache.num_pages * (p.sparse ? page_size : 1);
    const bool is_padding = p.sparse && low_ == ~0U && high_ == (p.table.wide ? ~0U : 0);
    if (wanted && !in_pool && !is_padding) atomicExch(&smem.bad_keys[segment_index()], key);
    const RunParams::Place place{p.sparse ? quotient : static_cast<int>(low_),
                                 static_cast<int>(slot - quotient * page_size)};
    const uint64_t offset = offset_of(p.cache.latent, place);
    low_ = args.has_one_layout ? offset : place.token;
    high_ = !wanted || !in_pool ? kAbsent : args.has_one_layout ? offset >> 32 : place.page;
  }

  // Where one of the warp's rows lies.
  struct Row {
    uint32_t low;
    uint32_t high;

    __device__ __forceinline__ bool exists() const { return high != kAbsent; }
    // kOneLayout is Args::has_one_layout.
    template <bool kOneLayout>
    __device__ __forceinline__ uint64_t offset_in(const Plane& plane) const {
      if (kOneLayout) return uint64_t{high} << 32 | low;
      return offset_of(plane, {static_cast<int>(high), static_cast<int>(low)});
    }
  };

  __device__ __forceinline__ Row row(uint32_t index) const {
    return {__shfl_sync(~0U, low_, first_lane() + index),
            __shfl_sync(~0U, high_, first_lane() + index)};
  }

  // A bit for each of them.
  __device__ __forceinline__ uint32_t present() const {
    return __ballot_sync(~0U, high_ != kAbsent) >> first_lane();
  }

  // A warp that needs no places need not fetch them.
  __device__ __forceinline__ void advance(const RunParams& p, Smem& smem, bool fetches) {
    const Segment& segment = smem.segments[segment_index()];
    if (is_at_queries()) {
      if (__all_sync(~0U, segment.share.tile.rows == 0)) return;
      position_ += scalar(segment.key_begin) - kAtQueries;
      key_end_ = scalar(segment.key_end);
    } else {
      position_ += kBlockKeys;
      if (keys_left() <= 0) {
        position_ = turn().next().bits + kAtQueries;
        smem.wait_for_segment(turn());
        return;
      }
      if (first_lane() != 0) return;
    }
    if (fetches) fetch(p, segment);
  }

 private:
  static constexpr uint32_t kAbsent = ~0U;
  static constexpr int kBatchKeys = 4 * kBlockKeys;
  static constexpr uint32_t kAtQueries = 16;
  static constexpr uint32_t kUnresolved = 32;
  static_assert(2 * kSegments <= kAtQueries);

  __device__ __forceinline__ SegmentTurn turn() const { return {position_ % kAtQueries}; }
  __device__ __forceinline__ int first_lane() const {
    return position_ % kBatchKeys / kBlockKeys * 8;
  }
  __device__ __forceinline__ int own_key() const {
    const uint32_t index = thread();
    return position_ / kBatchKeys * kBatchKeys + index % 32 / 8 * kBlockKeys + index / 32 * 8 +
           index % 8;
  }

  __device__ __forceinline__ void fetch(const RunParams& p, const Segment& segment) {
    const int key = own_key();
    const uint64_t entry =
        segment.first_entry + uint64_t{static_cast<uint32_t>(p.entry_keys.divide(key))} *
                                  static_cast<uint32_t>(p.table.stride);
    const auto* words = static_cast<const uint32_t*>(p.table.data) + (entry << p.table.wide);
    const bool wanted = key < key_end_;
    low_ = wanted ? words[0] : 0;
    high_ = wanted && p.table.wide ? words[1] : 0;
    position_ |= kUnresolved;
  }

  // The block's first key, the two flags and the segment's turn, in one register.
  uint32_t position_ = kAtQueries;
  int key_end_ = 0;
  // The words of a table entry, which even widening would wait for. Once resolved, a Row.
  uint32_t low_ = 0;
  uint32_t high_ = kAbsent;
};

}  // namespace octavo::mla::sm90
