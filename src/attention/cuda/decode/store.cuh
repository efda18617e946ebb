// The end of a segment in the decode kernel: from the warps' results to the output.
#pragma once

#include "attention/cuda/decode/math.cuh"
#include "ptx/global.cuh"

namespace octavo::attention::cuda::decode {

// The parts of a request are merged as a tree of this degree. Whoever completes a node merges it.
inline constexpr int kMergedAtOnce = 16;

// Four neighbouring channels of one row.
struct Quad {
  float4 value = {};
  float lse = 0;

  __device__ void add(float4 x, float weight) {
    value = {value.x + x.x * weight, value.y + x.y * weight, value.z + x.z * weight,
             value.w + x.w * weight};
  }
  __device__ void scale(float factor) {
    value = {value.x * factor, value.y * factor, value.z * factor, value.w * factor};
  }
  __device__ void normalise(float top_log2, float sum) {
    scale(inverse_or_zero(sum));
    lse = top_log2 + __log2f(sum);
  }
};

// What the warps have published.
struct Published {
  int stage;
  int crews;  // Those that had keys.
  float scale;
};

template <class Cfg>
__device__ __forceinline__ Quad merge_crews(const Smem<Cfg>& smem, Published from, int row,
                                            uint32_t column) {
  constexpr int kCrews = kMaxWarps / Cfg::kSlices;
  float2 stats[kCrews];
  float4 values[kCrews];
  float top = -kInfinity;
#pragma unroll
  for (int i = 0; i < kCrews; ++i) {
    stats[i] = {-kInfinity, 0};
    values[i] = {};
    if (i < from.crews) {
      const auto& slot = smem.ring[i * Cfg::kSlices + column / Cfg::kDimV][from.stage];
      stats[i] = smem.top_and_sum[row][i];
      values[i] = reinterpret_cast<const float4&>(slot.out[row][spread(row, column % Cfg::kDimV)]);
    }
    top = fmaxf(top, stats[i].x);
  }
  Quad quad;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kCrews; ++i) {
    const float weight = ptx::exp2((stats[i].x - finite_or_zero(top)) * from.scale);
    quad.add(values[i], weight);
    sum += stats[i].y * weight;
  }
  quad.normalise(top * from.scale, sum);
  return quad;
}

// The parts first, first + step and so on.
struct Node {
  int first;
  int step;
  int count;
};

template <class Cfg>
__device__ __forceinline__ float* partial_of(const RunParams& p, const Segment& segment, int part) {
  return p.decode_partials +
         decode_slot(p.geometry, segment, part, member()) * (kDecodeRows * (Cfg::kOutDim + 1));
}

template <class Cfg>
__device__ __forceinline__ Quad merge_parts(const RunParams& p, const Segment& segment, Node node,
                                            int row, int column) {
  Quad parts[kMergedAtOnce];
#pragma unroll
  for (int i = 0; i < kMergedAtOnce; ++i) {
    parts[i].lse = -kInfinity;
    if (i < node.count) {
      const float* from = partial_of<Cfg>(p, segment, node.first + i * node.step);
      parts[i] = {__ldcg(reinterpret_cast<const float4*>(from + row * Cfg::kOutDim + column)),
                  __ldcg(from + kDecodeRows * Cfg::kOutDim + row)};
    }
  }
  float top = -kInfinity;
#pragma unroll
  for (const Quad& part : parts) top = fmaxf(top, part.lse);
  Quad quad;
  float sum = 0;
#pragma unroll
  for (const Quad& part : parts) {
    const float weight = ptx::exp2(part.lse - finite_or_zero(top));
    quad.add(part.value, weight);
    sum += weight;
  }
  quad.normalise(top, sum);
  return quad;
}

template <class T>
__device__ __forceinline__ void store_output(const RunParams& p, const TileRows& rows, int row,
                                             int column, Quad quad) {
  const TileRows::Row place = rows.at(p, row);
  if (!place.exists || column >= p.geometry.head_dim_v) return;
  const Finish finish = p.finish(rows.pack.kv_head, place.head, quad.lse);
  quad.scale(finish.factor);
  *reinterpret_cast<uint2*>(rows.address(p.out, place) + 2 * column) = {
      ptx::pack_pair<T>(quad.value.x, quad.value.y), ptx::pack_pair<T>(quad.value.z, quad.value.w)};
  if (column == 0) rows.store_lse(p, place, finish.lse_log2);
}

// Merges as far up the tree as this block is the last to arrive, and frees the warps' slots. A
// node's result replaces that of its first part.
template <class Cfg>
__device__ __forceinline__ void finish_segment(const RunParams& p, Smem<Cfg>& smem,
                                               const Segment& segment, const TileRows& rows,
                                               Published published) {
  const uint32_t num_rows = rows.tokens * p.geometry.pack;
  Node node{team() - segment.first_team, 0, 0};
  __syncthreads();
  for (int covered = 1;; covered *= kMergedAtOnce) {
    const bool is_root = covered >= segment.parts;
    float* partial = partial_of<Cfg>(p, segment, node.first);
#pragma unroll 1
    for (uint32_t i = 4 * threadIdx.x; i < num_rows * Cfg::kOutDim; i += 4 * blockDim.x) {
      const int row = i / Cfg::kOutDim;
      const int column = i % Cfg::kOutDim;
      const Quad quad = covered == 1 ? merge_crews(smem, published, row, column)
                                     : merge_parts<Cfg>(p, segment, node, row, column);
      if (is_root) {
        store_output<typename Cfg::T>(p, rows, row, column, quad);
      } else {
        *reinterpret_cast<float4*>(partial + i) = quad.value;
        // Other threads have yet to read the LSE that this one replaces.
        if (column == 0) smem.lse[row] = quad.lse;
      }
    }
    __syncthreads();
    if (is_root) return;
    const int first = node.first & -(kMergedAtOnce * covered);
    const int shift = __ffs(covered) - 1;
    node = {first, covered, min(((segment.parts - first - 1) >> shift) + 1, kMergedAtOnce)};
    if (threadIdx.x < num_rows) {
      partial[kDecodeRows * Cfg::kOutDim + threadIdx.x] = smem.lse[threadIdx.x];
    }
    __syncwarp();
    if (threadIdx.x == 0) {
      // A node borrows the counter of one of its teams: not the last, which may start another
      // request, and not one that a node below has.
      const int owner = segment.first_team + first + shift;
      uint32_t* counter = p.plan.decode_counters + owner * p.geometry.team_size + member();
      smem.merges = node.count == 1 || ptx::arrive_last(counter, node.count);
    }
    __syncthreads();
    if (smem.merges == 0) return;
  }
}

}  // namespace octavo::attention::cuda::decode
