// What the warps of the MLA kernel for few query vectors share: parameters and shared memory.
#pragma once

#include "core/cuda/widen.cuh"
#include "mla/cuda/start.cuh"
#include "ptx/barrier.cuh"
#include "ptx/hints.cuh"

namespace octavo::mla::few {

// There are three warpgroups. The last has the warps that load keys, one that loads queries and one
// that finds segments.
enum class Role { kValues, kScores, kSupply };
inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = 32 * kGroupWarps;
inline constexpr int kThreads = 3 * kGroupThreads;
inline constexpr int kKeyWarps = 2;

inline constexpr int kValueBarrier = 1;  // Joins the value warps.
inline constexpr int kMathBarrier = 2;   // Joins them and the score warps.
inline constexpr int kMergeBarrier = 3;

// A slot holds 16 keys or 16 query vectors, under the 128-byte swizzle. A step takes two of keys.
inline constexpr int kSlotRows = 16;
inline constexpr int kStepSlots = 2;
inline constexpr int kStepKeys = kStepSlots * kSlotRows;
inline constexpr int kSegments = 4;

inline constexpr int kQueryBytes = 2 * kWidth;
inline constexpr int kWarpChannels = kLatent / kGroupWarps;  // Of a value warp's output.

// 16 query vectors, as the first operand of mma.
using Queries = uint32_t[kWidth / 16][4];

template <class Element, int kTileRows, bool kFp8Cache>
struct Config {
  using T = Element;
  static constexpr int kQuerySlots = kTileRows / kSlotRows;
  static constexpr bool kFp8 = kFp8Cache;
  static constexpr int kLatentBytes = kFp8 ? kLatent : 2 * kLatent;
  static constexpr int kKeyBytes = kLatentBytes + 2 * kRotary;
  // Deeper rings share the memory's rate less fairly among the SMs: 7 slots of 16-bit keys measured
  // 1.5% slower.
  static constexpr int kSlots = kFp8 ? 8 : 5;
  // More steps than the ring holds, so scores never wait for room.
  static constexpr int kScoreStages = kSlots / kStepSlots + 1;
};

// What the host expects of the batch, and how requests that are all alike would be dealt.
struct Guess {
  int requests;
  int requests_each;
  Divisor parts;
};

struct Args {
  RunParams run;
  Guess guess;
  gpu::Widener widener;
  int rotary_bytes;  // Of a key.
};

__device__ __forceinline__ uint32_t lane() { return threadIdx.x % 32; }
__device__ __forceinline__ uint32_t group_warp() { return threadIdx.x / 32 % kGroupWarps; }

__device__ __forceinline__ void sync_values() { ptx::named_sync(kValueBarrier, kGroupThreads); }

// Each lane arrives for itself, since racecheck does not follow a __syncwarp to the arrival of one.
__device__ __forceinline__ void arrive_as_warp(ptx::Barrier& barrier) {
  __syncwarp();
  barrier.arrive();
}

// sm90::takes has seen to it that a cache's strides fit 32 bits.
__device__ __forceinline__ const char* row_of(const Plane& plane, uint32_t page, uint32_t token) {
  return plane.data + uint64_t{page} * static_cast<uint32_t>(plane.outer_stride) +
         uint64_t{token} * static_cast<uint32_t>(plane.inner_stride);
}

// A place in a ring of barriers.
template <int kSize>
struct Turn {
  uint32_t index = 0;
  uint32_t parity = 0;

  __device__ Turn plus(uint32_t steps) const {
    return index + steps >= kSize ? Turn{index + steps - kSize, parity ^ 1}
                                  : Turn{index + steps, parity};
  }
};

template <class Cfg>
using SlotTurn = Turn<Cfg::kSlots>;
template <class Cfg>
using ScoreTurn = Turn<Cfg::kScoreStages>;
using SegmentTurn = Turn<kSegments>;

// What a meeting tells a block to merge.
struct Duty {
  int slice;
  bool has_more;
};

template <class Cfg>
struct Smem {
  static constexpr int kSlots = Cfg::kSlots;

  char ring[kSlots][kSlotRows * Cfg::kKeyBytes];
  char queries[Cfg::kQuerySlots][kSlotRows * kQueryBytes];
  float4 scores[Cfg::kScoreStages][Cfg::kQuerySlots][kStepKeys / 8][32];  // Tiles of 16 by 8.
  float4 scales[Cfg::kFp8 ? kSlots : 1][kSlotRows];  // All 1 if the cache has none.
  uint8_t present[kSlots][kSlotRows / 8];            // A bit for each key.
  Segment segments[kSegments];                       // One with no rows ends the kernel.

  ptx::Barrier filled[kSlots];
  ptx::Barrier emptied[kSlots];
  ptx::Barrier queries_filled;
  ptx::Barrier queries_emptied;
  ptx::Barrier scored[Cfg::kScoreStages];
  ptx::Barrier announced[kSegments];
  ptx::Barrier finished[kSegments];
  ptx::Barrier all_finished;

  // For start.cuh.
  cuda::Walk walk;
  PlanHeader kept_batch;
  Census all;
  alignas(Census) char warp_sums[kGroupWarps * sizeof(Census)];
  bool has_first_segment;

  // For merge.cuh: the block's split segments, by the parity of their slots in scratch.
  Share shares[2];
  Duty duties[2];

  __device__ uint32_t slot(SlotTurn<Cfg> turn) const {
    return ptx::smem_address(ring) + turn.index * sizeof(ring[0]);
  }
  __device__ const Segment& wait_for_segment(SegmentTurn turn) {
    announced[turn.index].wait(turn.parity);
    return segments[turn.index];
  }

  // A warp calls visit(segment) for each of the block's segments.
  template <class Visit>
  __device__ __forceinline__ void for_each_segment(const Visit& visit) {
#pragma unroll 1
    for (SegmentTurn turn;; turn = turn.plus(1)) {
      const Segment& segment = wait_for_segment(turn);
      if (ptx::uniform(segment.share.tile.rows) == 0) return;
      visit(segment);
      arrive_as_warp(finished[turn.index]);
    }
  }
};

// ldmatrix's address for a lane that is at `first` in a slot's first 128 bytes of channels, when it
// has moved on by `bytes`, a multiple of what one ldmatrix takes.
__device__ __forceinline__ uint32_t moved_on(uint32_t first, int bytes) {
  return (first ^ bytes % 128) + bytes / 128 * 128;
}

}  // namespace octavo::mla::few
