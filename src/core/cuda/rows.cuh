// Device steps that the per-layer kernels share. Output and weight types are run-time branches,
// which cost these memory-bound kernels nothing and keep their variants few.
#pragma once

#include <cuda_fp8.h>

#include <bit>

#include "core/cuda/floats.cuh"
#include "core/row_view.h"
#include "ptx/grid.cuh"

namespace octavo::gpu {

// Waits for the kernel before, then lets the next one start. Releasing first would queue up several
// kernels, which measured slower.
__device__ __forceinline__ void wait_for_turn() {
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
}

// A grid that leaves most SMs idle lets the next kernel launch at once. That makes a chain of
// larger grids slower.
__device__ __forceinline__ void release_next_grid_if_small() {
  if (gridDim.x <= 16) ptx::release_next_grid();
}

// As wait_for_turn, once `values`, integers or pointers, are computed. Left to itself, ptxas moves
// the wait above all arithmetic.
template <class... Values>
__device__ __forceinline__ void wait_for_turn_with(Values... values) {
  const auto fold = [](auto value) {
    const auto bits = (uint64_t)value;
    // NOLINTNEXTLINE(bugprone-sizeof-expression): a pointer's own size is meant.
    return static_cast<uint32_t>(sizeof(value) == 8 ? bits ^ bits >> 32 : bits);
  };
  // Waiting twice does no harm, and the condition ties the first wait to the values.
  if ((... ^ fold(values)) == 0x9E3779B9) ptx::wait_for_prior_grid();
  wait_for_turn();
}

inline constexpr int kWarpThreads = 32;

// Threads that share `items`: a power of two within a warp, or whole warps.
inline int threads_for(int items) {
  return items <= kWarpThreads ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(items)))
                               : round_up(items, kWarpThreads);
}

// The sum over each run of `lanes` threads, a power of two. The whole warp calls it.
__device__ __forceinline__ float sum_over_lanes(float value, int lanes) {
#pragma unroll
  for (int level = 0; level < 5; ++level) {
    if ((1 << level) >= lanes) break;
    value += __shfl_xor_sync(~0U, value, 1 << level);
  }
  return value;
}

// How many rows ahead of its own a thread should prefetch, or 0. It keeps memory busy while blocks
// reduce or chase indices: on an H100, 1-16% faster at 2 MiB ahead, and less at 6 MiB. Input small
// enough to be in L2 already gets 5% slower, and goes without.
inline int rows_to_prefetch_ahead(int64_t rows, int64_t bytes_per_row) {
  constexpr int64_t kDistanceBytes = 2 << 20;
  constexpr int64_t kCachedBytes = 32 << 20;
  if (rows * bytes_per_row <= kCachedBytes) return 0;
  return static_cast<int>(ceil_div(kDistanceBytes, bytes_per_row));
}

// N elements on their way from memory. Unlike a Pack, whose halves the compiler spreads over a
// register each, it stays in whole words until an element is asked for. Zero until loaded.
template <class T, int N = kPackSize<T>>
class Loaded {
 public:
  __device__ __forceinline__ void load(const T* from) { words_ = Words::load(from); }

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (!kPaired) {
      return to_float(words_.items[i]);
    } else if constexpr (std::is_same_v<T, __half>) {
      const auto& pair = reinterpret_cast<const __half2&>(words_.items[i / 2]);
      return i % 2 == 0 ? __low2float(pair) : __high2float(pair);
    } else {
      const uint32_t word = words_.items[i / 2];
      return __uint_as_float(i % 2 == 0 ? word << 16 : word & 0xFFFF0000U);
    }
  }

  __device__ __forceinline__ void to_floats(float (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = (*this)[i];
  }

 private:
  static constexpr bool kPaired = sizeof(T) == 2 && N > 1;
  using Words = std::conditional_t<kPaired, Pack<uint32_t, (N + 1) / 2>, Pack<T, N>>;
  Words words_{};
};

// Reads N weights of type T or float.
template <class T, int N>
__device__ __forceinline__ void load_weights(const RowView& weights, int column,
                                             float (&values)[N]) {
  if (weights.dtype == DType::kFloat32) {
    load_floats(reinterpret_cast<const float*>(weights.data) + column, values);
  } else {
    Loaded<T, N> loaded;
    loaded.load(reinterpret_cast<const T*>(weights.data) + column);
    loaded.to_floats(values);
  }
}

template <__nv_fp8_interpretation_t kFormat, int N>
__device__ __forceinline__ void store_float8(const float (&values)[N], char* to) {
  if constexpr (N == 1) {
    *to = static_cast<char>(__nv_cvt_float_to_fp8(values[0], __NV_SATFINITE, kFormat));
  } else {
    Pack<uint16_t, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      pairs.items[i / 2] =
          __nv_cvt_float2_to_fp8x2({values[i], values[i + 1]}, __NV_SATFINITE, kFormat);
    }
    pairs.store(to);
  }
}

// Calls body(store), where store(values, row, column) writes to a row whose `dtype` is that of T,
// or FP8. Several stores can so share one branch.
template <class T, class Body>
__device__ __forceinline__ void with_output(DType dtype, const Body& body) {
  if (dtype != DType::kFloat8E4M3 && dtype != DType::kFloat8E5M2) {
    body([](const auto& values, char* row, int column) {
      store_floats(values, reinterpret_cast<T*>(row) + column);
    });
  } else if (dtype == DType::kFloat8E4M3) {
    body([](const auto& values, char* row, int column) {
      store_float8<__NV_E4M3>(values, row + column);
    });
  } else {
    body([](const auto& values, char* row, int column) {
      store_float8<__NV_E5M2>(values, row + column);
    });
  }
}

template <class T, int N>
__device__ __forceinline__ void store_output(const float (&values)[N], DType dtype, char* row,
                                             int column) {
  with_output<T>(dtype, [&](auto store) { store(values, row, column); });
}

}  // namespace octavo::gpu
