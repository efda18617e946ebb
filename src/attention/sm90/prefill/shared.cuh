// What the warps of the Hopper prefill kernel share: its shape and its shared memory.
#pragma once

#include "attention/cuda/tile_rows.cuh"
#include "attention/sm90/prefill/args.cuh"
#include "attention/sm90/prefill/variants.h"
#include "ptx/barrier.cuh"

namespace octavo::attention::sm90 {

template <class Element, int kIndex, bool kGeneralLogits>
struct Config {
  using T = Element;
  static constexpr bool kGeneral = kGeneralLogits;
  static constexpr bool kFp8 = kTilings[kIndex].fp8;
  static constexpr int kDim = kTilings[kIndex].dim;
  static constexpr int kDimV = kTilings[kIndex].dim_v;
  static constexpr int kRows = kTilings[kIndex].rows;
  static constexpr int kTileKeys = kTilings[kIndex].keys_for(kGeneral);
  static constexpr int kQStages = kTilings[kIndex].q_stages;
  static constexpr int kStages = kTilings[kIndex].kv_stages;

  // A warpgroup's registers hold 256 channels of output. Wider heads are cut into slices of
  // channels, and each warpgroup takes one slice of the same rows.
  static constexpr int kSlices = ceil_div(kDimV, 256);
  static constexpr int kGroups = kRows / 64 * kSlices;
  static constexpr int kMathWarps = 4 * kGroups;
  static constexpr int kFirstMathWarp = kFp8 ? 8 : 4;
  static constexpr int kThreads = 32 * (kFirstMathWarp + kMathWarps);
  static_assert(kMathWarps <= 2 * kCountersPerItem, "a split item has two slots or more");

  // The warpgroups start with equal shares of the registers, and may only trade them.
  static constexpr int kAllGroups = kThreads / 128;
  static constexpr int kRegisters = 512 / kAllGroups / 8 * 8 * kAllGroups;
  static constexpr int kLoadRegisters = kGroups == 3 && (kFp8 || !kGeneral) ? 32 : 40;
  static constexpr int kMathRegisters =
      (kRegisters - (kAllGroups - kGroups) * kLoadRegisters) / kGroups / 8 * 8;

  static constexpr bool kStagesOutput = kTilings[kIndex].stages_output();
  static constexpr int kQPanelBytes = 128 * kRows;
  static constexpr int kPanelBytes = 128 * kTileKeys;

  // The panels of a tile as the cache holds it.
  static constexpr __device__ int stored_panels(int side) {
    return ceil_div((side == kKeys ? kDim : kDimV) * (kFp8 ? 1 : 2), 128);
  }
  template <class Visit>
  static __device__ void for_each_stored_panel(int side, const Visit& visit) {
#pragma unroll
    for (int panel = 0; panel < stored_panels(kKeys); ++panel) {
      if (panel < stored_panels(kValues) || side == kKeys) visit(panel);
    }
  }
};

// Without chunks or context parallelism, the keys that an item's tokens see slide along with them.
struct alignas(16) Band {
  int first_begin;  // Of the first token, before the bounds.
  int first_end;
  int lower_bound;
  int upper_bound;

  // May end before it begins.
  __device__ KeyRange of(int token) const {
    return {max(first_begin + token, lower_bound), min(first_end + token, upper_bound)};
  }
};

// An item, worked out once by the scheduler for the other warps.
struct alignas(16) Work {
  int num_tiles;  // At least 1, if need be wholly masked; 0 ends the kernel.
  int last_tile_key;
  KeyRange keys;
  Band band;
  KeyRange common;  // The keys that every row sees. May end before it begins.
  Mask mask;
  Request request;
  cuda::TileRows rows;
  int request_index;
  int first_token;
  float logit_scale;
  int split;
  int splits;
  int first_slot;
};

// A ring of buffers. Both sides count the buffers that they have used so far.
template <int kSize>
struct Ring {
  static_assert((kSize & (kSize - 1)) == 0, "the counts may wrap");
  ptx::Barrier filled[kSize];
  ptx::Barrier freed[kSize];

