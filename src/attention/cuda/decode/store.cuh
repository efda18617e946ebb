// The end of a segment in the decode kernel: from the warps' results to the output.
#pragma once

#include "attention/cuda/decode/arrival.cuh"
#include "attention/cuda/decode/math.cuh"
#include "ptx/math.cuh"

namespace octavo::attention::cuda::decode {

// Four neighbouring channels of one row.
struct Quad {
  float4 value;
  float lse;
};

// Merges kCount results for a row, which as many neighbouring lanes have in common. Lane i of them
// has the maximum and the sum of result i, and load(i) gives its channels.
template <int kCount, class Load>
__device__ __forceinline__ Quad merge(float2 own, float scale_log2, const Load& load) {
  float4 values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = load(i);
  float top = own.x;
#pragma unroll
  for (int lanes = 1; lanes < kCount; lanes *= 2)
    top = fmaxf(top, __shfl_xor_sync(~0U, top, lanes));
  const float own_weight = ptx::exp2((own.x - finite_or_zero(top)) * scale_log2);
  float sum = own.y * own_weight;
#pragma unroll
  for (int lanes = 1; lanes < kCount; lanes *= 2) sum += __shfl_xor_sync(~0U, sum, lanes);
  float4 total = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float weight = __shfl_sync(~0U, own_weight, i, kCount);
    total = {total.x + values[i].x * weight, total.y + values[i].y * weight,
             total.z + values[i].z * weight, total.w + values[i].w * weight};
  }
  const float factor = sum == 0 ? 0 : ptx::reciprocal(sum);
  return {{total.x * factor, total.y * factor, total.z * factor, total.w * factor},
          top * scale_log2 + __log2f(sum)};
}

// What the warps have published.
struct Published {
  int stage;
  int crews;  // Those that had keys, and at least one.
  float scale;
};

// Of at most kMost crews. The first stands in for those that are missing, and weighs nothing there.
template <int kMost, class Cfg>
__device__ __forceinline__ Quad merge_crews(const Member<Cfg>& member, Published from, int row,
                                            uint32_t column) {
  const auto* first = &member.smem_of(column / Cfg::kDimV);
  const int own = lane() % kMost;
  const float2 stats =
      own < from.crews ? first[own * Cfg::kSlices].top_and_sum[row] : float2{-kInfinity, 0};
  return merge<kMost>(stats, from.scale, [&](int i) {
    const auto& slot = first[i < from.crews ? i * Cfg::kSlices : 0].ring[from.stage];
    return reinterpret_cast<const float4&>(slot.out[row][spread(row, column % Cfg::kDimV)]);
  });
}

// The parts first, first + step and so on.
struct Node {
  int first;
  int step;
  int count;
};

// The partial results of one member's pack.
template <class Cfg>
struct Partials {
  static constexpr uint32_t kLses = kDecodeRows * Cfg::kOutDim;  // They follow the values.

  const RunParams& p;
  int first_team;
  int rank;

  __device__ uint32_t offset_of(int part) const {
    return decode_slot(p.geometry, {.first_team = first_team}, part, rank) * (kLses + kDecodeRows);
  }
};

// Likewise, of at most kMost parts.
template <int kMost, class Cfg>
__device__ __forceinline__ Quad merge_parts(const Partials<Cfg>& from, Node node, int row,
                                            int column) {
  const int own = lane() % kMost;
  const uint32_t offset = from.offset_of(node.first + (own < node.count ? own * node.step : 0));
  const float* partials = from.p.decode_partials;
  const float lse = __ldcg(partials + (offset + from.kLses + row));
  const float* values = partials + (row * Cfg::kOutDim + column);
  return merge<kMost>({own < node.count ? lse : -kInfinity, 1}, 1, [&](int i) {
    return __ldcg(reinterpret_cast<const float4*>(values + __shfl_sync(~0U, offset, i, kMost)));
  });
}

