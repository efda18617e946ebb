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
  const Membership member = p.members[blockIdx.x];
  const int keys = compare_pages(p, blockIdx.x, member, threadIdx.x, kThreads);
  __syncthreads();
  const int least = __reduce_min_sync(~0U, keys);
  if (threadIdx.x % 32 == 0 && least < member.keys) atomicMin(&p.members[blockIdx.x].keys, least);
}

__global__ void __launch_bounds__(kThreads, 1) cut_kernel(const __grid_constant__ PrefixParams p) {
  gpu::wait_for_turn();
  cut_passes(batch::BlockCrew{}, p);
}

// Gives each warp one head of some requests: visit(own row, prefix row, head).
template <class Visit>
__device__ void for_each_vector(const PrefixRows& p, const Visit& visit) {
  gpu::wait_for_turn();
  const int head = blockIdx.x * kWarps + threadIdx.x / 32;
  if (head >= p.num_heads) return;
  for (int i = blockIdx.y; i < p.header->num_requests; i += gridDim.y) {
    p.for_each_row(i, [&](int own_row, int prefix_row) { visit(own_row, prefix_row, head); });
  }
}

// Each lane moves N elements at a time; N is 1 for unaligned rows.
template <int N>
__global__ void __launch_bounds__(kThreads) gather_kernel(const __grid_constant__ PrefixRows p) {
  for_each_vector(p, [&](int own_row, int prefix_row, int head) {
    for (int i = threadIdx.x % 32 * N; i < p.head_dim; i += 32 * N) {
      gpu::Pack<uint16_t, N>::load(p.own.q.at(own_row, head) + 2 * i)
          .store(p.prefix.q.at(prefix_row, head) + 2 * i);
    }
  });
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ PrefixRows p) {
  for_each_vector(p, [&](int own_row, int prefix_row, int head) {
    const PrefixRows::Merge merge = p.merge_of(own_row, prefix_row, head);
    T* out = reinterpret_cast<T*>(p.own.out.at(own_row, head));
    const T* prefix = reinterpret_cast<const T*>(p.prefix.out.at(prefix_row, head));
    for (int i = threadIdx.x % 32 * N; i < p.head_dim_v; i += 32 * N) {
      float own[N];
      float shared[N];
      gpu::load_floats(out + i, own);
      gpu::load_floats(prefix + i, shared);
#pragma unroll
      for (int j = 0; j < N; ++j)
        own[j] = own[j] * merge.own_weight + shared[j] * merge.prefix_weight;
      gpu::store_floats(own, out + i);
    }
    __syncwarp();
    if (threadIdx.x % 32 == 0) *reinterpret_cast<float*>(p.own.lse.at(own_row, head)) = merge.lse;
  });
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
