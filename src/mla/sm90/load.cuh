// How a value warp of the Hopper MLA kernel fills its 8 rows of a stage, or with TMA the first warp
// all of it. Rows that are absent are never read: they become zero.
#pragma once

#include "mla/sm90/lookup.cuh"
#include "ptx/cluster.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"
#include "ptx/tma.cuh"

namespace octavo::mla::sm90 {

// A lane's places in a stage. They pass through a shuffle, or else the compiler would work them out
// anew in every turn, from a threadIdx whose reading queues behind the copies.
class Lane {
 public:
  __device__ __forceinline__ Lane() {
    const uint32_t index = threadIdx.x;
    const uint32_t first_row = index / 32 * 8;
    const uint32_t eighth = index % 32 / 8;
    part_ = __shfl_sync(~0U, ptx::swizzled<128>(first_row + eighth, index % 8), index);
    codes_ = __shfl_sync(
        ~0U, ptx::swizzled<128>(first_row + index % 8, 0) + 2 * eighth * kPanelBytes, index);
  }

  __device__ __forceinline__ uint32_t warp() const { return part_ / (8 * 128); }

  // With cp.async 8 lanes copy 128 bytes, so a lane has a part in two rows of its warp's 8.
  __device__ __forceinline__ uint32_t part_row(int which) const {
    return part_ / 128 % 4 + 4 * which;
  }
  __device__ __forceinline__ uint32_t part_offset() const { return (part_ ^ part_ / 8) & 7 * 16; }
  // In the first panel. ptxas 13.0 miscompiles a copy with a cache policy if its address is a sum
  // with a uniform register, so this never ends in one.
  __device__ __forceinline__ uint32_t part_address(uint32_t block, int which) const {
    return (block + (part_ ^ 16)) ^ (16 ^ ptx::swizzled<128>(4 * which, 0));
  }

  // A lane widens one scale group of one row.
  __device__ __forceinline__ uint32_t code_row() const { return codes_ / 128 % 8; }
  __device__ __forceinline__ uint32_t code_group() const { return codes_ / (2 * kPanelBytes); }
  // Of the first chunk that it writes.
  __device__ __forceinline__ uint32_t code_address(uint32_t block) const { return block + codes_; }

 private:
  uint32_t part_;
  uint32_t codes_;
};

// A tile's queries are laid out as keys are.
__device__ __forceinline__ void load_queries(const RunParams& p, Smem& smem, Tile tile,
                                             uint32_t stage, const Lane& lane) {
#pragma unroll 1
  for (int which = 0; which < 2 && tile.rows > 0; ++which) {
    const int row = lane.warp() * 8 + lane.part_row(which);
    const auto [token, head] = p.vector_at(tile.first_vector + row);
    const char* latent = p.q_latent.at(token, head) + lane.part_offset();
    const uint32_t to = lane.part_address(smem.block(stage), which);
#pragma unroll
    for (int panel = 0; panel < kRotaryPanel; ++panel) {
      ptx::copy_async(to + panel * kPanelBytes, latent + 128 * panel, row < tile.rows);
    }
    ptx::copy_async(to + kRotaryPanel * kPanelBytes,
                    p.q_rotary.at(token, head) + lane.part_offset(),
                    row < tile.rows && p.q_rotary.data != nullptr);
  }
  ptx::arrive_after_copies(smem.filled[stage].address());
}

// A loader makes ready for a block of keys while its stage is still in use, and later starts the
// copies.

class BoxLoader {
 public:
  static __device__ __forceinline__ bool needs_places() {
    return __all_sync(~0U, threadIdx.x < 32);
  }

  __device__ __forceinline__ void prepare(const Args& args, const Lookup& lookup,
                                          const Lane& /*lane*/) {
    const Cache& cache = args.run.cache;
    const Lookup::Row row = lookup.row(0);
    const int valid = row.exists() ? min(lookup.keys_left(), kBlockKeys) : 0;
    const auto box_of = [&](const Plane& plane, int rows) {
      const uint64_t offset =
          with_layout(args, [&](auto one) { return row.offset_in<one.value>(plane); });
      const ptx::RowBox box = ptx::row_box(offset, rows, kBlockKeys, plane.inner_stride);
      return ptx::RowBox{static_cast<int>(scalar(box.row)), static_cast<int>(scalar(box.low)),
                         static_cast<int>(scalar(box.high))};
    };
    latent_ = box_of(cache.latent, valid);
    rotary_ = box_of(cache.rotary, cache.rotary.data != nullptr ? valid : 0);
  }

