// Writing to the shared memory of any block of the cluster, through an address of one register.
// Before sm_90 the only block is this one, and there are no barriers.
#pragma once

#include <cstdint>

#include "ptx/shared.cuh"

namespace octavo::ptx {

// `local` is the same place in this block.
__device__ __forceinline__ uint32_t address_in_block(const void* local, [[maybe_unused]] int rank) {
  uint32_t address = smem_address(local);
#if __CUDA_ARCH__ >= 900
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
#endif
  return address;
}

#if __CUDA_ARCH__ >= 900
#define OCTAVO_ANY_BLOCK "shared::cluster"
#else
#define OCTAVO_ANY_BLOCK "shared"
#endif

// Predicated, since the compiler would branch around the instruction.
__device__ __forceinline__ void store_in_block_if(bool wanted, uint32_t address, uint32_t value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st." OCTAVO_ANY_BLOCK ".b32 [%0], %1;}"
               :
               : "r"(address), "r"(value), "r"(static_cast<uint32_t>(wanted)));
}

#undef OCTAVO_ANY_BLOCK

// Arrives on a barrier of any block of the cluster, given by address_in_block.
__device__ __forceinline__ void arrive_in_block_if(bool wanted, uint32_t barrier) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(
          barrier),
      "r"(static_cast<uint32_t>(wanted))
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