  static __device__ uint32_t stage(uint32_t count) { return count % kSize; }
  __device__ void init(int fillers, int readers) {
    for (int i = 0; i < kSize; ++i) {
      filled[i].init(fillers);
      freed[i].init(readers);
    }
  }
  __device__ void wait_filled(uint32_t count) { filled[stage(count)].wait(count / kSize % 2); }
  __device__ void wait_freed(uint32_t count) { freed[stage(count)].wait(count / kSize % 2 ^ 1); }
  __device__ void sleep_until_freed(uint32_t count) {
    freed[stage(count)].sleep_until(count / kSize % 2 ^ 1);
  }
  // For a ring whose readers are threads, and for one whose readers are warps. racecheck does not
  // see that one lane's arrival covers the loads of the others, so those must count as threads.
  __device__ void free_as_thread(uint32_t count) { freed[stage(count)].arrive(); }
  __device__ void free(uint32_t count) {
    if (threadIdx.x % 32 == 0) free_as_thread(count);
  }
};

template <class Cfg>
struct Smem {
  // The scheduler writes item n + 1 after item n - 2 has freed its queries, when the oldest item
  // still in use is n - 4. So it never has to wait for room.
  static constexpr int kWorks = 8;
  static constexpr int kOutBytes = Cfg::kStagesOutput ? 2 * Cfg::kRows * Cfg::kDimV : 0;
  static constexpr int kRawTileBytes = Cfg::kFp8 ? Cfg::stored_panels(kKeys) * Cfg::kPanelBytes : 0;
  static constexpr int kTradedQuads = Cfg::kMathWarps * 32 * Cfg::kTileKeys / 8;

  char q[Cfg::kQStages][2 * Cfg::kRows * Cfg::kDim];
  char k[Cfg::kStages][2 * Cfg::kTileKeys * Cfg::kDim];
  char v[Cfg::kStages][2 * Cfg::kTileKeys * Cfg::kDimV];
  // The output on its way to TMA, then FP8 tiles before they are widened. Either may be absent.
  char spare[max_of(kOutBytes + 2 * kRawTileBytes, 16)];
  float4 traded[2][Cfg::kSlices > 1 ? kTradedQuads : 1];  // Each slice's share of the scores.
  alignas(16) uint32_t places[2][Cfg::kTileKeys];         // Each loader's notes on its next tile.
  Work works[kWorks];
  Ring<Cfg::kQStages> q_ring;
  Ring<Cfg::kStages> kv_rings[2];
  Ring<1> raw_rings[2];
  Ring<1> out_ring;
  Ring<kWorks> work_ring;
  ptx::Barrier work_wanted;

  __device__ void init(const PrefillArgs& args) {
    const int loaders = args.gathers() ? 32 : 1;
    q_ring.init(1, Cfg::kMathWarps);
    for (auto& ring : kv_rings) ring.init(Cfg::kFp8 ? 4 : loaders, Cfg::kMathWarps);
    for (auto& ring : raw_rings) ring.init(loaders, args.gathers() ? 128 : 4);
    out_ring.init(Cfg::kMathWarps, 1);
    // All warps but 0 and 3 read the items, and so does the one thread that stores.
    work_ring.init(1, Cfg::kThreads - 64 + (Cfg::kStagesOutput ? 1 : 0));
    work_wanted.init(1);
  }

  // The address of the 16-bit tile number `count`.
  __device__ uint32_t tile(int side, uint32_t count) const {
    const uint32_t stage = Ring<Cfg::kStages>::stage(count);
    return side == kKeys ? ptx::smem_address(k) + stage * uint32_t{sizeof(k[0])}
                         : ptx::smem_address(v) + stage * uint32_t{sizeof(v[0])};
  }

  __device__ uint32_t out_tile() const { return ptx::smem_address(spare); }
  __device__ uint32_t raw_tile(int side) const {
    return ptx::smem_address(spare) + kOutBytes + side * kRawTileBytes;
  }

  __device__ const Work& wait_for_work(uint32_t count) {
    work_ring.wait_filled(count);
    return works[count % kWorks];
  }
};

}  // namespace octavo::attention::sm90
