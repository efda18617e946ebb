// How the value warps keep the ring full. A stage holds a block of keys, or a tile's queries on
// their way to the score warps' registers.
#pragma once

#include "mla/sm90/widen.cuh"

namespace octavo::mla::sm90 {

// In each turn a warp calls `prepare`, and once the turn's stage is free `refill`.
//
// FP8 keys are widened in the turn after the one that loads them, and handed over in the next, when
// that turn's product has been issued. Their scores then queue behind it, and run while these warps
// start copies. Handed over at once, they would delay the product: that measured 8% slower.
template <class T, Loader kLoader>
class Feed {
 public:
  using KeyLoader =
      std::conditional_t<kLoader == Loader::kTma, BoxLoader,
                         std::conditional_t<kLoader == Loader::kGather, RowLoader, CodeLoader>>;

  // Each thread arrives once for each filling of a stage. A RowLoader adds an arrival for each
  // warp.
  static constexpr int kArrivals = kValueThreads + (kLoader == Loader::kGather ? kValueWarps : 0);

  struct Next {
    int queries;  // The index of their segment, or -1 for keys.
    KeyLoader keys;
    float scale;
  };

  __device__ Feed(const Args& args, Smem& smem) : args_(args), smem_(smem) {}

  __device__ __forceinline__ Next prepare(Turn turn) {
    if (kWidens && is_widened_ != 0) smem_.filled[turn.next().index()].arrive();
    Next next{};
    next.queries = lookup_.is_at_queries() ? static_cast<int>(lookup_.segment_index()) : -1;
    // Also for queries: a loader that is made in every turn takes fewer registers.
    const bool needs_places = KeyLoader::needs_places();
    if (needs_places) {
      lookup_.resolve(args_, smem_);
      next.keys.prepare(args_, lookup_, lane_);
      if constexpr (kWidens) next.scale = CodeLoader::fetch_scale(args_, lookup_, lane_);
    }
    lookup_.advance(args_.run, smem_, needs_places);
    return next;
  }

  __device__ __forceinline__ void refill(Turn turn, const Next& next) {
    if (next.queries < 0) {
      next.keys.start(args_, smem_, turn, lane_);
    } else {
      load_queries(args_.run, smem_, smem_.segments[next.queries].share.tile, turn.index(), lane_);
      if (kLoader == Loader::kGather && ptx::elect_one()) smem_.filled[turn.index()].arrive();
      if (kLoader == Loader::kTma && args_.paired && BoxLoader::needs_places()) {
        BoxLoader::meet_peer(smem_, turn);
      }
    }
    if constexpr (kWidens) {
      ptx::commit_copies();
      if (has_codes_ != 0) {
        ptx::wait_for_copies<1>();
        __syncwarp();
        BlockWidener<T>(args_, smem_.block(turn.previous_index()), lane_).widen(scale_);
      }
      is_widened_ = has_codes_;
      has_codes_ = next.queries < 0 ? 1 : 0;
      scale_ = next.scale;
    }
  }

 private:
  static constexpr bool kWidens = kLoader == Loader::kWiden;

  const Args& args_;
  Smem& smem_;
  const Lane lane_;
  Lookup lookup_;
  // Of the stages that the last two turns refilled. A bool would not stay in a uniform register.
  uint32_t has_codes_ = 0;
  uint32_t is_widened_ = 0;
  float scale_ = 1;
};

}  // namespace octavo::mla::sm90
