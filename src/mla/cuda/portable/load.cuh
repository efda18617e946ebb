// How keys reach the ring of the portable MLA kernel: found, copied and, if FP8, widened.
#pragma once

#include "core/cuda/floats.cuh"
#include "mla/cuda/portable/shared.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/fragment.cuh"
#include "ptx/shared.cuh"

namespace octavo::mla::portable {

// Warp s finds the keys that pass through stage s, a lane for each. It fetches a table entry one
// turn ahead, and keeps it in raw words until then, since widening it would wait for the load.
class Finder {
 public:
  __device__ Finder(const RunParams& p, const Segment& segment)
      : key_(warp_index() < kStages && lane_index() < kKeys
                 ? segment.key_begin + warp_index() * kKeys + lane_index()
                 : segment.key_end) {
    fetch_entry(p, segment);
  }

  __device__ void post_next(const RunParams& p, const Segment& segment, Addresses& posted) {
    RunParams::Place place{-1, 0};
    if (key_ < segment.key_end) {
      const int64_t entry =
          p.table.wide ? int64_t{high_} << 32 | static_cast<uint32_t>(low_) : low_;
      place = p.place_of(entry, key_, segment.request_index, p.faults);
      key_ += kStages * kKeys;
      fetch_entry(p, segment);
    }
    const uint32_t exists = __ballot_sync(~0U, place.page >= 0);
    const int lane = lane_index();
    if (lane >= kKeys) return;
    const int page = max(place.page, 0);
    posted.latent[lane] = p.cache.latent.at(page, place.token);
    posted.rotary[lane] = p.cache.rotary.at(page, place.token);
    posted.scales[lane] = p.cache.scales.at(page, place.token);
    if (lane == 0) posted.exists = exists;
  }

 private:
  __device__ void fetch_entry(const RunParams& p, const Segment& segment) {
    if (key_ >= segment.key_end) return;
    const int64_t offset = segment.first_entry + p.entry_keys.divide(key_) * p.table.stride;
    const auto* words = static_cast<const int32_t*>(p.table.data) + (offset << p.table.wide);
    low_ = words[0];
    high_ = words[p.table.wide];
  }

  int key_;
  int32_t low_ = 0;
  int32_t high_ = 0;
};

// Out of line, to keep the main loop short.
inline __device__ __noinline__ void copy_bytes(void* to, const char* from, bool exists) {
#pragma unroll 4
  for (int i = 0; i < 16; ++i) static_cast<char*>(to)[i] = exists ? from[i] : 0;
}

// Copies this warp's channels of a stage. Its part of a latent is kChunks of 16 bytes, which as
// many neighbouring lanes take, so that an instruction touches few cache lines.
template <int kChunks, bool kAligned>
__device__ __forceinline__ void copy_keys(const Args& args, const Addresses& from, Stage& stage) {
  const uint32_t exists = from.exists;
  const auto copy = [&](void* to, const char* source, int key) {
    if constexpr (kAligned) {
      ptx::copy_async(ptx::smem_address(to), source, (exists >> key & 1) != 0);
    } else {
      copy_bytes(to, source, (exists >> key & 1) != 0);
    }
  };
  const int chunk = lane_index() % kChunks;
  const char* latents[kKeys * kChunks / 32];
#pragma unroll
  for (int i = 0; i < kKeys * kChunks / 32; ++i) {
    latents[i] = from.latent[(32 * i + lane_index()) / kChunks];
  }
#pragma unroll
  for (int i = 0; i < kKeys * kChunks / 32; ++i) {
    const int key = (32 * i + lane_index()) / kChunks;
    copy(stage[key].latent + chunk, latents[i] + 16 * (warp_index() * kChunks + chunk), key);
  }
  const int key = lane_index() / 2;
  const int side = lane_index() % 2;
  const int rotary_chunks = args.narrow_rotary ? 1 : 2;
  if (takes_rotary(args.p) && side < rotary_chunks) {
    const int offset = 16 * (warp_index() * rotary_chunks + side);
    copy(stage[key].rotary + side, from.rotary[key] + offset, key);
  }
  if (kChunks < kChannels / 8 && args.p.cache.scales.data != nullptr && side == 0) {
    copy(stage[key].scales, from.scales[key], key);
  }
}

// Refills a stage, unless the segment ends before `first_key`.
__device__ __forceinline__ void start_copies(const Args& args, const Segment& segment,
                                             int first_key, const Addresses& from, Stage& stage) {
  if (first_key < segment.key_end) {
    constexpr int kWide = kChannels / 8;
    if (args.aligned) {
      args.narrow_latent ? copy_keys<kWide / 2, true>(args, from, stage)
                         : copy_keys<kWide, true>(args, from, stage);
    } else {
      args.narrow_latent ? copy_keys<kWide / 2, false>(args, from, stage)
                         : copy_keys<kWide, false>(args, from, stage);
    }
  }
  ptx::commit_copies();
}

template <class T>
__device__ __forceinline__ uint4 scaled(uint4 eight, float scale) {
  float values[8];
  reinterpret_cast<const gpu::Pack<T>&>(eight).to_floats(values);
  const auto pair = [&](int i) {
    return ptx::pack_pair<T>(values[2 * i] * scale, values[2 * i + 1] * scale);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// Turns the FP8 of a stage into T. Two lanes take a key.
template <class T>
__device__ __forceinline__ void widen(const Args& args, Stage& stage) {
  KeyPart& key = stage[lane_index() / 2];
  const int side = lane_index() % 2;
  const uint4 codes[2] = {key.latent[2 * side], key.latent[2 * side + 1]};
  const uint2 rotary = reinterpret_cast<const uint2*>(key.rotary)[side];
  const float scale = key.scales[warp_index() * kChannels / kScaleGroup];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint4& words = codes[i / 2];
    const uint4 wide = i % 2 == 0 ? args.widener.eight<T>(words.x, words.y)
                                  : args.widener.eight<T>(words.z, words.w);
    key.latent[4 * side + i] = args.p.cache.scales.data != nullptr ? scaled<T>(wide, scale) : wide;
  }
  if (args.narrow_rotary) key.rotary[side] = args.widener.eight<T>(rotary.x, rotary.y);
  __syncwarp();
}

}  // namespace octavo::mla::portable
