// The loading warps of the Hopper prefill kernel.
#pragma once

#include "attention/sm90/prefill_shared.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"
#include "ptx/tma.cuh"

namespace octavo::attention::sm90 {

// Returns false for an item none of whose rows q has. Its other splits drop out alike.
__device__ inline bool describe(const RunParams& p, const PrefillItem& item, bool causal,
                                Work& work) {
  const int tokens = min(p.tokens_present(item.request) - item.first_token, p.geometry.tile_tokens);
  if (tokens <= 0) return false;
  KeyRange keys = prefill_keys(p.geometry, item, causal);
  if (keys.end <= keys.begin || !p.keys_exist(item.request, item.request_index, keys.end))
    keys = {};
  const int num_tiles = max(ceil_div(keys.end - keys.begin, kPrefillKeys), 1);
  work = {item.request,
          {item.request.q_begin + item.first_token, tokens, p.geometry.pack_at(item.pack_index)},
          item.request_index,
          item.first_token,
          num_tiles,
          keys.begin + (num_tiles - 1) * kPrefillKeys,
          keys.end,
          min(keys.end, item.request.visible_keys(item.first_token, causal)),
          causal ? 1 : 0,
          item.split,
          item.splits,
          item.first_slot};
  return true;
}

// One thread: draws items, announces them and loads their queries.
template <class Cfg>
__device__ void schedule(const PrefillArgs& args, Smem<Cfg>& smem) {
  const RunParams& p = args.run;
  PlanHeader* header = p.plan.header;
  const int num_items = header->num_items;
  const int num_entries = header->num_entries;
  const bool causal = p.is_causal(*header);
  for (uint32_t count = 0;;) {
    Work& work = smem.works[count % Smem<Cfg>::kWorks];
    ptx::Barrier& ready = smem.work_ready[count % Smem<Cfg>::kWorks];
    const int item = atomicAdd(&header->next_item, 1);
    if (item >= num_items) {
      // Every block draws exactly one number too many, so this is the run's last draw.
      if (item == num_items + gridDim.x - 1) header->next_item = 0;
      work.num_tiles = 0;
      ready.arrive();
      return;
    }
    if (!describe(p, prefill_item(p.geometry, p.plan.entries, num_entries, item), causal, work)) {
      continue;
    }
    ready.arrive();

    const Pack pack = work.rows.pack;
    const uint32_t stage = smem.q_ring.stage(count);
    smem.q_ring.wait_freed(count);
    ptx::Barrier& filled = smem.q_ring.filled[stage];
    filled.arrive_expecting(p.geometry.tile_tokens * p.geometry.pack * 2 * Cfg::kDim);
#pragma unroll
    for (int panel = 0; panel < Cfg::kPanels; ++panel) {
      ptx::load_tile(ptx::smem_address(smem.q[stage]) + panel * kPanelBytes, args.q_map, filled,
                     64 * panel, pack.first_head - pack.kv_head * p.geometry.group, pack.kv_head,
                     work.rows.first_row, ptx::evict_first_policy());
    }
    // Drawing late keeps the last items for the blocks that are free first.
    smem.work_wanted.wait(count++ % 2);
  }
}

// Each lane copies one box of one panel.
template <class Cfg>
__device__ void load_boxes(const PrefillArgs& args, Smem<Cfg>& smem, const Work& work, int side,
                           int tile_key, uint32_t count) {
  const RunParams& p = args.run;
  const int lane = threadIdx.x % 32;
  const int panel = lane % Cfg::kPanels;
  const int row = lane / Cfg::kPanels * args.box_keys;
  int valid = row < kPrefillKeys ? clamp_to(work.key_end - tile_key - row, 0, args.box_keys) : 0;
  RunParams::Place place{0, 0};
  if (valid > 0) place = p.place_of(work.request, work.request_index, tile_key + row);
  if (place.page < 0) valid = 0;
  const KvPlane& plane = plane_of(p, side);
  const int64_t offset = plane.row(place.page, place.token, work.rows.pack.kv_head) - plane.data;

  auto& ring = smem.kv_rings[side];
  const uint32_t stage = ring.stage(count);
  ring.wait_freed(count);
  if (lane == 0) ring.filled[stage].arrive_expecting(Cfg::kTileBytes);
  __syncwarp();
  if (row < kPrefillKeys) {
    ptx::load_rows(ptx::smem_address(smem.kv[side][stage]) + panel * kPanelBytes + 128 * row,
                   args.kv_maps[side], ring.filled[stage], 64 * panel, offset, valid, args.box_keys,
                   plane.token_stride, ptx::evict_normal_policy());
  }
}

// Each lane finds four rows; then eight lanes copy each row of a panel.
template <class Cfg>
__device__ void gather_rows(const RunParams& p, Smem<Cfg>& smem, const Work& work, int side,
                            int tile_key, uint32_t count) {
  constexpr int kRounds = kPrefillKeys / 32;
  const int lane = threadIdx.x % 32;
  const KvPlane& plane = plane_of(p, side);
  int64_t page_ids[kRounds] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int key = tile_key + 32 * round + lane;
    if (p.is_paged() && key < work.key_end) {
      page_ids[round] =
          p.raw_page_id(work.request.kv_begin, work.request_index, p.by_page_size.divide(key));
    }
  }

  auto& ring = smem.kv_rings[side];
  const uint32_t stage = ring.stage(count);
  const int chunk = lane % 8;
  ring.wait_freed(count);
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const char* own = p.row_or_null(plane, work.request, work.request_index, work.rows.pack.kv_head,
                                    tile_key + 32 * round + lane, work.key_end, page_ids[round]);
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      const int row = i + lane / 8;
      const char* from = cuda::shuffle_pointer(own, row);
      const uint32_t to = ptx::smem_address(smem.kv[side][stage]) + 32 * 128 * round +
                          ptx::swizzled<128>(row, chunk);
#pragma unroll
      for (int panel = 0; panel < Cfg::kPanels; ++panel) {
        ptx::copy_async(to + panel * kPanelBytes, from + 128 * panel + 16 * chunk,
                        from != nullptr && 64 * panel + 8 * chunk < p.geometry.head_dim);
      }
    }
  }
  ptx::arrive_after_copies(ring.filled[stage].address());
}

// One warp: loads the keys, or the values, of every item from its last tile to its first.
template <class Cfg>
__device__ void load_side(const PrefillArgs& args, Smem<Cfg>& smem, int side) {
  constexpr int kLead = 2;  // Tiles left to load when the next item is drawn.
  uint32_t count = 0;
  for (uint32_t item = 0;; ++item) {
    const Work& work = smem.wait_for_work(item);
    const int num_tiles = work.num_tiles;
    if (num_tiles == 0) break;
    for (int tile = 0; tile < num_tiles; ++tile, ++count) {
      if (side == kKeys && threadIdx.x % 32 == 0 && tile == max(num_tiles - kLead, 0)) {
        smem.work_wanted.arrive();
      }
      const int tile_key = work.last_tile_key - tile * kPrefillKeys;
      if constexpr (Cfg::kLoader == KvLoader::kTma) {
        load_boxes(args, smem, work, side, tile_key, count);
      } else {
        gather_rows(args.run, smem, work, side, tile_key, count);
      }
    }
  }
  if constexpr (Cfg::kLoader == KvLoader::kGather) {
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }
}

}  // namespace octavo::attention::sm90
