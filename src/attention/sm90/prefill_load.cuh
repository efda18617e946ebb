// The two warps of the Hopper prefill kernel that load keys and values. Their instructions count:
// they come about five clocks apart, and a tile lasts some two thousand.
#pragma once

#include "attention/cuda/key_finder.cuh"
#include "attention/sm90/prefill_shared.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"
#include "ptx/opaque.cuh"
#include "ptx/tma.cuh"

namespace octavo::attention::sm90 {

// A warp's loader of the keys, or the values, of one item. Page ids are fetched a tile ahead.
template <class Cfg, bool kGathers>
class TileLoader {
 public:
  __device__ TileLoader(const PrefillArgs& args, Smem<Cfg>& smem, const Work& work, int side)
      : args_(args),
        smem_(smem),
        side_(side),
        tile_key_(work.last_tile_key),
        first_key_(work.keys.begin - (kGathers ? 0 : args.box_keys - 1)),
        finder_(args.run, work.request, work.request_index, work.keys.end),
        head_(plane().row(0, 0, work.rows.pack.kv_head)) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) fetch(round, tile_key_);
  }

  // Loads the item's tiles from the last to the first, one a call.
  __device__ void load(uint32_t count) {
    if constexpr (Cfg::kFp8) {
      load_into(ptx::smem_address(smem_.raw[side_]), smem_.raw_rings[side_], count);
    } else {
      load_into(smem_.tile(side_, count), smem_.kv_rings[side_], count);
    }
    tile_key_ -= Cfg::kTileKeys;
  }

  __device__ void finish(const Work& work) const {
    finder_.report_bad_page(args_.run, work.request, work.request_index);
  }

 private:
  static constexpr int kRounds = kGathers ? ceil_div(Cfg::kTileKeys, 32) : 1;

  static __device__ int lane() { return threadIdx.x % 32; }
  __device__ const KvPlane& plane() const { return plane_of(args_.run, side_); }

  // The key that this lane looks up, or one past the end if the item does not want it. Lanes beyond
  // the tile repeat its last box or row.
  __device__ int key_of(int round, int tile_key) const {
    const int key = tile_key + (kGathers ? min(32 * round + lane(), Cfg::kTileKeys - 1)
                                         : min(lane(), args_.num_boxes - 1) * args_.box_keys);
    return key >= first_key_ && tile_key >= 0 ? key : finder_.key_end();
  }

  __device__ void fetch(int round, int tile_key) {
    finder_.fetch(args_.run, key_of(round, tile_key), ids_[round]);
  }

  template <int kSize>
  __device__ void load_into(uint32_t tile, Ring<kSize>& ring, uint32_t count) {
    ptx::Barrier& filled = ring.filled[ring.stage(count)];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int key = key_of(round, tile_key_);
      const cuda::KeyPlace place = finder_.place(args_.run, key, ids_[round]);
      const char* row = place.exists ? place.row(plane(), head_) : nullptr;
      fetch(round, tile_key_ - Cfg::kTileKeys);
      if constexpr (kGathers) {
        if (round == 0) ring.wait_freed(count);
        copy_rows(tile + 32 * 128 * round, row, min(Cfg::kTileKeys - 32 * round, 32));
      } else {
        const int valid = place.exists ? min(finder_.key_end() - key, args_.box_keys) : 0;
        const ptx::RowBox box =
            ptx::row_box(row - plane().data, valid, args_.box_keys, plane().token_stride);
        ring.wait_freed(count);
        copy_boxes(tile, filled, box);
      }
    }
    // The rows are in shared memory by then, so the readers need no proxy fence.
    if constexpr (kGathers) ptx::arrive_after_copies(filled.address());
  }

  template <class Body>
  __device__ void for_each_panel(const Body& body) const {
#pragma unroll
    for (int panel = 0; panel < Cfg::stored_panels(kKeys); ++panel) {
      if (panel < Cfg::stored_panels(kValues) || side_ == kKeys) body(panel);
    }
  }

  // Lane i holds box i. Shared memory hands them to one lane in fewer instructions than shuffles.
  __device__ void copy_boxes(uint32_t tile, ptx::Barrier& filled, ptx::RowBox own) const {
    int4* boxes = smem_.boxes[side_];
    if (lane() < args_.num_boxes) {
      boxes[lane()] = {own.row, own.low, own.high,
                       static_cast<int>(tile) + 128 * lane() * args_.box_keys};
    }
    __syncwarp();
    if (!ptx::elect_one()) return;
    filled.arrive_expecting(Cfg::stored_panels(side_) * Cfg::kPanelBytes);
#pragma unroll 2
    for (int i = 0; i < args_.num_boxes; ++i) {
      const int4 box = boxes[i];
      for_each_panel([&](int panel) {
        ptx::load_tile(box.w + panel * Cfg::kPanelBytes, args_.kv_maps[side_], filled, 64 * panel,
                       box.x, box.y, box.z, ptx::evict_normal_policy());
      });
    }
  }

  // Lane i holds the address of row i. Eight lanes copy a row of a panel.
  __device__ void copy_rows(uint32_t rows, const char* own, int num_rows) const {
    const int lane = ptx::opaque(this->lane());
    const int chunk = lane & 7;
    const int quarter = lane >> 3 & 3;
    const auto copy = [&](int i, const char* from, auto is_valid) {
      const uint32_t to = rows + ptx::swizzled<128>(i % 8 + quarter, chunk) + i / 8 * 1024;
      for_each_panel([&](int panel) {
        ptx::copy_async(to + panel * Cfg::kPanelBytes, from + 128 * panel,
                        is_valid(128 * panel + 16 * chunk));
      });
    };
    // The usual case is whole rows within 64 GB, whose places take one shuffle each.
    const int row_bytes = args_.row_bytes[side_];
    const uint64_t units = static_cast<uint64_t>(own - head_) / 16;
    if (__all_sync(~0U, own != nullptr && units >> 32 == 0 &&
                            row_bytes == 128 * Cfg::stored_panels(side_))) {
      const char* first = head_ + 16 * chunk;
      asm volatile("" : "+l"(first));  // Keeps the sum whole, so that a row takes one multiply-add.
#pragma unroll
      for (int i = 0; i < num_rows; i += 4) {
        const uint32_t place = __shfl_sync(~0U, static_cast<uint32_t>(units), i + quarter);
        copy(i, first + uint64_t{place} * 16, [](int) { return true; });
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < num_rows; i += 4) {
      const char* row = cuda::shuffle_pointer(own, i + quarter);
      copy(i, row + 16 * chunk, [&](int byte) { return row != nullptr && byte < row_bytes; });
    }
  }

  const PrefillArgs& args_;
  Smem<Cfg>& smem_;

  const int side_;
  int tile_key_;
  const int first_key_;  // Boxes or rows that start before it hold none of the item's keys.
  cuda::KeyFinder finder_;
  const char* head_;
  cuda::PageId ids_[kRounds];
};

// One warp: loads the keys, or the values, of every item.
template <class Cfg, bool kGathers>
__device__ void load_side(const PrefillArgs& args, Smem<Cfg>& smem, int side) {
  constexpr int kLead = 2;  // Tiles left to load when the next item is drawn.
  uint32_t count = 0;
  for (uint32_t item = 0;; ++item) {
    const Work& work = smem.wait_for_work(item);
    if (work.num_tiles == 0) break;
    TileLoader<Cfg, kGathers> loader(args, smem, work, side);
    for (int left = work.num_tiles; left > 0; --left) {
      if (side == kKeys && threadIdx.x % 32 == 0 && left == min(work.num_tiles, kLead)) {
        smem.work_wanted.arrive();
      }
      loader.load(count++);
      __syncwarp();
    }
    loader.finish(work);
  }
  if constexpr (kGathers) {
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }
}

}  // namespace octavo::attention::sm90
