// How a math warp of the Hopper prefill kernel turns a tile's products into scores. A score times
// `scale()` is a logit in base 2.
#pragma once

#include "attention/sm90/prefill/custom_mask.cuh"
#include "attention/sm90/prefill/shared.cuh"
#include "ptx/math.cuh"

namespace octavo::attention::sm90 {

// The keys of an item that a lane's two rows see.
class VisibleKeys {
 public:
  // `row` is the first of the two, within the tile.
  __device__ __forceinline__ void start(const RunParams& p, const Work& work, int row) {
    const auto see = [&](const auto& keys_of) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const KeyRange keys = keys_of(p.by_pack.divide(row + 8 * half));
        begins_[half] = keys.begin;
        ends_[half] = keys.end;
      }
    };
    const Band band = work.band;
    see([&](int token) { return band.of(token); });
    if (__any_sync(~0U, work.mask.chunk_size != 0) || p.geometry.dcp_world.value() > 1)
        [[unlikely]] {
      see([&](int token) {
        const KeyRange keys =
            visible_keys(p.geometry, work.mask, work.request, work.first_token + token);
        return KeyRange{max(keys.begin, work.keys.begin), min(keys.end, work.keys.end)};
      });
    }
    common_ = work.common;
  }

  __device__ __forceinline__ int end(int half) const { return half == 0 ? ends_[0] : ends_[1]; }

  // How many tiles of kKeys, from this one back, all of the item's rows see whole.
  template <int kKeys>
  __device__ __forceinline__ int whole_tiles(int tile_key) const {
    if (tile_key < common_.begin || tile_key + kKeys > common_.end) return 0;
    return static_cast<uint32_t>(tile_key - common_.begin) / kKeys + 1;
  }

  // By selection, since the scores there may be NaN. It works inwards from both ends of the tile,
  // 32 keys at a time, until the warp sees the rest.
  template <int N>
  __device__ __forceinline__ void hide_others(float (&scores)[N], int tile_key) const {
    const int lane_key = tile_key + 2 * static_cast<int>(threadIdx.x % 4);
    const auto hide = [&](int first, const auto& is_hidden) {
#pragma unroll
      for (int i = first; i < min(first + 16, N); ++i) {
        if (is_hidden(8 * (i / 4) + i % 2, cuda::half_of(i))) scores[i] = -kInfinity;
      }
    };
#pragma unroll
    for (int first = (N - 1) / 16 * 16; first >= 0; first -= 16) {
      if (__all_sync(~0U, ends_[0] - tile_key >= 2 * min(first + 16, N))) break;
      hide(first, [&](int column, int half) { return column >= ends_[half] - lane_key; });
    }
#pragma unroll
    for (int first = 0; first < N; first += 16) {
      if (__all_sync(~0U, begins_[1] - tile_key <= 2 * first)) break;
      hide(first, [&](int column, int half) { return column < begins_[half] - lane_key; });
    }
  }

 private:
  int begins_[2];
  int ends_[2];
  KeyRange common_;
};

template <int kTileKeys>
class PlainLogits {
 public:
  __device__ __forceinline__ void start(const RunParams& p, const Work& work, int row) {
    visible_.start(p, work, row);
    scale_ = work.logit_scale;
  }
  __device__ __forceinline__ float scale(const RunParams&) const { return scale_; }
  // The tiles from this one back that need no `apply`.
  __device__ __forceinline__ int plain_tiles(int tile_key) const {
    return visible_.whole_tiles<kTileKeys>(tile_key);
  }
  struct Fetched {};
  __device__ __forceinline__ void fetch(const RunParams&, int, Fetched&) const {}
  __device__ __forceinline__ void prepare(const RunParams&, int, const Fetched&) {}
  __device__ __forceinline__ void apply(const RunParams&, const Work&, int,
                                        float (&scores)[kTileKeys / 2], int tile_key) const {
    visible_.hide_others(scores, tile_key);
  }

 private:
  VisibleKeys visible_;
  float scale_;
};

// With a soft cap, ALiBi or a custom mask.
template <int kTileKeys>
class GeneralLogits {
 public:
  __device__ __forceinline__ void start(const RunParams& p, const Work& work, int row) {
    visible_.start(p, work, row);
    scale_ = p.soft_cap == 0 ? work.logit_scale : __fdividef(work.logit_scale, p.soft_cap * kLog2E);
    mask_.start(p, work, row);
  }

  __device__ __forceinline__ float scale(const RunParams& p) const {
    return has_bias(p) ? 1 : outer_scale(p);
  }

  // What can be done before the tile's products are issued, and then before they arrive.
  using Fetched = typename TileMask<kTileKeys>::Entries;
  __device__ __forceinline__ void fetch(const RunParams& p, int tile_key, Fetched& fetched) const {
    if (has_mask(p)) mask_.fetch(p.custom_mask, tile_key, visible_.end(mask_.half()), fetched);
  }
  __device__ __forceinline__ void prepare(const RunParams& p, int tile_key,
                                          const Fetched& fetched) {
    if (has_mask(p)) mask_.receive(p.custom_mask, tile_key, fetched);
  }

  __device__ __forceinline__ void apply(const RunParams& p, const Work& work, int row,
                                        float (&scores)[kTileKeys / 2], int tile_key) const {
    if (p.soft_cap != 0) {
#pragma unroll
      for (float& score : scores) score = ptx::tanh(score * scale_);
    }
    if (has_bias(p)) add_bias(p, work, row, scores, tile_key);
    if (has_mask(p)) mask_.apply(scores);
    visible_.hide_others(scores, tile_key);
  }

 private:
  static __device__ __forceinline__ bool has_mask(const RunParams& p) {
    return p.custom_mask.form != MaskForm::kNone;
  }
  static __device__ __forceinline__ bool has_bias(const RunParams& p) {
    return p.alibi_slopes.data != nullptr;
  }
  __device__ __forceinline__ float outer_scale(const RunParams& p) const {
    return p.soft_cap != 0 ? p.soft_cap * kLog2E : scale_;
  }

  // Finds the slopes anew for each tile, since registers are scarcer than time here.
  __device__ __forceinline__ void add_bias(const RunParams& p, const Work& work, int row,
                                           float (&scores)[kTileKeys / 2], int tile_key) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const cuda::TileRows::Row own = work.rows.at(p, row + 8 * half);
      const Bias bias =
          p.bias(work.request, work.first_token + own.token, own.exists ? own.head : 0);
      const float first = bias.at(p.geometry, tile_key + 2 * (threadIdx.x % 4));
      const float step = bias.slope * static_cast<float>(p.geometry.dcp_world.value());
#pragma unroll
      for (int i = 0; i < kTileKeys / 2; ++i) {
        if (cuda::half_of(i) != half) continue;
        const int column = 8 * (i / 4) + i % 2;
        scores[i] = fmaf(scores[i], outer_scale(p), fmaf(step, static_cast<float>(column), first));
      }
    }
  }

  VisibleKeys visible_;
  float scale_;  // Inside the cap, if there is one.
  TileMask<kTileKeys> mask_;
};

}  // namespace octavo::attention::sm90
