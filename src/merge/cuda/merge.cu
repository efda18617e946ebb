// Merging: x runs over the packs of one head of one row, y over heads and rows.
// Invariant: the output may alias a state. A thread writes only values that it has finished
// reading, and the threads of a head lie in one warp, which meets before the LSE is written.
#include <bit>

#include "core/cuda/floats.cuh"
#include "core/cuda/launch.cuh"
#include "core/weigher.h"
#include "merge/params.h"
#include "ptx/grid.cuh"

namespace octavo::merge {
namespace {

constexpr int kThreads = 256;
constexpr unsigned kWarpSize = 32;

struct KernelParams {
  Params op;
  Divisor num_heads;
};

// Merges N values from `column` on, and returns the LSE. The loads of kBatch states are in flight
// at once.
template <class T, int N, int kBatch>
__device__ float merge_pack(const Params& op, int row, int head, int column, int num_states) {
  Weigher weigher(op.to_base2);
  float total[N] = {};
#pragma unroll 1
  for (int start = 0; start < num_states; start += kBatch) {
    float lse[kBatch];
    gpu::Pack<T, N> packs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int state = min_of(start + i, num_states - 1);
      const States& holder = op.holder(state);
      lse[i] = *holder.lse.at<float>(row, state, head);
      packs[i] = gpu::Pack<T, N>::load(holder.v.at<T>(row, state, head) + column);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (start + i >= num_states || Weigher::is_empty(lse[i])) continue;
      const Weigher::Weights weights = weigher.add(lse[i]);
      float values[N];
      packs[i].to_floats(values);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        total[j] = total[j] * weights.of_total + values[j] * weights.of_state;
      }
    }
  }
  const float normalizer = weigher.normalizer();
#pragma unroll
  for (float& value : total) value *= normalizer;
  gpu::store_floats(total, op.merged.v.at<T>(row, 0, head) + column);
  return weigher.lse();
}

template <class T, int N, int kBatch>
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ KernelParams p) {
  const Params& op = p.op;
  const int vector = blockIdx.x * blockDim.y + threadIdx.y;
  const int row = p.num_heads.divide(vector);
  const int head = vector - row * op.num_heads;
  ptx::wait_for_prior_grid();
  ptx::release_next_grid();
  const bool live = row < live_rows(op.num_rows, op.rows);
  const bool masked = live && op.is_masked(row);
  const bool active = live && !(masked && op.into_first);
  const int num_states = masked ? min_of(op.num_states, 1) : op.num_states;
  float lse = 0.0F;
#pragma unroll 1
  for (int column = threadIdx.x * N; active && column < op.dim; column += blockDim.x * N) {
    lse = merge_pack<T, N, kBatch>(op, row, head, column, num_states);
  }
  __syncwarp();
  if (active && threadIdx.x == 0) *op.merged.lse.at<float>(row, 0, head) = lse;
}

template <class T, int N, int kBatch>
void launch_merge(const Params& op, Stream stream) {
  const unsigned width = min_of(std::bit_ceil<unsigned>(op.dim / N), kWarpSize);
  const unsigned vectors_per_block = kThreads / width;
  gpu::launch<merge_kernel<T, N, kBatch>>(
      {.grid = dim3(ceil_div<int64_t>(op.rows * op.num_heads, vectors_per_block)),
       .block = dim3(width, vectors_per_block),
       .stream = stream},
      KernelParams{op, Divisor(op.num_heads)});
}

bool holds_packs(const Strided& v) {
  return gpu::all_aligned(16, v.data, v.row_stride, v.state_stride, v.head_stride);
}

}  // namespace

void run_on_gpu(const Params& params, Stream stream) {
  gpu::with_float_type(params.dtype, [&]<class T>(T) {
    constexpr int kPack = gpu::kPackSize<T>;
    const bool packed = params.dim % kPack == 0 && holds_packs(params.first.v) &&
                        holds_packs(params.rest.v) && holds_packs(params.merged.v);
    if (!packed) return launch_merge<T, 1, 2>(params, stream);
    if (params.num_states <= 2) return launch_merge<T, kPack, 2>(params, stream);
    return launch_merge<T, kPack, 4>(params, stream);
  });
}

}  // namespace octavo::merge
