// The two math warpgroups of the Hopper prefill kernel. Each owns 64 rows of a tile.
//
// A step multiplies Q by the next keys and the last weights by their values, then takes the softmax
// of the new scores while the second product runs. The warpgroups take turns at issuing, so one's
// softmax also hides under the other's products. Steps run on across items: an item's first scores
// share a step with the last product of the item before it.
#pragma once

#include "attention/sm90/prefill_shared.cuh"
#include "attention/sm90/prefill_store.cuh"
#include "ptx/wgmma.cuh"

namespace octavo::attention::sm90 {

// The running softmax of a lane's two rows.
struct Softmax {
  // A row keeps its reference until a score exceeds it by this much in the exponent, so most steps
  // need no rescaling. Weights then reach 256, which both 16-bit types hold.
  static constexpr float kSlack = 8;
  // Beyond this, the rounding of reference * scale would show in the weights.
  static constexpr float kLargeOffset = 256;

  float reference[2];
  float sum[2];  // This lane's share.

  __device__ __forceinline__ void start(float (&scores)[64], float scale_log2) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      reference[half] = cuda::row_max(cuda::lane_max(scores, half));
      sum[half] = 0;
    }
    exponentiate(scores, scale_log2);
  }

  // Returns whether the warp must multiply its output by `keep`.
  __device__ __forceinline__ bool add(float (&scores)[64], float scale_log2, float (&keep)[2]) {
    const float tops[2] = {cuda::lane_max(scores, 0), cuda::lane_max(scores, 1)};
    const auto exceeds = [&](float top, int half) {
      return (top - reference[half]) * scale_log2 > kSlack;
    };
    const bool moves = __any_sync(~0U, exceeds(tops[0], 0) || exceeds(tops[1], 1));
    if (moves) {
      // Each row decides for itself: its bits must not depend on the rows beside it.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float top = cuda::row_max(tops[half]);
        const bool moved = exceeds(top, half);
        keep[half] = moved ? ptx::exp2((reference[half] - top) * scale_log2) : 1;
        if (moved) reference[half] = top;
        sum[half] *= keep[half];
      }
    }
    exponentiate(scores, scale_log2);
    return moves;
  }

  __device__ __forceinline__ void exponentiate(float (&scores)[64], float scale_log2) {
    float offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      offsets[half] = cuda::finite_or_zero(reference[half]) * scale_log2;
    }
    if (__any_sync(~0U, fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) > kLargeOffset)) {
      float shifts[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool large = fabsf(offsets[half]) > kLargeOffset;
        shifts[half] = large ? reference[half] : 0;
        if (large) offsets[half] = 0;
      }
#pragma unroll
      for (int i = 0; i < 64; ++i) scores[i] -= shifts[cuda::half_of(i)];
    }
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      scores[i] = ptx::exp2(fmaf(scores[i], scale_log2, -offsets[cuda::half_of(i)]));
      sum[cuda::half_of(i)] += scores[i];
    }
  }
};

template <class Cfg>
class MathWarp {
 public:
  __device__ MathWarp(const RunParams& p, Smem<Cfg>& smem) : p_(p), smem_(smem) {}

  __device__ __forceinline__ void run() {
    if (!begin_item()) return;
    if (group() == 1) pass_turn();
    wait_for_keys();
    take_turn();
    issue_scores();
    pass_turn();
    ptx::wgmma_wait<0>();
    receive_scores();
    softmax_.start(scores_, p_.scale_log2);
    cuda::narrow<T>(scores_, weights_);

    for (;;) {
      bool has_output = false;
#pragma unroll 1
      for (; tiles_left_ > 0; has_output = true) {
        issue_step(has_output);
        float keep[2];
        const bool moves = softmax_.add(scores_, p_.scale_log2, keep);
        receive_output();
        cuda::narrow<T>(scores_, weights_);
        if (moves) cuda::scale_rows(out_, keep);
      }

      const Softmax finished = softmax_;
      const Work& finished_work = smem_.works[item_++ % Smem<Cfg>::kWorks];
      if (!begin_item()) {
        issue_output(has_output);
        receive_output();
        store(finished_work, finished);
        // Leaves no arrival behind on the barrier.
        if (group() == 0) take_turn();
        return;
      }
      issue_step(has_output);
      softmax_.start(scores_, p_.scale_log2);
      receive_output();
      cuda::narrow<T>(scores_, weights_);
      store(finished_work, finished);
    }
  }

 private:
  using T = typename Cfg::T;
  static constexpr int kTurnBarrier = 1;
  static constexpr int kMathThreads = 32 * kMathWarps;

  // Among the math warps.
  static __device__ __forceinline__ int warp() { return threadIdx.x / 32 - 4; }

  static __device__ __forceinline__ int group() { return warp() / 4; }

