// The first blocks fill the padding and report bad lengths. They need nothing of the kernel before
// this one, so they run beside its last blocks.
//
// The others merge split tiles, one for each slot. Of a tile in n parts, the block of part i merges
// the i-th n-th of the output, so every block reads one partial result's worth, whatever n is.
#include "mla/cuda/combine.h"

#include "batch/cuda/block_crew.cuh"
#include "core/cuda/floats.cuh"
#include "core/cuda/launch.cuh"
#include "mla/schedule.h"
#include "ptx/fragment.cuh"
#include "ptx/grid.cuh"

namespace octavo::mla::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kQuadsPerRow = kLatent / 4;
constexpr int kLoads = 8;  // That a thread has in flight.
constexpr int kChoreBlocks = 8;

__device__ int slot_of_block() { return blockIdx.x - kChoreBlocks; }

// Elements are 16 bits wide.
__device__ void fill_row(const RunParams& p, int row) {
  const int lane = threadIdx.x % 32;
  for (int head = threadIdx.x / 32; head < p.num_heads.value(); head += kThreads / 32) {
    char* out = p.out.at(row, head);
    if (gpu::all_aligned(16, out)) {
      for (int i = lane; i < kLatent / 8; i += 32) reinterpret_cast<uint4*>(out)[i] = {};
    } else {
      for (int i = lane; i < kLatent; i += 32) reinterpret_cast<uint16_t*>(out)[i] = 0;
    }
    if (lane == 0 && p.lse.data != nullptr) {
      *reinterpret_cast<float*>(p.lse.at(row, head)) = -kInfinity;
    }
  }
}

__device__ void do_chores(const RunParams& p) {
  __shared__ alignas(Census) unsigned char warp_sums[kThreads / 32 * sizeof(Census)];
  const auto count = [&](int i) { return Census::of(p, p.request(i, Unreported{}), false); };
  const auto check = [&](int i, const Census&, const Census& before) {
    if (blockIdx.x == 0) check_request(p, i, p.request(i, p.faults), before);
  };
  if (blockIdx.x == 0 && threadIdx.x == 0) check_plan(p);
  const Census all =
      batch::scan_in_warps<kThreads / 32>(threadIdx.x, reinterpret_cast<Census*>(warp_sums),
                                          p.num_requests(), count, check, [] { __syncthreads(); });
  for (int row = first_unowned_row(all) + blockIdx.x; row < p.num_rows; row += kChoreBlocks) {
    if (is_unowned(p, all, row)) fill_row(p, row);
  }
}

// Four channels of one row, weighted against the largest LSE so far.
struct Total {
  float top = -kInfinity;
  float sum = 0;
  float values[4] = {};

  __device__ void raise_to(float new_top) {
    const float keep = ptx::exp2(top - ptx::finite_or_zero(new_top));
    top = new_top;
    sum *= keep;
    for (float& value : values) value *= keep;
  }

  __device__ void add(float lse, float4 part) {
    raise_to(fmaxf(top, lse));
    const float weight = ptx::exp2(lse - ptx::finite_or_zero(top));
    sum += weight;
    values[0] += weight * part.x;
    values[1] += weight * part.y;
    values[2] += weight * part.z;
    values[3] += weight * part.w;
  }

  // Joins the lanes that lie `width` apart.
  __device__ void reduce(int width) {
    float new_top = top;
    for (int step = width; step < 32; step *= 2) {
      new_top = fmaxf(new_top, __shfl_xor_sync(~0U, new_top, step));
    }
    raise_to(new_top);
    for (int step = width; step < 32; step *= 2) {
      sum += __shfl_xor_sync(~0U, sum, step);
      for (float& value : values) value += __shfl_xor_sync(~0U, value, step);
    }
  }
};

template <class T>
__device__ void store(const RunParams& p, const Tile& tile, int quad, float scale, Total& total) {
  const int vector = tile.first_vector + quad / kQuadsPerRow;
  const int row = p.num_heads.divide(vector);
  const int head = vector - row * p.num_heads.value();
  const float factor = ptx::inverse_or_zero(total.sum) * scale;
  for (float& value : total.values) value *= factor;
  T* out = reinterpret_cast<T*>(p.out.at(row, head)) + 4 * (quad % kQuadsPerRow);
  if (gpu::all_aligned(8, out)) {
    gpu::store_floats(total.values, out);
  } else {
    for (int i = 0; i < 4; ++i) out[i] = gpu::from_float<T>(total.values[i]);
  }
  if (quad % kQuadsPerRow == 0 && p.lse.data != nullptr) {
    *reinterpret_cast<float*>(p.lse.at(row, head)) = (total.top + __log2f(total.sum)) * p.lse_scale;
  }
}

// A warp takes `width` neighbouring quads, and its 32 / width groups of lanes share the parts. A
// thread loads kDepth parts of kLoads / kDepth quads at once.
template <class T, int kDepth>
__device__ void merge(const RunParams& p, const Share& share, int width) {
  constexpr int kItems = kLoads / kDepth;
  const int lane = threadIdx.x % 32;
  const int groups = 32 / width;
  const int strips = share.tile.rows * (kQuadsPerRow / width);
  const int begin = strips * share.part / share.parts * width;
  const int end = strips * (share.part + 1) / share.parts * width;
  const int step = kThreads / 32 * width;
  const float scale = p.out_scale.load();
  for (int first = begin + threadIdx.x / 32 * width; first < end; first += kItems * step) {
    Total totals[kItems];
    for (int base = 0; base < share.parts; base += kDepth * groups) {
      float lses[kLoads];
      float4 parts[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int part = base + i % kDepth * groups + lane / width;
        const int quad = first + i / kDepth * step + lane % width;
        const float* partial =
            partial_of(p.workers, slot_of(p.workers, slot_of_block() / 2, share, part));
        const bool wanted = part < share.parts && quad < end;
        const float* lse = partial + p.workers.tile_rows * kLatent + quad / kQuadsPerRow;
        lses[i] = wanted ? __ldcg(lse) : -kInfinity;
        parts[i] = wanted ? __ldcg(reinterpret_cast<const float4*>(partial) + quad) : float4{};
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) totals[i / kDepth].add(lses[i], parts[i]);
    }
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if constexpr (kDepth == kLoads) totals[item].reduce(width);
      const int quad = first + item * step + lane;
      if (lane < width && quad < end) store<T>(p, share.tile, quad, scale, totals[item]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) combine_kernel(const __grid_constant__ RunParams p) {
  ptx::release_next_grid();
  if (blockIdx.x < kChoreBlocks) do_chores(p);
  ptx::wait_for_prior_grid();
  if (blockIdx.x < kChoreBlocks) return;
  const Share share = p.workers.shares[slot_of_block()];
  if (share.parts == 0) return;
  if (share.parts <= 4) return merge<T, 4>(p, share, 32);
  int width = 32;
  while (width > 2 && kLoads * 32 / width < share.parts) width /= 2;
  merge<T, kLoads>(p, share, width);
}

}  // namespace

void combine(const RunParams& p, Stream stream) {
  const unsigned slots = 2 * p.workers.split_teams * p.workers.team_size;
  gpu::with_half_type(p.dtype, [&]<class T>(T) {
    gpu::launch<combine_kernel<T>>({kChoreBlocks + slots, kThreads, 0, stream}, p);
  });
}

}  // namespace octavo::mla::cuda
