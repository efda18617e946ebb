// The loader of FP8 keys. Four lanes read a row of a panel, so a lane has a part in two rows. It
// holds half a block in registers, and refills each register as soon as it has widened it.
#pragma once

#include "mla/sm90/load.cuh"
#include "ptx/math.cuh"

namespace octavo::mla::sm90 {

// What a lane reads in place of an absent key.
static __device__ const uint4 kNoKey[kLatent / 16] = {};

__device__ __forceinline__ uint4 load_codes(const char* address) {
  return __ldca(reinterpret_cast<const uint4*>(address));
}

// A float32 factor as the sum of two T, so that a product with it is rounded only once.
template <class T>
class Factor {
 public:
  __device__ explicit Factor(float value) : high_(as_pair(ptx::pack_pair<T>(value, value))) {
    const float rest = value - __low2float(high_);
    low_ = as_pair(ptx::pack_pair<T>(rest, rest));
  }

  __device__ __forceinline__ uint4 times(uint4 values) const {
    return {times(values.x), times(values.y), times(values.z), times(values.w)};
  }

 private:
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  static __device__ __forceinline__ Pair as_pair(uint32_t bits) {
    return reinterpret_cast<const Pair&>(bits);
  }

  __device__ __forceinline__ uint32_t times(uint32_t bits) const {
#ifdef X_ROUND_SCALE
    const Pair product = __hmul2(as_pair(bits), high_);
#else
    const Pair product = __hfma2(as_pair(bits), high_, __hmul2(as_pair(bits), low_));
#endif
    return reinterpret_cast<const uint32_t&>(product);
  }

  Pair high_;
  Pair low_;
};

template <class T, bool kHasScales>
class RowWidener {
 public:
  __device__ RowWidener(const Args& args, Lookup<Loader::kWiden>& lookup, Buffers& buffers)
      : args_(args), lookup_(lookup), buffers_(buffers) {}

  __device__ __forceinline__ void run(int blocks) {
    find_rows();
#pragma unroll
    for (int i = 0; i < kHeld; ++i) read(i, 0);
    read_scales(0);
#pragma unroll 1
    for (; blocks > 0; --blocks, buffers_.advance()) {
      load_first_half();
      // Past the segment's end, this finds no keys.
      find_rows();
      buffers_.wait_until_free(1);
      widen_half(1);
    }
  }

 private:
  static constexpr int kHeld = 2 * kHalfPanels;

  static __device__ __forceinline__ int quad_lane() { return threadIdx.x % 4; }
  __device__ __forceinline__ const Cache& cache() const { return args_.run.cache; }

  // Row `which` of this lane's two, in a plane.
  __device__ __forceinline__ const char* row_in(const Plane& plane, int which) const {
    const char* own = place_.page >= 0 && plane.data != nullptr
                          ? plane.at(place_.page, place_.token)
                          : reinterpret_cast<const char*>(kNoKey);
    return ptx::shuffle_pointer(own, threadIdx.x % 32 / 4 + 8 * which);
  }

  __device__ __forceinline__ void find_rows() {
    place_ = lookup_.next();
    lookup_.prefetch(place_);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      latent_[which] = row_in(cache().latent, which) + 16 * quad_lane();
    }
  }

  __device__ __forceinline__ void read(int i, int half) {
    held_[i] = load_codes(latent_[i % 2] + 64 * (half * kHalfPanels + i / 2));
  }

  __device__ __forceinline__ void read_scales(int half) {
    if constexpr (kHasScales) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        scales_[which] =
            __ldca(reinterpret_cast<const float2*>(row_in(cache().scales, which)) + half);
      }
    }
  }

  // Where one of a lane's two chunks of a row of a panel goes.
  __device__ __forceinline__ uint32_t destination(int which, int panel, int chunk) const {
    return buffers_.address() + panel * kPanelBytes + which * 8 * 128 +
           ptx::swizzled<128>(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4,
                              2 * quad_lane() + chunk);
  }

  template <bool kScales>
  __device__ __forceinline__ void store(int which, int panel, uint4 codes,
                                        const Factor<T>& factor) {
    const uint4 chunks[2] = {args_.widener.eight<T>(codes.x, codes.y),
                             args_.widener.eight<T>(codes.z, codes.w)};
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      *static_cast<uint4*>(__cvta_shared_to_generic(destination(which, panel, chunk))) =
          kScales ? factor.times(chunks[chunk]) : chunks[chunk];
    }
  }

  __device__ __forceinline__ void widen_half(int half) {
    const Factor<T> factors[2][2] = {{Factor<T>(scales_[0].x), Factor<T>(scales_[0].y)},
                                     {Factor<T>(scales_[1].x), Factor<T>(scales_[1].y)}};
    read_scales(1 - half);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      store<kHasScales>(i % 2, half * kHalfPanels + i / 2, held_[i], factors[i % 2][i / 4]);
      read(i, 1 - half);
    }
    // The readers make the proxy fence: here it would wait for the reads above.
    buffers_.finish_rows(half);
  }

  __device__ __forceinline__ void load_first_half() {
    const uint32_t present = __ballot_sync(~0U, place_.page >= 0);
    const char* rotary[2] = {row_in(cache().rotary, 0), row_in(cache().rotary, 1)};
    if (cache().rotary_dtype == cache().latent_dtype) {
      const uint4 codes[2] = {load_codes(rotary[0] + 16 * quad_lane()),
                              load_codes(rotary[1] + 16 * quad_lane())};
      buffers_.wait_until_free(0);
      const Factor<T> factor(cache().rotary_scale);
      store<true>(0, kRotaryPanel, codes[0], factor);
      store<true>(1, kRotaryPanel, codes[1], factor);
    } else {
      buffers_.wait_until_free(0);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::copy_async(destination(i / 2, kRotaryPanel, i % 2),
                        rotary[i / 2] + 32 * quad_lane() + 16 * (i % 2), true);
      }
    }
    if (threadIdx.x % 32 == 0) buffers_.note_present(present);
    widen_half(0);
  }

  const Args& args_;
  Lookup<Loader::kWiden>& lookup_;
  Buffers& buffers_;

  RunParams::Place place_;
  const char* latent_[2];
  uint4 held_[kHeld];
  float2 scales_[2] = {};
};

}  // namespace octavo::mla::sm90
