// What the warps of the portable MLA kernel share: its parameters and shared memory.
#pragma once

#include "core/cuda/widen.cuh"
#include "core/gpu.h"
#include "mla/cuda/portable.h"
#include "mla/cuda/start.cuh"

namespace octavo::mla::portable {

inline constexpr int kWarps = 8;
inline constexpr int kKeys = 16;
inline constexpr int kStages = 3;
inline constexpr int kChannels = kLatent / kWarps;
inline constexpr int kSlices = kChannels / 16;  // Of 16 channels, the depth of one mma.
inline constexpr int kRotaryWarps = kRotary / 16;
inline constexpr int kBands = kTileRows / 8;  // Of 8 rows. Two make one mma.
inline constexpr int kFirstSoftmaxWarp = kWarps - kBands;
static_assert(kStages <= kFirstSoftmaxWarp);

// A warp's part of one key. FP8 arrives in the front half of its field, and is widened in place.
// The odd number of 16-byte chunks spreads neighbouring keys over the banks.
struct KeyPart {
  uint4 latent[kChannels / 8];
  uint4 rotary[2];
  float scales[kScaleGroups];
};
static_assert(sizeof(KeyPart) / 16 % 2 == 1);

using Stage = KeyPart[kKeys];

// A lane's part of a band's weights, as two registers of an A operand, and a factor for its row.
struct alignas(16) Weights {
  uint32_t low;
  uint32_t high;
  float factor;
};

// Where the keys of a stage lie.
struct Addresses {
  const char* latent[kKeys];
  const char* rotary[kKeys];
  const char* scales[kKeys];
  uint32_t exists;  // A bit for each key.
};

struct Smem {
  Stage ring[kWarps][kStages];
  float4 scores[kWarps][kBands][32];
  Weights weights[kBands][32];
  Addresses addresses[kStages];
  cuda::Walk walk;
  Census warp_sums[kWarps];
  Segment segment;
  bool has_segment;
};
static_assert(sizeof(Smem) <= gpu::kLeastSmemBytes);

struct Args {
  RunParams p;
  gpu::Widener widener;
  bool narrow_latent;
  bool narrow_rotary;
  bool aligned;  // The cache, to 16 bytes.
};

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / 32; }

__device__ __forceinline__ bool takes_rotary(const RunParams& p) {
  return warp_index() < kRotaryWarps && p.cache.rotary.data != nullptr;
}

// A row of the tile.
struct Row {
  int token;
  int head;
  bool exists;

  __device__ Row(const RunParams& p, const Tile& tile, int row) : exists(row < tile.rows) {
    const int vector = tile.first_vector + (exists ? row : 0);
    token = p.num_heads.divide(vector);
    head = vector - token * p.num_heads.value();
  }
};

}  // namespace octavo::mla::portable
