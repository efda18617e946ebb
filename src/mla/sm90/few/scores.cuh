// The score warps of the MLA kernel for few query vectors. Each keeps 16 whole query vectors in
// registers, and multiplies them by 8 keys of each step, or by 16 if the tile has 32 rows.
#pragma once

#include "mla/sm90/few/codes.cuh"
#include "ptx/mma.cuh"

namespace octavo::mla::few {

template <class Cfg>
class ScoreWarp {
 public:
  __device__ ScoreWarp(const Args& args, Smem<Cfg>& smem)
      : args_(args), p_(args.run), smem_(smem), scale_(p_.positive_logit_scale()) {}

  __device__ __forceinline__ void run() {
    SlotTurn<Cfg> turn{first_octet() / 2};
    ScoreTurn<Cfg> stage;
    uint32_t parity = 1;
    smem_.for_each_segment([&](const Segment& segment) {
      int ends[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = query_slot() * kSlotRows + lane() / 4 + 8 * half;
        ends[half] =
            segment.visible_end(p_, p_.num_heads.divide(segment.share.tile.first_vector + row));
      }
      take_queries(parity ^= 1);
      const int key_end = ptx::uniform(segment.key_end);
#pragma unroll 1
      for (int key = ptx::uniform(segment.key_begin); key < key_end; key += kStepKeys) {
        // In a ring of odd size a warp skips every other phase of a slot. That phase has ended,
        // since slots fill in order and the warp has waited for a later one.
        smem_.filled[turn.index].wait(turn.parity);
        score(turn, key, ends, smem_.scores[stage.index][query_slot()]);
        arrive_as_warp(smem_.scored[stage.index]);
        turn = turn.plus(kStepSlots);
        stage = stage.plus(1);
      }
    });
  }

 private:
  // The warp's runs of 8 keys, which share a slot.
  static constexpr int kOctets = Cfg::kQuerySlots;
  static constexpr int kChains = 4 / kOctets;  // Independent sums hide the latency of mma.

  static __device__ __forceinline__ uint32_t first_octet() { return group_warp() * kOctets % 4; }
  static __device__ __forceinline__ uint32_t query_slot() { return group_warp() * kOctets / 4; }
  static __device__ __forceinline__ uint32_t first_row() { return first_octet() % 2 * 8; }

  __device__ __forceinline__ void take_queries(uint32_t parity) {
    smem_.queries_filled.wait(parity);
    if constexpr (Cfg::kFp8) {
      load_queries_for_codes(smem_.queries[query_slot()], queries_);
    } else {
      const uint32_t first = ptx::smem_address(smem_.queries[query_slot()]) +
                             ptx::swizzled<kQueryBytes>(lane() % 16, lane() / 16);
#pragma unroll
      for (int i = 0; i < kWidth / 16; ++i) {
        ptx::load_matrices(queries_[i], moved_on(first, 32 * i));
      }
    }
    arrive_as_warp(smem_.queries_emptied);
  }

  __device__ __forceinline__ void multiply(SlotTurn<Cfg> turn,
                                           float (&products)[kOctets][4]) const {
    const uint32_t first =
        smem_.slot(turn) + ptx::swizzled<Cfg::kKeyBytes>(first_row() + lane() % 8, lane() / 8);
    float sums[kOctets][kChains][4] = {};
#pragma unroll
    for (int i = 0; i < kWidth / 16; i += 2) {
#pragma unroll
      for (int j = 0; j < kOctets; ++j) {
        uint32_t keys[4];
        ptx::load_matrices(keys, moved_on(first, 32 * i) + j * 8 * Cfg::kKeyBytes);
        ptx::mma<typename Cfg::T>(sums[j][i % kChains], queries_[i], keys[0], keys[1]);
        ptx::mma<typename Cfg::T>(sums[j][(i + 1) % kChains], queries_[i + 1], keys[2], keys[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i) {
      float& product = products[i / 4][i % 4] = sums[i / 4][0][i % 4];
      for (int chain = 1; chain < kChains; ++chain) product += sums[i / 4][chain][i % 4];
    }
  }

  // A lane's two rows see the keys before their `ends`.
  __device__ __forceinline__ void score(SlotTurn<Cfg> turn, int first_key, const int (&ends)[2],
                                        float4 (&scores)[kStepKeys / 8][32]) const {
    uint32_t present[kOctets];
    for (int j = 0; j < kOctets; ++j) present[j] = smem_.present[turn.index][first_row() / 8 + j];
    float products[kOctets][4];
    if constexpr (Cfg::kFp8) {
      static_assert(kOctets == 1);
      score_codes(args_, smem_, turn, first_row(), queries_, products[0]);
    } else {
      multiply(turn, products);
    }
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      float own[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int column = 2 * (lane() % 4) + i % 2;
        const bool is_seen = (present[j] >> column & 1) != 0 &&
                             first_key + 8 * (first_octet() + j) + column < ends[i / 2];
        own[i] = is_seen ? products[j][i] * scale_ : -kInfinity;
      }
      scores[first_octet() + j][lane()] = {own[0], own[1], own[2], own[3]};
    }
  }

  const Args& args_;
  const RunParams& p_;
  Smem<Cfg>& smem_;
  const float scale_;

  Queries queries_;
};

}  // namespace octavo::mla::few