  __device__ __forceinline__ void start(const Args& args, Smem& smem, Turn turn,
                                        const Lane& /*lane*/) const {
    ptx::Barrier& filled = smem.filled[turn.index()];
    if (!needs_places()) return filled.arrive();
    const uint32_t block = smem.block(turn.index());
    const bool once = args.reads_once;
    const uint32_t rotary = block + kRotaryPanel * kPanelBytes;
    ptx::elect_one() ? filled.arrive_expecting(kBlockBytes) : filled.arrive();
    if (args.paired) {
      constexpr uint16_t kBoth = 0b11;
      const int panel = blockIdx.x % 2 * kBoxPanels;
      meet_peer(smem, turn);
      if (!ptx::elect_one()) return;
      if (panel == 0)
        ptx::multicast_panels(rotary, args.rotary_map, filled, 0, rotary_, kBoth, once);
      ptx::multicast_panels(block + panel * kPanelBytes, args.latent_map, filled, panel, latent_,
                            kBoth, once);
    } else if (ptx::elect_one()) {
      ptx::load_panels(rotary, args.rotary_map, filled, 0, rotary_, once);
#pragma unroll
      for (int panel = 0; panel < kRotaryPanel; panel += kBoxPanels) {
        ptx::load_panels(block + panel * kPanelBytes, args.latent_map, filled, panel, latent_,
                         once);
      }
    }
  }

  // Returns once the other block of the pair has freed this turn's stage too. The first warp calls
  // it in every turn, so neither block can leave while the other has yet to signal it.
  static __device__ __forceinline__ void meet_peer(Smem& smem, Turn turn) {
    static_assert(kStages % 2 == 1);  // Then index + parity alternates.
    const bool arrives = ptx::elect_one();
    if (arrives) smem.pair_ready.arrive();
    ptx::arrive_in_block_if(arrives, ptx::address_in_block(&smem.pair_ready, blockIdx.x % 2 ^ 1));
    smem.pair_ready.wait((turn.index() + turn.parity() + 1) % 2);
  }

 private:
  ptx::RowBox latent_;
  ptx::RowBox rotary_;
};

class RowLoader {
 public:
  static __device__ __forceinline__ bool needs_places() { return true; }

  __device__ __forceinline__ void prepare(const Args& args, const Lookup& lookup,
                                          const Lane& lane) {
    const Cache& cache = args.run.cache;
    const Lookup::Row rows[2] = {lookup.row(lane.part_row(0)), lookup.row(lane.part_row(1))};
    present_ = lookup.present();
    with_layout(args, [&](auto one) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const auto part_of = [&](const Plane& plane) {
          return plane.data + lane.part_offset() + rows[which].offset_in<one.value>(plane);
        };
        latent_[which] = part_of(cache.latent);
        rotary_[which] = part_of(cache.rotary);
      }
    });
  }

  __device__ __forceinline__ void start(const Args& args, Smem& smem, Turn turn,
                                        const Lane& lane) const {
    const uint32_t stage = turn.index();
    copy<kRotaryPanel>(args, smem, stage, lane, args.run.cache.rotary.data != nullptr);
    ptx::arrive_after_copies(smem.filled[stage].address());
    // That arrival orders only the copies.
    if (ptx::elect_one()) {
      note_present(smem, stage, lane);
      smem.filled[stage].arrive();
    }
  }

 protected:
  __device__ __forceinline__ void note_present(Smem& smem, uint32_t stage, const Lane& lane) const {
    smem.present[stage][lane.warp()] = present_;
  }

  // A latent of kPieces times 128 bytes. Each piece lands in the last of the panels that it is for.
  template <int kPieces>
  __device__ __forceinline__ void copy(const Args& args, Smem& smem, uint32_t stage,
                                       const Lane& lane, bool has_rotary) const {
    constexpr int kPanels = kRotaryPanel / kPieces;
    const auto copy_with = [&](auto... policy) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const uint32_t to = lane.part_address(smem.block(stage), which);
        const bool exists = (present_ >> lane.part_row(0) & 1 << 4 * which) != 0;
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) {
          ptx::copy_async(to + ((piece + 1) * kPanels - 1) * kPanelBytes,
                          latent_[which] + 128 * piece, exists, policy...);
        }
        ptx::copy_async(to + kRotaryPanel * kPanelBytes, rotary_[which], exists && has_rotary,
                        policy...);
      }
    };
    args.reads_once ? copy_with(ptx::evict_first_policy()) : copy_with();
  }

 private:
  const char* latent_[2];
  const char* rotary_[2];
  uint32_t present_;  // A bit for each row of the warp.
};

}  // namespace octavo::mla::sm90
