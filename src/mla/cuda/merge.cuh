// Merging the partial results of a split tile.
#pragma once

#include "core/cuda/floats.cuh"
#include "mla/schedule.h"
#include "ptx/fragment.cuh"

namespace octavo::mla::cuda {

inline constexpr int kStripsPerRow = kLatent / 128;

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
__device__ __forceinline__ void store_strip(const RunParams& p, const Tile& tile, int strip,
                                            float scale, Total total) {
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

// Merges one n-th of a tile that is in n parts, which takes reading one partial result's worth,
// whatever n is. kWarps warps, which `sync` joins, each keep kLoads reads in flight.
template <class T, int kWarps, int kLoads, class Sync>
struct SliceMerger {
  const RunParams& p;
  int thread;   // Among those warps.
  Total* room;  // Shared memory for each thread.
  Sync sync;

  // `share` is that of `worker`.
  __device__ __forceinline__ void merge(int worker, const Share& share, int slice) const {
    if (share.parts <= 4) return merge<4>(worker, share, slice, 0);
    int crew_bits = 0;
    while (kLoads << crew_bits < share.parts && 1 << crew_bits < kWarps) ++crew_bits;
    merge<kLoads>(worker, share, slice, crew_bits);
  }

 private:
  // A warp reads kDepth parts of kLoads / kDepth strips at once. 2^`crew_bits` neighbouring warps
  // share a strip's parts.
  template <int kDepth>
  __device__ __forceinline__ void merge(int worker, const Share& share, int slice,
                                        int crew_bits) const {
    constexpr int kItems = kLoads / kDepth;
    const int lane = threadIdx.x % 32;
    const int member = thread / 32 & (1 << crew_bits) - 1;
    const int crews = kWarps >> crew_bits;
    const uint32_t strips = share.tile.rows * kStripsPerRow;
    const int end = strips * (slice + 1) / share.parts;
    const float scale = p.out_scale.load();
    // Part 0 lies in an odd slot, and the others in even ones.
    const int slot_floats = partial_floats(p.workers.tile_rows);
    const int part_floats = 2 * p.workers.team_size * slot_floats;
    const float* partials = partial_of(p.workers, slot_of(p.workers, worker, share, 0) - 1);
#pragma unroll 1
    for (int first = strips * slice / share.parts; first < end; first += kItems * crews) {
      const int own = first + (thread / 32 >> crew_bits);
      Total totals[kItems];
      for (Total& total : totals) total = {-kInfinity};
#pragma unroll 1
      for (int base = member * kDepth; base < share.parts; base += kDepth << crew_bits) {
        Total parts[kItems * kDepth];
#pragma unroll
        for (int i = 0; i < kItems * kDepth; ++i) {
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
      if (kItems == 1 && crew_bits > 0) {
        sync();
        room[thread] = totals[0];
        sync();
        if (member != 0) continue;
        for (int other = 1; other < 1 << crew_bits; ++other) {
          totals[0].template add<1>(room + thread + 32 * other);
        }
      }
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        if (own + item * crews < end)
          store_strip<T>(p, share.tile, own + item * crews, scale, totals[item]);
      }
    }
  }
};

}  // namespace octavo::mla::cuda
