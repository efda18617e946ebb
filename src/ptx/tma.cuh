// Tile copies by the tensor memory accelerator (sm_90). Coordinates run from the innermost axis.
// Whatever lies outside the map reads as zero, and still counts towards the barrier's bytes.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "ptx/barrier.cuh"

namespace octavo::ptx {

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

// Copies `valid` rows from `offset` bytes past the base of a gpu::make_row_map, and fills the rest
// of the box with zeros without reading it. `row_stride` and `box_rows` are the map's.
//
// The box starts `valid` rows before the end of the row axis, so the other rows lie outside the
// map. The two outer axes are the base-2^30 digits of an offset in units of 16 bytes, which undoes
// that shift and, since addresses wrap at 2^64, may be negative.
__device__ __forceinline__ void load_rows(uint32_t to, const CUtensorMap& map, Barrier& landed,
                                          int channel, int64_t offset, int valid, int box_rows,
                                          int64_t row_stride, uint64_t policy) {
  const uint64_t units =
      valid == 0 ? 0 : static_cast<uint64_t>(offset - (box_rows - valid) * row_stride) >> 4;
  load_tile(to, map, landed, channel, box_rows - valid, static_cast<int>(units & 0x3FFFFFFF),
            static_cast<int>(units >> 30), policy);
}

}  // namespace octavo::ptx
