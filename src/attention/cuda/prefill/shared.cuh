// The portable prefill kernel's configuration and shared memory.
#pragma once

#include "attention/cuda/kernel_args.cuh"
#include "attention/cuda/scores.cuh"
#include "attention/cuda/tile.cuh"

namespace octavo::attention::cuda::prefill {

// A warp holds 128 floats of output a lane at most: kBands bands of 16 rows by kDimV channels. Two
// bands share each fragment of the keys and values, which halves the reads of shared memory.
template <class Element, int kHeadDim, int kHeadDimV>
struct Config {
  using T = Element;
  static constexpr int kDim = kHeadDim;
  static constexpr int kSlices = ceil_div(kHeadDimV, 256);  // Each takes the same softmax.
  static constexpr int kDimV = kHeadDimV / kSlices;
  static constexpr int kBands = kDimV > 128 ? 1 : 2;
  static constexpr int kRows = kPrefillRows / kSlices;
  static constexpr int kWarps = kPrefillRows / (16 * kBands);
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm = 8 / kWarps;  // By registers.
  static constexpr int kKeys = min_of(8192 / kHeadDimV, 64);
  using KTile = Tile<2 * kHeadDim>;
  using VTile = Tile<2 * kHeadDimV>;

  static __device__ __forceinline__ int slice() { return threadIdx.x / 32 % kSlices; }
  static __device__ __forceinline__ int first_row() {
    return threadIdx.x / (32 * kSlices) * (16 * kBands);
  }
};

// An item, as the whole block needs it.
struct Work : TileWork {
  int split;
  int splits;  // 0: there is no more work.
  int first_slot;
  int bad_key;  // The last whose page id is outside the pool, or -1.
};

template <class Cfg>
struct Smem {
  char q[Cfg::kRows * Cfg::KTile::kPitch];  // At an item's end, its output.
  char k[Cfg::kKeys * Cfg::KTile::kPitch];
  char v[Cfg::kKeys * Cfg::VTile::kPitch];
  // Where a tile's rows lie, or null. The next tile's are found while these values are copied.
  const char* key_rows[Cfg::kKeys];
  const char* value_rows[2][Cfg::kKeys];
  MaskRow mask_rows[Cfg::kRows];
  Work works[2];  // One is drawn while slower warps still store the other.
};

}  // namespace octavo::attention::cuda::prefill
