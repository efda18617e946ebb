// How a value warp of the Hopper MLA kernel fills its 8 rows of each block, or with TMA the first
// warp all of it. Keys that are absent are never read: their rows are zero.
#pragma once

#include "mla/sm90/lookup.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/fragment.cuh"
#include "ptx/global.cuh"
#include "ptx/tma.cuh"

namespace octavo::mla::sm90 {

// The arrivals that fill a block: one for each loading warp, and one for each thread's gathered
// copies.
template <Loader kLoader>
inline constexpr int kFillers = kLoader == Loader::kTma
                                    ? 1
                                    : kValueWarps +
                                          (kLoader == Loader::kGather ? kValueThreads : 0);

// Keys that are read once should not push code and partial results out of the L2 cache: with the
// normal policy a decode of 128 requests by 1024 keys took a fifth longer.
__device__ __forceinline__ uint64_t policy_of(const Args& args) {
  return args.run.workers.rereads_keys ? ptx::evict_normal_policy() : ptx::evict_first_policy();
}

// A loader makes ready for a block while its stage is still in use, and later starts the copies.

class BoxLoader {
 public:
  BoxLoader() = default;
  // `left` keys of the segment start at `place`.
  __device__ __forceinline__ BoxLoader(const Args& args, RunParams::Place place, int left) {
    const Cache& cache = args.run.cache;
    const int valid = place.page < 0 ? 0 : min(left, kBlockKeys);
    const auto box_of = [&](const Plane& plane, int rows) {
      const ptx::RowBox own =
          ptx::row_box(row_of(plane, place) - plane.data, rows, kBlockKeys, plane.inner_stride);
      return ptx::RowBox{uniform(own.row), uniform(own.low), uniform(own.high)};
    };
    latent_ = box_of(cache.latent, valid);
    rotary_ = box_of(cache.rotary, cache.rotary.data != nullptr ? valid : 0);
  }

  __device__ __forceinline__ void start(const Args& args, Smem& smem, uint32_t stage) const {
    if (!ptx::elect_one()) return;
    ptx::Barrier& filled = smem.filled[stage];
    filled.arrive_expecting(kBlockBytes);
#pragma unroll
    for (int panel = 0; panel < kRotaryPanel; ++panel) {
      ptx::load_tile(smem.block(stage) + panel * kPanelBytes, args.latent_map, filled, 64 * panel,
                     latent_.row, latent_.low, latent_.high, policy_of(args));
    }
    ptx::load_tile(smem.block(stage) + kRotaryPanel * kPanelBytes, args.rotary_map, filled, 0,
                   rotary_.row, rotary_.low, rotary_.high, policy_of(args));
  }

 private:
  ptx::RowBox latent_;
  ptx::RowBox rotary_;
};

// In the other loaders 8 lanes copy 128 bytes, so a lane has a part in two rows of its warp's 8.
__device__ __forceinline__ int part_row(int which) { return threadIdx.x % 32 / 8 + 4 * which; }

__device__ __forceinline__ uint32_t chunk_address(uint32_t block, int which, int chunk) {
  return block + threadIdx.x / 32 * 8 * 128 + ptx::swizzled<128>(part_row(which), chunk);
}

class RowLoader {
 public:
  RowLoader() = default;
  __device__ __forceinline__ RowLoader(const Args& args, RunParams::Place own, int /*left*/)
      : present_(__ballot_sync(~0U, __shfl_sync(~0U, own.page, 4 * threadIdx.x) >= 0)) {
    // Two lanes of each four keep a row's rotary part.
    const Cache& cache = args.run.cache;
    const char* latent = row_of(cache.latent, own);
    const char* rotary = row_of(cache.rotary, own);
    row_ = threadIdx.x % 2 == 0 ? latent : rotary;
  }

  __device__ __forceinline__ void start(const Args& args, Smem& smem, uint32_t stage) const {
    const Part parts[2] = {part(0), part(1)};
    note_present(smem, stage);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const uint32_t to = chunk_address(smem.block(stage), which, threadIdx.x % 8);
      parts[which].copy_latent<kRotaryPanel>(args, to, kPanelBytes);
      parts[which].copy_rotary(args, to);
    }
    ptx::arrive_after_copies(smem.filled[stage].address());
    if (threadIdx.x % 32 == 0) smem.filled[stage].arrive();
  }

 protected:
  // A lane's first 16 bytes of a row.
  struct Part {
    const char* latent;
    const char* rotary;
    bool exists;

    template <int kPieces>
    __device__ __forceinline__ void copy_latent(const Args& args, uint32_t to, int step) const {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        ptx::copy_async(to + piece * step, latent + 128 * piece, exists, policy_of(args));
      }
    }

    // `to` is a place in the block's first panel.
    __device__ __forceinline__ void copy_rotary(const Args& args, uint32_t to) const {
      ptx::copy_async(to + kRotaryPanel * kPanelBytes, rotary,
                      exists && args.run.cache.rotary.data != nullptr, policy_of(args));
    }
  };

  __device__ __forceinline__ Part part(int which) const {
    const int row = part_row(which);
    return {ptx::shuffle_pointer(row_, 4 * row) + threadIdx.x % 8 * 16,
            ptx::shuffle_pointer(row_, 4 * row + 1) + threadIdx.x % 8 * 16,
            (present_ >> row & 1) != 0};
  }

  __device__ __forceinline__ void note_present(Smem& smem, uint32_t stage) const {
    if (threadIdx.x % 32 == 0) smem.present[stage][threadIdx.x / 32] = present_;
  }

 private:
  uint32_t present_;  // A bit for each row of the warp.
  const char* row_;
};

}  // namespace octavo::mla::sm90
