// The decode kernel's configuration and shared memory.
#pragma once

#include "attention/cuda/kernel_args.cuh"
#include "attention/cuda/scores.cuh"
#include "attention/cuda/tile.cuh"
#include "ptx/barrier.cuh"

namespace octavo::attention::cuda::decode {

inline constexpr int kBlockWarps = 8;  // At most.

// A head of kHeadDim and kHeadDimV channels is cut into slices, one for each warp of a crew.
template <class Element, bool kFp8Cache, int kHeadDim, int kHeadDimV>
struct Config {
  using T = Element;
  static constexpr bool kFp8 = kFp8Cache;
  static constexpr int kCacheBytes = kFp8 ? 1 : 2;
  static constexpr int kTeams = teams_per_block(kHeadDim);
  static constexpr int kMaxWarps = kBlockWarps / kTeams;  // Of one team.
  static constexpr int kSlices = ceil_div(kHeadDimV, 128);
  static constexpr int kDim = kHeadDim / kSlices;
  static constexpr int kDimV = kHeadDimV / kSlices;
  static constexpr int kOutDim = kHeadDimV;
  using QTile = Tile<2 * kHeadDim>;
  using KTile = Tile<kCacheBytes * kDim>;
  using VTile = Tile<kCacheBytes * kDimV>;
  static constexpr int kKeys = kCacheBytes * kDimV > 128 ? 16 : 32;  // Of one crew in one step.
  static constexpr int kStepBytes = kKeys * (kDim + kDimV) * kCacheBytes;  // Of one warp.
  static constexpr int kStages = kStepBytes < 8192 ? 4 : 2;
};

// A segment, as the main loop needs it.
struct Work : TileWork {
  int first_team;
  int parts;
  bool is_last;
};

// One for each team of the block. It ends after the rings of the warps that are launched.
template <class Cfg>
struct Smem {
  union alignas(128) Slot {
    struct {
      char k[Cfg::kKeys * Cfg::KTile::kPitch];
      char v[Cfg::kKeys * Cfg::VTile::kPitch];
    } tiles;
    float4 products[Cfg::kKeys / 8][32];  // Of one slice. They overwrite the keys alone.
    float out[kDecodeRows][Cfg::kDimV];
  };

  // Loads run at most kStages segments ahead.
  char q[Cfg::kStages][kDecodeRows * Cfg::QTile::kPitch];
  Work works[Cfg::kStages];
  Segment loading[Cfg::kMaxWarps];  // Each warp's own.
  MaskRow mask_rows[kDecodeRows];
  float2 top_and_sum[kDecodeRows][Cfg::kMaxWarps / Cfg::kSlices];
  float lse[kDecodeRows];
  int merges;
  Slot ring[Cfg::kMaxWarps][Cfg::kStages];

  static constexpr int bytes(int warps) {
    return sizeof(Smem) - (Cfg::kMaxWarps - warps) * sizeof(Slot[Cfg::kStages]);
  }
};

__device__ __forceinline__ int member() { return blockIdx.x; }
__device__ __forceinline__ int warp() { return threadIdx.x / 32; }

template <class Cfg>
__device__ __forceinline__ int team() {
  return Cfg::kTeams == 1 ? blockIdx.y : blockIdx.y * Cfg::kTeams + threadIdx.y;
}

// A barrier for the block's warps of one team.
template <class Cfg>
__device__ __forceinline__ void sync_team() {
  if constexpr (Cfg::kTeams == 1) {
    __syncthreads();
  } else {
    static_assert(Cfg::kSlices == 1, "crews use the same barriers");
    ptx::named_sync(1 + threadIdx.y, blockDim.x);
  }
}

template <class Cfg>
__device__ __forceinline__ int crew() {
  return threadIdx.x / (32 * Cfg::kSlices);
}

template <class Cfg>
__device__ __forceinline__ int num_crews() {
  return blockDim.x / (32 * Cfg::kSlices);
}

template <class Cfg>
__device__ __forceinline__ int slice() {
  return threadIdx.x / 32 % Cfg::kSlices;
}

template <class Cfg>
__device__ __forceinline__ int next_stage(int stage) {
  return stage + 1 == Cfg::kStages ? 0 : stage + 1;
}

}  // namespace octavo::attention::cuda::decode
