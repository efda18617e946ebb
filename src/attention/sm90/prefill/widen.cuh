// The warpgroup of the Hopper prefill kernel that turns FP8 tiles into 16-bit ones, so that neither
// the queries nor the weights are rounded to FP8.
#pragma once

#include "attention/sm90/prefill/shared.cuh"

namespace octavo::attention::sm90 {

// A thread keeps to one chunk of 16 channels. Eight neighbours take that chunk of eight rows, which
// the swizzle spreads over all banks in both tiles.
template <class Cfg>
__device__ __forceinline__ void widen_tile(const PrefillArgs& args, Smem<Cfg>& smem, int side,
                                           uint32_t count) {
  constexpr int kChunks = Cfg::kDim / 16;
  constexpr int kRowsAtOnce = 128 / kChunks;
  constexpr int kSteps = Cfg::kTileKeys / kRowsAtOnce;
  constexpr int kAhead = 2;
  static_assert(Cfg::kDim == Cfg::kDimV && kRowsAtOnce % 8 == 0 && kSteps >= kAhead);
  const uint32_t thread = threadIdx.x % 128;
  const uint32_t chunk = thread / 8 % kChunks;
  const uint32_t row = thread / 8 / kChunks * 8 + thread % 8;
  const auto place = [&](uint32_t chunk) {
    return chunk / 8 * Cfg::kPanelBytes + ptx::swizzled<128>(row, chunk % 8);
  };
  const uint32_t from = smem.raw_tile(side) + place(chunk);
  char* wide = side == kKeys ? smem.k[smem.kv_rings[side].stage(count)]
                             : smem.v[smem.kv_rings[side].stage(count)];
  auto* low = reinterpret_cast<uint4*>(wide + place(2 * chunk));
  auto* high = reinterpret_cast<uint4*>(wide + place(2 * chunk + 1));

  uint4 raw[kSteps];
  const auto read = [&](int step) {
    raw[step] = ptx::load_shared_16(from + 128 * kRowsAtOnce * step);
  };
  smem.raw_rings[side].wait_filled(count);
#pragma unroll
  for (int step = 0; step < kAhead; ++step) read(step);
  auto& ring = smem.kv_rings[side];
  ring.wait_freed(count);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (step + kAhead < kSteps) read(step + kAhead);
    using T = typename Cfg::T;
    low[8 * kRowsAtOnce * step] = args.widener.eight<T>(raw[step].x, raw[step].y);
    high[8 * kRowsAtOnce * step] = args.widener.eight<T>(raw[step].z, raw[step].w);
  }
  ptx::fence_async_proxy();
  __syncwarp();
  if (threadIdx.x % 32 == 0) ring.filled[ring.stage(count)].arrive();
  if (args.gathers() || threadIdx.x % 32 == 0) smem.raw_rings[side].free_as_thread(count);
}

// Values trail the keys by one tile, which is the order in which their buffers come free.
template <class Cfg>
__device__ void widen_tiles(const PrefillArgs& args, Smem<Cfg>& smem) {
  uint32_t count = 0;
  for (uint32_t item = 0;; ++item) {
    const int num_tiles = smem.wait_for_work(item).num_tiles;
    if (num_tiles == 0) break;
    smem.work_ring.free_as_thread(item);
    for (int left = num_tiles; left > 0; --left, ++count) {
      widen_tile(args, smem, kKeys, count);
      if (count > 0) widen_tile(args, smem, kValues, count - 1);
    }
  }
  if (count > 0) widen_tile(args, smem, kValues, count - 1);
}

}  // namespace octavo::attention::sm90
