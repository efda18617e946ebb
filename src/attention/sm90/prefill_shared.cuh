// What the warps of the Hopper prefill kernel share: its shape, parameters and shared memory.
#pragma once

#include <cuda.h>

#include "attention/cuda/fragments.cuh"
#include "attention/run_params.h"
#include "ptx/barrier.cuh"

namespace octavo::attention::sm90 {

// How keys reach shared memory.
enum class KvLoader {
  kTma,     // Boxes of at least 8 keys: ragged keys, and page sizes that are multiples of 8.
  kGather,  // cp.async, row by row.
};

inline constexpr int kMathWarps = kPrefillRows / 16;
inline constexpr int kPanelBytes = 128 * 128;  // 128 rows of 64 channels.
static_assert(kPrefillRows == 128 && kPrefillKeys == 128);

template <class Element, int kTileDim, KvLoader kKvLoader>
struct Config {
  using T = Element;
  static constexpr int kDim = kTileDim;
  static constexpr KvLoader kLoader = kKvLoader;
  static constexpr int kPanels = kDim / 64;
  static constexpr int kTileBytes = kPanels * kPanelBytes;
  static constexpr int kStages = 4 / kPanels;
};

struct PrefillArgs {
  CUtensorMap q_map;
  CUtensorMap kv_maps[2];
  RunParams run;
  int box_keys;   // Keys in one TMA box.
  int num_boxes;  // In a tile.
  bool first;     // See Turn.
};

// An item, worked out once by the scheduler for the other warps.
struct alignas(16) Work {
  Request request;
  cuda::TileRows rows;
  int request_index;
  int first_token;
  int num_tiles;  // At least 1, if need be wholly masked; 0 ends the kernel.
  int last_tile_key;
  int key_end;
  int unmasked_end;  // Every row sees the keys before this one.
  int causal;
  int split;
  int splits;
  int first_slot;
};

// A ring of buffers. Both sides count the buffers that they have used so far.
template <int kSize>
struct Ring {
  static_assert((kSize & (kSize - 1)) == 0, "the counts may wrap");
  ptx::Barrier filled[kSize];
  ptx::Barrier freed[kSize];

  static __device__ uint32_t stage(uint32_t count) { return count % kSize; }
  __device__ void init(int fillers) {
    for (int i = 0; i < kSize; ++i) {
      filled[i].init(fillers);
      freed[i].init(kMathWarps);
    }
  }
  __device__ void wait_filled(uint32_t count) { filled[stage(count)].wait(count / kSize % 2); }
  __device__ void wait_freed(uint32_t count) { freed[stage(count)].wait(count / kSize % 2 ^ 1); }
  // Each math warp calls this.
  __device__ void free(uint32_t count) {
    if (threadIdx.x % 32 == 0) freed[stage(count)].arrive();
  }
};

template <class Cfg>
struct Smem {
  // The scheduler writes item n + 1 after item n - 2 has freed its queries, when the oldest item
  // still in use is n - 3. So this ring needs no barrier for freeing.
  static constexpr int kWorks = 8;

  char q[2][Cfg::kTileBytes];
  char kv[2][Cfg::kStages][Cfg::kTileBytes];
  char out[kMathWarps][16 * 2 * Cfg::kDim];
  Work works[kWorks];
  Ring<2> q_ring;
  Ring<Cfg::kStages> kv_rings[2];
  ptx::Barrier work_ready[kWorks];
  ptx::Barrier work_wanted;

  __device__ const Work& wait_for_work(uint32_t count) {
    work_ready[count % kWorks].wait(count / kWorks % 2);
    return works[count % kWorks];
  }
};

inline constexpr int kKeys = 0;
inline constexpr int kValues = 1;

OCTAVO_HD const KvPlane& plane_of(const RunParams& p, int side) {
  return side == kKeys ? p.kv.k : p.kv.v;
}

}  // namespace octavo::attention::sm90