template <class T>
__device__ __forceinline__ void store_output(const RunParams& p, const TileRows& rows, int row,
                                             int column, Quad quad) {
  const TileRows::Row place = rows.at(p, row);
  if (!place.exists || column >= p.geometry.head_dim_v) return;
  const Finish finish = p.finish(rows.pack.kv_head, place.head, quad.lse);
  const auto pair = [&](float low, float high) {
    return ptx::pack_pair<T>(low * finish.factor, high * finish.factor);
  };
  *reinterpret_cast<uint2*>(rows.address(p.out, place) + 2 * column) = {
      pair(quad.value.x, quad.value.y), pair(quad.value.z, quad.value.w)};
  if (column == 0) rows.store_lse(p, place, finish.lse_log2);
}

// Shares the tile's quads among the member, and stores merge(row, column) as the output, or else in
// `partial` but for the LSEs, which other threads may have yet to read. Ends with a barrier.
template <class Cfg, class Merge>
__device__ __forceinline__ void deliver(const RunParams& p, const Member<Cfg>& member,
                                        const TileRows& rows, int num_rows, float* partial,
                                        const Merge& merge) {
  // Warps stay whole, even if half of one gets a row that does not exist.
#pragma unroll 1
  for (uint32_t first = 128 * member.warp(); first < num_rows * Cfg::kOutDim;
       first += 4 * member.threads()) {
    const uint32_t i = first + 4 * lane();
    const int row = i / Cfg::kOutDim;
    const int column = i % Cfg::kOutDim;
    const Quad quad = merge(row, column);
    if (partial == nullptr) {
      store_output<typename Cfg::T>(p, rows, row, column, quad);
    } else {
      *reinterpret_cast<float4*>(partial + i) = quad.value;
      if (column == 0) member.smem().lse[row] = quad.lse;
    }
    __syncwarp();
  }
  member.sync();
}

// Merges as far up the tree as this member is the last to arrive, and frees the warps' slots. A
// node's result replaces that of its first part.
template <class Cfg>
__device__ __forceinline__ void finish_segment(const Args& args, const Member<Cfg>& member,
                                               const Work& work, int num_rows,
                                               Published published) {
  const RunParams& p = args.run;
  const Partials<Cfg> partials{p, uniform(work.first_team), member.rank()};
  const int parts = uniform(work.parts);
  const TileRows rows = work.rows;
  const bool leads = member.thread() == 0;
  Node node{member.team() - partials.first_team, 1, 0};
  int shift = 0;
  float* partial = nullptr;
  Arrival arrival(args);
  // Moves on from a result to the node that takes it, if it is not the last.
  const auto climb = [&] {
    partial = nullptr;
    if (node.step >= parts) return;
    partial = p.decode_partials + partials.offset_of(node.first);
    node.first &= -(kMergedAtOnce << shift);
    node.count = min(((parts - node.first - 1) >> shift) + 1, kMergedAtOnce);
    // A node borrows the counter of one of its teams: not the last, which may start another
    // request, and not one that a node below has.
    const int owner = partials.first_team + node.first + shift;
    arrival.prepare(owner * p.geometry.team_size + member.rank(), leads && node.count > 1);
  };
  climb();
  member.sync();
  deliver(p, member, rows, num_rows, partial, [&](int row, int column) {
    return published.crews <= 2
               ? merge_crews<2>(member, published, row, column)
               : merge_crews<kBlockWarps / Cfg::kSlices>(member, published, row, column);
  });
  auto& smem = member.smem();
#pragma unroll 1
  while (partial != nullptr) {
    if (member.thread() < kDecodeRows) partial[partials.kLses + lane()] = smem.lse[lane()];
    __syncwarp();
    if (leads) smem.merges = node.count == 1 || arrival.is_last_of(node.count);
    __syncwarp();
    member.sync();
    if (uniform(smem.merges) == 0) return;
    const Node below = node;
    shift += kMergeShift;
    node.step = 1 << shift;
    climb();
    deliver(p, member, rows, num_rows, partial, [&](int row, int column) {
      return below.count <= 4 ? merge_parts<4>(partials, below, row, column)
                              : merge_parts<kMergedAtOnce>(partials, below, row, column);
    });
  }
}

}  // namespace octavo::attention::cuda::decode
