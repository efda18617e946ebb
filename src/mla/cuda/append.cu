// Appending to an MLA cache: a warp for each token. A lane takes 16 channels of the latent, so that
// 8 lanes share a block scale, and the first 4 lanes take 16 of the rotary part.
#include "core/cuda/launch.cuh"
#include "core/cuda/rows.cuh"
#include "mla/append.h"

namespace octavo::mla {
namespace {

constexpr int kWarps = 4;
constexpr int kChannels = kLatent / 32;

// `dtype` is that of T, or FP8. N elements move in one access.
template <class T, int N>
__device__ __forceinline__ void load(DType dtype, const char* row, int column,
                                     float (&values)[kChannels / N][N]) {
#pragma unroll
  for (int i = 0; i < kChannels / N; ++i) {
    if (dtype != DType::kFloat8E4M3 && dtype != DType::kFloat8E5M2) {
      gpu::load_floats(reinterpret_cast<const T*>(row) + column + i * N, values[i]);
      continue;
    }
    const auto codes = gpu::Pack<uint8_t, N>::load(row + column + i * N);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const __half wide = dtype == DType::kFloat8E4M3
                              ? __half(__nv_cvt_fp8_to_halfraw(codes.items[j], __NV_E4M3))
                              : __ushort_as_half(codes.items[j] << 8);
      values[i][j] = __half2float(wide);
    }
  }
}

template <class T, int N>
__device__ __forceinline__ void store(float (&values)[kChannels / N][N], float factor, DType dtype,
                                      char* row, int column) {
#pragma unroll
  for (int i = 0; i < kChannels; ++i) values[i / N][i % N] *= factor;
  gpu::with_output<T>(dtype, [&](auto write) {
#pragma unroll
    for (int i = 0; i < kChannels / N; ++i) write(values[i], row, column + i * N);
  });
}

template <class T, int N>
__global__ void __launch_bounds__(32 * kWarps, 8)
    append_kernel(const __grid_constant__ AppendParams p) {
  const Cache& cache = p.cache;
  const int token = blockIdx.x * kWarps + threadIdx.x / 32;
  const int column = threadIdx.x % 32 * kChannels;
  const bool has_rotary = cache.rotary.data != nullptr && column < kRotary;
  gpu::wait_for_turn();
  if (token >= live_rows(p.num_rows, p.num_tokens)) return;
  // These loads are in flight while the chain of index loads resolves.
  float latent[kChannels / N][N];
  float rotary[kChannels / N][N];
  load<T>(p.latent.dtype, p.latent.row({token, 0}), column, latent);
  if (has_rotary) load<T>(p.rotary.dtype, p.rotary.row({token, 0}), column, rotary);
  const float factor = p.scale.factor();
  const kv_cache::Place place = p.locator.find(token, p.faults, column == 0);
  if (!place.valid()) return;

  float latent_factor = factor;
  if (cache.scales.data != nullptr) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) largest = fmaxf(largest, fabsf(latent[i / N][i % N]));
#pragma unroll
    for (int lanes = 1; lanes < kScaleGroup / kChannels; lanes *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, lanes));
    }
    const float scale = block_scale(fabsf(largest * factor), cache.latent_dtype);
    auto* scales = reinterpret_cast<float*>(cache.scales.at(place.page, place.offset));
    if (column % kScaleGroup == 0) scales[column / kScaleGroup] = scale;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) latent[i / N][i % N] *= factor;
    latent_factor = __frcp_rn(scale);
  }
  store<T>(latent, latent_factor, cache.latent_dtype, cache.latent.at(place.page, place.offset),
           column);
  if (has_rotary) {
    store<T>(rotary, __fdividef(factor, cache.rotary_scale), cache.rotary_dtype,
             cache.rotary.at(place.page, place.offset), column);
  }
}

}  // namespace

void append_on_gpu(const AppendParams& p, Stream stream) {
  const bool aligned = rows_aligned(p.latent, 16) && p.cache.latent.is_aligned() &&
                       p.cache.rotary.is_aligned() &&
                       (p.rotary.data == nullptr || rows_aligned(p.rotary, 16));
  const gpu::Launch shape{dim3(ceil_div(p.num_tokens, kWarps)), 32 * kWarps, 0, stream};
  gpu::with_float_type(p.latent.dtype, [&]<class T>(T) {
    if (aligned) return gpu::launch<append_kernel<T, 8>>(shape, p);
    gpu::launch<append_kernel<T, 1>>(shape, p);
  });
}

}  // namespace octavo::mla
