// The weighted sum that ends an MoE layer.
// Layout: a warp takes 256 columns of one token. Lane j finds the row and the weight of slot j
//         while the product before still runs, so only the results are left to wait for.
#include "core/any_float.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/rows.cuh"
#include "moe/params.h"
#include "octavo/limits.h"

namespace octavo::moe {
namespace {

constexpr int kLanes = gpu::kWarpThreads;
constexpr int kWarps = 4;
constexpr int kItems = 8;
constexpr int kSlotsInFlight = 8;
static_assert(limits::kMaxExpertsPerToken <= kLanes && kLanes % kSlotsInFlight == 0);

struct Tiling {
  SumParams params;
  Divisor warps_per_token;
  bool aligned;
};

// A load takes N elements. N divides the width, so the unwritten padding of a row is never read.
template <class T, int N>
__global__ void __launch_bounds__(kWarps* kLanes) sum_pairs(const __grid_constant__ Tiling tiling) {
  const SumParams& p = tiling.params;
  const int lane = threadIdx.x;
  const int warp = blockIdx.x * kWarps + threadIdx.y;
  const int token = tiling.warps_per_token.divide(warp);
  const int column = ((warp - token * tiling.warps_per_token.value()) * kLanes + lane) * kItems;
  const int top_k = p.choices.top_k.value();
  const bool live = token < p.choices.live_tokens();
  int my_row = -1;
  float my_weight = 0.0F;
  if (live && lane < top_k) {
    const float weight = read_float(p.weights.at(0, token), p.weights.dtype, lane);
    my_row = p.row_of(token, lane, column < kLanes * kItems);
    if (my_row >= 0) my_weight = weight;
  }
  gpu::wait_for_turn();
  if (!live) return;

  float sums[kItems] = {};
  for (int first = 0; first < top_k; first += kSlotsInFlight) {
    gpu::Loaded<T, N> results[kSlotsInFlight][kItems / N];
#pragma unroll
    for (int j = 0; j < kSlotsInFlight; ++j) {
      const int row = __shfl_sync(~0U, my_row, first + j);
#pragma unroll
      for (int i = 0; i < kItems; i += N) {
        if (row < 0 || column + i >= p.hidden) continue;
        results[j][i / N].load(p.results.at<T>(0, row) + column + i);
      }
    }
#pragma unroll
    for (int j = 0; j < kSlotsInFlight; ++j) {
      const float weight = __shfl_sync(~0U, my_weight, first + j);
#pragma unroll
      for (int i = 0; i < kItems; ++i) sums[i] = fmaf(results[j][i / N][i % N], weight, sums[i]);
    }
  }
  T* out = p.out.at<T>(0, token) + column;
  if (tiling.aligned && column + kItems <= p.hidden) return gpu::store_floats(sums, out);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (column + i < p.hidden) out[i] = gpu::from_float<T>(sums[i]);
  }
}

}  // namespace

void sum_on_gpu(const SumParams& p, Stream stream) {
  const int warps_per_token = ceil_div(p.hidden, kLanes * kItems);
  const Tiling tiling{p, Divisor(warps_per_token),
                      gpu::all_aligned(16, p.out.data, p.out.row_stride)};
  const gpu::Launch shape{.grid = dim3(ceil_div(p.choices.tokens * warps_per_token, kWarps)),
                          .block = dim3(kLanes, kWarps),
                          .stream = stream};
  gpu::with_half_type(p.out.dtype, [&]<class T>(T) {
    if (p.hidden % kItems == 0) return gpu::launch<sum_pairs<T, kItems>>(shape, tiling);
    gpu::launch<sum_pairs<T, 1>>(shape, tiling);
  });
}

}  // namespace octavo::moe
