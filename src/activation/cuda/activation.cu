// Gated activations.
// Layout: rows are cut into tiles of one pack for each of blockDim.x threads, at most a warp. A
//         block takes blockDim.y consecutive tiles, across rows, so any width keeps it full.
#include "activation/params.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/rows.cuh"
#include "ptx/math.cuh"

namespace octavo::activation {
namespace {

constexpr int kThreads = 256;

struct Tiling {
  Params params;
  Divisor tiles_per_row;
};

// x * sigmoid(z), given -z * log2(e).
__device__ __forceinline__ float gated(float x, float exponent) {
  return x * ptx::reciprocal(1.0F + ptx::exp2(exponent));
}

template <Activation kKind>
__device__ __forceinline__ float activate(float x) {
  if constexpr (kKind == Activation::kSilu) {
    return gated(x, -kLog2E * x);
  } else if constexpr (kKind == Activation::kGeluTanh) {
    return gated(x, x * fmaf(-kLog2E * kTanhCubic, x * x, -kLog2E * kTanhLinear));
  } else {
    return 0.5F * x * (1.0F + erff(kSqrtHalf * x));
  }
}

template <class T, int N, Activation kKind, int kPacks>
__global__ void __launch_bounds__(kThreads) gate_rows(const __grid_constant__ Tiling tiling) {
  const Params& p = tiling.params;
  const int tile = blockIdx.x * blockDim.y + threadIdx.y;
  const int row = tiling.tiles_per_row.divide(tile);
  const int first =
      ((tile - row * tiling.tiles_per_row.value()) * kPacks * blockDim.x + threadIdx.x) * N;
  const RowIndex at = p.shape.index(row);
  const T* x = p.x.row<T>(at);
  char* out = p.out.row(at);
  gpu::wait_for_turn();
  if (at.token >= live_rows(p.num_rows, p.shape.tokens)) return;

  gpu::Loaded<T, N> gate[kPacks];
  gpu::Loaded<T, N> up[kPacks];
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    const int column = first + k * blockDim.x * N;
    if (column >= p.shape.width) continue;
    gate[k].load(x + column);
    up[k].load(x + p.shape.width + column);
  }
  const float factor = p.scale.factor();
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    const int column = first + k * blockDim.x * N;
    if (column >= p.shape.width) continue;
    float values[N];
    gate[k].to_floats(values);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = activate<kKind>(values[i]) * up[k][i] * factor;
    }
    gpu::store_output<T>(values, p.out.dtype, out, column);
  }
}

template <class T, int N, int kPacks>
void launch_tiles(const Params& p, Stream stream) {
  const int items = ceil_div(p.shape.width / N, kPacks);
  const int lanes = min_of(gpu::threads_for(items), gpu::kWarpThreads);
  const Tiling tiling{p, Divisor(ceil_div(items, lanes))};
  const int tiles_per_block = kThreads / lanes;
  const gpu::Launch shape{
      .grid = dim3(ceil_div(p.shape.rows() * tiling.tiles_per_row.value(), tiles_per_block)),
      .block = dim3(lanes, tiles_per_block),
      .stream = stream};
  switch (p.kind) {
    case Activation::kSilu:
      return gpu::launch<gate_rows<T, N, Activation::kSilu, kPacks>>(shape, tiling);
    case Activation::kGelu:
      return gpu::launch<gate_rows<T, N, Activation::kGelu, kPacks>>(shape, tiling);
    case Activation::kGeluTanh:
      return gpu::launch<gate_rows<T, N, Activation::kGeluTanh, kPacks>>(shape, tiling);
  }
}

}  // namespace

void run_on_gpu(const Params& p, Stream stream) {
  gpu::with_float_type(p.x.dtype, [&]<class T>(T) {
    constexpr int N = gpu::kPackSize<T>;
    if (p.shape.width % N == 0 && rows_aligned(p.x, N) && rows_aligned(p.out, N)) {
      return launch_tiles<T, N, 1>(p, stream);
    }
    launch_tiles<T, 1, 4>(p, stream);
  });
}

}  // namespace octavo::activation
