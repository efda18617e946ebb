// The loader of FP8 keys. A row's 128 codes of one scale group become that row of two panels. They
// land in the second, and a turn later one lane of the same warp widens them in place.
#pragma once

#include "core/cuda/floats.cuh"
#include "mla/sm90/load.cuh"

namespace octavo::mla::sm90 {

class CodeLoader : public RowLoader {
 public:
  // Of this lane's codes.
  static __device__ __forceinline__ float fetch_scale(const Args& args, const Lookup& lookup,
                                                      const Lane& lane) {
    const Plane& scales = args.run.cache.scales;
    const Lookup::Row row = lookup.row(lane.code_row());
    const char* scale =
        scales.data + sizeof(float) * lane.code_group() +
        with_layout(args, [&](auto one) { return row.offset_in<one.value>(scales); });
    const bool exists = scales.data != nullptr && row.exists();
    return exists ? __ldcg(reinterpret_cast<const float*>(scale)) : 1;
  }

  __device__ __forceinline__ void start(const Args& args, Smem& smem, Turn turn,
                                        const Lane& lane) const {
    note_present(smem, turn.index(), lane);
    copy<kScaleGroups>(args, smem, turn.index(), lane, lane.part_offset() < args.rotary_bytes);
  }
};

// Widens the warp's rows of a block that has landed.
template <class T>
class BlockWidener {
 public:
  __device__ __forceinline__ BlockWidener(const Args& args, uint32_t block, const Lane& lane)
      : args_(args), lane_(lane), row_(lane.code_address(block)) {}

  // `scale` is the block's CodeLoader::fetch_scale. It takes in the Widener's bias, which saves an
  // instruction. One that T cannot hold is split into the sum of two, so that a product is still
  // rounded only once. One that the bias makes too large is applied afterwards.
  __device__ __forceinline__ void widen(float scale) const {
    widen_rotary();
    const Pair bias = as_pair(args_.widener.bias);
    const float factor = scale * __low2float(bias);
    Pair high = as_pair(ptx::pack_pair<T>(factor, factor));
    const float rest = factor - __low2float(high);
    const bool is_exact = __all_sync(~0U, rest == 0);
    if (!is_exact) {
      if (__all_sync(~0U, fabsf(rest) < kInfinity)) {
        const Pair low = as_pair(ptx::pack_pair<T>(rest, rest));
        return widen_latent(
            [&](const Pair& bits) { return __hfma2(bits, high, __hmul2(bits, low)); });
      }
      high = bias;
    }
    widen_latent([&](const Pair& bits) { return __hmul2(bits, high); });
    if (is_exact) return;
#pragma unroll 1
    for (int chunk = 0; chunk < 2 * kChunks; ++chunk) {
      wide_chunk(chunk) = scaled(wide_chunk(chunk), scale);
    }
  }

 private:
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  static constexpr int kChunks = kScaleGroup / 16;  // Of a lane's codes.

  // Here a lane has 16 codes.
  __device__ __forceinline__ void widen_rotary() const {
    const Cache& cache = args_.run.cache;
    if (cache.rotary_dtype != cache.latent_dtype) return;
    const uint32_t row = row_ + (kRotaryPanel - 2 * lane_.code_group()) * kPanelBytes;
    const uint4 codes = chunk_at(row ^ 16 * lane_.code_group());
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 values = half == 0 ? args_.widener.eight<T>(codes.x, codes.y)
                                     : args_.widener.eight<T>(codes.z, codes.w);
      chunk_at(row ^ 32 * lane_.code_group() ^ 16 * half) =
          cache.rotary_scale == 1 ? values : scaled(values, cache.rotary_scale);
    }
  }

  static __device__ __forceinline__ Pair as_pair(uint32_t bits) {
    return reinterpret_cast<const Pair&>(bits);
  }
  static __device__ __forceinline__ uint4& chunk_at(uint32_t address) {
    return *static_cast<uint4*>(__cvta_shared_to_generic(address));
  }
  static __device__ __forceinline__ uint4 scaled(uint4 values, float scale) {
    float floats[8];
    gpu::Pack<T>::load(&values).to_floats(floats);
    for (float& value : floats) value *= scale;
    gpu::Pack<T>::from_floats(floats).store(&values);
    return values;
  }

  // Chunk c of codes lies at wide chunk 8 + c and becomes 2c and 2c + 1, so it overwrites none that
  // is still to be read.
  __device__ __forceinline__ uint4& wide_chunk(int chunk) const {
    return chunk_at((row_ ^ chunk % 8 * 16) + chunk / 8 * kPanelBytes);
  }

  template <class Multiply>
  __device__ __forceinline__ void widen_latent(const Multiply& multiply) const {
    const auto pair = [&](uint32_t extended) {
      const Pair wide = multiply(as_pair(extended * args_.widener.shift & args_.widener.fields));
      return reinterpret_cast<const uint32_t&>(wide);
    };
    const auto eight = [&](uint32_t low, uint32_t high) {
      return uint4{pair(ptx::extend_bytes<0, 1>(low)), pair(ptx::extend_bytes<2, 3>(low)),
                   pair(ptx::extend_bytes<0, 1>(high)), pair(ptx::extend_bytes<2, 3>(high))};
    };
    uint4 next = wide_chunk(kChunks);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint4 codes = next;
      if (chunk + 1 < kChunks) next = wide_chunk(kChunks + chunk + 1);
      wide_chunk(2 * chunk) = eight(codes.x, codes.y);
      wide_chunk(2 * chunk + 1) = eight(codes.z, codes.w);
    }
  }

  const Args& args_;
  const Lane& lane_;
  uint32_t row_;  // The place of the lane's first wide chunk.
};

}  // namespace octavo::mla::sm90
