// A tile of query rows against a range of keys, and what masks and general logits do to its scores,
// which are in the layout of ptx/fragment.cuh.
#pragma once

#include "attention/cuda/tile_rows.cuh"

namespace octavo::attention::cuda {

// The key of a lane's score `i` in either of its rows.
__device__ __forceinline__ int key_of(int first_key, uint32_t i) {
  return first_key + static_cast<int>(2 * (threadIdx.x % 4) + i / 2 * 8 + i % 2);
}

// Which of a lane's scores in one row lie in `keys`, from the lowest bit, in a tile of kKeys keys.
template <int kKeys>
__device__ __forceinline__ uint32_t bits_in(KeyRange keys, int first_key) {
  static_assert(kKeys <= 128);
  const auto before = [&](int key) {
    const uint32_t columns = clamp_to(key - first_key, 0, kKeys);
    const int in_pair = static_cast<int>(columns % 8 - 2 * (threadIdx.x % 4));
    return __funnelshift_lc(~0U, 0, columns / 8 * 2 + clamp_to(in_pair, 0, 2));
  };
  return before(keys.end) & ~before(keys.begin);
}

// By selection, since the scores there may be NaN. `bits` has the lane's first row in its low 16
// bits, and its second in the others.
template <int N>
__device__ __forceinline__ void hide_all_but(float (&scores)[N], uint32_t bits) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if ((bits >> (16 * half_of(i) + i / 4 * 2 + i % 2) & 1) == 0) scores[i] = -kInfinity;
  }
}

// One thread describes it in shared memory. The steps that need more than `scale` read it from
// there, so that the others keep no registers for options.
struct TileWork {
  Request request;
  int request_index;
  int first_token;  // Within the request.
  TileRows rows;
  Mask mask;
  KeyRange keys;
  KeyRange plain;  // Steps within this range need no options. May end before it begins.
  LogitScale general_scale;
  float scale;  // From scores to base 2, after any options.

  // Fills in the fields after `keys`.
  __device__ __forceinline__ void settle_options(const RunParams& p) {
    const LogitScale of_head = p.general_scale(rows.pack.kv_head);
    general_scale = of_head;
    scale = p.general_logits ? 1 : of_head.scale;
    if (p.general_logits) {
      plain = {};
    } else if (request.q_len == 1) {
      plain = keys;
    } else {
      plain = keys_of_tokens(p.geometry, mask, request, first_token + rows.tokens - 1, first_token);
    }
  }

  __device__ __forceinline__ MaskRow mask_row(const RunParams& p, int row) const {
    const TileRows::Row place = rows.at(p, row);
    return place.exists ? p.mask_row(request, request_index, first_token + place.token) : MaskRow{};
  }

  // Which scores are visible in kCount rows, 8 apart, at 16 bits for each. `mask_rows` has the
  // results of mask_row if logits are general.
  template <int kKeys, int kCount>
  __device__ __forceinline__ uint64_t visible(const RunParams& p, const MaskRow* mask_rows,
                                              int first_row, int first_key) const {
    uint64_t all = 0;
#pragma unroll 1
    for (int i = 0; i < kCount; ++i) {
      const int row = first_row + 8 * i;
      const KeyRange seen =
          visible_keys(p.geometry, mask, request, first_token + p.by_pack.divide(row));
      uint32_t bits = bits_in<kKeys>({seen.begin, min(seen.end, keys.end)}, first_key);
      if (p.general_logits && mask_rows[row].first_key < first_key + kKeys) {
        const MaskRow custom = mask_rows[row];
        const int end = 32 - __clz(bits);
#pragma unroll 1
        for (int j = end - __popc(bits); j < end; ++j) {
          bits ^= (custom.allows(p.custom_mask, key_of(first_key, j)) ? 0U : 1U) << j;
        }
      }
      all |= uint64_t{bits} << 16 * i;
    }
    return all;
  }

  // Turns the products of `first_row` and the row 8 later into general logits.
  template <int N>
  __device__ __forceinline__ void make_logits(const RunParams& p, float (&scores)[N], int first_row,
                                              int first_key) const {
    const auto [factor, cap] = general_scale;
#pragma unroll
    for (float& score : scores) score *= factor;
    if (cap != 0) {
#pragma unroll
      for (float& score : scores) score = cap * tanhf(score);
    }
    if (p.alibi_slopes.data == nullptr) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const TileRows::Row row = rows.at(p, first_row + 8 * half);
      const Bias bias = row.exists ? p.bias(request, first_token + row.token, row.head) : Bias{};
      const int distance = p.geometry.position_of(key_of(first_key, 0)) - bias.position;
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        const int further = (i / 2 * 8 + i % 2) * p.geometry.dcp_world.value();
        scores[i / 2 * 4 + 2 * half + i % 2] += bias.slope * static_cast<float>(distance + further);
      }
    }
  }
};

}  // namespace octavo::attention::cuda
