// The FP8 quantiser.
// Layout: a block takes 128 columns of kTeams * kPerTeam rows. A team of 16 lanes holds one row of
//         those columns at a time, 8 elements a lane.
#include "core/cuda/launch.cuh"
#include "core/cuda/rows.cuh"
#include "gemm/backends.h"

namespace octavo::gemm {
namespace {

constexpr int kItems = 8;
constexpr int kTeamLanes = kScaleBlock / kItems;
constexpr int kTeams = 16;
constexpr int kThreads = kTeams * kTeamLanes;

struct Tiling {
  QuantizeParams params;
  Divisor blocks_per_row;
  Divisor bands_per_batch;
  bool aligned;
};

__device__ __forceinline__ float largest_over_lanes(float value, int lanes) {
#pragma unroll
  for (int step = 1; step < lanes; step *= 2) {
    value = fmaxf(value, __shfl_xor_sync(~0U, value, step));
  }
  return value;
}

__device__ __forceinline__ float largest_in_block(float value) {
  __shared__ float of_warp[kThreads / gpu::kWarpThreads];
  value = largest_over_lanes(value, gpu::kWarpThreads);
  if (threadIdx.x % gpu::kWarpThreads == 0) of_warp[threadIdx.x / gpu::kWarpThreads] = value;
  __syncthreads();
#pragma unroll
  for (const float other : of_warp) value = fmaxf(value, other);
  return value;
}

template <class T, bool kSquare>
__global__ void __launch_bounds__(kThreads) quantize(const __grid_constant__ Tiling tiling) {
  constexpr int kPerTeam = kSquare ? kScaleBlock / kTeams : 2;
  const QuantizeParams& p = tiling.params;
  const int bands = tiling.blocks_per_row.divide(blockIdx.x);
  const int block = blockIdx.x - bands * tiling.blocks_per_row.value();
  const int batch = tiling.bands_per_batch.divide(bands);
  const int band = bands - batch * tiling.bands_per_batch.value();
  const int lane = threadIdx.x % kTeamLanes;
  const int first_row = band * kTeams * kPerTeam + threadIdx.x / kTeamLanes;
  const int column = block * kScaleBlock + lane * kItems;
  const bool whole = tiling.aligned && column + kItems <= p.columns;
  gpu::wait_for_turn();
  const int rows = static_cast<int>(live_rows(p.num_rows, p.rows));

  gpu::Loaded<T, kItems> loaded[kPerTeam];
#pragma unroll
  for (int r = 0; r < kPerTeam; ++r) {
    const int row = first_row + r * kTeams;
    if (whole && row < rows) loaded[r].load(p.x.at<T>(batch, row) + column);
  }
  float values[kPerTeam][kItems];
  float largest[kPerTeam] = {};
#pragma unroll
  for (int r = 0; r < kPerTeam; ++r) {
    const int row = first_row + r * kTeams;
    loaded[r].to_floats(values[r]);
    if (!whole && row < rows) {
      const T* from = p.x.at<T>(batch, row) + column;
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        if (column + i < p.columns) values[r][i] = gpu::to_float(from[i]);
      }
    }
    float& mine = largest[kSquare ? 0 : r];
#pragma unroll
    for (int i = 0; i < kItems; ++i) mine = fmaxf(mine, fabsf(values[r][i]));
    if constexpr (!kSquare) mine = largest_over_lanes(mine, kTeamLanes);
  }
  if constexpr (kSquare) largest[0] = largest_in_block(largest[0]);

#pragma unroll
  for (int r = 0; r < kPerTeam; ++r) {
    const int row = first_row + r * kTeams;
    if (row >= rows) break;
    const float scale = block_scale(largest[kSquare ? 0 : r]);
    if (kSquare ? r == 0 && threadIdx.x == 0 : lane == 0) {
      *p.scales.at<float>(batch, kSquare ? band : row, block) = scale;
    }
    const float inverse = __frcp_rn(scale);
#pragma unroll
    for (float& value : values[r]) value *= inverse;
    char* to = p.out.at(batch, row) + column;
    if (whole) {
      gpu::store_float8<__NV_E4M3>(values[r], to);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (column + i < p.columns) gpu::store_float8<__NV_E4M3, 1>({values[r][i]}, to + i);
    }
  }
}

}  // namespace

void quantize_on_gpu(const QuantizeParams& p, Stream stream) {
  const int blocks = ceil_div(p.columns, kScaleBlock);
  const int bands = ceil_div(p.rows, p.square ? kScaleBlock : 2 * kTeams);
  const bool aligned = gpu::all_aligned(16, p.x.data, p.x.batch_stride, p.x.row_stride) &&
                       gpu::all_aligned(kItems, p.out.data, p.out.batch_stride, p.out.row_stride);
  const Tiling tiling{p, Divisor(blocks), Divisor(bands), aligned};
  const gpu::Launch shape{
      .grid = dim3(p.batches * bands * blocks), .block = dim3(kThreads), .stream = stream};
  gpu::with_float_type(p.x.dtype, [&]<class T>(T) {
    if (p.square) return gpu::launch<quantize<T, true>>(shape, tiling);
    gpu::launch<quantize<T, false>>(shape, tiling);
  });
}

}  // namespace octavo::gemm
