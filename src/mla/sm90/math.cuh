// The two math warpgroups of the Hopper MLA kernel.
//
// A tile's output, 64 x 512 floats, fills the registers of both, so each keeps half of the
// channels. They score alternate blocks. Whoever scored a block passes its weights and the running
// softmax through the mailbox, and both multiply the weights by their half of the values:
//
//   first:   score 0, softmax 0, send  | values 0 | receive | values 1
//   second:  score 1 | receive | values 0 under softmax 1, send | values 1
//
// So each one's softmax hides under a product. Messages strictly alternate, which is all that keeps
// the one mailbox safe: after an odd number of blocks the second warpgroup sends an empty one.
#pragma once

#include "mla/sm90/shared.cuh"
#include "mla/sm90/store.cuh"
#include "ptx/fragment.cuh"
#include "ptx/wgmma.cuh"

namespace octavo::mla::sm90 {

// The running softmax of a lane's two rows, in base 2.
struct Softmax {
  // A row keeps its reference until a score exceeds it by this much, so most blocks need no
  // rescaling. Weights then reach 256, which both 16-bit types hold.
  static constexpr float kSlack = 8;

  float reference[2];
  float sum[2];  // This lane's share.

  // Turns scaled scores into weights.
  __device__ __forceinline__ void add(float (&scores)[32]) {
    const float tops[2] = {ptx::lane_max(scores, 0), ptx::lane_max(scores, 1)};
    if (__any_sync(~0U, tops[0] - reference[0] > kSlack || tops[1] - reference[1] > kSlack)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float top = ptx::row_max(tops[half]);
        if (top - reference[half] > kSlack) {
          sum[half] *= ptx::exp2(reference[half] - top);
          reference[half] = top;
        }
      }
    }
    const float offsets[2] = {ptx::finite_or_zero(reference[0]), ptx::finite_or_zero(reference[1])};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      scores[i] = ptx::exp2(scores[i] - offsets[ptx::half_of(i)]);
      sum[ptx::half_of(i)] += scores[i];
    }
  }
};

template <class T, Loader kLoader>
class MathWarp {
 public:
  __device__ MathWarp(const RunParams& p, Smem& smem, int group)
      : p_(p), smem_(smem), group_(group), scale_(p.logit_scale.load()) {}

  __device__ __forceinline__ void run() {
    for (count_ = 0;; ++count_) {
      // The shuffles tell the compiler that these are uniform.
      if (__shfl_sync(~0U, smem_.wait_for_segment(count_).share.tile.rows, 0) == 0) return;
      smem_.q_filled.wait(count_ % 2);
      ptx::fence_async_proxy();
      const int blocks = __shfl_sync(~0U, blocks_of(segment()), 0);
      begin_segment();
      if (group_ == 0) {
        run_first(blocks);
      } else {
        run_second(blocks);
      }
      const float sums[2] = {ptx::row_sum(softmax_.sum[0]), ptx::row_sum(softmax_.sum[1])};
      store_results<T>(p_, segment().share, group_, out_, softmax_.reference, sums);
    }
  }

 private:
  static constexpr int kFirstMailBarrier = 2;  // The loaders have barrier 1.

  static __device__ __forceinline__ int thread() { return threadIdx.x % 128; }
  __device__ __forceinline__ const Segment& segment() const {
    return smem_.segments[count_ % Smem::kSegments];
  }
  __device__ __forceinline__ int vector_of(int half) const {
    return segment().share.tile.first_vector + tile_row(half);
  }

  __device__ __forceinline__ void begin_segment() {
    // A sink is a key with no value, which the first part counts.
    const bool has_sink = p_.sinks != nullptr && segment().share.part == 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head =
          vector_of(half) - p_.num_heads.divide(vector_of(half)) * p_.num_heads.value();
      const float sink = has_sink ? p_.sinks[head] * kLog2E : -kInfinity;
      softmax_.reference[half] = out_reference_[half] = sink;
      softmax_.sum[half] = sink != -kInfinity && thread() % 4 == 0 ? 1 : 0;
    }
#pragma unroll
    for (float& value : out_) value = 0;
  }

  __device__ __forceinline__ void run_first(int blocks) {
#pragma unroll 1
    for (int block = 0; block < blocks; block += 2) {
      score<0>(block + 2 >= blocks);
      weigh<0>(block);
      ptx::narrow<T>(scores_, weights_);
      send<0>();
      issue_values<0, 0>();
      finish_values<0, 0>();
      wait_for_mail<0>();
      if (block + 1 == blocks) break;
      receive();
      issue_values<1, 0>();
      finish_values<1, 0>();
    }
  }

  __device__ __forceinline__ void run_second(int blocks) {
    if (blocks == 1) arrive(smem_.q_freed);
#pragma unroll 1
    for (int block = 1; block < blocks; block += 2) {
      score<1>(block + 2 >= blocks);
      wait_for_mail<1>();
      receive();
      issue_values<0, 1>();
      weigh<1>(block);
      ptx::pin(scores_);
      finish_values<0, 1>();
      ptx::narrow<T>(scores_, weights_);
      send<1>();
      issue_values<1, 1>();
      finish_values<1, 1>();
    }
    if (blocks % 2 == 0) return;
    wait_for_mail<1>();
    receive();
    issue_values<0, 1>();
    finish_values<0, 1>();
    post<1>();
  }

  static __device__ __forceinline__ void arrive(ptx::Barrier& barrier) {
    if (threadIdx.x % 32 == 0) barrier.arrive();
  }

  template <int kBuffer>
  __device__ __forceinline__ void score(bool frees_queries) {
    const auto q = ptx::Descriptor::at(ptx::smem_address(smem_.q));
    const auto k = ptx::Descriptor::at(ptx::smem_address(smem_.keys[kBuffer]));
    const auto issue = [&](int panel, bool accumulate) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const int offset = panel * kPanelBytes + 32 * step;
        ptx::wgmma<T>(scores_, q + offset, k + offset, accumulate || step > 0);
      }
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      smem_.filled[kBuffer][half].wait(parity_);
      if constexpr (kLoader != Loader::kTma) ptx::fence_async_proxy();
      ptx::wgmma_fence();
      if (half == 0) issue(kRotaryPanel, false);
