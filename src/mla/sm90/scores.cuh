// The score warpgroup of the Hopper MLA kernel: multiplies the queries, which it keeps in
// registers, by each block of keys, and turns the scores into weights for the value warps.
#pragma once

#include "mla/sm90/meeting.cuh"
#include "mla/sm90/softmax.cuh"
#include "mla/sm90/store.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/fragment.cuh"
#include "ptx/wgmma.cuh"

namespace octavo::mla::sm90 {

// What the rows past a tile's end read.
static __device__ const uint32_t kNoQuery[kLatent / 2] = {};

template <class T, Loader kLoader>
class ScoreWarp {
 public:
  __device__ ScoreWarp(const Args& args, Smem& smem) : args_(args), p_(args.run), smem_(smem) {}

  __device__ __forceinline__ void run() {
    const float scale = uniform(fmaxf(p_.logit_scale.load(), kLeastScale));
    uint32_t odd = 0;
    for (SegmentTurn place;; place = place.next(), odd ^= 1) {
      const Segment& segment = smem_.wait_for_segment(place);
      if (uniform(segment.share.tile.rows) == 0) return;
      if (segment.share.parts > 1 && thread() == kValueThreads + kScoreThreads - 1) {
        Meeting(p_.workers, segment.share).prepare();
      }
      __syncwarp();
      load_queries(segment.share.tile);
      begin_softmax(segment.share);
      const int key_end = uniform(segment.key_end);
      const int unmasked_end = uniform(segment.unmasked_end);
      int key = uniform(segment.key_begin);
      bool held_back = false;
      bool settled = false;
#pragma unroll 1
      do {
        score(held_back);
        if (key + kBlockKeys > unmasked_end) mask_rows(segment, key);
        if constexpr (kLoader != Loader::kTma) mask_absent();
        // No warp may still be reading the rotary panel.
        ptx::named_sync(kScoreBarrier, kScoreThreads);
        uint32_t halvings = 0;
        if (!settled || !softmax_.try_weights(scores_, scale, weights_address())) {
          halvings = softmax_.move_references(scores_, scale);
          softmax_.weigh(scores_, scale, weights_address());
          settled = softmax_.is_settled();
        }
        if (threadIdx.x % 4 == 0) smem_.halvings[turn_.index()][threadIdx.x % 128 / 4] = halvings;
        key += kBlockKeys;
        if (key >= key_end) finish(segment.share, odd);
        // Given to the value warps at once, the weights would have them compete with the next
        // scores for the tensor cores, which would then idle under the next softmax. That measured
        // 12% slower.
        const Turn next = turn_.next();
        held_back = kLoader != Loader::kWiden && key < key_end &&
                    __all_sync(~0U, smem_.filled[next.index()].has_ended(next.parity()));
        if (!held_back) announce(turn_.index());
        turn_ = next;
      } while (key < key_end);
    }
  }

 private:
  static constexpr float kLeastScale = 1e-30F;  // Keeps a masked score at -inf.
  static constexpr int kHeldSteps = kLatent / 16 - 1;

  // Rows past the tile's end are zero.
  __device__ __forceinline__ void load_queries(const Tile& tile) {
    const uint32_t* pairs[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile_row(half);
      const bool exists = row < tile.rows;
      const int token = p_.num_heads.divide(tile.first_vector + row);
      const int head = tile.first_vector + row - token * p_.num_heads.value();
      const int lane = thread() % 4;
      const char* latent = p_.q_latent.at(token, head);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ptx::copy_async(ptx::smem_address(smem_.q_rotary) + ptx::swizzled<128>(row, 4 * i + lane),
                        p_.q_rotary.at(token, head) + 16 * (4 * i + lane),
                        exists && p_.q_rotary.data != nullptr);
      }
      if (lane < 2) {
        ptx::copy_async(ptx::smem_address(smem_.q_strip) + 16 * (kTileRows * lane + row),
                        latent + 32 * kHeldSteps + 16 * lane, exists);
      }
      pairs[half] = (exists ? reinterpret_cast<const uint32_t*>(latent) : kNoQuery) + lane;
    }
#pragma unroll
    for (int i = 0; i < 4 * kHeldSteps; ++i) queries_[i] = __ldca(pairs[i % 2] + 4 * (i / 2));
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    ptx::fence_async_proxy();
    ptx::named_sync(kScoreBarrier, kScoreThreads);
  }

