// The score warpgroup of the Hopper MLA kernel: multiplies the queries, which it keeps in
// registers, by each block of keys, and turns the scores into weights for the value warps. It also
// finds the block's segments.
#pragma once

#include "mla/sm90/meeting.cuh"
#include "mla/sm90/softmax.cuh"
#include "mla/sm90/store.cuh"
#include "ptx/fragment.cuh"
#include "ptx/wgmma.cuh"

namespace octavo::mla::sm90 {

template <class T, Loader kLoader>
class ScoreWarp {
 public:
  __device__ ScoreWarp(const Args& args, Smem& smem) : p_(args.run), smem_(smem) {}

  __device__ __forceinline__ void run() {
    const float scale = ptx::uniform(p_.positive_logit_scale());
    uint32_t odd = 0;
    for (SegmentTurn place;; place = place.next(), odd ^= 1) {
      if (thread() == kValueThreads) find_segments(place.index());
      __syncwarp();
      const Segment& segment = smem_.wait_for_segment(place);
      if (segment.share.parts > 1 && thread() == kValueThreads + kScoreThreads - 1) {
        Meeting(p_.workers, segment.share).prepare();
      }
      __syncwarp();
      smem_.wait_for_block(turn_);
      if (__all_sync(~0U, segment.share.tile.rows == 0)) return announce(turn_.index());
      take_queries();
      softmax_ = {};
      weigh_blocks(segment, scale);
      finish(segment.share, odd);
      announce(turn_.previous_index());
    }
  }

 private:
  static constexpr int kHeldSteps = kLatent / 16 - 1;

  // Leaves the last block's weights unannounced.
  //
  // From the end of one block's scores to the start of the next, the tensor cores have only the
  // values' product to do, so the usual path takes a single vote and no branch but the loop's.
  // Given to the value warps at once, the weights would have them compete with the next scores, and
  // the tensor cores would idle under the next softmax. That measured 12% slower.
  __device__ __forceinline__ void weigh_blocks(const Segment& segment, float scale) {
    const int key_end = scalar(segment.key_end);
    const int unmasked_end = scalar(segment.unmasked_end);
    int key = scalar(segment.key_begin);
    bool settled = false;
    bool held_back = false;
    smem_.wait_for_block(turn_);
#pragma unroll 1
    for (;;) {
      const uint32_t stage = turn_.index();
      issue_scores(stage);
      if (held_back) announce(turn_.previous_index());
      turn_ = turn_.next();
      key += kBlockKeys;
      const bool is_unusual = !settled || key > unmasked_end || !has_all_keys(stage);
      const uint32_t weights = weights_address(stage);
      note_halvings(stage, 0);
      await_scores();

      if (is_unusual) [[unlikely]] {
        if (key > unmasked_end) mask_rows(segment, key - kBlockKeys);
        if (!has_all_keys(stage)) mask_absent(stage);
      }
      bool fits = false;
      float added[2] = {};
      if (settled) [[likely]] {
        fits =
            softmax_.try_weights(scores_, scale, weights, added, [&] { held_back = is_filled(); });
        if (__all_sync(~0U, fits && held_back && key < key_end)) [[likely]] {
          softmax_.accept(added);
          held_back = true;
          continue;
        }
      }
      if (__all_sync(~0U, fits)) {
        softmax_.accept(added);
      } else {
        note_halvings(stage, softmax_.move_references(scores_, scale));
        softmax_.weigh(scores_, scale, weights);
        settled = softmax_.is_settled();
      }
      if (key >= key_end) return;
      held_back = __all_sync(~0U, is_filled());
      if (!held_back) {
        announce(stage);
        smem_.wait_for_block(turn_);
      }
    }
  }

  // Widened keys come only once the weights before them have been taken.
  __device__ __forceinline__ bool is_filled() const {
    return kLoader != Loader::kWiden && smem_.filled[turn_.index()].has_ended(turn_.parity());
  }

  __device__ __forceinline__ void note_halvings(uint32_t stage, uint32_t halvings) {
    smem_.halvings[stage][threadIdx.x % 128 / 4] = halvings;
  }

  // Makes sure of the segment at `first`, and of those that the loads reach while it lasts. Goes
  // further while its queries have not landed, since the warps would only wait.
  __device__ __forceinline__ void find_segments(uint32_t first) {
    uint32_t index = first;
#pragma unroll 1
    for (int i = 0, stages = 0; i <= kSegmentsAhead; ++i, index = (index + 1) % kSegments) {
      if (stages > kStages && smem_.filled[turn_.index()].has_ended(turn_.parity())) break;
      Segment& segment = smem_.segments[index];
      if (index == smem_.unannounced) {
        if (!smem_.walk.next(p_, segment)) segment = {};
        smem_.bad_keys[index] = -1;
        smem_.segment_ready[index].arrive();
        smem_.unannounced = (index + 1) % kSegments;
      }
      if (segment.share.tile.rows == 0) break;
      if (i > 0) stages += 1 + blocks_of(segment);
    }
  }

