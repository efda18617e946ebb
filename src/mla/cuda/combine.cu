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

constexpr int kThreads = 256;
constexpr int kStripsPerRow = kLatent / 128;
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

// A lane's four channels of one row, weighted against the largest LSE so far.
struct Total {
  float top;
  float sum;
  float values[4];

  // `sum` is a partial result's weight against its `top`.
  template <int N>
  __device__ __forceinline__ void add(const Total* parts) {
    float new_top = top;
#pragma unroll
    for (int i = 0; i < N; ++i) new_top = fmaxf(new_top, parts[i].top);
    const float keep = ptx::exp2(top - ptx::finite_or_zero(new_top));
    top = new_top;
    sum *= keep;
    for (float& value : values) value *= keep;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float weight = ptx::exp2(parts[i].top - ptx::finite_or_zero(top));
      sum += weight * parts[i].sum;
      for (int j = 0; j < 4; ++j) values[j] += weight * parts[i].values[j];
    }
  }
};

// A strip is what a warp reads at once: a quarter of a row.
template <class T>
__device__ void store(const RunParams& p, const Tile& tile, int strip, float scale, Total total) {
  const int vector = tile.first_vector + strip / kStripsPerRow;
  const int row = p.num_heads.divide(vector);
  const int head = vector - row * p.num_heads.value();
  const int quad = strip % kStripsPerRow * 32 + threadIdx.x % 32;
  const float factor = ptx::inverse_or_zero(total.sum) * scale;
  for (float& value : total.values) value *= factor;
  T* out = reinterpret_cast<T*>(p.out.at(row, head)) + 4 * quad;
  if (gpu::all_aligned(8, out)) {
    gpu::store_floats(total.values, out);
  } else {
    for (int i = 0; i < 4; ++i) out[i] = gpu::from_float<T>(total.values[i]);
  }
  if (quad == 0 && p.lse.data != nullptr) {
    *reinterpret_cast<float*>(p.lse.at(row, head)) = (total.top + __log2f(total.sum)) * p.lse_scale;
  }
}

// A warp reads kDepth parts of kLoads / kDepth strips at once. 2^`crew_bits` neighbouring warps
// share a strip's parts.
template <class T, int kDepth>
__device__ __forceinline__ void merge(const RunParams& p, const Share& share, int crew_bits,
                                      Total* smem) {
  constexpr int kItems = kLoads / kDepth;
  const int lane = threadIdx.x % 32;
  const int member = threadIdx.x / 32 & (1 << crew_bits) - 1;
  const int crews = kThreads / 32 >> crew_bits;
  const uint32_t strips = share.tile.rows * kStripsPerRow;
  const int end = strips * (share.part + 1) / share.parts;
  const float scale = p.out_scale.load();
  // Part 0 lies in an odd slot, and the others in even ones.
  const int slot_floats = partial_floats(p.workers.tile_rows);
  const int part_floats = 2 * p.workers.team_size * slot_floats;
  const float* partials =
      partial_of(p.workers, slot_of(p.workers, slot_of_block() / 2, share, 0) - 1);
  for (int first = strips * share.part / share.parts; first < end; first += kItems * crews) {
    const int own = first + (threadIdx.x / 32 >> crew_bits);
    Total totals[kItems];
    for (Total& total : totals) total = {-kInfinity};
    for (int base = member * kDepth; base < share.parts; base += kDepth << crew_bits) {
      Total parts[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int part = base + i % kDepth;
        const int strip = own + i / kDepth * crews;
        const float* partial = partials + (part == 0 ? slot_floats : part * part_floats);
        parts[i] = {-kInfinity, 1};
        if (part >= share.parts || strip >= end) continue;
        const float4 quad = __ldcg(reinterpret_cast<const float4*>(partial) + 32 * strip + lane);
        parts[i] = {__ldcg(partial + p.workers.tile_rows * kLatent + strip / kStripsPerRow),
                    1,
                    {quad.x, quad.y, quad.z, quad.w}};
      }
#pragma unroll
      for (int item = 0; item < kItems; ++item)
        totals[item].template add<kDepth>(parts + item * kDepth);
    }
    if (crew_bits > 0) {
      __syncthreads();
      smem[threadIdx.x] = totals[0];
      __syncthreads();
      if (member != 0) continue;
      for (int other = 1; other < 1 << crew_bits; ++other) {
        totals[0].template add<1>(smem + threadIdx.x + 32 * other);
      }
    }
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (own + item * crews < end)
        store<T>(p, share.tile, own + item * crews, scale, totals[item]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3) combine_kernel(const __grid_constant__ RunParams p) {
  ptx::release_next_grid();
  if (blockIdx.x < kChoreBlocks) [[unlikely]] {
    do_chores(p);
    return ptx::wait_for_prior_grid();
  }
  ptx::wait_for_prior_grid();
  const Share share = p.workers.shares[slot_of_block()];
  if (share.parts == 0) return;
  __shared__ Total smem[kThreads];
  if (share.parts <= 2) return merge<T, 2>(p, share, 0, smem);
  if (share.parts <= 4) return merge<T, 4>(p, share, 0, smem);
  int crew_bits = 0;
  while (kLoads << crew_bits < share.parts && 32 << crew_bits < kThreads) ++crew_bits;
  merge<T, kLoads>(p, share, crew_bits, smem);
}

}  // namespace

void combine(const RunParams& p, Stream stream) {
  const unsigned slots = 2 * p.workers.split_teams * p.workers.team_size;
  gpu::with_half_type(p.dtype, [&]<class T>(T) {
    gpu::launch<combine_kernel<T>>({kChoreBlocks + slots, kThreads, 0, stream}, p);
  });
}

}  // namespace octavo::mla::cuda
