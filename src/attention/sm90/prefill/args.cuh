// What the host hands to the Hopper prefill kernel.
#pragma once

#include <cuda.h>

#include "attention/run_params.h"
#include "core/cuda/widen.cuh"

namespace octavo::attention::sm90 {

inline constexpr int kKeys = 0;
inline constexpr int kValues = 1;

OCTAVO_HD const KvPlane& plane_of(const RunParams& p, int side) {
  return side == kKeys ? p.kv.k : p.kv.v;
}

// The strides of a plane in a unit so large that 32 bits hold the place of any row.
struct Spacing {
  uint32_t unit;  // In bytes.
  uint32_t page;
  uint32_t token;
  uint32_t run;  // From key to key in a tile that is one TMA box. 0: there is no map.
};

struct PrefillArgs {
  CUtensorMap q_map;
  CUtensorMap kv_maps[2];
  CUtensorMap out_map;
  RunParams run;
  gpu::Widener widener;
  int row_bytes[2];  // Of a key and of a value, in the cache.
  Spacing spacings[2];
  bool ids_are_places;  // Pages of one, whose int32 ids lie side by side.
  // Keys in one TMA box, for ragged keys and page sizes that are multiples of 8. Otherwise 0, and
  // cp.async gathers them row by row.
  int box_keys;
  int num_boxes;  // In a tile.
  bool first;     // See Turn.

  OCTAVO_HD bool gathers() const { return box_keys == 0; }
};

// Launches a variant of kTilings[kIndex].
template <int kIndex>
void launch_tiling(const PrefillArgs& args, Stream stream);

}  // namespace octavo::attention::sm90
