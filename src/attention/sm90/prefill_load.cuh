// The loading warps of the Hopper prefill kernel.
#pragma once

#include "attention/cuda/key_finder.cuh"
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
    smem.work_wanted.sleep_until(count++ % 2);
  }
}

// A warp's loader of the keys, or the values, of one item. Page ids are fetched a tile ahead.
template <class Cfg>
class TileLoader {
 public:
  __device__ TileLoader(const PrefillArgs& args, Smem<Cfg>& smem, const Work& work, int side)
      : args_(args),
        smem_(smem),
        side_(side),
        tile_key_(work.last_tile_key),
        finder_(args.run, work.request, work.request_index, work.key_end),
        head_(plane().row(0, 0, work.rows.pack.kv_head)) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) fetch(round, tile_key_);
  }

  // Loads the item's tiles from the last to the first, one a call.
  __device__ void load(uint32_t count, bool more) {
    auto& ring = smem_.kv_rings[side_];
    const uint32_t tile = ptx::smem_address(smem_.kv[side_][ring.stage(count)]);
    ptx::Barrier& filled = ring.filled[ring.stage(count)];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const cuda::KeyPlace place = finder_.place(args_.run, tile_key_ + row_of(round), ids_[round]);
      const char* row = place.exists ? place.row(plane(), head_) : nullptr;
      if (more) fetch(round, tile_key_ - kPrefillKeys);
      if (round == 0) ring.wait_freed(count);
      if constexpr (kUsesTma) {
        copy_boxes(tile, filled, row);
      } else {
        copy_rows(tile + 32 * 128 * round, row);
      }
    }
    if constexpr (!kUsesTma) ptx::arrive_after_copies(filled.address());
    tile_key_ -= kPrefillKeys;
  }

  __device__ void finish(const Work& work) const {
    finder_.report_bad_page(args_.run, work.request, work.request_index);
  }

 private:
  static constexpr bool kUsesTma = Cfg::kLoader == KvLoader::kTma;
  static constexpr int kRounds = kUsesTma ? 1 : kPrefillKeys / 32;

  static __device__ int lane() { return threadIdx.x % 32; }
  __device__ const KvPlane& plane() const { return plane_of(args_.run, side_); }

  // The row of a tile that this lane looks up. With TMA, lanes without a box repeat the last one.
  __device__ int row_of(int round) const {
    if constexpr (!kUsesTma) return 32 * round + lane();
    return min(lane() * args_.box_keys, kPrefillKeys - args_.box_keys);
  }

  __device__ void fetch(int round, int tile_key) {
    finder_.fetch(args_.run, tile_key + row_of(round), ids_[round]);
  }

  // Lane i holds the address of box i. A loader is one warp, so its instructions count: they come
  // about five clocks apart, and a tile lasts some two thousand.
  __device__ void copy_boxes(uint32_t tile, ptx::Barrier& filled, const char* row) const {
    const int valid =
        row == nullptr ? 0 : min(finder_.key_end() - tile_key_ - row_of(0), args_.box_keys);
    const ptx::RowBox own =
        ptx::row_box(row - plane().data, valid, args_.box_keys, plane().token_stride);
    if (ptx::elect_one()) filled.arrive_expecting(Cfg::kTileBytes);
    const auto copy = [&](int i) {
      const ptx::RowBox box{__shfl_sync(~0U, own.row, i), __shfl_sync(~0U, own.low, i),
                            __shfl_sync(~0U, own.high, i)};
      if (!ptx::elect_one()) return;
#pragma unroll
      for (int panel = 0; panel < Cfg::kPanels; ++panel) {
        ptx::load_tile(tile + panel * kPanelBytes + 128 * i * args_.box_keys, args_.kv_maps[side_],
                       filled, 64 * panel, box.row, box.low, box.high, ptx::evict_normal_policy());
      }
    };
#pragma unroll 4
    for (int i = 0; i < args_.num_boxes; ++i) copy(i);
  }

  // Lane i holds the address of row i of 32. Eight lanes copy a row of a panel.
  __device__ void copy_rows(uint32_t rows, const char* own) const {
    const int chunk = lane() % 8;
    const auto copy = [&](auto is_valid) {
#pragma unroll
      for (int i = 0; i < 32; i += 4) {
        const char* row = cuda::shuffle_pointer(own, i + lane() / 8);
        const uint32_t to = rows + ptx::swizzled<128>(i % 8 + lane() / 8, chunk) + i / 8 * 1024;
#pragma unroll
        for (int panel = 0; panel < Cfg::kPanels; ++panel) {
          ptx::copy_async(to + panel * kPanelBytes, row + 16 * chunk + 128 * panel,
                          is_valid(row, 64 * panel + 8 * chunk));
        }
      }
    };
    const int head_dim = args_.run.geometry.head_dim;
    if (__all_sync(~0U, own != nullptr && head_dim == Cfg::kDim)) {
      copy([](const char*, int) { return true; });
    } else {
      copy([&](const char* row, int channel) { return row != nullptr && channel < head_dim; });
    }
  }

  const PrefillArgs& args_;
  Smem<Cfg>& smem_;

  const int side_;
  int tile_key_;
  cuda::KeyFinder finder_;
  const char* head_;
  cuda::PageId ids_[kRounds];
};

// One warp: loads the keys, or the values, of every item.
template <class Cfg>
__device__ void load_side(const PrefillArgs& args, Smem<Cfg>& smem, int side) {
  constexpr int kLead = 2;  // Tiles left to load when the next item is drawn.
  uint32_t count = 0;
  for (uint32_t item = 0;; ++item) {
    const Work& work = smem.wait_for_work(item);
    if (work.num_tiles == 0) break;
    TileLoader<Cfg> loader(args, smem, work, side);
    for (int left = work.num_tiles; left > 0; --left) {
      if (side == kKeys && threadIdx.x % 32 == 0 && left == min(work.num_tiles, kLead)) {
        smem.work_wanted.arrive();
      }
      loader.load(count++, left > 1);
      __syncwarp();
    }
    loader.finish(work);
  }
  if constexpr (Cfg::kLoader == KvLoader::kGather) {
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }
}

}  // namespace octavo::attention::sm90
