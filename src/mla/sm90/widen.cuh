// The loader of FP8 keys. A row's 128 codes of one scale group become that row of two panels. They
// land in the second, and a block later the same warp widens them in place.
#pragma once

#include "core/cuda/floats.cuh"
#include "mla/sm90/load.cuh"

namespace octavo::mla::sm90 {

// Widens codes and multiplies them by a float32. That is held as the sum of two T, so that a
// product is rounded only once, and includes the Widener's bias, which saves an instruction.
template <class T>
struct ScaledWidener {
  // A larger scale would overflow with the bias.
  static constexpr float kLargestScale = 255;

  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  Pair factor;

  static __device__ __forceinline__ ScaledWidener of(const gpu::Widener& widener, float scale) {
    const float value = scale * __low2float(as_pair(widener.bias));
    return {as_pair(ptx::pack_pair<T>(value, value - static_cast<float>(static_cast<T>(value))))};
  }

  __device__ __forceinline__ uint4 eight(const gpu::Widener& widener, uint2 codes) const {
    const auto pair = [&](uint32_t extended) {
      const Pair bits = as_pair(extended * widener.shift & widener.fields);
      const Pair rest = __hmul2(bits, Pair{factor.y, factor.y});
      const Pair product = __hfma2(bits, Pair{factor.x, factor.x}, rest);
      return reinterpret_cast<const uint32_t&>(product);
    };
    return {pair(ptx::extend_bytes<0, 1>(codes.x)), pair(ptx::extend_bytes<2, 3>(codes.x)),
            pair(ptx::extend_bytes<0, 1>(codes.y)), pair(ptx::extend_bytes<2, 3>(codes.y))};
  }

 private:
  static __device__ __forceinline__ Pair as_pair(uint32_t bits) {
    return reinterpret_cast<const Pair&>(bits);
  }
};

// Where byte `offset` of a row's codes lands, in the block's first panel. cp.async is slow unless
// neighbouring chunks stay together. Odd rows swap their halves, which spreads the reads over all
// banks.
__device__ __forceinline__ uint32_t code_address(uint32_t block, int which, int offset) {
  return block + (threadIdx.x / 32 * 8 + part_row(which)) * 128 +
         (offset ^ part_row(which) % 2 * 64);
}

__device__ __forceinline__ bool has_rotary_codes(const Cache& cache) {
  return cache.rotary_dtype == cache.latent_dtype;
}

class CodeLoader : RowLoader {
 public:
  CodeLoader() = default;
  __device__ __forceinline__ CodeLoader(const Args& args, RunParams::Place own, int left)
      : RowLoader(args, own, left) {
    const Plane& scales = args.run.cache.scales;
    if (scales.data != nullptr && own.page >= 0) {
      scale_ = __ldcg(reinterpret_cast<const float*>(row_of(scales, own)) + threadIdx.x % 4);
    }
  }

  // Of group lane % 4 of the row that this lane has looked up.
  __device__ __forceinline__ float scale() const { return scale_; }

  __device__ __forceinline__ void start(const Args& args, Smem& smem, uint32_t stage) const {
    const uint32_t block = smem.block(stage);
    const int chunk = threadIdx.x % 8;
    note_present(smem, stage);
#pragma unroll 1
    for (int which = 0; which < 2; ++which) {
      const Part own = part(which);
      const uint32_t to = code_address(block, which, 16 * chunk) + kPanelBytes;
      own.copy_latent<kLatent / kScaleGroup>(args, to, 2 * kPanelBytes);
      if (chunk < 4 || !has_rotary_codes(args.run.cache)) {
        own.copy_rotary(args, chunk_address(block, which, chunk));
      }
    }
    ptx::commit_copies();
  }

 private:
  float scale_ = 0;
};

template <class Word>
__device__ __forceinline__ Word& shared_at(uint32_t address) {
  return *static_cast<Word*>(__cvta_shared_to_generic(address));
}

template <class T>
__device__ __forceinline__ uint4 scaled(uint4 values, float scale) {
  float floats[8];
  gpu::Pack<T>::load(&values).to_floats(floats);
  for (float& value : floats) value *= scale;
  gpu::Pack<T>::from_floats(floats).store(&values);
  return values;
}

// Widens row `which` of each lane's two, once it has landed. `scale` is the block's
// CodeLoader::scale.
template <class T>
__device__ __forceinline__ void widen_rows(const Args& args, uint32_t block, int which,
                                           float scale) {
  constexpr int kGroups = kLatent / kScaleGroup;
  const Cache& cache = args.run.cache;
  const uint32_t from = code_address(block, which, threadIdx.x % 8 * 8);
  const uint32_t to = chunk_address(block, which, threadIdx.x % 8);
  const auto widen = [&](uint2 codes) { return args.widener.eight<T>(codes.x, codes.y); };
  const auto widen_latent = [&](const auto& widener_of) {
    uint2 next[2] = {shared_at<uint2>(from + kPanelBytes),
                     shared_at<uint2>((from ^ 64) + kPanelBytes)};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const auto widener = widener_of(group);
      const uint2 codes[2] = {next[0], next[1]};
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (group + 1 < kGroups) {
          next[half] = shared_at<uint2>((from ^ 64 * half) + (2 * group + 3) * kPanelBytes);
        }
        shared_at<uint4>(to + (2 * group + half) * kPanelBytes) = widener(codes[half]);
      }
    }
  };
  const bool has_scales = cache.scales.data != nullptr;
  if (has_scales && __all_sync(~0U, fabsf(scale) <= ScaledWidener<T>::kLargestScale)) {
    const auto own = ScaledWidener<T>::of(args.widener, scale);
    widen_latent([&](int group) {
      const ScaledWidener<T> widener{__shfl_sync(~0U, own.factor, 4 * part_row(which) + group)};
      return [&args, widener](uint2 codes) { return widener.eight(args.widener, codes); };
    });
  } else {
    widen_latent([&](int) { return widen; });
#pragma unroll 1
    for (int panel = 0; has_scales && panel < kRotaryPanel; ++panel) {
      uint4& values = shared_at<uint4>(to + panel * kPanelBytes);
      values = scaled<T>(values, __shfl_sync(~0U, scale, 4 * part_row(which) + panel / 2));
    }
  }
  if (has_rotary_codes(cache)) {
    const uint32_t codes = chunk_address(block, which, thread() % 8 / 2) + thread() % 2 * 8;
    const uint4 values = widen(shared_at<uint2>(codes + kRotaryPanel * kPanelBytes));
    __syncwarp();
    shared_at<uint4>(to + kRotaryPanel * kPanelBytes) =
        cache.rotary_scale == 1 ? values : scaled<T>(values, cache.rotary_scale);
  }
}

}  // namespace octavo::mla::sm90
