#include "mla/cache_view.h"

#include <limits>
#include <string>

#include "octavo/limits.h"

namespace octavo::mla {
namespace {

constexpr int kScaleBytes = kScaleGroups * sizeof(float);
constexpr int kPackedBytes = kLatent + kScaleBytes + kRotary * 2;

// [pages, page_size, width]
Tensor without_head_axis(const Tensor& part) {
  if (part.rank == 4 && part.shape[1] == 1) return part.select(1, 0);
  if (part.rank == 4 && part.shape[2] == 1) return part.select(2, 0);
  return part;
}

// An empty tensor may have no data, which would make its plane look absent.
Plane plane_of(const Tensor& part, int offset = 0) {
  alignas(16) static char nothing[16];
  if (part.numel() == 0) return {nothing};
  return {static_cast<char*>(part.data) + offset, byte_stride(part, 0), byte_stride(part, 1)};
}

void view_packed(const Checker& check, const MlaCache& given, const Tensor& bytes, DType dtype,
                 Cache& cache) {
  check.dtype("a packed kv_cache", bytes, {DType::kUInt8, DType::kFloat8E4M3});
  check.absent("the rotary cache", given.rope, "with a packed kv_cache");
  check.absent("the block scales", given.block_scales, "with a packed kv_cache");
  if (dtype != DType::kBFloat16) {
    check.fail("a packed kv_cache", "go with bfloat16", dtype_name(dtype), Error::Kind::kType);
  }
  cache.latent_dtype = DType::kFloat8E4M3;
  cache.rotary_dtype = DType::kBFloat16;
  cache.scales = plane_of(bytes, kLatent);
  cache.rotary = plane_of(bytes, kLatent + kScaleBytes);
  if (!cache.scales.is_aligned(sizeof(float))) {
    check.fail("a packed kv_cache", "have its float32 scales aligned to 4 bytes", "an odd view");
  }
}

void view_parts(const Checker& check, const MlaCache& given, const Tensor& latent, DType dtype,
                Cache& cache) {
  const int64_t pages = latent.shape[0];
  const int64_t page_size = latent.shape[1];
  check.dtype("kv_cache", latent, {dtype, DType::kFloat8E4M3, DType::kFloat8E5M2});
  cache.latent_dtype = cache.rotary_dtype = latent.dtype;
  if (given.rope.present()) {
    check.shape("the latent cache", latent, {kAny, kAny, kLatent});
    const Tensor rope = without_head_axis(given.rope);
    const bool empty = rope.rank == 3 && rope.shape[2] == 0;
    check.input("the rotary cache", rope, {latent.dtype, dtype},
                {pages, page_size, empty ? 0 : kRotary});
    cache.rotary_dtype = rope.dtype;
    if (!empty) cache.rotary = plane_of(rope);
  } else if (latent.shape[2] == kWidth) {
    cache.rotary = plane_of(latent, kLatent * element_bytes(latent.dtype));
  } else if (latent.shape[2] != kLatent) {
    check.fail("kv_cache", "have a last axis of 576, 512 or, if packed, 656",
               "shape " + shape_text(latent));
  }
  if (!given.block_scales.present()) return;
  if (element_bytes(latent.dtype) != 1) {
    check.absent("the block scales", given.block_scales, "unless the latent cache is FP8");
  }
  const Tensor scales = without_head_axis(given.block_scales);
  check.input("the block scales", scales, {DType::kFloat32}, {pages, page_size, kScaleGroups});
  cache.scales = plane_of(scales);
}

}  // namespace

Cache view_cache(const Checker& check, const MlaCache& given, DType dtype) {
  check.on_device("kv_cache", given.latent);
  const Tensor latent = without_head_axis(given.latent);
  check.shape("kv_cache", latent, {kAny, kAny, kAny});
  check.dense_last_axis("kv_cache", latent);
  check.range("the pages of kv_cache", latent.shape[0], 0, std::numeric_limits<int32_t>::max());
  check.range("the tokens of a page", latent.shape[1], 1, limits::kMaxSequenceLength);

  Cache cache{};
  cache.latent = plane_of(latent);
  cache.num_pages = static_cast<int>(latent.shape[0]);
  cache.page_size = Divisor(static_cast<int>(latent.shape[1]));
  if (latent.shape[2] == kPackedBytes) {
    view_packed(check, given, latent, dtype, cache);
  } else {
    view_parts(check, given, latent, dtype, cache);
  }
  check.positive("k_rope_scale", given.rope_scale);
  if (given.rope_scale != 1 && element_bytes(cache.rotary_dtype) != 1) {
    check.fail("k_rope_scale", "be 1 unless the rotary cache is FP8",
               number_text(given.rope_scale));
  }
  cache.rotary_scale = given.rope_scale;
  return cache;
}

}  // namespace octavo::mla
