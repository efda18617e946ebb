// How a math warp of the Hopper prefill kernel turns a tile's products into scores. A score times
// `scale()` is a logit in base 2.
#pragma once

#include "attention/cuda/scores.cuh"
#include "attention/sm90/prefill_shared.cuh"
#include "ptx/tanh.cuh"

namespace octavo::attention::sm90 {

// The keys of an item that a lane's two rows see.
class VisibleKeys {
 public:
  // `row` is the first of the two, within the tile.
  __device__ __forceinline__ void start(const RunParams& p, const Work& work, int row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = work.first_token + p.by_pack.divide(row + 8 * half);
      const KeyRange keys = visible_keys(p.geometry, work.mask, work.request, token);
      begins_[half] = max(keys.begin, work.keys.begin);
      ends_[half] = min(keys.end, work.keys.end);
    }
    seen_by_warp_ = {__shfl_sync(~0U, begins_[1], 31), __shfl_sync(~0U, ends_[0], 0)};
  }

  __device__ __forceinline__ int end(int half) const { return half == 0 ? ends_[0] : ends_[1]; }

  template <int N>
  __device__ __forceinline__ void hide_others(float (&scores)[N], int tile_key) const {
    if (tile_key >= seen_by_warp_.begin && tile_key + 2 * N <= seen_by_warp_.end) [[likely]]
      return;
    const uint32_t bits[2] = {cuda::bits_in<2 * N>({begins_[0], ends_[0]}, tile_key),
                              cuda::bits_in<2 * N>({begins_[1], ends_[1]}, tile_key)};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if ((bits[cuda::half_of(i)] >> (i / 4 * 2 + i % 2) & 1) == 0) scores[i] = -kInfinity;
    }
  }

 private:
  int begins_[2];
  int ends_[2];
  KeyRange seen_by_warp_;
};

template <int kTileKeys>
class PlainLogits {
 public:
  __device__ __forceinline__ void start(const RunParams& p, const Work& work, int row) {
    visible_.start(p, work, row);
    scale_ = work.logit_scale;
  }
  __device__ __forceinline__ float scale(const RunParams&) const { return scale_; }
  __device__ __forceinline__ void prepare(const RunParams&, int) {}
  __device__ __forceinline__ void apply(const RunParams&, const Work&, int,
                                        float (&scores)[kTileKeys / 2], int tile_key) const {
    visible_.hide_others(scores, tile_key);
  }

 private:
  VisibleKeys visible_;
  float scale_;
};

// `count` entries of a custom mask from `entry` on, 1 to 32 of them, as the low bits of a word. It
// reads only aligned words that hold one of them.
__device__ __forceinline__ uint32_t read_entries(const CustomMask& mask, int64_t entry, int count) {
  const uint8_t* address = mask.data + (mask.packed ? entry >> 3 : entry);
  const int lead = reinterpret_cast<uintptr_t>(address) % 4;
  const auto* words = reinterpret_cast<const uint32_t*>(address - lead);
  if (mask.packed) {
    const int shift = 8 * lead + (entry & 7);
    return __funnelshift_r(words[0], shift + count > 32 ? words[1] : 0, shift);
  }
  // One bit for each byte of a word, in the top four bits.
  const auto squeezed = [&](int i) {
    const uint32_t word = 4 * i < lead + count ? words[i] : 0;
    return ((word & 0x7F7F7F7F) + 0x7F7F7F7F | word) & 0x80808080;
  };
  constexpr uint32_t kSqueeze = 0x00204081;
  uint32_t later = 0;
#pragma unroll
  for (int i = 8; i > 0; --i) later = __funnelshift_l(squeezed(i) * kSqueeze, later, 4);
  return __funnelshift_l(squeezed(0) * kSqueeze, later, 4 - lead);
}

// With a soft cap, ALiBi or a custom mask.
template <int kTileKeys>
class GeneralLogits {
 public:
  __device__ __forceinline__ void start(const RunParams& p, const Work& work, int row) {
    visible_.start(p, work, row);
    scale_ = p.soft_cap == 0 ? work.logit_scale : __fdividef(work.logit_scale, p.soft_cap * kLog2E);
    const int token = min(p.by_pack.divide(row + 8 * mask_half()), work.rows.tokens - 1);
    const MaskRow mask_row = p.mask_row(work.request, work.request_index, work.first_token + token);
    mask_origin_ = mask_row.origin;
    mask_first_key_ = mask_row.first_key;
  }

  __device__ __forceinline__ float scale(const RunParams& p) const {
    return has_bias(p) ? 1 : outer_scale(p);
  }

  // Reads the tile's part of the custom mask: the four lanes of a row take its two halves' words.
  __device__ __forceinline__ void prepare(const RunParams& p, int tile_key) {
    if (p.custom_mask.form == MaskForm::kNone) return;
#pragma unroll
    for (int i = 0; i < kLaneWords; ++i) {
      const int key = tile_key + 64 * i + 32 * (threadIdx.x % 2);
      const int free = clamp_to(mask_first_key_ - key, 0, 32);
      const int count = min(visible_.end(mask_half()) - key, 32) - free;
      hidden_[i] =
          count > 0 ? ~read_entries(p.custom_mask, mask_origin_ + key + free, count) << free : 0;
    }
  }

  __device__ __forceinline__ void apply(const RunParams& p, const Work& work, int row,
                                        float (&scores)[kTileKeys / 2], int tile_key) const {
    if (p.soft_cap != 0) {
#pragma unroll
      for (float& score : scores) score = ptx::tanh(score * scale_);
    }
    if (has_bias(p)) add_bias(p, work, row, scores, tile_key);
    if (p.custom_mask.form != MaskForm::kNone &&
        __any_sync(~0U, (hidden_[0] | hidden_[kLaneWords - 1]) != 0)) {
      apply_mask(scores);
    }
    visible_.hide_others(scores, tile_key);
  }

 private:
  static constexpr int kLaneWords = ceil_div(kTileKeys, 64);
  static_assert(kLaneWords <= 2);

  static __device__ __forceinline__ int mask_half() { return threadIdx.x / 2 % 2; }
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

  __device__ __forceinline__ void apply_mask(float (&scores)[kTileKeys / 2]) const {
#pragma unroll
    for (int word = 0; word < ceil_div(kTileKeys, 32); ++word) {
      uint32_t hidden[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        hidden[half] =
            __shfl_sync(~0U, hidden_[word / 2], 2 * half + word % 2, 4) >> 2 * (threadIdx.x % 4);
      }
#pragma unroll
      for (int i = 16 * word; i < min(16 * word + 16, kTileKeys / 2); ++i) {
        if ((hidden[cuda::half_of(i)] >> (8 * (i / 4) + i % 2) % 32 & 1) != 0) {
          scores[i] = -kInfinity;
        }
      }
    }
  }

  VisibleKeys visible_;
  float scale_;  // Inside the cap, if there is one.
  int64_t mask_origin_;
  int mask_first_key_;
  uint32_t hidden_[kLaneWords];
};

}  // namespace octavo::attention::sm90
