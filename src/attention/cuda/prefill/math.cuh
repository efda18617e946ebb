// One warp's rows of an item in the portable prefill kernel.
#pragma once

#include "attention/cuda/prefill/shared.cuh"
#include "attention/cuda/row_results.cuh"
#include "attention/cuda/scores.cuh"
#include "ptx/hints.cuh"
#include "ptx/mma.cuh"

namespace octavo::attention::cuda::prefill {

template <class Cfg>
class Accumulator {
 public:
  using Scores = float[Cfg::kBands][Cfg::kKeys / 2];
  using Weights = uint32_t[Cfg::kKeys / 16][Cfg::kBands][4];

  __device__ Accumulator(const RunParams& p, Smem<Cfg>& smem, const Work& work)
      : p_(p), smem_(smem), work_(work) {}

  __device__ __forceinline__ void multiply_keys(Scores& scores, int tile_key) {
    // Before the scores exist, while there are registers to spare.
    const KeyRange plain = work_.plain;
    has_options_ = __any_sync(~0U, tile_key < plain.begin || tile_key + Cfg::kKeys > plain.end);
    if (has_options_) {
      visible_ = work_.visible<Cfg::kKeys, 2 * kBands>(p_, smem_.mask_rows, own_row(), tile_key);
    }
    const uint32_t q_row =
        ptx::smem_address(smem_.q) + KTile::at(Cfg::first_row() + lane() % 16, lane() / 16);
    const uint32_t k_row =
        ptx::smem_address(smem_.k) + KTile::at(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2);
#pragma unroll
    for (int d = 0; d < Cfg::kDim / 16; ++d) {
      uint32_t q[kBands][4];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        ptx::load_matrices(q[band], KTile::beyond(q_row, 16 * band, 2 * d));
      }
#pragma unroll
      for (int n = 0; n < Cfg::kKeys; n += 16) {
        uint32_t k[4];
        ptx::load_matrices(k, KTile::beyond(k_row, n, 2 * d));
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          ptx::mma<T>(scores[band] + n / 2, q[band], k[0], k[1]);
          ptx::mma<T>(scores[band] + n / 2 + 4, q[band], k[2], k[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void weigh(Scores& scores, int tile_key, Weights& weights) {
    if (has_options_) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        if (p_.general_logits) work_.make_logits(p_, scores[band], own_row() + 16 * band, tile_key);
        hide_all_but(scores[band], static_cast<uint32_t>(visible_ >> 32 * band));
      }
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      float keep[2];
      if (softmax_[band].add(scores[band], work_.scale, keep)) scale_rows(out_[band], keep);
#pragma unroll
      for (int n = 0; n < Cfg::kKeys / 16; ++n) narrow<T>(scores[band] + 8 * n, weights[n][band]);
    }
  }

  __device__ __forceinline__ void multiply_values(const Weights& weights) {
    const uint32_t v_row = ptx::smem_address(smem_.v) +
                           VTile::at(lane() % 16, Cfg::slice() * Cfg::kDimV / 8 + lane() / 16);
#pragma unroll
    for (int n = 0; n < Cfg::kKeys / 16; ++n) {
#pragma unroll
      for (int d = 0; d < Cfg::kDimV / 16; ++d) {
        uint32_t v[4];
        ptx::load_matrices_transposed(v, VTile::beyond(v_row, 16 * n, 2 * d));
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          ptx::mma<T>(out_[band] + 8 * d, weights[n][band], v[0], v[1]);
          ptx::mma<T>(out_[band] + 8 * d + 4, weights[n][band], v[2], v[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void store() {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const int first_row = ptx::opaque(Cfg::first_row()) + 16 * band;
      if (uniform(first_row >= work_.rows.tokens * p_.geometry.pack)) return;
      RowResults<Cfg::kDimV> results(out_[band], softmax_[band], work_.scale);
      const int unit = threadIdx.x / 32 * kBands + band;
      if (uniform(work_.splits) == 1 || merge_splits(p_, work_, unit, first_row, results)) {
        store_band(first_row, results);
      }
    }
  }

 private:
  using T = typename Cfg::T;
  using KTile = typename Cfg::KTile;
  using VTile = typename Cfg::VTile;
  static constexpr int kBands = Cfg::kBands;

  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
  static __device__ __forceinline__ int own_row() { return Cfg::first_row() + lane() / 4; }

  // Goes through the band's own queries, so that each lane stores 16 bytes of a whole row.
  __device__ __forceinline__ void store_band(int first_row,
                                             const RowResults<Cfg::kDimV>& results) const {
    // Opaque, or the addresses below would hold registers throughout the main loop.
    const uint32_t lane = ptx::opaque(threadIdx.x % 32);
    const TileRows& rows = work_.rows;
    const int first_chunk = Cfg::slice() * Cfg::kDimV / 8;
    const uint32_t band = ptx::smem_address(smem_.q) + KTile::at(first_row, first_chunk);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane / 4 + 8 * half;
      const TileRows::Row place = rows.at(p_, first_row + row);
      if (!place.exists) continue;
      const Finish finish = p_.finish(rows.pack.kv_head, place.head, results.lse[half]);
      if (lane % 4 == 0 && Cfg::slice() == 0) rows.store_lse(p_, place, finish.lse_log2);
      const float factor = results.factors[half] * finish.factor;
#pragma unroll
      for (int chunk = 0; chunk < Cfg::kDimV / 8; ++chunk) {
        const float* pair = results.out + 4 * chunk + 2 * half;
        char* to = smem_.q + KTile::at(first_row + row, first_chunk + chunk);
        reinterpret_cast<uint32_t*>(to)[lane % 4] =
            ptx::pack_pair<T>(pair[0] * factor, pair[1] * factor);
      }
    }
    __syncwarp();
    const TileRows::Row own = rows.at(p_, first_row + lane % 16);
    for_each_chunk<16, KTile, 8, Cfg::kDimV / 8>(
        band,
        {rows.address(p_.out, own) + 16 * first_chunk, __ballot_sync(~0U, own.exists),
         p_.geometry.head_dim_v / 8 - first_chunk},
        [&](uint32_t from, const char* to, bool valid) {
          const uint4 value = ptx::load_shared_16(from);
          if (valid) __stcg(reinterpret_cast<uint4*>(const_cast<char*>(to)), value);
        },
        lane);
  }

  const RunParams& p_;
  Smem<Cfg>& smem_;
  const Work& work_;
  float out_[kBands][Cfg::kDimV / 2] = {};
  Softmax softmax_[kBands];
  // Of the tile at hand.
  bool has_options_;
  uint64_t visible_;  // 16 bits for each of the lane's rows.
};

}  // namespace octavo::attention::cuda::prefill
