// The loading warpgroup of the Hopper MLA kernel. Keys that are absent are never read: their rows
// are zero.
#pragma once

#include "mla/sm90/lookup.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/fragment.cuh"
#include "ptx/tma.cuh"

namespace octavo::mla::sm90 {

// The arrivals that fill half a buffer: one for each warp, and one for each thread's cp.async.
template <Loader kLoader>
inline constexpr int kFillers = kLoadThreads / 32 + (kLoader == Loader::kTma ? 0 : kLoadThreads);

// Takes the two buffers in turn, starting each segment with the first.
class Buffers {
 public:
  __device__ explicit Buffers(Smem& smem) : smem_(smem) {}

  __device__ void start_segment() { index_ = 0; }
  __device__ void advance() {
    parities_ ^= 1 << index_;
    index_ ^= 1;
  }

  __device__ uint32_t address() const {
    return ptx::smem_address(smem_.keys[0]) + index_ * kTileBytes;
  }
  __device__ void wait_until_free(int half) const {
    smem_.freed[index_][half].wait(parities_ >> index_ & 1);
  }
  __device__ ptx::Barrier& filled(int half) const { return smem_.filled[index_][half]; }

  // `bits` says which of this warp's 16 rows hold keys.
  __device__ void note_present(uint32_t bits) const {
    reinterpret_cast<uint16_t*>(&smem_.present[index_])[threadIdx.x / 32] = bits;
  }

  // For the loaders that work row by row.
  __device__ void finish_rows(int half) const {
    ptx::arrive_after_copies(filled(half).address());
    __syncwarp();
    if (threadIdx.x % 32 == 0) filled(half).arrive();
  }

 private:
  Smem& smem_;
  uint32_t index_ = 0;
  uint32_t parities_ = 3;  // A bit for each buffer.
};

// Rows past the tile's end keep whatever they held, and their results are never stored.
__device__ __forceinline__ void load_queries(const RunParams& p, Smem& smem, const Tile& tile) {
  const int chunk = threadIdx.x % 8;
#pragma unroll 1
  for (int row = threadIdx.x / 8; row < tile.rows; row += kLoadThreads / 8) {
    const int token = p.num_heads.divide(tile.first_vector + row);
    const int head = tile.first_vector + row - token * p.num_heads.value();
    const char* latent = p.q_latent.at(token, head) + 16 * chunk;
    const uint32_t to = ptx::smem_address(smem.q) + ptx::swizzled<128>(row, chunk);
#pragma unroll
    for (int panel = 0; panel < kRotaryPanel; ++panel) {
      ptx::copy_async(to + panel * kPanelBytes, latent + 128 * panel, true);
    }
    ptx::copy_async(to + kRotaryPanel * kPanelBytes, p.q_rotary.at(token, head) + 16 * chunk,
                    p.q_rotary.data != nullptr);
  }
  ptx::arrive_after_copies(smem.q_filled.address());
}

// Warp w copies panel w of each half, and warp 0 the rotary one too.
__device__ __forceinline__ void load_boxes(const Args& args, const Segment& segment,
                                           Lookup<Loader::kTma>& lookup, Buffers& buffers,
                                           uint64_t policy) {
  const Cache& cache = args.run.cache;
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
#pragma unroll 1
  for (int block = 0, blocks = blocks_of(segment); block < blocks; ++block, buffers.advance()) {
    const RunParams::Place own = lookup.next();
    const int page = __shfl_sync(~0U, own.page, 0);
    const int token = __shfl_sync(~0U, own.token, 0);
    const int left = segment.key_end - segment.key_begin - block * kBlockKeys;
    const int valid = __shfl_sync(~0U, page < 0 ? 0 : min(left, kBlockKeys), 0);
    const auto box_of = [&](const Plane& plane, int rows) {
      return ptx::row_box(plane.at(page, token) - plane.data, rows, kBlockKeys, plane.inner_stride);
    };
    const ptx::RowBox latent = box_of(cache.latent, valid);
    const ptx::RowBox rotary = box_of(cache.rotary, cache.rotary.data != nullptr ? valid : 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool has_rotary = half == 0 && warp == 0;
      const int panel = half * kHalfPanels + warp;
      buffers.wait_until_free(half);
      if (ptx::elect_one()) {
        ptx::Barrier& filled = buffers.filled(half);
        filled.arrive_expecting(has_rotary ? 2 * kPanelBytes : kPanelBytes);
        ptx::load_tile(buffers.address() + panel * kPanelBytes, args.latent_map, filled, 64 * panel,
                       latent.row, latent.low, latent.high, policy);
        if (has_rotary) {
          ptx::load_tile(buffers.address() + kRotaryPanel * kPanelBytes, args.rotary_map, filled, 0,
                         rotary.row, rotary.low, rotary.high, policy);
        }
      }
      __syncwarp();
    }
    lookup.prefetch(own);
  }
}

// Eight lanes copy a row of a panel, so a lane has a part in four rows.
__device__ __forceinline__ void gather_rows(const Args& args, const Segment& segment,
                                            Lookup<Loader::kGather>& lookup, Buffers& buffers,
                                            uint64_t policy) {
  const Cache& cache = args.run.cache;
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int left = blocks_of(segment); left > 0; --left, buffers.advance()) {
    const RunParams::Place own = lookup.next();
    const uint32_t present = __ballot_sync(~0U, own.page >= 0);
    const char* latent[4];
    const char* rotary[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 4 * i + lane / 8;
      latent[i] = ptx::shuffle_pointer(cache.latent.at(own.page, own.token), row) + lane % 8 * 16;
      rotary[i] = ptx::shuffle_pointer(cache.rotary.at(own.page, own.token), row) + lane % 8 * 16;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      buffers.wait_until_free(half);
      if (half == 0 && lane == 0) buffers.note_present(present);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = 4 * i + lane / 8;
        const bool valid = (present >> row & 1) != 0;
        const uint32_t to =
            buffers.address() + threadIdx.x / 32 * 16 * 128 + ptx::swizzled<128>(row, lane % 8);
        if (half == 0) {
          ptx::copy_async(to + kRotaryPanel * kPanelBytes, rotary[i],
                          valid && cache.rotary.data != nullptr, policy);
        }
#pragma unroll
        for (int panel = half * kHalfPanels; panel < (half + 1) * kHalfPanels; ++panel) {
          ptx::copy_async(to + panel * kPanelBytes, latent[i] + 128 * panel, valid, policy);
        }
      }
      buffers.finish_rows(half);
    }
    lookup.prefetch(own);
  }
}

}  // namespace octavo::mla::sm90
