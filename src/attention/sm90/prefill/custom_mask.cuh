// How a math warp of the Hopper prefill kernel applies a custom mask.
#pragma once

#include "attention/sm90/prefill/shared.cuh"
#include "ptx/global.cuh"

namespace octavo::attention::sm90 {

// Up to 32 neighbouring entries on their way from memory, as the aligned words that hold them.
class MaskEntries {
 public:
  __device__ __forceinline__ void fetch(const CustomMask& mask, int64_t first, int count) {
    const uint8_t* address = mask.data + (mask.packed ? first >> 3 : first);
    const int lead = reinterpret_cast<uintptr_t>(address) % 4;
    const auto* words = reinterpret_cast<const uint32_t*>(address - lead);
    lead_ = mask.packed ? 8 * lead + (first & 7) : lead;
    const int end = count > 0 ? lead_ + count : 0;
    const int bytes = mask.packed ? (end + 7) >> 3 : end;
    // The mask's last word may be only partly there.
    const uint32_t room = mask.end - static_cast<uint32_t>(reinterpret_cast<uintptr_t>(words));
    const int whole = room < round_up<uint32_t>(bytes, 4) ? bytes & ~3 : bytes;
    uint32_t last = 0;
    if (__any_sync(~0U, whole < bytes)) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        if (whole + i < bytes)
          last |= uint32_t{reinterpret_cast<const uint8_t*>(words)[whole + i]} << 8 * i;
      }
    }
#pragma unroll
    for (int i = 0; i < kWords; ++i) words_[i] = 4 * i < whole ? words[i] : last;
    // For the next tile.
    if (count > 0) ptx::prefetch_l2(address - (mask.packed ? kPrefillKeys / 8 : kPrefillKeys));
  }

  // From the lowest bit. Those beyond the count may be anything.
  __device__ __forceinline__ uint32_t bits(const CustomMask& mask) const {
    if (mask.packed) return __funnelshift_r(words_[0], words_[1], lead_);
    // One bit for each byte of a word, in the top four bits.
    const auto squeezed = [&](int i) {
      return (((words_[i] & 0x7F7F7F7F) + 0x7F7F7F7F | words_[i]) & 0x80808080) * 0x00204081;
    };
    uint32_t later = 0;
#pragma unroll
    for (int i = kWords - 1; i > 0; --i) later = __funnelshift_l(squeezed(i), later, 4);
    return __funnelshift_l(squeezed(0), later, 4 - lead_);
  }

 private:
  static constexpr int kWords = 9;
  uint32_t words_[kWords];
  int lead_;  // The entries before the first, in its word.
};

// The four lanes of a row share the work: each reads 32 of every 64 keys for one of their two rows.
template <int kTileKeys>
class TileMask {
 public:
  static constexpr int kLaneWords = ceil_div(kTileKeys, 64);
  static_assert(kLaneWords <= 2);
  using Entries = MaskEntries[kLaneWords];

  static __device__ __forceinline__ int half() { return threadIdx.x / 2 % 2; }

  // `row` is the lane's first, within the tile.
  __device__ __forceinline__ void start(const RunParams& p, const Work& work, int row) {
    const int token = min(p.by_pack.divide(row + 8 * half()), work.rows.tokens - 1);
    const MaskRow mask_row = p.mask_row(work.request, work.request_index, work.first_token + token);
    origin_ = mask_row.origin;
    first_key_ = mask_row.first_key;
  }

  // Starts reading a tile's entries. The row of `half` sees no key from `end` on.
  __device__ __forceinline__ void fetch(const CustomMask& mask, int tile_key, int end,
                                        Entries& entries) const {
#pragma unroll
    for (int i = 0; i < kLaneWords; ++i) {
      const int key = key_of(tile_key, i);
      entries[i].fetch(mask, origin_ + key + unmasked(key), min(end - key, 32) - unmasked(key));
    }
  }

  __device__ __forceinline__ void receive(const CustomMask& mask, int tile_key,
                                          const Entries& entries) {
#pragma unroll
    for (int i = 0; i < kLaneWords; ++i) {
      hidden_[i] = __funnelshift_lc(0, ~entries[i].bits(mask), unmasked(key_of(tile_key, i)));
    }
  }

  __device__ __forceinline__ void apply(float (&scores)[kTileKeys / 2]) const {
    if (!__any_sync(~0U, (hidden_[0] | hidden_[kLaneWords - 1]) != 0)) return;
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

 private:
  static __device__ __forceinline__ int key_of(int tile_key, int word) {
    return tile_key + 64 * word + 32 * static_cast<int>(threadIdx.x % 2);
  }
  // How many of the 32 keys from `key` on come before the row's entries.
  __device__ __forceinline__ int unmasked(int key) const {
    return clamp_to(first_key_ - key, 0, 32);
  }

  int64_t origin_;
  int first_key_;
  uint32_t hidden_[kLaneWords];
};

}  // namespace octavo::attention::sm90
