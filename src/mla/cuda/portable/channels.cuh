// The two products of the portable MLA kernel, and its results, in one warp's channels of a tile.
#pragma once

#include "core/cuda/floats.cuh"
#include "mla/cuda/merge.cuh"
#include "mla/cuda/portable/shared.cuh"
#include "ptx/fragment.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace octavo::mla::portable {

template <class T>
class Channels {
 public:
  // Reads element by element, which serves any alignment.
  __device__ Channels(const RunParams& p, const Tile& tile) : mmas_(ceil_div(tile.rows, 16)) {
    const int column = 2 * (lane_index() % 4);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const Row row(p, tile, 8 * band + lane_index() / 4);
#pragma unroll
      for (int slice = 0; slice <= kSlices; ++slice) {
        const bool is_rotary = slice == kSlices;
        const auto* from = reinterpret_cast<const uint16_t*>(
            (is_rotary ? p.q_rotary : p.q_latent).at(row.token, row.head));
        from += column + (is_rotary ? 16 * warp_index() : kChannels * warp_index() + 16 * slice);
        const bool exists = row.exists && (!is_rotary || takes_rotary(p));
        q_[band / 2][slice][band % 2] = exists ? from[0] | uint32_t{from[1]} << 16 : 0;
        q_[band / 2][slice][band % 2 + 2] = exists ? from[8] | uint32_t{from[9]} << 16 : 0;
      }
    }
  }

  __device__ void post_scores(const RunParams& p, const Stage& stage,
                              float4 (&posted)[kBands][32]) const {
    const int lane = lane_index();
    const uint32_t address =
        ptx::smem_address(stage[lane % 8 + lane / 16 * 8].latent + lane / 8 % 2);
    float scores[kBands / 2][8] = {};
    const auto add = [&](int slice) {
      uint32_t keys[4];
      ptx::load_matrices(keys, address + 32 * slice);
#pragma unroll
      for (int m = 0; m < kBands / 2; ++m) {
        if (m >= mmas_) break;
        ptx::mma<T>(scores[m], q_[m][slice], keys[0], keys[1]);
        ptx::mma<T>(scores[m] + 4, q_[m][slice], keys[2], keys[3]);
      }
    };
    if (takes_rotary(p)) {
      add(kSlices);
#pragma unroll
      for (int i = 0; i < 4 * kBands; ++i) scores[i / 8][i % 8] *= p.cache.rotary_scale;
    }
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) add(slice);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const float* own = scores[band / 2] + 2 * (band % 2);
      if (band / 2 < mmas_) posted[band][lane] = {own[0], own[1], own[4], own[5]};
    }
  }

  __device__ void add_values(const Stage& stage, const Weights (&posted)[kBands][32]) {
    const int lane = lane_index();
    const uint32_t address = ptx::smem_address(stage[lane % 16].latent + lane / 16);
    uint32_t values[kSlices][4];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      ptx::load_matrices_transposed(values[slice], address + 32 * slice);
    }
#pragma unroll
    for (int m = 0; m < kBands / 2; ++m) {
      if (m >= mmas_) break;
      const Weights upper = posted[2 * m][lane];
      const Weights lower = posted[2 * m + 1][lane];
      if (__any_sync(~0U, upper.factor != 1 || lower.factor != 1)) {
        ptx::scale_rows(out_[m], {upper.factor, lower.factor});
      }
      const uint32_t weights[4] = {upper.low, lower.low, upper.high, lower.high};
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        ptx::mma<T>(out_[m] + 8 * slice, weights, values[slice][0], values[slice][1]);
        ptx::mma<T>(out_[m] + 8 * slice + 4, weights, values[slice][2], values[slice][3]);
      }
    }
  }

  // The posted factors normalise the rows.
  __device__ void store(const RunParams& p, const Share& share,
                        const Weights (&posted)[kBands][32]) const {
    const int column = kChannels * warp_index() + 2 * (lane_index() % 4);
    const float scale = share.parts == 1 ? p.out_scale.load() : 1;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const int index = 8 * band + lane_index() / 4;
      const Row row(p, share.tile, index);
      if (!row.exists) continue;
      const float factor = posted[band][lane_index()].factor * scale;
      float4* quad =
          cuda::own_quad(partial_of(p.workers, slot_of(blockIdx.x, share.part)), index, column);
      T* out = reinterpret_cast<T*>(p.out.at(row.token, row.head));
#pragma unroll
      for (int i = 0; i < kChannels / 8; ++i) {
        const float* own = out_[band / 2] + 4 * i + 2 * (band % 2);
        const float2 pair{own[0] * factor, own[1] * factor};
        if (share.parts > 1) {
          reinterpret_cast<float2*>(quad + i / 2 * 32)[i % 2] = pair;
        } else {
          out[column + 8 * i] = gpu::from_float<T>(pair.x);
          out[column + 8 * i + 1] = gpu::from_float<T>(pair.y);
        }
      }
    }
  }

 private:
  int mmas_;                                // Those that have rows.
  uint32_t q_[kBands / 2][kSlices + 1][4];  // The last slice is rotary.
  float out_[kBands / 2][kChannels / 2] = {};
};

}  // namespace octavo::mla::portable
