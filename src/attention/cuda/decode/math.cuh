// One warp's attention over its keys of a segment.
//
// An FP8 tile is read as if it held 16-bit elements, and widened in registers. So of each 16
// channels a lane gets four neighbours, where mma expects two pairs that lie 8 apart. Queries are
// read in that same order, and the output is put back in order when it is published.
#pragma once

#include "attention/cuda/decode/shared.cuh"
#include "attention/cuda/scores.cuh"
#include "ptx/barrier.cuh"
#include "ptx/mma.cuh"

namespace octavo::attention::cuda::decode {

// Spreads the rows that a half-warp publishes at once over the banks.
__device__ __forceinline__ int spread(int row, int column) { return column ^ (row & 3) << 3; }

template <class Cfg>
class Accumulator {
 public:
  __device__ Accumulator(const KernelArgs& args, Smem<Cfg>& smem)
      : p_(args.run), widener_(args.widener), smem_(smem) {}

  // A block-wide barrier must follow.
  __device__ __forceinline__ void begin(const Mask& mask, int q_stage) {
    const Work& work = smem_.works[q_stage];
    const Request& request = work.segment.request;
    const TileRows rows = rows_of(p_, work.segment);
    scale_ = p_.logit_scale(rows.pack.kv_head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const TileRows::Row row = rows.at(p_, lane() / 4 + 8 * half);
      const KeyRange seen = visible_keys(p_.geometry, mask, request, row.token);
      // Idle rows see all keys, which spares a step the mask.
      keys_[half] = work.keys;
      if (row.exists) keys_[half] = {seen.begin, min(seen.end, work.keys.end)};
    }
    if (p_.general_logits) [[unlikely]] {
      general_scale_ = p_.general_scale(rows.pack.kv_head);
      scale_ = 1;
      if (threadIdx.x < kDecodeRows) {
        const TileRows::Row row = rows.at(p_, threadIdx.x);
        smem_.biases[threadIdx.x] = row.exists ? p_.bias(request, row.token, row.head) : Bias{};
        smem_.mask_rows[threadIdx.x] =
            row.exists ? p_.mask_row(request, work.segment.request_index, row.token) : MaskRow{};
      }
    }
  }

