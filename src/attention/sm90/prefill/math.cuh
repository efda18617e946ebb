// The math warpgroups of the Hopper prefill kernel. Each owns 64 rows of a tile.
//
// A step multiplies Q by the next keys and the last weights by their values, then takes the softmax
// of the new scores, as far as registers allow while the second product runs. The warpgroups take
// turns at issuing, so one's softmax also hides under the other's products. Steps run on across
// items: an item's first scores share a step with the last product of the item before it.
//
// Two warpgroups that own slices of the same rows run in step instead. They add up their shares of
// the scores, and both take the softmax.
#pragma once

#include <cstddef>
#include <type_traits>

#include "attention/sm90/prefill/logits.cuh"
#include "attention/sm90/prefill/shared.cuh"
#include "attention/sm90/prefill/softmax.cuh"
#include "attention/sm90/prefill/store.cuh"
#include "ptx/wgmma.cuh"

namespace octavo::attention::sm90 {

template <class Cfg>
class MathWarp {
 public:
  // `warp` counts the math warps, and the compiler must know that it is uniform.
  __device__ MathWarp(const PrefillArgs& args, Smem<Cfg>& smem, uint32_t warp)
      : args_(args),
        p_(args.run),
        smem_(smem),
        warp_(warp),
        // The shuffle keeps this in a register: otherwise each step reads a special one for it.
        base_(
            ptx::Descriptor::at(__shfl_sync(~0U, ptx::smem_address(&smem), 0), Cfg::kPanelBytes)) {
    ptx::define(scores_);
    ptx::define(out_);
  }

  __device__ __forceinline__ void run() {
    if (group() == Cfg::kGroups - 1) pass_turn();
#pragma unroll 1
    for (;;) {
      // The votes tell the compiler that the counts are uniform, and so are the descriptors.
      __syncwarp();
      // The very first step has no weights. It multiplies whatever it finds, and drops the result.
      const bool has_weights = items_begun_ > 0;
      const bool ends_item = __any_sync(~0U, tiles_left_ == 0);
      items_begun_ += ends_item ? 1 : 0;
      bool goes_on = true;
      if (ends_item) {
        begin_item();
        goes_on = __any_sync(~0U, tiles_left_ > 0);
        if (Cfg::kGeneral || !goes_on) switch_rows(goes_on);
      }
      if (goes_on) {
#pragma unroll 1
        do {
          advance(has_weights, !ends_item);
        } while (__any_sync(~0U, !ends_item && tiles_left_ > 0));
        if (ends_item) tiles_before_output_ = tiles_done_;
      } else {
        issue_output(has_weights);
        receive_output(has_weights);
      }
      if (ends_item && has_weights) store(!goes_on);
      if (!goes_on) break;
    }
    // Leaves no arrival behind on the barrier.
    if (group() == 0) take_turn();
  }

 private:
  using T = typename Cfg::T;
  static constexpr int kTileKeys = Cfg::kTileKeys;
  static constexpr bool kSliced = Cfg::kSlices > 1;
  static constexpr int kSliceDim = Cfg::kDim / Cfg::kSlices;
  static constexpr int kSliceDimV = Cfg::kDimV / Cfg::kSlices;
  // One instruction's operands must fit the registers that a thread starts with.
  static constexpr int kProductDim = min_of(kSliceDimV, Cfg::kThreads > 384 ? 128 : 256);
  // The scores that are weighed while the output product still reads the last weights. Each takes a
  // spare register, and half of them take as long as the product.
  static constexpr int kSpareRegisters =
      Cfg::kMathRegisters - kTileKeys / 4 * 3 - kSliceDimV / 2 - (Cfg::kGeneral ? 56 : 40);
  static constexpr int kEarlyScores = clamp_to(kSpareRegisters / 8 * 8, 0, kTileKeys / 4);
  // The same registers can hold a custom mask's entries while the products are issued.
  static constexpr bool kFetchesEarly = kSpareRegisters >= 16;
  // Plain steps take a few registers more, and wider heads keep the tensor cores busy anyway.
  static constexpr bool kHasPlainSteps =
      !Cfg::kGeneral && Cfg::kDimV <= 128 && Cfg::kMathRegisters >= 160;
  static constexpr int kFirstBarrier = 1;
  using Logits =
      std::conditional_t<Cfg::kGeneral, GeneralLogits<kTileKeys>, PlainLogits<kTileKeys>>;

  __device__ __forceinline__ const Work& work() const {
    return smem_.works[(items_begun_ - 1) % Smem<Cfg>::kWorks];
  }
  __device__ __forceinline__ int lane_row() const {
    return ptx::opaque(first_row() + threadIdx.x % 32 / 4);
  }

