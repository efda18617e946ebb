// The scheduling warp of the Hopper prefill kernel.
#pragma once

#include "attention/sm90/prefill/load.cuh"
#include "ptx/global.cuh"
#include "ptx/hints.cuh"
#include "ptx/tma.cuh"

namespace octavo::attention::sm90 {

// Returns false for an item none of whose rows q has. Its other splits drop out alike.
__device__ inline bool describe(const RunParams& p, const PrefillItem& item, Work& work) {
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
  work.keys = prefill_keys(p.geometry, work.mask, item);
  return true;
}

// The rest of the description, which may find faults. Reporting one takes most of the registers.
template <class Cfg>
__device__ void check_and_cut(const RunParams& p, Work& work) {
  const KeyRange common = keys_of_tokens(p.geometry, work.mask, work.request,
                                         work.first_token + work.rows.tokens - 1, work.first_token);
  work.common = {max(common.begin, work.keys.begin), min(common.end, work.keys.end)};
  if (work.keys.size() == 0 || !p.keys_exist(work.request, work.request_index, work.keys.end)) {
    work.keys = work.common = {};
  }
  work.logit_scale = p.logit_scale(work.rows.pack.kv_head);
  // Tiles start at multiples of their size, so a row's bits do not depend on the rows beside it.
  const KeyRange keys = work.keys;
  const int last_tile = static_cast<uint32_t>(max(keys.end - 1, 0)) / Cfg::kTileKeys;
  work.num_tiles = last_tile + 1 - static_cast<uint32_t>(keys.begin) / Cfg::kTileKeys;
  work.last_tile_key = last_tile * Cfg::kTileKeys;
  const Mask& mask = work.mask;
  const int position = work.request.position + work.first_token;
  work.band = {position - mask.window_left, mask.causal != 0 ? position + 1 : kNoWindow,
               max(keys.begin, mask.skips_shared != 0 ? work.request.shared_keys : 0), keys.end};
}

// The entry that holds `item`, given an entry that is no later. The warp tries 32 at a time.
__device__ inline int find_entry(const PrefillEntry* entries, int num_entries, int entry,
                                 int item) {
  for (;;) {
    const int own = entry + static_cast<int>(threadIdx.x % 32);
    const int begun =
        __popc(__ballot_sync(~0U, own < num_entries && entries[own].first_item <= item));
    entry += begun - 1;
    if (begun < 32) return entry;
  }
}

// One warp: draws items and announces them.
template <class Cfg>
__device__ void schedule(const PrefillArgs& args, Smem<Cfg>& smem) {
  const RunParams& p = args.run;
  PlanHeader* header = p.plan.header;
  const bool leads = threadIdx.x == 0;
  ptx::prefetch_l2(p.plan.entries + threadIdx.x);
  int entry = 0;
  for (uint32_t count = 0;;) {
    Work& work = smem.works[count % Smem<Cfg>::kWorks];
    ptx::Barrier& ready = smem.work_ring.filled[smem.work_ring.stage(count)];
    smem.work_ring.wait_freed(count);
    // These loads must not wait for each other.
    const int drawn = leads ? atomicAdd(&header->next_item, 1) : 0;
    const int num_items = header->num_items;
    const int num_entries = header->num_entries;
    const Mask mask = p.mask_in_force(*header);
    if (leads) work.mask = mask;
    const int item = ptx::uniform(drawn);
    if (__any_sync(~0U, item >= num_items)) {
      if (!leads) return;
      // Every block draws exactly one number too many, so this is the run's last draw.
      if (item == num_items + gridDim.x - 1) header->next_item = 0;
      work.num_tiles = 0;
      return ready.arrive();
    }
    entry = find_entry(p.plan.entries, num_entries, entry, item);
    const bool exists =
        leads && describe(p, prefill_item(p.geometry, p.plan.entries + entry, 1, item), work);
    if (!__any_sync(~0U, exists)) continue;
    __syncwarp();
    if (leads) {
      check_and_cut<Cfg>(p, work);
      ready.arrive();
      // With one buffer the tensor cores wait for the queries, so they should at least hit L2.
      if constexpr (Cfg::kQStages == 1)
        for_each_query_panel<Cfg>(p.geometry, work.rows, [&](int, auto... coordinates) {
          ptx::prefetch_tile(args.q_map, coordinates..., ptx::evict_normal_policy());
        });
      // Drawing late keeps the last items for the blocks that are free first.
      smem.work_wanted.sleep_until(count % 2);
    }
    __syncwarp();
    ++count;
  }
}

}  // namespace octavo::attention::sm90
