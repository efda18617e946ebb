// The warpgroup-wide matrix multiply of sm_90a, for T = __half or __nv_bfloat16.
//
// D is 64 x N. Each warp holds 16 rows, laid out as in mma.cuh, four floats for each 8 columns.
// Operands in shared memory are made of panels: rows of 128 bytes under the 128-byte swizzle,
// starting at a multiple of 1024 bytes.
//
// The order of use is: pin, wgmma_fence, multiplies, wgmma_commit, wgmma_wait, pin. Ordinary code
// that touches D or a register A in between makes ptxas serialise the multiplies.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace octavo::ptx {

// The low word of a matrix descriptor. The high word is the same for all panels.
struct Descriptor {
  uint32_t low;

  // `panel_bytes` leads to the next panel along N, which only a transposed operand needs.
  static __device__ Descriptor at(uint32_t address, uint32_t panel_bytes = 16) {
    return {(address & 0x3FFFF) >> 4 | panel_bytes >> 4 << 16};
  }
  __device__ Descriptor operator+(uint32_t bytes) const { return {low + (bytes >> 4)}; }
};

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending groups are unfinished. Groups finish in order.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of these registers across this point.
template <int N>
__device__ __forceinline__ void pin(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int N>
__device__ __forceinline__ void pin(uint32_t (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// A whole warpgroup gives up registers, or waits to take more.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// clang-format off
#define OCTAVO_D8(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define OCTAVO_D32(i) OCTAVO_D8(i), OCTAVO_D8(i + 8), OCTAVO_D8(i + 16), OCTAVO_D8(i + 24)
#define OCTAVO_LIST32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OCTAVO_LIST64 OCTAVO_LIST32 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
// The high word says: 1024 bytes to the next 8 rows, 128-byte swizzle.
#define OCTAVO_DESCRIPTOR(name, low) ".reg .b64 " name ";\nmov.b64 " name ", {" low ", 0x40000040};\n"
#define OCTAVO_WGMMA(n, type, accumulate) \
  ".reg .pred p;\nsetp.ne.b32 p, " accumulate ", 0;\n" \
  "wgmma.mma_async.sync.aligned.m64n" n "k16.f32." type "." type " "
#define OCTAVO_FOR_TYPE(instruction) \
  if constexpr (std::is_same_v<T, __half>) { instruction("f16"); } else { instruction("bf16"); }

// D (+)= A B'. The rows of A (64) and B (128) run along k.
template <class T>
__device__ __forceinline__ void wgmma(float (&d)[64], Descriptor a, Descriptor b, bool accumulate) {
#define OCTAVO_SS128(type) \
  asm volatile("{\n" OCTAVO_DESCRIPTOR("a", "%64") OCTAVO_DESCRIPTOR("b", "%65") \
               OCTAVO_WGMMA("128", type, "%66") "{" OCTAVO_LIST64 "}, a, b, p, 1, 1, 0, 0;\n}" \
               : OCTAVO_D32(0), OCTAVO_D32(32) : "r"(a.low), "r"(b.low), "r"(int{accumulate}))
  OCTAVO_FOR_TYPE(OCTAVO_SS128)
#undef OCTAVO_SS128
}

// D (+)= A B. A is four registers, as in mma.cuh. The 16 rows of B run along N.
template <class T>
__device__ __forceinline__ void wgmma(float (&d)[64], const uint32_t* a, Descriptor b, bool accumulate) {
#define OCTAVO_RS128(type) \
  asm volatile("{\n" OCTAVO_DESCRIPTOR("b", "%68") OCTAVO_WGMMA("128", type, "%69") \
               "{" OCTAVO_LIST64 "}, {%64, %65, %66, %67}, b, p, 1, 1, 1;\n}" \
               : OCTAVO_D32(0), OCTAVO_D32(32) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.low), "r"(int{accumulate}))
  OCTAVO_FOR_TYPE(OCTAVO_RS128)
#undef OCTAVO_RS128
}

template <class T>
__device__ __forceinline__ void wgmma(float (&d)[32], const uint32_t* a, Descriptor b, bool accumulate) {
#define OCTAVO_RS64(type) \
  asm volatile("{\n" OCTAVO_DESCRIPTOR("b", "%36") OCTAVO_WGMMA("64", type, "%37") \
               "{" OCTAVO_LIST32 "}, {%32, %33, %34, %35}, b, p, 1, 1, 1;\n}" \
               : OCTAVO_D32(0) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.low), "r"(int{accumulate}))
  OCTAVO_FOR_TYPE(OCTAVO_RS64)
#undef OCTAVO_RS64
}

#undef OCTAVO_FOR_TYPE
#undef OCTAVO_WGMMA
#undef OCTAVO_DESCRIPTOR
#undef OCTAVO_LIST64
#undef OCTAVO_LIST32
#undef OCTAVO_D32
#undef OCTAVO_D8
// clang-format on

}  // namespace octavo::ptx
