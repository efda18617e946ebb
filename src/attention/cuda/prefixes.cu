// Shared prefixes on a GPU: finding the groups, and moving rows between the two passes.
#include <algorithm>

#include "attention/prefix_rows.h"
#include "batch/cuda/block_crew.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/rows.cuh"

namespace octavo::attention::cuda {
namespace {

constexpr int kThreads = batch::BlockCrew::kThreads;
constexpr int kWarps = kThreads / 32;
constexpr int kMostRequestBlocks = 256;

__global__ void __launch_bounds__(kThreads, 1)
    choose_kernel(const __grid_constant__ PrefixParams p) {
  gpu::wait_for_turn();
  choose_groups(batch::BlockCrew{}, p);
}

// One block for each request.
__global__ void __launch_bounds__(kThreads) compare_kernel(const __grid_constant__ PrefixParams p) {
  gpu::wait_for_turn();
  const Candidate member = p.candidates[blockIdx.x];
  const int keys = compare_pages(p, blockIdx.x, member, threadIdx.x, kThreads);
  __syncthreads();
  const int least = __reduce_min_sync(~0U, keys);
  if (threadIdx.x % 32 == 0 && least < member.keys)
    atomicMin(&p.candidates[blockIdx.x].keys, least);
}

__global__ void __launch_bounds__(kThreads, 1) cut_kernel(const __grid_constant__ PrefixParams p) {
  gpu::wait_for_turn();
  cut_passes(batch::BlockCrew{}, p);
}

// Gives each warp one head of some requests: visit(SharedRow, head).
template <class Visit>
__device__ void for_each_vector(const PrefixRows& p, const Visit& visit) {
  gpu::wait_for_turn();
  const int head = blockIdx.x * kWarps + threadIdx.x / 32;
  if (head >= p.num_heads) return;
  for (int i = blockIdx.y; i < p.header->num_requests; i += gridDim.y) {
    p.for_each_row(i, [&](const SharedRow& row) { visit(row, head); });
  }
}

// Each lane moves N elements at a time; N is 1 for unaligned rows.
template <int N>
__global__ void __launch_bounds__(kThreads) gather_kernel(const __grid_constant__ PrefixRows p) {
  for_each_vector(p, [&](const SharedRow& row, int head) {
    for (int i = threadIdx.x % 32 * N; i < p.head_dim; i += 32 * N) {
      const auto pack = gpu::Pack<uint16_t, N>::load(p.own.q.at(row.own, head) + 2 * i);
      for (int piece = 0; piece < row.pieces; ++piece)
        pack.store(p.prefix.q.at(row.in_piece(piece), head) + 2 * i);
    }
  });
}

// Lane i weighs part i.
template <class T, int N>
__device__ void merge_vector(const PrefixRows& p, const SharedRow& row, int head) {
  static_assert(kMaxPieces < 32);
  constexpr int kInFlight = 9;
  const int lane = threadIdx.x % 32;
  const float lse = lane <= row.pieces ? p.part_lse_log2(row, lane, head) : -kInfinity;
  float top = lse;
  for (int lanes = 16; lanes > 0; lanes /= 2) top = fmaxf(top, __shfl_xor_sync(~0U, top, lanes));
  if (top == -kInfinity) return;
  const float sum = gpu::sum_over_lanes(exp2f(lse - top), 32);
  const float own_weight = __fdividef(exp2f(lse - top), sum);
  for (int first_column = 0; first_column < p.head_dim_v; first_column += 32 * N) {
    const int column = first_column + lane * N;
    float total[N] = {};
    for (int first = 0; first <= row.pieces; first += kInFlight) {
      float parts[kInFlight][N] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i > row.pieces || column >= p.head_dim_v) continue;
        gpu::load_floats(reinterpret_cast<const T*>(p.part_out(row, first + i, head)) + column,
                         parts[i]);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float weight = __shfl_sync(~0U, own_weight, first + i);
#pragma unroll
        for (int j = 0; j < N; ++j) total[j] += weight * parts[i][j];
      }
    }
    if (column < p.head_dim_v)
      gpu::store_floats(total, reinterpret_cast<T*>(p.own.out.at(row.own, head)) + column);
  }
  if (lane == 0) p.own_lse(row, head) = (top + log2f(sum)) * p.lse_scale;
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ PrefixRows p) {
  for_each_vector(p, [&](const SharedRow& row, int head) { merge_vector<T, N>(p, row, head); });
}

gpu::Launch vector_launch(const PrefixRows& p, Stream stream) {
  return {dim3(ceil_div(p.num_heads, kWarps), std::clamp(p.max_requests, 1, kMostRequestBlocks)),
          kThreads, 0, stream};
}

constexpr int kPack = 4;

bool is_packed(const Rows& rows) {
  return gpu::all_aligned(2 * kPack, rows.data, rows.row_stride, rows.head_stride);
}

}  // namespace

void plan_prefixes(const PrefixParams& p, Stream stream) {
  const unsigned requests = p.num_requests();
  if (requests > 0) {
    gpu::launch<choose_kernel>({1, kThreads, 0, stream}, p);
    gpu::launch<compare_kernel>({requests, kThreads, 0, stream}, p);
  }
  gpu::launch<cut_kernel>({1, kThreads, 0, stream}, p);
}

void gather_queries(const PrefixRows& p, Stream stream) {
  if (is_packed(p.own.q)) return gpu::launch<gather_kernel<kPack>>(vector_launch(p, stream), p);
  gpu::launch<gather_kernel<1>>(vector_launch(p, stream), p);
}

void merge_prefixes(const PrefixRows& p, Stream stream) {
  gpu::with_half_type(p.dtype, [&]<class T>(T) {
    if (is_packed(p.own.out))
      return gpu::launch<merge_kernel<T, kPack>>(vector_launch(p, stream), p);
    gpu::launch<merge_kernel<T, 1>>(vector_launch(p, stream), p);
  });
}

}  // namespace octavo::attention::cuda
