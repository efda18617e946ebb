// Chooses the loader of the Hopper MLA kernel.
#include "mla/sm90/mla.h"

#include "core/cuda/floats.cuh"
#include "core/cuda/tensor_map.cuh"
#include "mla/sm90/shared.cuh"

namespace octavo::mla::sm90 {
namespace {

bool fits_32_bits(int64_t stride) { return stride >> 32 == 0; }

bool has_map(const Plane& plane) {
  return plane.data != nullptr && plane.inner_stride != 0 && gpu::is_map_stride(plane.inner_stride);
}

bool takes_boxes(const RunParams& p) {
  const Cache& cache = p.cache;
  return !p.sparse && cache.page_size.value() % kBlockKeys == 0 && cache.num_pages > 0 &&
         has_map(cache.latent) && (cache.rotary.data == nullptr || has_map(cache.rotary));
}

CUtensorMap map_of(const Plane& plane, int channels) {
  return gpu::make_row_map(plane.data, channels, kBlockKeys, plane.inner_stride);
}

}  // namespace

bool takes(const RunParams& p) {
  const Plane& scales = p.cache.scales;
  for (const Plane& plane : {p.cache.latent, p.cache.rotary, scales}) {
    if (!fits_32_bits(plane.outer_stride) || !fits_32_bits(plane.inner_stride)) return false;
  }
  return fits_32_bits(p.table.stride) && p.q_latent.is_aligned() && p.q_rotary.is_aligned() &&
         p.out.is_aligned() && p.cache.latent.is_aligned() && p.cache.rotary.is_aligned() &&
         gpu::all_aligned(4, scales.data, scales.outer_stride, scales.inner_stride);
}

void run(const RunParams& p, Stream stream) {
  const Cache& cache = p.cache;

  Args args{{}, {}, p, gpu::Widener::between(cache.latent_dtype, p.dtype)};
  if (cache.latent_dtype != p.dtype) {
    launch<Loader::kWiden>(args, stream);
  } else if (takes_boxes(p)) {
    args.latent_map = map_of(cache.latent, kLatent);
    // Without a rotary part every box of it is empty, and any map gives the zeros.
    args.rotary_map =
        cache.rotary.data != nullptr ? map_of(cache.rotary, kRotary) : args.latent_map;
    launch<Loader::kTma>(args, stream);
  } else {
    launch<Loader::kGather>(args, stream);
  }
}

}  // namespace octavo::mla::sm90
