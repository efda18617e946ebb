// How a warp of the Hopper prefill kernel loads tiles whose pages are too small for TMA: row by
// row, with cp.async. But engines hand out such pages in runs, and a tile within one is a TMA box.
#pragma once

#include "attention/sm90/prefill/places.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/hints.cuh"
#include "ptx/tma.cuh"

namespace octavo::attention::sm90 {

// For the keys, or the values, of one item. It finds a tile's rows while the buffer is still in
// use.
template <class Cfg>
class RowLoader {
 public:
  __device__ RowLoader(const PrefillArgs& args, Smem<Cfg>& smem, const Work& work, int side)
      : args_(args),
        notes_(smem.places[side]),
        side_(side),
        tile_key_(work.last_tile_key),
        places_(args, work, side) {}

  __device__ const Places& places() const { return places_; }

  // Loads the item's tiles from the last to the first, one a call.
  template <class Ring>
  __device__ void load(uint32_t tile, Ring& ring, uint32_t count) {
    Kind kind = Kind::kPartial;
    const KeyRange keys = places_.keys();
    if (args_.ids_are_places &&
        __all_sync(~0U, tile_key_ >= keys.begin && tile_key_ + Cfg::kTileKeys <= keys.end)) {
      kind = note_ids();
    }
    if (kind == Kind::kPartial) kind = note_places();
    __syncwarp();
    tile_key_ -= Cfg::kTileKeys;
    ring.sleep_until_freed(count);
    ptx::Barrier& filled = ring.filled[ring.stage(count)];
    if (kind == Kind::kRun) return copy_run(tile, filled);
    if (kind == Kind::kWhole) {
      copy_rows(tile, [](uint32_t) { return true; });
    } else {
      copy_rows(tile, [](uint32_t place) { return place != Places::kAbsent; });
    }
    ptx::arrive_after_copies(filled.address());
  }

 private:
  enum class Kind { kRun, kWhole, kPartial };
  static constexpr int kRounds = ceil_div(Cfg::kTileKeys, 32);

  static __device__ int lane() { return ptx::opaque(threadIdx.x % 32); }
  // Lanes beyond the tile repeat its last row.
  static __device__ int row_of(int lane, int round) {
    const int row = 32 * round + lane;
    return 32 * round + 32 <= Cfg::kTileKeys ? row : min(row, Cfg::kTileKeys - 1);
  }
  __device__ const Spacing& spacing() const { return args_.spacings[side_]; }

  // A short cut for pages of one, in a quarter of the instructions. It gives up at a bad id.
  __device__ Kind note_ids() {
    const int lane = this->lane();
    const uint32_t* ids = places_.ids() + tile_key_;
    uint32_t pages[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) pages[round] = __ldca(ids + row_of(lane, round));
    const uint32_t first = ptx::uniform(pages[0]);
    uint32_t last = 0;
    uint32_t strays = spacing().run ^ 1;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      notes_[row_of(lane, round)] = pages[round];
      last = max(last, pages[round]);
      strays |= pages[round] - first - row_of(lane, round);
    }
    return kind_of(last < static_cast<uint32_t>(args_.run.kv.num_pages), strays);
  }

  __device__ Kind note_places() {
    const int lane = this->lane();
    const auto key_of = [&](int round) { return places_.nearest(tile_key_ + row_of(lane, round)); };
    uint32_t ids[2][kRounds] = {};
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      if (!places_.has_pages() || (word == 1 && !args_.run.page_table.wide)) break;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        ids[word][round] = places_.id_word(key_of(round), word);
      }
    }
    uint32_t first;
    bool whole = true;
    uint32_t strays = spacing().run == 0 ? 1 : 0;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = row_of(lane, round);
      uint32_t place = places_.place(key_of(round), ids[0][round], ids[1][round]);
      if (key_of(round) != tile_key_ + row) place = Places::kAbsent;
      notes_[row] = place;
      whole &= place != Places::kAbsent;
      if (round == 0) first = ptx::uniform(place);
      strays |= place ^ (first + row * spacing().run);
    }
    return kind_of(whole, strays);
  }

  static __device__ Kind kind_of(bool whole, uint32_t strays) {
    if (!__all_sync(~0U, whole)) return Kind::kPartial;
    return __all_sync(~0U, strays == 0) ? Kind::kRun : Kind::kWhole;
  }

  __device__ void copy_run(uint32_t tile, ptx::Barrier& filled) const {
    if (!ptx::elect_one()) return filled.arrive();
    const char* first = places_.head() + uint64_t{notes_[0]} * spacing().unit;
    const ptx::RowBox box =
        ptx::row_box(first - plane_of(args_.run, side_).data, Cfg::kTileKeys, Cfg::kTileKeys, 0);
    filled.arrive_expecting(Cfg::stored_panels(side_) * Cfg::kPanelBytes);
    Cfg::for_each_stored_panel(side_, [&](int panel) {
      ptx::load_tile(tile + panel * Cfg::kPanelBytes, args_.kv_maps[side_], filled, 64 * panel,
                     box.row, box.low, box.high);
    });
  }

  // Eight lanes copy a row of a panel, and take four of every 16 rows.
  template <class Exists>
  __device__ void copy_rows(uint32_t tile, const Exists& exists) const {
    const int lane = this->lane();
    const int chunk = lane & 7;
    const int first_row = lane >> 3 << 2;
    const int bytes_left = args_.row_bytes[side_] - 16 * chunk;
    const uint32_t first = ptx::opaque(tile) + ptx::swizzled<128>(first_row, chunk);
    const uint32_t places = ptx::smem_address(notes_ + first_row);
    // Both are kept from the optimiser, so that a row's address takes one multiply-add.
    const uint32_t unit = ptx::opaque(spacing().unit);
    const char* base = places_.head() + 16 * chunk;
    asm volatile("" : "+l"(base));
    uint4 next = ptx::load_shared_16(places);
#pragma unroll
    for (int rows = 0; rows < Cfg::kTileKeys; rows += 16) {
      const uint32_t four[4] = {next.x, next.y, next.z, next.w};
      if (rows + 16 < Cfg::kTileKeys) next = ptx::load_shared_16(places + 4 * (rows + 16));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t to = (first ^ 16 * i) + 128 * (rows + i);
        const char* from = base + uint64_t{four[i]} * unit;
        Cfg::for_each_stored_panel(side_, [&](int panel) {
          ptx::copy_async(to + panel * Cfg::kPanelBytes, from + 128 * panel,
                          exists(four[i]) && 128 * panel < bytes_left);
        });
      }
    }
  }

  const PrefillArgs& args_;
  uint32_t* const notes_;  // The place of each row.
  const int side_;
  int tile_key_;
  Places places_;
};

}  // namespace octavo::attention::sm90
