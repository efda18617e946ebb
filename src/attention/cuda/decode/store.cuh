// The end of a segment in the decode kernel: from the warps' results to the output.
#pragma once

#include "attention/cuda/decode/math.cuh"
#include "ptx/global.cuh"

namespace octavo::attention::cuda::decode {

// The parts of a request are merged as a tree of this degree. Whoever completes a node merges it.
template <class Cfg>
inline constexpr int kMergedAtOnce = 16 * Cfg::kTeams;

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
  constexpr int kCrews = Cfg::kMaxWarps / Cfg::kSlices;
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
inline constexpr uint32_t kPartialFloats = kDecodeRows*(Cfg::kOutDim + 1);

// Where the result of `part` starts among the partials.
template <class Cfg>
__device__ __forceinline__ uint32_t offset_of(const RunParams& p, int first_team, int part) {
  return decode_slot(p.geometry, {.first_team = first_team}, part, member()) * kPartialFloats<Cfg>;
}

// For a node of at most kMost parts, which are all read at once.
template <class Cfg, int kMost>
__device__ __forceinline__ Quad merge_parts(const RunParams& p, int first_team, Node node, int row,
                                            int column) {
  // All but part 0 lie evenly apart.
  const uint32_t second = offset_of<Cfg>(p, first_team, node.first + node.step);
  const uint32_t apart = offset_of<Cfg>(p, first_team, node.first + 2 * node.step) - second;
  const float* values = p.decode_partials + row * Cfg::kOutDim + column;
  const float* lses = p.decode_partials + kDecodeRows * Cfg::kOutDim + row;
  Quad parts[kMost];
  float top = -kInfinity;
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    const uint32_t at =
        i == 0 ? offset_of<Cfg>(p, first_team, node.first) : second + (i - 1) * apart;
    parts[i].lse = -kInfinity;
    if (i < node.count) {
      parts[i] = {__ldcg(reinterpret_cast<const float4*>(values + at)), __ldcg(lses + at)};
    }
    top = fmaxf(top, parts[i].lse);
  }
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

// Shares the tile's quads among the block, and stores merge(row, column) as the output, or else in
// `partial` but for the LSEs, which other threads may have yet to read. Ends with a barrier.
template <class Cfg, class Merge>
__device__ __forceinline__ void deliver(const RunParams& p, Smem<Cfg>& smem, const TileRows& rows,
                                        float* partial, const Merge& merge) {
  const uint32_t count = rows.tokens * p.geometry.pack * Cfg::kOutDim;
#pragma unroll 1
  for (uint32_t i = 4 * threadIdx.x; i < count; i += 4 * blockDim.x) {
    const int row = i / Cfg::kOutDim;
    const int column = i % Cfg::kOutDim;
    const Quad quad = merge(row, column);
    if (partial == nullptr) {
      store_output<typename Cfg::T>(p, rows, row, column, quad);
    } else {
      *reinterpret_cast<float4*>(partial + i) = quad.value;
      if (column == 0) smem.lse[row] = quad.lse;
    }
  }
  sync_team<Cfg>();
}

// Merges as far up the tree as this block is the last to arrive, and frees the warps' slots. A
// node's result replaces that of its first part.
template <class Cfg>
__device__ __forceinline__ void finish_segment(const RunParams& p, Smem<Cfg>& smem,
                                               const Work& work, Published published) {
  const int parts = work.parts;
  const int first_team = work.first_team;
  const TileRows rows = work.rows;
  Node node{team<Cfg>() - first_team, 1, 0};
  const auto destination = [&] {
    return node.step >= parts ? nullptr
                              : p.decode_partials + offset_of<Cfg>(p, first_team, node.first);
  };
  float* partial = destination();
  sync_team<Cfg>();
  deliver(p, smem, rows, partial,
          [&](int row, int column) { return merge_crews(smem, published, row, column); });
  while (partial != nullptr) {
    const int shift = __ffs(node.step) - 1;
    node.first &= -(kMergedAtOnce<Cfg> * node.step);
    node.count = min(((parts - node.first - 1) >> shift) + 1, kMergedAtOnce<Cfg>);
    if (threadIdx.x < kDecodeRows) {
      partial[kDecodeRows * Cfg::kOutDim + threadIdx.x] = smem.lse[threadIdx.x];
    }
    __syncwarp();
    // A node borrows the counter of one of its teams: not the last, which may start another
    // request, and not one that a node below has.
    const int owner = first_team + node.first + shift;
    uint32_t* counter = p.plan.decode_counters + owner * p.geometry.team_size + member();
    if (threadIdx.x == 0) smem.merges = node.count == 1 || ptx::arrive_last(counter, node.count);
    sync_team<Cfg>();
    if (smem.merges == 0) return;
    const Node below = node;
    node.step *= kMergedAtOnce<Cfg>;
    partial = destination();
    deliver(p, smem, rows, partial, [&](int row, int column) {
      return below.count <= 4
                 ? merge_parts<Cfg, 4>(p, first_team, below, row, column)
                 : merge_parts<Cfg, kMergedAtOnce<Cfg>>(p, first_team, below, row, column);
    });
  }
}

}  // namespace octavo::attention::cuda::decode
