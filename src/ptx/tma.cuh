// Tile copies by the tensor memory accelerator (sm_90). Coordinates run from the innermost axis.
// Whatever lies outside the map reads as zero, and still counts towards the barrier's bytes.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "ptx/barrier.cuh"

namespace octavo::ptx {

// True in one lane of a converged warp. Under it, the compiler issues a copy straight from uniform
// registers instead of looping over the lanes.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.b32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected != 0;
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void load_tile(uint32_t to, const CUtensorMap& map, Barrier& landed,
                                          int c0, int c1, int c2, int c3, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
      "l"(&map), "r"(landed.address()), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "l"(policy)
      : "memory");
}

// The last three coordinates of a box of a gpu::make_row_map.
struct RowBox {
  int row;
  int low;
  int high;
};

// The box that copies `valid` rows from `offset` bytes past the map's base, and fills its other
// rows with zeros without reading them. `box_rows` and `row_stride` are the map's.
//
// It starts `valid` rows before the end of the row axis, so the other rows lie outside the map. The
// two outer axes are the base-2^30 digits of an offset in units of 16 bytes, which undoes that
// shift and, since addresses wrap at 2^64, may be negative.
__device__ __forceinline__ RowBox row_box(int64_t offset, int valid, int box_rows,
                                          int64_t row_stride) {
  const uint64_t units =
      valid == 0 ? 0 : static_cast<uint64_t>(offset - (box_rows - valid) * row_stride) >> 4;
  return {box_rows - valid, static_cast<int>(units & 0x3FFFFFFF), static_cast<int>(units >> 30)};
}

}  // namespace octavo::ptx
