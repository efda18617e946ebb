// The two warps of the Hopper prefill kernel that load: one the keys and the queries, the other the
// values. Their instructions count: they come about five clocks apart, and a tile lasts some two
// thousand.
#pragma once

#include "attention/sm90/prefill/boxes.cuh"
#include "attention/sm90/prefill/gather.cuh"
#include "ptx/global.cuh"
#include "ptx/tma.cuh"

namespace octavo::attention::sm90 {

// visit(a panel, its coordinates in the map of the queries)
template <class Cfg, class Visit>
__device__ void for_each_query_panel(const Geometry& geometry, const cuda::TileRows& rows,
                                     const Visit& visit) {
  const int kv_head = rows.pack.kv_head;
  const int head = rows.pack.first_head - kv_head * geometry.group;
  const int first_row = rows.first_row;
#pragma unroll
  for (int panel = 0; panel < Cfg::kDim / 64; ++panel) {
    visit(panel, 64 * panel, head, kv_head, first_row);
  }
}

template <class Cfg>
__device__ void load_queries(const PrefillArgs& args, Smem<Cfg>& smem, const Work& work,
                             uint32_t item) {
  const Geometry& geometry = args.run.geometry;
  const uint32_t stage = smem.q_ring.stage(item);
  smem.q_ring.wait_freed(item);
  if (!ptx::elect_one()) return;
  ptx::Barrier& filled = smem.q_ring.filled[stage];
  filled.arrive_expecting(geometry.tile_tokens * geometry.pack * 2 * Cfg::kDim);
  for_each_query_panel<Cfg>(geometry, work.rows, [&](int panel, auto... coordinates) {
    ptx::load_tile(ptx::smem_address(smem.q[stage]) + panel * Cfg::kQPanelBytes, args.q_map, filled,
                   coordinates..., ptx::evict_first_policy());
  });
}

// One warp: loads the keys, or the values, of every item.
template <class Cfg, class Loader>
__device__ void load_side(const PrefillArgs& args, Smem<Cfg>& smem, int side) {
  constexpr int kLead = 2;  // Tiles left to load when the next item is drawn.
  uint32_t count = 0;
  for (uint32_t item = 0;; ++item) {
    __syncwarp();
    const Work& work = smem.wait_for_work(item);
    const int num_tiles = work.num_tiles;
    // The votes tell the compiler that the counts are uniform, which spares registers.
    if (__any_sync(~0U, num_tiles == 0)) break;
    Loader loader(args, smem, work, side);
    if (Cfg::kQStages > 1 && side == kKeys) load_queries(args, smem, work, item);
    __syncwarp();
#pragma unroll 1
    for (int left = num_tiles; __any_sync(~0U, left > 0); --left, ++count) {
      if (side == kKeys && threadIdx.x % 32 == 0 && left == min(num_tiles, kLead)) {
        smem.work_wanted.arrive();
      }
      if constexpr (Cfg::kFp8) {
        loader.load(smem.raw_tile(side), smem.raw_rings[side], count);
      } else {
        loader.load(smem.tile(side, count), smem.kv_rings[side], count);
      }
      __syncwarp();
      // A single buffer of queries comes free later than that of the keys.
      if (Cfg::kQStages == 1 && side == kKeys && __any_sync(~0U, left == num_tiles)) {
        load_queries(args, smem, work, ptx::opaque(item));
      }
      __syncwarp();
    }
    loader.places().report_bad_page(smem.works[ptx::opaque(item) % Smem<Cfg>::kWorks]);
    smem.work_ring.free_as_thread(item);
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

}  // namespace octavo::attention::sm90
