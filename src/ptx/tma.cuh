// Tile copies by the tensor memory accelerator (sm_90). Coordinates run from the innermost axis.
// Whatever lies outside the map reads as zero, and still counts towards the barrier's bytes.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "ptx/barrier.cuh"
#include "ptx/global.cuh"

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

// For tiles that several blocks read at about the same time. An H100 merges such requests on their
// way to L2, but not if they carry a cache policy, even the normal one.
__device__ __forceinline__ void load_tile(uint32_t to, const CUtensorMap& map, Barrier& landed,
                                          int c0, int c1, int c2, int c3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
      "l"(&map), "r"(landed.address()), "r"(c0), "r"(c1), "r"(c2), "r"(c3)
      : "memory");
}

// Into the same place, and onto the same barrier, of each block in the mask `blocks`.
__device__ __forceinline__ void multicast_tile(uint32_t to, const CUtensorMap& map, Barrier& landed,
                                               int c0, int c1, int c2, int c3, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
      "l"(&map), "r"(landed.address()), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "h"(blocks)
      : "memory");
}

// The same two with a cache policy.
__device__ __forceinline__ void load_tile(uint32_t to, const CUtensorMap& map, Barrier& landed,
                                          int c0, int c1, int c2, int c3, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
      "l"(&map), "r"(landed.address()), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void multicast_tile(uint32_t to, const CUtensorMap& map, Barrier& landed,
                                               int c0, int c1, int c2, int c3, uint16_t blocks,
                                               uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7, %8;" ::"r"(to),
      "l"(&map), "r"(landed.address()), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "h"(blocks), "l"(policy)
      : "memory");
}

// A hint with no effect on results, so it may precede wait_for_prior_grid.
__device__ __forceinline__ void prefetch_tile(const CUtensorMap& map, int c0, int c1, int c2,
                                              int c3, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(
          &map),
      "r"(c0), "r"(c1), "r"(c2), "r"(c3), "l"(policy)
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

// Several panels of the same rows, from a gpu::make_panel_map. The box starts at `panel`, and its
// panels land one after the other. Only a copy without `evict_first` is merged with those of
// neighbouring SMs.
__device__ __forceinline__ void load_panels(uint32_t to, const CUtensorMap& map, Barrier& landed,
                                            int panel, RowBox box, bool evict_first) {
#define OCTAVO_COPY "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OCTAVO_PANELS " [%0], [%1, {0, %3, %4, %5, %6}], [%2]"
#define OCTAVO_OPERANDS \
  "r"(to), "l"(&map), "r"(landed.address()), "r"(box.row), "r"(panel), "r"(box.low), "r"(box.high)
  if (evict_first) {
    asm volatile(OCTAVO_COPY ".L2::cache_hint" OCTAVO_PANELS ", %7;" ::OCTAVO_OPERANDS,
                 "l"(evict_first_policy())
                 : "memory");
  } else {
    asm volatile(OCTAVO_COPY OCTAVO_PANELS ";" ::OCTAVO_OPERANDS : "memory");
  }
}

// Into the same place, and onto the same barrier, of each block in the mask `blocks`.
__device__ __forceinline__ void multicast_panels(uint32_t to, const CUtensorMap& map,
                                                 Barrier& landed, int panel, RowBox box,
                                                 uint16_t blocks, bool evict_first) {
  if (evict_first) {
    asm volatile(OCTAVO_COPY ".multicast::cluster.L2::cache_hint" OCTAVO_PANELS
                             ", %7, %8;" ::OCTAVO_OPERANDS,
                 "h"(blocks), "l"(evict_first_policy())
                 : "memory");
  } else {
    asm volatile(OCTAVO_COPY ".multicast::cluster" OCTAVO_PANELS ", %7;" ::OCTAVO_OPERANDS,
                 "h"(blocks)
                 : "memory");
  }
#undef OCTAVO_COPY
#undef OCTAVO_PANELS
#undef OCTAVO_OPERANDS
}

// From shared to global memory. Whatever lies outside the map is not written. A
// fence_async_proxy must come between the writes to `from` and this.
__device__ __forceinline__ void store_tile(uint32_t from, const CUtensorMap& map, int c0, int c1,
                                           int c2, int c3, int c4, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%1, {%2, %3, %4, %5, %6}], [%0], %7;" ::"r"(from),
      "l"(&map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4), "l"(policy)
      : "memory");
}

// Returns once this thread's stores have read their shared memory.
__device__ __forceinline__ void wait_for_tile_reads() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace octavo::ptx