  __device__ __forceinline__ uint32_t group() const { return warp_ / 4; }
  __device__ __forceinline__ uint32_t slice() const { return kSliced ? group() : 0; }
  // The first of this warp's 16 rows.
  __device__ __forceinline__ int first_row() const { return 16 * (kSliced ? warp_ % 4 : warp_); }

  __device__ __forceinline__ void take_turn() const {
    if constexpr (!kSliced) ptx::named_sync(kFirstBarrier + group(), 256);
  }
  __device__ __forceinline__ void pass_turn() const {
    const int next = group() + 1 == Cfg::kGroups ? 0 : group() + 1;
    if constexpr (!kSliced) ptx::named_arrive(kFirstBarrier + next, 256);
  }

  __device__ __forceinline__ void begin_item() {
    const Work& work = smem_.wait_for_work(items_begun_ - 1);
    tiles_left_ = work.num_tiles;
    if (__any_sync(~0U, tiles_left_ == 0)) return;
    tile_key_ = work.last_tile_key;
    smem_.q_ring.wait_filled(items_begun_ - 1);
  }

  // From one item's softmax to the next's. Plain logits let it wait until the products are issued.
  __device__ __forceinline__ void switch_rows(bool goes_on) {
    totals_ = RowTotals(softmax_.rows(), logits_.scale(p_));
    if (goes_on) logits_.start(p_, work(), lane_row());
    softmax_ = {};
  }

  // cp.async writes through the generic proxy, and wgmma reads through the other.
  __device__ __forceinline__ bool needs_fences() const { return !Cfg::kFp8 && args_.gathers(); }

  __device__ __forceinline__ void wait_for_tile(int side, uint32_t count) {
    smem_.kv_rings[side].wait_filled(count);
    if (needs_fences()) ptx::fence_async_proxy();
  }

  __device__ __forceinline__ void issue_scores() {
    const auto q = base_ + offsetof(Smem<Cfg>, q) +
                   smem_.q_ring.stage(items_begun_ - 1) * uint32_t{sizeof(smem_.q[0])} +
                   group() * (kSliced ? kSliceDim / 64 * Cfg::kQPanelBytes : 64 * 128);
    const auto k = base_ + offsetof(Smem<Cfg>, k) +
                   smem_.kv_rings[kKeys].stage(tiles_done_) * uint32_t{sizeof(smem_.k[0])} +
                   slice() * kSliceDim / 64 * Cfg::kPanelBytes;
    ptx::wgmma_fence();
#pragma unroll
    for (int d = 0; d < kSliceDim / 16; ++d) {
      ptx::wgmma<T>(scores_, q + (d / 4 * Cfg::kQPanelBytes + d % 4 * 32),
                    k + (d / 4 * Cfg::kPanelBytes + d % 4 * 32), d > 0);
    }
    ptx::wgmma_commit();
  }

  // Values trail the keys by one tile.
  __device__ __forceinline__ void issue_output(bool has_weights) {
    const bool accumulate = tiles_done_ != tiles_before_output_;
    if (has_weights) wait_for_tile(kValues, tiles_done_ - 1);
    const auto v = base_ + offsetof(Smem<Cfg>, v) +
                   smem_.kv_rings[kValues].stage(tiles_done_ - 1) * uint32_t{sizeof(smem_.v[0])} +
                   slice() * kSliceDimV / 64 * Cfg::kPanelBytes;
    ptx::wgmma_fence();
#pragma unroll
    for (int n = 0; n < kTileKeys / 16; ++n) {
#pragma unroll
      for (int d = 0; d < kSliceDimV; d += kProductDim) {
        ptx::wgmma<T>(reinterpret_cast<float(&)[kProductDim / 2]>(out_[d / 2]), weights_ + 4 * n,
                      v + (16 * 128 * n + d / 64 * Cfg::kPanelBytes), accumulate || n > 0);
      }
    }
    ptx::wgmma_commit();
  }

  // Both slices get the same sums. Steps alternate between two buffers, so one barrier is enough.
  __device__ __forceinline__ void add_other_slice() {
    constexpr int kQuads = kTileKeys / 8;
    const auto quads = [&](int warp) {
      return smem_.traded[tiles_done_ % 2] + warp * 32 * kQuads + threadIdx.x % 32;
    };
#pragma unroll
    for (int j = 0; j < kQuads; ++j) {
      quads(warp_)[32 * j] = {scores_[4 * j], scores_[4 * j + 1], scores_[4 * j + 2],
                              scores_[4 * j + 3]};
    }
    ptx::named_sync(kFirstBarrier + warp_ % 4, 64);
#pragma unroll
    for (int j = 0; j < kQuads; ++j) {
      const float4 quad = quads(warp_ ^ 4)[32 * j];
      scores_[4 * j] += quad.x;
      scores_[4 * j + 1] += quad.y;
      scores_[4 * j + 2] += quad.z;
      scores_[4 * j + 3] += quad.w;
    }
  }

