// What the warps of the Hopper MLA kernel share: its parameters and shared memory.
#pragma once

#include <cuda.h>

#include "core/cuda/widen.cuh"
#include "mla/cuda/start.cuh"
#include "mla/sm90/mla.h"
#include "ptx/barrier.cuh"
#include "ptx/hints.cuh"
#include "ptx/wgmma.cuh"

namespace octavo::mla::sm90 {

// How keys reach shared memory.
enum class Loader {
  kTma,     // In boxes, from pages that are multiples of a block.
  kGather,  // cp.async, row by row.
  kWiden,   // The same for FP8, which is then widened in place.
};

inline constexpr int kValueWarps = 8;
inline constexpr int kValueThreads = 32 * kValueWarps;
inline constexpr int kScoreWarps = 4;
inline constexpr int kScoreThreads = 32 * kScoreWarps;
inline constexpr int kThreads = kValueThreads + kScoreThreads;
inline constexpr int kValueBarrier = 1;
inline constexpr int kScoreBarrier = 2;
inline constexpr int kStartBarrier = 3;

// A block of keys is 64 rows in nine panels of 64 channels. The last holds the rotary parts, and
// once the block is scored its weights.
inline constexpr int kPanelBytes = 64 * 128;
inline constexpr int kRotaryPanel = kLatent / 64;
inline constexpr int kBlockBytes = (kRotaryPanel + 1) * kPanelBytes;
inline constexpr int kBoxPanels = kRotaryPanel / 2;  // What one copy by TMA takes of a latent.
inline constexpr int kStages = 3;
// Beside the segment that is being scored, two earlier ones may be in use.
inline constexpr int kSegmentsAhead = 3;
inline constexpr int kSegments = kSegmentsAhead + 3;
// The most parts of a tile whose slices and weights fit the ring and q_rotary. See merge.cuh.
inline constexpr int kMostParts = 160;
static_assert(kTileRows == 64 && kBlockKeys == 64);

struct Args {
  CUtensorMap latent_map;
  CUtensorMap rotary_map;
  RunParams run;
  gpu::Widener widener;
  uint32_t rotary_bytes;  // Of a key.
  bool has_one_layout;    // All parts of the cache have the same strides.
  bool reads_once;        // No other block will ask L2 for the keys that one loads.
  bool paired;            // Clusters of two blocks have the same keys, and each loads half of them.
};

// A segment has at least one block, if need be wholly masked.
__device__ __forceinline__ int blocks_of(const Segment& segment) {
  return max(ceil_div(segment.key_end - segment.key_begin, kBlockKeys), 1);
}

// threadIdx.x, read anew. What follows from threadIdx.x itself, the compiler works out before the
// loop over the segments, and then has no registers for.
__device__ __forceinline__ uint32_t thread() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// One of a thread's two rows of the tile.
__device__ __forceinline__ int tile_row(int half) {
  const uint32_t index = thread();
  return index % 128 / 32 * 16 + index % 32 / 4 + 8 * half;
}

// A value that all lanes hold, in a uniform register, where ptx::uniform may leave it in another.
__device__ __forceinline__ uint32_t scalar(uint32_t value) { return __reduce_or_sync(~0U, value); }

// A place in a ring of barriers, in one register.
template <int kSize>
struct RingTurn {
  uint32_t bits = 0;

  __device__ uint32_t index() const { return bits / 2; }
  __device__ uint32_t parity() const { return bits % 2; }
  __device__ uint32_t previous_index() const { return bits < 2 ? kSize - 1 : index() - 1; }
  __device__ RingTurn next() const {
    return {bits >= 2 * (kSize - 1) ? 2 * kSize - 1 - bits : bits + 2};
  }
};

using Turn = RingTurn<kStages>;
using SegmentTurn = RingTurn<kSegments>;

struct Smem {
  char keys[kStages][kBlockBytes];
  char q_rotary[kPanelBytes];
  char q_strip[ptx::Strip::kBytes];  // The step of the latent queries that has no registers.
  float factors[kTileRows];          // That finish the rows of the segment last weighed.
  uint16_t halvings[kStages][kTileRows / 2];  // From move_references, for each 4 lanes.
  Segment segments[kSegments];                // One with no rows ends the kernel.
  int bad_keys[kSegments];  // A key of the segment whose table entry is bad, or -1.
  uint32_t unannounced;     // Where the next segment goes.
  cuda::Walk walk;
  alignas(8) uint8_t present[kStages][kValueWarps];  // A bit for each key. Not kept by TMA.
  ptx::Barrier segment_ready[kSegments];
  ptx::Barrier filled[kStages];
  ptx::Barrier weighed[kStages];  // Or its queries have been taken.
  ptx::Barrier pair_ready;        // Both blocks of a pair have freed a stage.
  ptx::Barrier factors_read;
  ptx::Barrier all_stored;

  // Otherwise its address, and so every descriptor, may be kept in ordinary registers.
  __device__ Smem& at_scalar_address() {
    return *static_cast<Smem*>(__cvta_shared_to_generic(scalar(ptx::smem_address(this))));
  }
  __device__ const Segment& wait_for_segment(SegmentTurn turn) {
    segment_ready[turn.index()].wait(turn.parity());
    return segments[turn.index()];
  }
  __device__ void wait_for_block(Turn turn) { filled[turn.index()].wait(turn.parity()); }
  __device__ uint32_t block(uint32_t stage) const {
    return ptx::smem_address(keys[0]) + stage * kBlockBytes;
  }
};
static_assert(sizeof(Smem) <= 227 * 1024);

// One source for each loader defines this.
template <Loader kLoader>
void launch(const Args& args, Stream stream);

}  // namespace octavo::mla::sm90
