// The warpgroup-wide matrix multiply of sm_90a, for T = __half, __nv_bfloat16 or __nv_fp8_e4m3.
//
// D is 64 x N. Each warp holds 16 rows, laid out as in mma.cuh, four floats for each 8 columns.
// Operands in shared memory are made of panels: rows of 128 bytes under the 128-byte swizzle,
// starting at a multiple of 1024 bytes.
//
// The order of use is: pin, wgmma_fence, multiplies, wgmma_commit, wgmma_wait, pin. Ordinary code
// that touches D or a register A in between makes ptxas serialise the multiplies.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "ptx/wgmma_shapes.cuh"

struct __nv_fp8_e4m3;  // NOLINT: CUDA names it, and its header is slow to compile.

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

// For a D that would start undefined, which makes ptxas 12.8 serialise the multiplies.
template <int N>
__device__ __forceinline__ void define([[maybe_unused]] float (&d)[N]) {
#if __CUDACC_VER_MAJOR__ < 13
  for (float& value : d) value = 0;
#endif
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

// Which axis of an operand runs along the rows of its panels. FP8 allows only kK.
enum class Major { kK, kMn };

namespace wgmma_shapes {

template <class T>
struct Types;
template <>
struct Types<__half> {
  static constexpr char kTypes[] = "k16.f32.f16.f16";
};
template <>
struct Types<__nv_bfloat16> {
  static constexpr char kTypes[] = "k16.f32.bf16.bf16";
};
template <>
struct Types<__nv_fp8_e4m3> {
  static constexpr char kTypes[] = "k32.f32.e4m3.e4m3";
};

template <class T, Major... kMajors>
struct Form : Types<T> {
  static constexpr char kFlags[] = "";
};
template <class T, Major kB>
requires(sizeof(T) == 2) struct Form<T, kB> : Types<T> {
  static constexpr char kFlags[] = {',', kB == Major::kK ? '0' : '1', 0};
};
template <class T, Major kA, Major kB>
requires(sizeof(T) == 2) struct Form<T, kA, kB> : Types<T> {
  static constexpr char kFlags[] = {',', kA == Major::kK ? '0' : '1', ',',
                                    kB == Major::kK ? '0' : '1', 0};
};

}  // namespace wgmma_shapes

// D (+)= A B, over 32 bytes of k. N is a multiple of 8 up to 64, or of 16 up to 256.
template <class T, Major kB = Major::kK, Major kA = Major::kK, int kFloats>
__device__ __forceinline__ void wgmma(float (&d)[kFloats], Descriptor a, Descriptor b,
                                      bool accumulate) {
  static_assert(sizeof(T) == 2 || (kA == Major::kK && kB == Major::kK));
  wgmma_shapes::Shape<2 * kFloats>::template run<wgmma_shapes::Form<T, kA, kB>>(d, a.low, b.low,
                                                                                accumulate);
}

// One step of k for 64 rows, which takes a quarter of a panel's room: two columns of 16-byte
// chunks, one after the other and not swizzled.
struct Strip {
  static constexpr int kBytes = 2 * 64 * 16;
  uint32_t address;
};

// The same with A in a strip.
template <class T, int kFloats>
__device__ __forceinline__ void wgmma(float (&d)[kFloats], Strip a, Descriptor b, bool accumulate) {
  using Form = wgmma_shapes::Form<T, Major::kK, Major::kK>;
  constexpr uint32_t kHigh = 8 * 16 >> 4;  // The bytes to the next 8 rows.
  wgmma_shapes::Shape<2 * kFloats>::template run<Form, kHigh>(
      d, Descriptor::at(a.address, Strip::kBytes / 2).low, b.low, accumulate);
}

// The same with A in four registers, as in mma.cuh. By default B is laid out as attention's values.
template <class T, Major kB = Major::kMn, int kFloats>
__device__ __forceinline__ void wgmma(float (&d)[kFloats], const uint32_t* a, Descriptor b,
                                      bool accumulate) {
  static_assert(sizeof(T) == 2 || kB == Major::kK);
  wgmma_shapes::Shape<2 * kFloats>::template run<wgmma_shapes::Form<T, kB>>(d, a, b.low,
                                                                            accumulate);
}

}  // namespace octavo::ptx
