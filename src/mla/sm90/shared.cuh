// What the warps of the Hopper MLA kernel share: its parameters and shared memory.
#pragma once

#include <cuda.h>

#include "core/cuda/widen.cuh"
#include "mla/cuda/start.cuh"
#include "mla/sm90/mla.h"
#include "ptx/barrier.cuh"

namespace octavo::mla::sm90 {

// How keys reach shared memory.
enum class Loader {
  kTma,     // A box for each panel: pages that are multiples of a block.
  kGather,  // cp.async, row by row.
  kWiden,   // FP8 through registers, row by row.
};

inline constexpr int kLoadThreads = 128;
inline constexpr int kMathThreads = 256;
inline constexpr int kMathWarps = kMathThreads / 32;

// A tile of queries or a block of keys is 64 rows in nine panels of 64 channels: four for each half
// of the latent vector, then the rotary part, which travels with the first half.
inline constexpr int kPanelBytes = 64 * 128;
inline constexpr int kHalfPanels = 4;
inline constexpr int kHalfBytes = kHalfPanels * kPanelBytes;
inline constexpr int kRotaryPanel = 2 * kHalfPanels;
inline constexpr int kTileBytes = (kRotaryPanel + 1) * kPanelBytes;
static_assert(kTileRows == 64 && kBlockKeys == 64);

struct Args {
  CUtensorMap latent_map;
  CUtensorMap rotary_map;
  RunParams run;
  gpu::Widener widener;
  int prefetch_keys;  // How far ahead the loader asks L2 for keys.
  int evict_first;
  int x_bulk;
};

// A segment has at least one block, if need be wholly masked.
__device__ __forceinline__ int blocks_of(const Segment& segment) {
  return max(ceil_div(segment.key_end - segment.key_begin, kBlockKeys), 1);
}

// What a thread hands to the thread with the same rows in the other math warpgroup.
struct Mailbox {
  uint4 weights[4][128];
  float4 softmax[128];
};

struct Smem {
  // Segment n is written after n - 2 has freed its queries, when nobody reads n - 4 any more.
  static constexpr int kSegments = 4;

  char q[kTileBytes];
  char keys[2][kTileBytes];  // Math warpgroup i scores the blocks in buffer i.
  Mailbox mailbox;
  Segment segments[kSegments];  // One with no rows ends the kernel.
  cuda::Walk<kLoadThreads / 32> walk;
  uint64_t present[2];  // A bit for each key of a buffer. Not kept by the TMA loader.
  ptx::Barrier segment_ready[kSegments];
  ptx::Barrier q_filled;
  ptx::Barrier q_freed;
  ptx::Barrier filled[2][2];  // [buffer][half]. Math warpgroup i frees the halves i.
  ptx::Barrier freed[2][2];

  __device__ const Segment& wait_for_segment(uint32_t count) {
    segment_ready[count % kSegments].wait(count / kSegments % 2);
    return segments[count % kSegments];
  }

  __device__ void announce_segment(const RunParams& p, uint32_t count) {
    Segment& segment = segments[count % kSegments];
    if (!walk.next(p, segment)) segment.share.tile.rows = 0;
    segment_ready[count % kSegments].arrive();
  }
};
static_assert(sizeof(Smem) <= 227 * 1024);

// One source for each loader defines this.
template <Loader kLoader>
void launch(const Args& args, Stream stream);

}  // namespace octavo::mla::sm90