#pragma unroll
      for (int panel = 0; panel < kHalfPanels; ++panel) issue(half * kHalfPanels + panel, true);
      ptx::wgmma_commit();
    }
    parity_ ^= 1;
    ptx::wgmma_wait<0>();
    ptx::pin(scores_);
    if (frees_queries) arrive(smem_.q_freed);
  }

  // Masks are by selection, since the scores there may be NaN.
  template <int kBuffer>
  __device__ __forceinline__ void weigh(int block) {
#pragma unroll
    for (float& score : scores_) score *= scale_;
    const int first_key = segment().key_begin + block * kBlockKeys;
    if (first_key + kBlockKeys > segment().unmasked_end) {
      const int limits[2] = {segment().visible_end(p_, p_.num_heads.divide(vector_of(0))),
                             segment().visible_end(p_, p_.num_heads.divide(vector_of(1)))};
      ptx::mask(scores_, first_key, limits);
    }
    if constexpr (kLoader != Loader::kTma) {
      if (const uint64_t present = smem_.present[kBuffer]; ~present != 0) {
        const uint64_t own = present >> 2 * (thread() % 4);
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          if ((own >> (8 * (i / 4) + i % 2) & 1) == 0) scores_[i] = -kInfinity;
        }
      }
    }
    softmax_.add(scores_);
  }

  // A warp pairs with the one that has the same rows, through a named barrier for each direction.
  template <int kSender>
  static __device__ __forceinline__ int mail_barrier() {
    return kFirstMailBarrier + 4 * kSender + thread() / 32;
  }
  template <int kSender>
  static __device__ __forceinline__ void post() {
    ptx::named_arrive(mail_barrier<kSender>(), 64);
  }
  template <int kReceiver>
  static __device__ __forceinline__ void wait_for_mail() {
    ptx::named_sync(mail_barrier<1 - kReceiver>(), 64);
  }

  template <int kSender>
  __device__ __forceinline__ void send() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      smem_.mailbox.weights[i][thread()] = {weights_[4 * i], weights_[4 * i + 1],
                                            weights_[4 * i + 2], weights_[4 * i + 3]};
    }
    smem_.mailbox.softmax[thread()] = {softmax_.reference[0], softmax_.reference[1],
                                       softmax_.sum[0], softmax_.sum[1]};
    post<kSender>();
  }

  __device__ __forceinline__ void receive() {
    const float4 state = smem_.mailbox.softmax[thread()];
    softmax_ = {{state.x, state.y}, {state.z, state.w}};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 words = smem_.mailbox.weights[i][thread()];
      weights_[4 * i] = words.x;
      weights_[4 * i + 1] = words.y;
      weights_[4 * i + 2] = words.z;
      weights_[4 * i + 3] = words.w;
    }
  }

  template <int kBuffer, int kHalf>
  __device__ __forceinline__ void issue_values() {
    const float(&reference)[2] = softmax_.reference;
    if (__any_sync(~0U, reference[0] != out_reference_[0] || reference[1] != out_reference_[1])) {
      float keep[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        keep[half] = ptx::exp2(out_reference_[half] - ptx::finite_or_zero(reference[half]));
        out_reference_[half] = reference[half];
      }
      ptx::scale_rows(out_, keep);
    }
    const auto v = ptx::Descriptor::at(ptx::smem_address(smem_.keys[kBuffer]), kPanelBytes) +
                   kHalf * kHalfBytes;
    ptx::pin(out_);
    ptx::pin(weights_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kBlockKeys / 16; ++step) {
      ptx::wgmma<T>(out_, weights_ + 4 * step, v + 16 * 128 * step, true);
    }
    ptx::wgmma_commit();
  }

  template <int kBuffer, int kHalf>
  __device__ __forceinline__ void finish_values() {
    ptx::wgmma_wait<0>();
    ptx::pin(out_);
    ptx::pin(weights_);
    arrive(smem_.freed[kBuffer][kHalf]);
  }

  const RunParams& p_;
  Smem& smem_;
  const int group_;
  const float scale_;

  float scores_[kBlockKeys / 2];
  uint32_t weights_[kBlockKeys / 4];
  float out_[kLatent / 4];
  float out_reference_[2];  // The reference that `out_` is weighted against.
  Softmax softmax_;
  uint32_t count_;
  uint32_t parity_ = 0;  // Of this warpgroup's buffer.
};

}  // namespace octavo::mla::sm90