  __device__ __forceinline__ void take_turn() const {
    ptx::named_sync(kTurnBarrier + group(), kMathThreads);
  }
  __device__ __forceinline__ void pass_turn() const {
    ptx::named_arrive(kTurnBarrier + (group() ^ 1), kMathThreads);
  }

  __device__ __forceinline__ bool begin_item() {
    const Work& work = smem_.wait_for_work(item_);
    // The shuffles tell the compiler that these are uniform.
    tiles_left_ = __shfl_sync(~0U, work.num_tiles, 0);
    if (tiles_left_ == 0) return false;
    tile_key_ = __shfl_sync(~0U, work.last_tile_key, 0);
    unmasked_end_ = __shfl_sync(~0U, work.unmasked_end, 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = p_.by_pack.divide(16 * warp() + threadIdx.x % 32 / 4 + 8 * half);
      limits_[half] =
          min(work.key_end, work.request.visible_keys(work.first_token + token, work.causal != 0));
    }
    const uint32_t q = ptx::smem_address(smem_.q[smem_.q_ring.stage(item_)]);
    q_ = ptx::Descriptor::at(__shfl_sync(~0U, q + group() * (kPanelBytes / 2), 0));
    smem_.q_ring.wait_filled(item_);
    return true;
  }

  __device__ __forceinline__ void wait_for(int side, uint32_t count) {
    smem_.kv_rings[side].wait_filled(count);
    if constexpr (Cfg::kLoader == KvLoader::kGather) ptx::fence_async_proxy();
  }
  __device__ __forceinline__ void wait_for_keys() { wait_for(kKeys, tiles_done_); }

  __device__ __forceinline__ void issue_scores() {
    const auto k = ptx::Descriptor::at(ptx::smem_address(smem_.kv[kKeys][0])) +
                   smem_.kv_rings[kKeys].stage(tiles_done_) * Cfg::kTileBytes;
    ptx::wgmma_fence();
#pragma unroll
    for (int d = 0; d < Cfg::kDim / 16; ++d) {
      const int offset = d / 4 * kPanelBytes + d % 4 * 32;
      ptx::wgmma<T>(scores_, q_ + offset, k + offset, d > 0);
    }
    ptx::wgmma_commit();
  }

  // Values trail the keys by one tile.
  __device__ __forceinline__ void issue_output(bool accumulate) {
    wait_for(kValues, values_done_);
    const auto v = ptx::Descriptor::at(ptx::smem_address(smem_.kv[kValues][0]), kPanelBytes) +
                   smem_.kv_rings[kValues].stage(values_done_) * Cfg::kTileBytes;
    ptx::wgmma_fence();
#pragma unroll
    for (int n = 0; n < kPrefillKeys / 16; ++n) {
      ptx::wgmma<T>(out_, weights_ + 4 * n, v + 16 * 128 * n, accumulate || n > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void receive_scores() {
    ptx::pin(scores_);
    smem_.kv_rings[kKeys].free(tiles_done_++);
    if (--tiles_left_ == 0) smem_.q_ring.free(item_);
    if (tile_key_ + kPrefillKeys > unmasked_end_) cuda::mask(scores_, tile_key_, limits_);
    tile_key_ -= kPrefillKeys;
  }

  __device__ __forceinline__ void receive_output() {
    ptx::pin(scores_);
    ptx::wgmma_wait<0>();
    ptx::pin(out_);
    ptx::pin(weights_);
    smem_.kv_rings[kValues].free(values_done_++);
  }

  // Returns with the new scores at hand and the output product still running.
  __device__ __forceinline__ void issue_step(bool accumulate) {
    ptx::pin(out_);
    ptx::pin(weights_);
    wait_for_keys();
    take_turn();
    issue_scores();
    issue_output(accumulate);
    pass_turn();
    ptx::wgmma_wait<1>();
    receive_scores();
  }

  __device__ __forceinline__ void store(const Work& work, const Softmax& softmax) {
    RowResults<Cfg::kDim> results{out_};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = cuda::row_sum(softmax.sum[half]);
      results.factors[half] = cuda::inverse_or_zero(sum);
      results.lse[half] = softmax.reference[half] * p_.scale_log2 + __log2f(sum);
    }
    store_rows(p_, smem_, work, warp(), results);
  }

  const RunParams& p_;
  Smem<Cfg>& smem_;

  float scores_[kPrefillKeys / 2];
  uint32_t weights_[kPrefillKeys / 4];
  float out_[Cfg::kDim / 2];
  Softmax softmax_;
  ptx::Descriptor q_;
  uint32_t item_ = 0;
  uint32_t tiles_done_ = 0;
  uint32_t values_done_ = 0;
  int tiles_left_ = 0;
  int tile_key_ = 0;
  int unmasked_end_ = 0;
  int limits_[2];
};

}  // namespace octavo::attention::sm90
