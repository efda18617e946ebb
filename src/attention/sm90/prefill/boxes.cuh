// How a warp of the Hopper prefill kernel loads tiles by TMA, with a box for each page.
#pragma once

#include "attention/sm90/prefill/places.cuh"
#include "ptx/tma.cuh"

namespace octavo::attention::sm90 {

// For the keys, or the values, of one item. Lane i finds box i, and fetches its page a tile ahead.
template <class Cfg>
class BoxLoader {
 public:
  __device__ BoxLoader(const PrefillArgs& args, Smem<Cfg>& smem, const Work& work, int side)
      : args_(args),
        boxes_(reinterpret_cast<int4*>(smem.places[side])),
        side_(side),
        key_(work.last_tile_key + lane() * args.box_keys),
        places_(args, work, side) {
    fetch();
  }

  __device__ const Places& places() const { return places_; }

  // Loads the item's tiles from the last to the first, one a call.
  template <class Ring>
  __device__ void load(uint32_t tile, Ring& ring, uint32_t count) {
    note_box(tile);
    key_ -= Cfg::kTileKeys;
    fetch();
    __syncwarp();
    ring.sleep_until_freed(count);
    if (!ptx::elect_one()) return;
    ptx::Barrier& filled = ring.filled[ring.stage(count)];
    filled.arrive_expecting(Cfg::stored_panels(side_) * Cfg::kPanelBytes);
    int4 next = boxes_[0];
#pragma unroll 2
    for (int i = 0; i < args_.num_boxes; ++i) {
      const int4 box = next;
      next = boxes_[i + 1];  // There is room for one too many.
      Cfg::for_each_stored_panel(side_, [&](int panel) {
        ptx::load_tile(box.w + panel * Cfg::kPanelBytes, args_.kv_maps[side_], filled, 64 * panel,
                       box.x, box.y, box.z);
      });
    }
  }

 private:
  static __device__ int lane() { return threadIdx.x % 32; }

  __device__ void fetch() {
    if (!places_.has_pages()) return;
    id_[0] = places_.id_word(places_.nearest(key_), 0);
    if (args_.run.page_table.wide) id_[1] = places_.id_word(places_.nearest(key_), 1);
  }

  // Shared memory hands the boxes to one lane in fewer instructions than shuffles.
  __device__ void note_box(uint32_t tile) {
    if (lane() >= args_.num_boxes) return;
    const KeyRange keys = places_.keys();
    int valid = key_ + args_.box_keys > keys.begin ? min(keys.end - key_, args_.box_keys) : 0;
    const uint32_t place = valid > 0 ? places_.place(key_, id_[0], id_[1]) : Places::kAbsent;
    if (place == Places::kAbsent) valid = 0;
    const KvPlane& plane = plane_of(args_.run, side_);
    const uint32_t unit = ptx::opaque(args_.spacings[side_].unit);
    const ptx::RowBox box = ptx::row_box(places_.head() - plane.data + uint64_t{place} * unit,
                                         valid, args_.box_keys, plane.token_stride);
    boxes_[lane()] = {box.row, box.low, box.high,
                      static_cast<int>(tile) + 128 * lane() * args_.box_keys};
  }

  const PrefillArgs& args_;
  int4* const boxes_;  // The coordinates and the address of each.
  const int side_;
  int key_;  // The first of this lane's box.
  Places places_;
  uint32_t id_[2] = {};
};

}  // namespace octavo::attention::sm90