  __device__ __forceinline__ void receive_output(bool has_weights) {
    ptx::wgmma_wait<0>();
    ptx::pin(out_);
    ptx::pin(weights_);
    if (has_weights) smem_.kv_rings[kValues].free(tiles_done_ - 1);
  }

  // The keys have arrived. Returns whether the softmax's try succeeded.
  template <bool kPlain>
  __device__ __forceinline__ bool step(bool has_weights, bool same_item) {
    typename Logits::Fetched fetched;
    if constexpr (kFetchesEarly) logits_.fetch(p_, tile_key_, fetched);
    ptx::pin(out_);
    ptx::pin(weights_);
    take_turn();
    issue_scores();
    issue_output(has_weights);
    pass_turn();
    if (!Cfg::kGeneral && !same_item) switch_rows(true);
    if constexpr (!kFetchesEarly) logits_.fetch(p_, tile_key_, fetched);
    logits_.prepare(p_, tile_key_, fetched);

    ptx::wgmma_wait<1>();
    ptx::pin(scores_);
    smem_.kv_rings[kKeys].free(tiles_done_);
    if (--tiles_left_ == 0 && !kPlain) smem_.q_ring.free(items_begun_ - 1);
    if constexpr (kSliced) add_other_slice();
    if constexpr (!kPlain) logits_.apply(p_, work(), lane_row(), scores_, tile_key_);
    // Wide heads with general logits have no registers for a first tile's own path.
    if (!same_item && !(Cfg::kGeneral && Cfg::kDim > 128)) {
      softmax_.look_at(scores_, logits_.scale(p_));
    }
    const bool fits =
        softmax_.template try_to_add<kEarlyScores>(scores_, logits_.scale(p_), weights_, [&] {
          // ptxas moves the wait for a product to the top of its basic block. This wait passes at
          // once, but starts a new block.
          if constexpr (kEarlyScores > 0) smem_.wait_for_work(items_begun_ - 1);
          receive_output(has_weights);
        });
    ptx::pin(weights_);
    tile_key_ -= kTileKeys;
    ++tiles_done_;
    return fits;
  }

  // Most tiles are plain: they need no mask, and are neither first nor last in their item. Each
  // branch that their steps took would cost them 1%, even one around a fence. So those that need
  // one leave the inner loop for it.
  __device__ __forceinline__ bool take_plain_steps(int most) {
    const int stop = needs_fences() ? INT32_MAX : 0;
    bool fits;
#pragma unroll 1
    do {
#pragma unroll 1
      do {
        fits = step<true>(true, true);
        smem_.kv_rings[kKeys].wait_filled(tiles_done_);
      } while (__all_sync(~0U, --most > stop && fits));
      if (needs_fences()) ptx::fence_async_proxy();
    } while (__all_sync(~0U, most > 0 && fits));
    return fits;
  }

  // Takes one step or more.
  __device__ __forceinline__ void advance(bool has_weights, bool same_item) {
    wait_for_tile(kKeys, tiles_done_);
    const bool fits = [&] {
      if constexpr (kHasPlainSteps) {
        // The whole block agrees on this.
        const int plain = same_item ? min(logits_.plain_tiles(tile_key_), tiles_left_ - 1) : 0;
        if (__any_sync(~0U, plain > 0)) return take_plain_steps(plain);
      }
      return step<false>(has_weights, same_item);
    }();
    if (__all_sync(~0U, fits)) return;
    float keep[2];
    softmax_.mend(scores_, logits_.scale(p_), weights_, keep);
    if (same_item) cuda::scale_rows(out_, keep);
  }

  // Of the item before the last one begun.
  __device__ __forceinline__ void store(bool idle) {
    const int warp = ptx::opaque(warp_);
    store_rows(p_, smem_, items_begun_ - 2,
               {warp, ptx::opaque(first_row()), kSliced ? warp / 4 * kSliceDimV : 0}, out_, totals_,
               idle);
  }

  const PrefillArgs& args_;
  const RunParams& p_;
  Smem<Cfg>& smem_;
  const uint32_t warp_;
  const ptx::Descriptor base_;

  float scores_[kTileKeys / 2];
  uint32_t weights_[kTileKeys / 4] = {};
  float out_[kSliceDimV / 2];
  HopefulSoftmax<T, kTileKeys / 2> softmax_;
  RowTotals totals_;  // Of the rows of an item that awaits its last product.
  Logits logits_{};
  uint32_t items_begun_ = 0;
  uint32_t tiles_done_ = 0;
  uint32_t tiles_before_output_ = 0;  // tiles_done_ at the first product of the latest item.
  int tiles_left_ = 0;
  int tile_key_ = 0;
};

}  // namespace octavo::attention::sm90
