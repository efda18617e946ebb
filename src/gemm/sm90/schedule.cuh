// Finding a block's tiles. They are numbered group after group, and dealt to the clusters in turn,
// so the grid does not depend on the groups' sizes.
#pragma once

#include "gemm/sm90/pipeline.cuh"

namespace octavo::gemm::sm90 {

// Tile `index` of a group that has `row_tiles` for each sharer. With kEven they share the group's
// rows evenly; without, all but the last are full.
template <bool kEven>
__device__ __forceinline__ Tile tile_of(const Args& args, const Group& group, uint32_t row_tiles,
                                        uint32_t index) {
  const Plan& plan = args.plan;
  // Bands of rows are walked column by column, so that blocks running together share both operands.
  const uint32_t band_tiles = plan.band * args.column_tiles;
  const uint32_t band_start = index / band_tiles * plan.band;
  const uint32_t band_height = min_of<uint32_t>(plan.band, row_tiles - band_start);
  const uint32_t in_band = index % band_tiles;
  const uint32_t row_tile =
      (band_start + in_band % band_height) * plan.sharers + (blockIdx.x & (plan.sharers - 1));
  int skipped = static_cast<int>(row_tile) * plan.tile_rows;
  int rows = plan.tile_rows;
  if constexpr (kEven) {
    const auto units = ceil_div<uint32_t>(group.end - group.begin, kRowUnit);
    const uint32_t each = units / (row_tiles * plan.sharers);
    const uint32_t longer = units % (row_tiles * plan.sharers);
    skipped = static_cast<int>(row_tile * each + min_of(row_tile, longer)) * kRowUnit;
    rows = static_cast<int>(each + (row_tile < longer ? 1 : 0)) * kRowUnit;
  }
  const int first_row = group.begin + skipped;
  return {first_row,
          clamp_to(group.end - first_row, 0, rows),
          static_cast<int>(in_band / band_height) * args.tile_columns,
          group.weight,
          group.batch,
          group.a_batch};
}

// One warp reads 32 groups at a time, and hands this block's tiles to the others.
template <bool kEven>
__device__ __forceinline__ void schedule(const Args& args, Control& control) {
  const Params& p = args.p;
  const Plan& plan = args.plan;
  const int lane = static_cast<int>(threadIdx.x);
  const int cluster_shift = __ffs(plan.cluster()) - 1;
  uint32_t count = 0;
  const auto wait_for_room = [&] {
    control.tile_taken[count % Control::kTiles].sleep_until(count / Control::kTiles % 2 ^ 1);
  };
  const auto publish = [&](const Tile& tile) {
    control.tiles[count % Control::kTiles] = tile;
    control.tile_ready[count % Control::kTiles].arrive();
  };
  // Later rounds then find their indices in L1.
  for (const IndexView* indices : {&p.offsets, &p.weight_ids}) {
    if (plan.l1 && indices->present && 8 * lane + 32 < p.num_groups) {
      const int64_t bytes = (8 * lane + 32) * indices->stride * (indices->wide ? 8 : 4);
      asm volatile(
          "prefetch.global.L1 [%0];" ::"l"(static_cast<const char*>(indices->data) + bytes));
    }
  }

  int64_t next = blockIdx.x >> cluster_shift;  // Counted from the first of these 32 groups.
  for (int base = 0; base < p.num_groups; base += 32) {
    const Group group =
        base + lane < p.num_groups ? group_of(p, base + lane, blockIdx.x == 0) : Group{};
    const auto row_tiles =
        ceil_div<uint32_t>(group.end - group.begin, plan.tile_rows * plan.sharers);
    uint32_t through = row_tiles;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const uint32_t before = __shfl_up_sync(~0U, through, distance);
      if (lane >= distance) through += before;
    }
    const int64_t total = int64_t{__shfl_sync(~0U, through, 31)} * args.column_tiles;
    for (; next < total && (plan.splits == 1 || count == 0); next += gridDim.x >> cluster_shift) {
      wait_for_room();
      const int64_t index = next - int64_t{through - row_tiles} * args.column_tiles;
      if (index >= 0 && index < int64_t{row_tiles} * args.column_tiles) {
        publish(tile_of<kEven>(args, group, row_tiles, static_cast<uint32_t>(index)));
      }
      __syncwarp();
      ++count;
    }
    next -= total;
  }
  wait_for_room();
  if (lane == 0) publish({0, -1, 0, 0, 0, 0});
}

}  // namespace octavo::gemm::sm90
