// The scheduling thread of the Hopper prefill kernel.
#pragma once

#include "attention/sm90/prefill_shared.cuh"
#include "ptx/global.cuh"
#include "ptx/tile_moves.cuh"
#include "ptx/tma.cuh"

namespace octavo::attention::sm90 {

// Returns false for an item none of whose rows q has. Its other splits drop out alike.
template <class Cfg>
__device__ bool describe(const RunParams& p, const PrefillItem& item, Work& work) {
  const int tokens = min(p.tokens_present(item.request) - item.first_token, p.geometry.tile_tokens);
  if (tokens <= 0) return false;
  work.request = item.request;
  work.rows.first_row = item.request.q_begin + item.first_token;
  work.rows.tokens = tokens;
  work.request_index = item.request_index;
  work.first_token = item.first_token;
  work.split = item.split;
  work.splits = item.splits;
  work.first_slot = item.first_slot;
  work.rows.pack = p.geometry.pack_at(item.pack_index);

  KeyRange keys = prefill_keys(p.geometry, work.mask, item);
  if (keys.size() == 0 || !p.keys_exist(item.request, item.request_index, keys.end)) keys = {};
  // Tiles start at multiples of their size, so a row's bits do not depend on the rows beside it.
  const int last_tile = static_cast<uint32_t>(max(keys.end - 1, 0)) / Cfg::kTileKeys;
  work.keys = keys;
  work.num_tiles = last_tile + 1 - static_cast<uint32_t>(keys.begin) / Cfg::kTileKeys;
  work.last_tile_key = last_tile * Cfg::kTileKeys;
  return true;
}

template <class Cfg>
__device__ void load_queries(const PrefillArgs& args, Smem<Cfg>& smem, const cuda::TileRows& rows,
                             uint32_t count) {
  const Geometry& geometry = args.run.geometry;
  const int kv_head = rows.pack.kv_head;
  const int head = rows.pack.first_head - kv_head * geometry.group;
  const int first_row = rows.first_row;
  const uint32_t stage = smem.q_ring.stage(count);
  if constexpr (Cfg::kQStages == 1) {
    // The tensor cores wait for this load, so it should at least hit L2.
#pragma unroll
    for (int panel = 0; panel < Cfg::kDim / 64; ++panel) {
      ptx::prefetch_tile(args.q_map, 64 * panel, head, kv_head, first_row,
                         ptx::evict_normal_policy());
    }
  }
  smem.q_ring.wait_freed(count);
  ptx::Barrier& filled = smem.q_ring.filled[stage];
  filled.arrive_expecting(geometry.tile_tokens * geometry.pack * 2 * Cfg::kDim);
#pragma unroll
  for (int panel = 0; panel < Cfg::kDim / 64; ++panel) {
    ptx::load_tile(ptx::smem_address(smem.q[stage]) + panel * Cfg::kQPanelBytes, args.q_map, filled,
                   64 * panel, head, kv_head, first_row, ptx::evict_first_policy());
  }
}

// One thread: draws items, announces them and loads their queries.
template <class Cfg>
__device__ void schedule(const PrefillArgs& args, Smem<Cfg>& smem) {
  const RunParams& p = args.run;
  PlanHeader* header = p.plan.header;
  // At the start of a short kernel, these loads must not wait for each other.
  int item = atomicAdd(&header->next_item, 1);
  const Mask mask = p.mask_in_force(*header);
  for (Work& work : smem.works) work.mask = mask;
  for (uint32_t count = 0;; item = atomicAdd(&header->next_item, 1)) {
    Work& work = smem.works[count % Smem<Cfg>::kWorks];
    ptx::Barrier& ready = smem.work_ready[count % Smem<Cfg>::kWorks];
    const int num_items = header->num_items;
    const int num_entries = header->num_entries;
    if (item >= num_items) {
      // Every block draws exactly one number too many, so this is the run's last draw.
      if (item == num_items + gridDim.x - 1) header->next_item = 0;
      work.num_tiles = 0;
      ready.arrive();
      return;
    }
    if (!describe<Cfg>(p, prefill_item(p.geometry, p.plan.entries, num_entries, item), work)) {
      continue;
    }
    work.logit_scale = p.logit_scale(work.rows.pack.kv_head);
    ready.arrive();
    load_queries(args, smem, work.rows, count);
    // Drawing late keeps the last items for the blocks that are free first.
    smem.work_wanted.sleep_until(count++ % 2);
  }
}

}  // namespace octavo::attention::sm90
