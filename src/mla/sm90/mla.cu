// Chooses the loader of the Hopper MLA kernel.
#include "mla/sm90/mla.h"

#include <cstdlib>

#include "core/cuda/floats.cuh"
#include "core/cuda/tensor_map.cuh"
#include "mla/cuda/combine.h"
#include "mla/sm90/shared.cuh"

namespace octavo::mla::sm90 {
namespace {

bool is_aligned(const Plane& plane, int bytes = 16) {
  return gpu::all_aligned(bytes, plane.data, plane.outer_stride, plane.inner_stride);
}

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

int knob(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::atoi(text) : otherwise;
}

}  // namespace

bool takes(const RunParams& p) {
  return is_aligned(p.q_latent) && is_aligned(p.q_rotary) && is_aligned(p.out) &&
         is_aligned(p.cache.latent) && is_aligned(p.cache.rotary) && is_aligned(p.cache.scales, 8);
}

void run(const RunParams& p, Stream stream) {
  const Cache& cache = p.cache;
  const bool widens = cache.latent_dtype != p.dtype;
  Args args{{}, {}, p, gpu::Widener::between(cache.latent_dtype, p.dtype)};
  args.prefetch_keys = kBlockKeys * knob("X_AHEAD", widens ? 2 : 0);
  args.evict_first = knob("X_EVICT", p.workers.team_size == 1);
  args.x_bulk = knob("X_BULK", 0);
  if (widens) {
    launch<Loader::kWiden>(args, stream);
  } else if (takes_boxes(p) && knob("X_TMA", 1)) {
    args.latent_map = map_of(cache.latent, kLatent);
    // Without a rotary part every box of it is empty, and any map gives the zeros.
    args.rotary_map =
        cache.rotary.data != nullptr ? map_of(cache.rotary, kRotary) : args.latent_map;
    launch<Loader::kTma>(args, stream);
  } else {
    launch<Loader::kGather>(args, stream);
  }
  if (knob("X_COMBINE", 1)) cuda::combine(p, stream);
}

}  // namespace octavo::mla::sm90
