// The products of bfloat16 with FP8 keys in the MLA kernel for few query vectors. Codes are widened
// in registers, and block scales multiply the sums or the weights, so no key is rounded.
//
// ldmatrix takes two codes for one element. So of each 16 channels, the lane that mma expects to
// have 2c, 2c + 1, 2c + 8 and 2c + 9 has 4c to 4c + 3, in the queries and in the output too.
#pragma once

#include "mla/sm90/few/shared.cuh"
#include "ptx/hints.cuh"
#include "ptx/mma.cuh"

namespace octavo::mla::few {

// Widening sets the pace, so it only moves bits, and leaves a key too small by the Widener's bias
// of up to 2^120. The other operand is lifted instead, which keeps the sums far from underflow.
inline constexpr float kQueryLift = 0x1p64F;
inline constexpr float kWeightLift = 0x1p90F;

template <int kLow, int kHigh>
__device__ __forceinline__ uint32_t tiny_pair(const gpu::Widener& widener, uint32_t codes) {
  return ptx::extend_bytes<kLow, kHigh>(codes) * widener.shift & widener.fields;
}

// What turns the products of tiny pairs and a lifted operand into the true ones.
__device__ __forceinline__ float correction(const gpu::Widener& widener, float lift) {
  return __uint_as_float(widener.bias << 16) * (1 / lift);
}

// Channels 4c to 4c + 3 of each 16, from rows of 16-bit elements.
template <int kPitch>
__device__ __forceinline__ uint2 four_channels(const char* rows, int row, int first_channel) {
  const uint32_t first = ptx::swizzled<kPitch>(row, lane() % 4 / 2) + lane() % 2 * 8;
  return *reinterpret_cast<const uint2*>(rows + moved_on(first, 2 * first_channel));
}

__device__ __forceinline__ void load_queries_for_codes(const char* slot, Queries& queries) {
  const auto lifted = [](uint32_t pair) {
    const __nv_bfloat162 product =
        reinterpret_cast<const __nv_bfloat162&>(pair) * __float2bfloat162_rn(kQueryLift);
    return reinterpret_cast<const uint32_t&>(product);
  };
  const int row = ptx::opaque(lane() / 4);
#pragma unroll
  for (int i = 0; i < kWidth / 16; ++i) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 pairs = four_channels<kQueryBytes>(slot, row + 8 * half, 16 * i);
      queries[i][half] = lifted(pairs.x);
      queries[i][2 + half] = lifted(pairs.y);
    }
  }
}

// The queries' products with 8 keys from `first_row` of a slot.
template <class Cfg>
__device__ __forceinline__ void score_codes(const Args& args, const Smem<Cfg>& smem,
                                            SlotTurn<Cfg> turn, int first_row,
                                            const Queries& queries, float (&scores)[4]) {
  using T = typename Cfg::T;
  const uint32_t first =
      smem.slot(turn) + ptx::swizzled<Cfg::kKeyBytes>(first_row + lane() % 8, lane() / 8);
  const auto add_64_channels = [&](int channel, float* sums) {
    uint32_t codes[4];
    ptx::load_matrices(codes, moved_on(first, channel));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::mma<T>(sums, queries[channel / 16 + i], tiny_pair<0, 1>(args.widener, codes[i]),
                  tiny_pair<2, 3>(args.widener, codes[i]));
    }
  };
  const float factor = correction(args.widener, kQueryLift);
  float rotary[4] = {};
  if (args.rotary_bytes == kRotary) {
    add_64_channels(kLatent, rotary);
    for (float& value : rotary) value *= args.run.cache.rotary_scale;
  } else {
#pragma unroll
    for (int i = 0; i < kRotary / 16; ++i) {
      const uint2 pairs = four_channels<Cfg::kKeyBytes>(smem.ring[turn.index] + kLatent,
                                                        first_row + lane() / 4, 16 * i);
      ptx::mma<T>(rotary, queries[kLatent / 16 + i], pairs.x, pairs.y);
    }
  }
  for (int i = 0; i < 4; ++i) {
    scores[i] = rotary[i] * (args.rotary_bytes == kRotary ? factor : 1 / kQueryLift);
  }
  // Two groups at a time: the queries leave no registers for more.
#pragma unroll
  for (int group = 0; group < kScaleGroups; group += 2) {
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      add_64_channels((group + i % 2) * kScaleGroup + i / 2 * 64, sums[i % 2]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4& all = smem.scales[turn.index][first_row + 2 * (lane() % 4) + i % 2];
      const float2 scales = reinterpret_cast<const float2*>(&all)[group / 2];
      scores[i] += (sums[0][i] * scales.x + sums[1][i] * scales.y) * factor;
    }
  }
}

// A value warp's codes of one slot, which share a scale in each key.
template <class Cfg>
class CodeValues {
 public:
  __device__ __forceinline__ void load(const Smem<Cfg>& smem, SlotTurn<Cfg> turn) {
    static_assert(kWarpChannels == kScaleGroup);
    const uint32_t first = smem.slot(turn) + group_warp() * kWarpChannels +
                           ptx::swizzled<Cfg::kKeyBytes>(lane() % 16, lane() / 16);
#pragma unroll
    for (int i = 0; i < kWarpChannels / 32; ++i) {
      ptx::load_matrices_transposed(codes_[i], moved_on(first, 32 * i));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4& scales = smem.scales[turn.index][i / 2 * 8 + 2 * (lane() % 4) + i % 2];
      scales_[i] = reinterpret_cast<const float*>(&scales)[group_warp()] * kWeightLift;
    }
  }

  // Of each 16 channels, the even ones make the first 8 columns of `out`.
  __device__ __forceinline__ void add_to(const Args& args, const float* weights,
                                         float (&out)[kWarpChannels / 2]) const {
    using T = typename Cfg::T;
    uint32_t scaled[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scaled[i] = ptx::pack_pair<T>(weights[2 * i] * scales_[i / 2 * 2],
                                    weights[2 * i + 1] * scales_[i / 2 * 2 + 1]);
    }
    const gpu::Widener& widener = args.widener;
#pragma unroll
    for (int i = 0; i < kWarpChannels / 16; ++i) {
      const uint32_t* codes = codes_[i / 2] + i % 2 * 2;
      ptx::mma<T>(out + 8 * i, scaled, tiny_pair<0, 2>(widener, codes[0]),
                  tiny_pair<0, 2>(widener, codes[1]));
      ptx::mma<T>(out + 8 * i + 4, scaled, tiny_pair<1, 3>(widener, codes[0]),
                  tiny_pair<1, 3>(widener, codes[1]));
    }
  }

  // Gives `out` the usual order and size.
  static __device__ __forceinline__ void finish(const Args& args, float (&out)[kWarpChannels / 2]) {
    const float factor = correction(args.widener, kWeightLift);
#pragma unroll
    for (int i = 0; i < kWarpChannels / 4; i += 2) {
      float* own = out + i / 4 * 8 + i % 4;
      const float had[2][2] = {{own[0], own[4]}, {own[1], own[5]}};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int owner = j / 2 * 2 + lane() % 4 / 2;
        const float first = __shfl_sync(~0U, had[0][j % 2], owner, 4);
        const float second = __shfl_sync(~0U, had[1][j % 2], owner, 4);
        own[j / 2 * 4 + j % 2] = (lane() % 2 == 0 ? first : second) * factor;
      }
    }
  }

 private:
  uint32_t codes_[kWarpChannels / 32][4];
  float scales_[4];  // Of this lane's keys.
};

}  // namespace octavo::mla::few
