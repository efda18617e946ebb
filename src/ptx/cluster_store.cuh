// Writing to the shared memory of any block of the cluster, through an address of one register.
// Before sm_90 the only block is this one.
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

}  // namespace octavo::ptx