  // From their stage to registers, except for the steps that stay in shared memory.
  __device__ __forceinline__ void take_queries() {
    const uint32_t index = thread();
    const int row = index % 128 / 32 * 16 + index % 16;
    const uint32_t own = ptx::swizzled<128>(row, index % 32 / 16);
    const auto read = [&](uint32_t(&operand)[4], int step) {
      ptx::load_matrices(
          operand, smem_.block(turn_.index()) + (own ^ step % 4 * 32) + step / 4 * kPanelBytes);
    };
    uint32_t spare[1 + kRotary / 16][4];
#pragma unroll
    for (int i = 0; i <= kRotary / 16; ++i) read(spare[i], kHeldSteps + i);
    ptx::store_matrices(ptx::smem_address(smem_.q_strip) + 16 * (index % 32 / 16 * kTileRows + row),
                        spare[0]);
#pragma unroll
    for (int step = 0; step < kRotary / 16; ++step) {
      ptx::store_matrices(ptx::smem_address(smem_.q_rotary) + (own ^ 32 * step), spare[1 + step]);
    }
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      uint32_t operand[4];
      read(operand, step);
      for (int i = 0; i < 4; ++i) queries_[4 * step + i] = operand[i];
    }
    announce(turn_.index());
    turn_ = turn_.next();
    ptx::named_sync(kScoreBarrier, kScoreThreads);
  }

  __device__ __forceinline__ void announce(uint32_t stage) {
    ptx::fence_async_proxy();
    __syncwarp();
    smem_.weighed[stage].arrive();
  }

  __device__ __forceinline__ void issue_scores(uint32_t stage) {
    const auto q = ptx::Descriptor::at(ptx::smem_address(smem_.q_rotary));
    const auto k = ptx::Descriptor::at(smem_.block(stage));
    if constexpr (kLoader != Loader::kTma) ptx::fence_async_proxy();
    ptx::pin(queries_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kRotary / 16; ++step) {
      ptx::wgmma<T>(scores_, q + 32 * step, k + (kRotaryPanel * kPanelBytes + 32 * step), step > 0);
    }
    const auto latent = [&](int step) { return k + (step / 4 * kPanelBytes + step % 4 * 32); };
    ptx::wgmma<T>(scores_, ptx::Strip{ptx::smem_address(smem_.q_strip)}, latent(kHeldSteps), true);
    ptx::wgmma_commit();
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      ptx::wgmma<T, ptx::Major::kK>(scores_, queries_ + 4 * step, latent(step), true);
    }
    ptx::wgmma_commit();
  }

  // Every warp must be past the first group: the weights will overwrite the rotary panel, and the
  // next queries those in shared memory.
  __device__ __forceinline__ void await_scores() {
    ptx::wgmma_wait<1>();
    ptx::named_sync(kScoreBarrier, kScoreThreads);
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

  __device__ __forceinline__ uint64_t present(uint32_t stage) const {
    return *reinterpret_cast<const uint64_t*>(smem_.present[stage]);
  }
  __device__ __forceinline__ bool has_all_keys(uint32_t stage) const {
    return kLoader == Loader::kTma || __all_sync(~0U, ~present(stage) == 0);
  }

  __device__ __forceinline__ void mask_absent(uint32_t stage) {
    const uint64_t own = present(stage) >> 2 * (threadIdx.x % 4);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if ((own >> (8 * (i / 4) + i % 2) & 1) == 0) scores_[i] = -kInfinity;
    }
  }

  __device__ __forceinline__ uint32_t weights_address(uint32_t stage) const {
    const int lane = threadIdx.x % 32;
    return smem_.block(stage) + kRotaryPanel * kPanelBytes +
           ptx::swizzled<128>(threadIdx.x % 128 / 32 * 16 + lane % 16, lane / 16);
  }

  // A sink is a key with no value, which the first part counts. As a reference it could make all
  // the weights too small for a __half.
  __device__ __forceinline__ void finish(const Share& share, uint32_t odd) {
    const bool has_sink = p_.sinks != nullptr && share.part == 0;
    smem_.factors_read.wait(odd ^ 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = ptx::row_sum(softmax_.sum[half]);
      if (threadIdx.x % 4 != 0) continue;
      float top = softmax_.reference[half];
      float factor = share.parts > 1 ? 1 : p_.out_scale.load();
      if (has_sink) {
        const int head = p_.vector_at(share.tile.first_vector + tile_row(half)).head;
        const float sink = p_.sinks[head] * kLog2E;
        top = fmaxf(top, sink);
        const float kept = ptx::exp2(softmax_.reference[half] - ptx::finite_or_zero(top));
        sum = sum * kept + ptx::exp2(sink - ptx::finite_or_zero(top));
        factor *= kept;
      }
      smem_.factors[tile_row(half)] = ptx::inverse_or_zero(sum) * factor;
      store_lse(p_, share, tile_row(half), top + __log2f(sum));
    }
  }

  const RunParams& p_;
  Smem& smem_;

  uint32_t queries_[4 * kHeldSteps];
  float scores_[kBlockKeys / 2];
  Softmax<T> softmax_;
  Turn turn_;
};

}  // namespace octavo::mla::sm90
