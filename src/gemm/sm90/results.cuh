// Small steps of every epilogue. The 16-bit types of the bias and the output are run-time choices.
#pragma once

#include <cuda_fp8.h>

#include "gemm/params.h"
#include "ptx/math.cuh"

namespace octavo::gemm::sm90 {

// The bias of row `b_row` of B, or of its last row if there is no such row.
__device__ __forceinline__ float bias_of(const Params& p, int weight, int b_row) {
  const uint16_t bits = p.bias.at<uint16_t>(weight, 0)[min_of(b_row, p.b_rows() - 1)];
  return p.bias.dtype == DType::kFloat16 ? __half2float(__ushort_as_half(bits))
                                         : __uint_as_float(uint32_t{bits} << 16);
}

__device__ __forceinline__ uint32_t pack_pair(DType dtype, float low, float high) {
  return dtype == DType::kFloat16 ? ptx::pack_pair<__half>(low, high)
                                  : ptx::pack_pair<__nv_bfloat16>(low, high);
}

__device__ __forceinline__ uint16_t pack_e4m3(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

// Takes the largest magnitude of a block that kLanes neighbours hold, and has one of them store its
// scale if `wanted`. Returns what the block is to be multiplied by.
template <int kLanes>
__device__ __forceinline__ float settle_scale(float largest, float* scale_out, bool wanted) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, distance));
  }
  const float scale = block_scale(largest);
  if (wanted && threadIdx.x % kLanes == 0) *scale_out = scale;
  return __fdividef(1.0F, scale);
}

// gates = gate(gates, ups), for a count that is a multiple of 8. Plain SwiGLU takes a third of the
// instructions of the general form.
template <int kCount>
__device__ __forceinline__ void apply_gate(const GateFunction& gate, float* gates,
                                           const float* ups) {
  if (gate.limit == kInfinity && gate.cubic == 0.0F && gate.beta == 0.0F) {
    const float rate = -kLog2E * gate.alpha;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      gates[i] = gates[i] * ptx::reciprocal(1.0F + ptx::exp2(rate * gates[i])) * ups[i];
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) gates[i] = gate(gates[i], ups[i]);
  }
}

}  // namespace octavo::gemm::sm90