  // A sink is a key with no value, which the first part counts.
  __device__ __forceinline__ void begin_softmax(const Share& share) {
    const bool has_sink = p_.sinks != nullptr && share.part == 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int vector = share.tile.first_vector + tile_row(half);
      const int head = vector - p_.num_heads.divide(vector) * p_.num_heads.value();
      const float sink = has_sink ? p_.sinks[head] * kLog2E : -kInfinity;
      softmax_.reference[half] = sink;
      softmax_.sum[half] = sink != -kInfinity && threadIdx.x % 4 == 0 ? 1 : 0;
    }
  }

  __device__ __forceinline__ void announce(uint32_t stage) {
    ptx::fence_async_proxy();
    __syncwarp();
    if (threadIdx.x % 32 == 0) smem_.weighed[stage].arrive();
  }

  __device__ __forceinline__ void score(bool held_back) {
    const auto q = ptx::Descriptor::at(ptx::smem_address(smem_.q_rotary));
    const auto k = ptx::Descriptor::at(smem_.block(turn_.index()));
    if (!held_back) smem_.wait_for_block(turn_);
    if constexpr (kLoader != Loader::kTma) ptx::fence_async_proxy();
    ptx::pin(queries_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kRotary / 16; ++step) {
      ptx::wgmma<T>(scores_, q + 32 * step, k + (kRotaryPanel * kPanelBytes + 32 * step), step > 0);
    }
    const auto latent = [&](int step) { return k + (step / 4 * kPanelBytes + step % 4 * 32); };
    ptx::wgmma<T>(scores_, ptx::Strip{ptx::smem_address(smem_.q_strip)}, latent(kHeldSteps), true);
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      ptx::wgmma<T, ptx::Major::kK>(scores_, queries_ + 4 * step, latent(step), true);
    }
    ptx::wgmma_commit();
    if (held_back) announce(turn_.next().next().index());
    ptx::wgmma_wait<0>();
    ptx::pin(scores_);
  }

  // By selection, since the scores there may be NaN.
  __device__ __forceinline__ void mask_rows(const Segment& segment, int first_key) {
    const auto limit = [&](int half) {
      const int vector = segment.share.tile.first_vector + tile_row(half);
      return segment.visible_end(p_, p_.num_heads.divide(vector));
    };
    ptx::mask(scores_, first_key, {limit(0), limit(1)});
  }

  __device__ __forceinline__ void mask_absent() {
    const uint64_t present = *reinterpret_cast<const uint64_t*>(smem_.present[turn_.index()]);
    if (__all_sync(~0U, ~present == 0)) return;
    const uint64_t own = present >> 2 * (threadIdx.x % 4);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if ((own >> (8 * (i / 4) + i % 2) & 1) == 0) scores_[i] = -kInfinity;
    }
  }

  __device__ __forceinline__ uint32_t weights_address() const {
    const int lane = threadIdx.x % 32;
    return smem_.block(turn_.index()) + kRotaryPanel * kPanelBytes +
           ptx::swizzled<128>(threadIdx.x % 128 / 32 * 16 + lane % 16, lane / 16);
  }

  __device__ __forceinline__ void finish(const Share& share, uint32_t odd) {
    smem_.factors_read.wait(odd ^ 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = ptx::row_sum(softmax_.sum[half]);
      if (threadIdx.x % 4 != 0) continue;
      smem_.factors[tile_row(half)] =
          ptx::inverse_or_zero(sum) * (share.parts > 1 ? 1 : p_.out_scale.load());
      store_lse(p_, share, tile_row(half), softmax_.reference[half] + __log2f(sum));
    }
  }

  const Args& args_;
  const RunParams& p_;
  Smem& smem_;

  uint32_t queries_[4 * kHeldSteps];
  float scores_[kBlockKeys / 2];
  Softmax<T> softmax_;
  Turn turn_;
};

}  // namespace octavo::mla::sm90
