// The running softmax of the portable MLA kernel.
#pragma once

#include "mla/cuda/portable/shared.cuh"
#include "ptx/fragment.cuh"

namespace octavo::mla::portable {

// Of one band. Four lanes share a row.
template <class T>
class Softmax {
 public:
  __device__ Softmax(const RunParams& p, const Segment& segment)
      : band_(warp_index() - kFirstSoftmaxWarp), scale_(p.positive_logit_scale()) {
    if (band_ >= round_up(segment.share.tile.rows, 16) / 8) band_ = -1;
    const Row row(p, segment.share.tile, index());
    visible_end_ = row.exists ? segment.visible_end(p, row.token) : 0;
  }

  // Whether this warp has a band.
  __device__ bool is_active() const { return band_ >= 0; }

  __device__ void step(Smem& smem, int first_key, uint32_t exists) {
    float scores[4] = {};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float4 share = smem.scores[warp][band_][lane_index()];
      scores[0] += share.x;
      scores[1] += share.y;
      scores[2] += share.z;
      scores[3] += share.w;
    }
    float top = top_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = 2 * (lane_index() % 4) + i % 2 + 8 * (i / 2);
      if (first_key + key >= visible_end_ || (exists >> key & 1) == 0) scores[i] = -kInfinity;
      top = fmaxf(top, scores[i]);
    }
    top = ptx::row_max(top);
    const float keep = top == top_ ? 1 : ptx::exp2((top_ - top) * scale_);
    top_ = top;
    sum_ *= keep;
#pragma unroll
    for (float& score : scores) {
      score = ptx::exp2((score - ptx::finite_or_zero(top)) * scale_);
      sum_ += score;
    }
    smem.weights[band_][lane_index()] = {ptx::pack_pair<T>(scores[0], scores[1]),
                                         ptx::pack_pair<T>(scores[2], scores[3]), keep};
  }

  // Writes the LSEs, and posts the factors that normalise the rows.
  __device__ void finish(const RunParams& p, const Share& share, Smem& smem) const {
    const Row row(p, share.tile, index());
    const float own = top_ * scale_;
    const bool has_sink = p.sinks != nullptr && share.part == 0;
    const float sink = has_sink ? p.sinks[row.head] * kLog2E : -kInfinity;
    const float top = ptx::finite_or_zero(fmaxf(own, sink));
    const float keep = ptx::exp2(__fsub_rn(own, top));
    const float sum = ptx::row_sum(sum_) * keep + ptx::exp2(sink - top);
    smem.weights[band_][lane_index()].factor = keep * ptx::inverse_or_zero(sum);
    if (!row.exists || lane_index() % 4 != 0) return;
    const float lse = top + __log2f(sum);
    if (share.parts > 1) {
      partial_of(p.workers, slot_of(blockIdx.x, share.part))[kTileRows * kLatent + index()] = lse;
    } else if (p.lse.data != nullptr) {
      *reinterpret_cast<float*>(p.lse.at(row.token, row.head)) = lse * p.lse_scale;
    }
  }

 private:
  __device__ int index() const { return 8 * max(band_, 0) + lane_index() / 4; }

  int band_;
  float scale_;
  int visible_end_;
  float top_ = -kInfinity;
  float sum_ = 0;
};

}  // namespace octavo::mla::portable