  __device__ __forceinline__ void load_queries(const char* tile) {
#pragma unroll
    for (int d = 0; d < Cfg::kDim / 16; ++d) {
      const int chunk = slice<Cfg>() * Cfg::kDim / 8 + 2 * d;
      if constexpr (Cfg::kFp8) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const char* from = tile + Cfg::QTile::at(lane() / 4 + 8 * half, chunk + lane() / 2 % 2);
          const uint2 four = reinterpret_cast<const uint2*>(from)[lane() % 2];
          q_[d][half] = four.x;
          q_[d][half + 2] = four.y;
        }
      } else {
        ptx::load_matrices(
            q_[d], ptx::smem_address(tile) + Cfg::QTile::at(lane() % 16, chunk + lane() / 16));
      }
    }
  }

  __device__ __forceinline__ void add(int stage, int first_key) {
    const auto& tiles = smem_.ring[warp()][stage].tiles;
    Scores scores = {};
    multiply_keys(ptx::smem_address(tiles.k), scores);
    if constexpr (Cfg::kSlices > 1) add_up_slices(stage, scores);
    const bool at_edge = first_key < max(keys_[0].begin, keys_[1].begin) ||
                         first_key + Cfg::kKeys > min(keys_[0].end, keys_[1].end);
    if (p_.general_logits) [[unlikely]] {
      apply_options(scores, first_key);
    } else if (__any_sync(~0U, at_edge)) {
      hide_all_but(scores, bits_in<Cfg::kKeys>(keys_[0], first_key) |
                               bits_in<Cfg::kKeys>(keys_[1], first_key) << 16);
    }
    exponentiate(scores);
    multiply_values(ptx::smem_address(tiles.v), scores);
    // The others of the crew have read this slot's products.
    if constexpr (Cfg::kSlices > 1) sync_crew();
  }

  // Leaves the results in the slot just consumed.
  __device__ __forceinline__ void publish(int stage, int num_rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane() / 4 + 8 * half;
      const float sum = row_sum(sum_[half]);
      if (row >= num_rows) continue;
      if (lane() % 4 == 0 && slice<Cfg>() == 0) {
        smem_.top_and_sum[row][crew<Cfg>()] = {top_[half], sum};
      }
      const auto put = [&](int column, float first, float second) {
        float* to = &smem_.ring[warp()][stage].out[row][spread(row, column)];
        *reinterpret_cast<float2*>(to) = {first, second};
      };
#pragma unroll
      for (int d = 0; d < Cfg::kDimV / 16; ++d) {
        const float* own = out_ + 8 * d + 2 * half;
        if constexpr (Cfg::kFp8) {
          put(16 * d + 4 * (lane() % 4), own[0], own[4]);
          put(16 * d + 4 * (lane() % 4) + 2, own[1], own[5]);
        } else {
          put(16 * d + 2 * (lane() % 4), own[0], own[1]);
          put(16 * d + 2 * (lane() % 4) + 8, own[4], own[5]);
        }
      }
    }
  }

  // From the published maxima to base-2 logits.
  __device__ float scale() const { return scale_; }

 private:
  using T = typename Cfg::T;
  using Scores = float[Cfg::kKeys / 2];
  static_assert(!Cfg::kFp8 || Cfg::kKeys == 32, "each lane names one row for ldmatrix");

  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }

  static __device__ __forceinline__ void sync_crew() {
    ptx::named_sync(1 + crew<Cfg>(), 32 * Cfg::kSlices);
  }

  __device__ __forceinline__ void multiply_keys(uint32_t tile, Scores& scores) const {
    using Layout = typename Cfg::KTile;
#pragma unroll
    for (int d = 0; d < Cfg::kDim / 16; ++d) {
      uint32_t k[4];
      if constexpr (Cfg::kFp8) {
        ptx::load_matrices(k, tile + Layout::at(lane(), d));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          ptx::mma<T>(scores + 4 * j, q_[d], widener_.pair<T, 0, 1>(k[j]),
                      widener_.pair<T, 2, 3>(k[j]));
        }
      } else {
#pragma unroll
        for (int n = 0; n < Cfg::kKeys; n += 16) {
          ptx::load_matrices(
              k, tile + Layout::at(n + lane() % 8 + lane() / 16 * 8, 2 * d + lane() / 8 % 2));
          ptx::mma<T>(scores + n / 2, q_[d], k[0], k[1]);
          ptx::mma<T>(scores + n / 2 + 4, q_[d], k[2], k[3]);
        }
      }
    }
  }

  // Every warp of the crew adds in the same order, and so gets the same bits.
  __device__ __forceinline__ void add_up_slices(int stage, Scores& scores) const {
    __syncwarp();
#pragma unroll
    for (int j = 0; j < Cfg::kKeys / 8; ++j) {
      float* four = scores + 4 * j;
      smem_.ring[warp()][stage].products[j][lane()] = {four[0], four[1], four[2], four[3]};
      four[0] = four[1] = four[2] = four[3] = 0;
    }
    sync_crew();
#pragma unroll
    for (int other = 0; other < Cfg::kSlices; ++other) {
#pragma unroll
      for (int j = 0; j < Cfg::kKeys / 8; ++j) {
        const float4 four =
            smem_.ring[crew<Cfg>() * Cfg::kSlices + other][stage].products[j][lane()];
        scores[4 * j] += four.x;
        scores[4 * j + 1] += four.y;
        scores[4 * j + 2] += four.z;
        scores[4 * j + 3] += four.w;
      }
    }
  }

  __device__ __forceinline__ void apply_options(Scores& scores, int first_key) const {
    const int row = lane() / 4;
    const auto bias = [&](int half) { return smem_.biases[row + 8 * half]; };
    make_logits(p_, scores, general_scale_, bias, first_key);
    const auto bits = [&](int half) {
      return bits_allowed<Cfg::kKeys>(p_, keys_[half], smem_.mask_rows[row + 8 * half], first_key);
    };
    hide_all_but(scores, bits(0) | bits(1) << 16);
  }

  __device__ __forceinline__ void exponentiate(Scores& scores) {
    float keep[2];
    float offset[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float new_top = fmaxf(top_[half], row_max(lane_max(scores, half)));
      offset[half] = finite_or_zero(new_top);
      keep[half] = ptx::exp2((top_[half] - offset[half]) * scale_);
      top_[half] = new_top;
      sum_[half] *= keep[half];
    }
#pragma unroll
    for (int i = 0; i < Cfg::kKeys / 2; ++i) {
      scores[i] = ptx::exp2((scores[i] - offset[half_of(i)]) * scale_);
      sum_[half_of(i)] += scores[i];
    }
    scale_rows(out_, keep);
  }

  __device__ __forceinline__ void multiply_values(uint32_t tile, const Scores& scores) {
    using Layout = typename Cfg::VTile;
    uint32_t weights[Cfg::kKeys / 16][4];
#pragma unroll
    for (int n = 0; n < Cfg::kKeys / 16; ++n) narrow<T>(scores + 8 * n, weights[n]);
#pragma unroll
    for (int d = 0; d < Cfg::kDimV / 16; ++d) {
      uint32_t v[4];
      if constexpr (Cfg::kFp8) ptx::load_matrices_transposed(v, tile + Layout::at(lane(), d));
#pragma unroll
      for (int n = 0; n < Cfg::kKeys / 16; ++n) {
        if constexpr (Cfg::kFp8) {
          // A word holds an even and an odd channel of one key, then of the next.
          ptx::mma<T>(out_ + 8 * d, weights[n], widener_.pair<T, 0, 2>(v[2 * n]),
                      widener_.pair<T, 0, 2>(v[2 * n + 1]));
          ptx::mma<T>(out_ + 8 * d + 4, weights[n], widener_.pair<T, 1, 3>(v[2 * n]),
                      widener_.pair<T, 1, 3>(v[2 * n + 1]));
        } else {
          ptx::load_matrices_transposed(
              v, tile + Layout::at(16 * n + lane() % 16, 2 * d + lane() / 16));
          ptx::mma<T>(out_ + 8 * d, weights[n], v[0], v[1]);
          ptx::mma<T>(out_ + 8 * d + 4, weights[n], v[2], v[3]);
        }
      }
    }
  }

  const RunParams& p_;
  const gpu::Widener& widener_;
  Smem<Cfg>& smem_;

  uint32_t q_[Cfg::kDim / 16][4];
  float out_[Cfg::kDimV / 2] = {};
  float top_[2] = {-kInfinity, -kInfinity};
  float sum_[2] = {};
  float scale_;
  KeyRange keys_[2];
  LogitScale general_scale_;
};

}  // namespace octavo::attention::cuda::decode
