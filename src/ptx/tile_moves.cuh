// More ways to move the tiles of a matrix product (sm_90): to a whole cluster, to L2, word by word,
// and transposed.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "ptx/barrier.cuh"
#include "ptx/cluster_store.cuh"

namespace octavo::ptx {

// load_tile into the same place, and onto the same barrier, of each block in the mask `blocks`.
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

// Arrives on a barrier of any block of the cluster, given by address_in_block.
__device__ __forceinline__ void arrive_in_block_if(bool wanted, uint32_t barrier) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(
          barrier),
      "r"(static_cast<uint32_t>(wanted))
      : "memory");
}

// copy_async for 4 bytes, through L1.
__device__ __forceinline__ void copy_word_async(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// store_matrices, with each 8 x 8 matrix transposed.
__device__ __forceinline__ void store_matrices_transposed(uint32_t address,
                                                          const uint32_t (&r)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
      : "memory");
}

// Stores four floats in any block of the cluster, and counts their bytes on a barrier there.
__device__ __forceinline__ void send_to_block(uint32_t to, uint32_t barrier, float4 values) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
      :
      : "r"(to), "r"(barrier), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w)
      : "memory");
}

// Makes this thread's Barrier::init visible to the cluster after a relaxed cluster barrier.
__device__ __forceinline__ void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

}  // namespace octavo::ptx
