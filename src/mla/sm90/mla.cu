// Chooses the loader of the Hopper MLA kernel.
#include "mla/sm90/mla.h"

#include <algorithm>

#include "core/cuda/tensor_map.cuh"
#include "mla/sm90/shared.cuh"

namespace octavo::mla::sm90 {
namespace {

bool fits_32_bits(int64_t stride) { return stride >> 32 == 0; }

// `takes` has seen to the other demands on a stride.
bool takes_boxes(const RunParams& p) {
  const Cache& cache = p.cache;
  return !p.sparse && cache.latent_dtype == p.dtype && cache.page_size.value() % kBlockKeys == 0 &&
         cache.latent.inner_stride != 0 &&
         (cache.rotary.data == nullptr || cache.rotary.inner_stride != 0);
}

CUtensorMap map_of(const Plane& plane, int channels) {
  const int panels = channels / 64;
  return gpu::make_panel_map(plane.data, panels, std::min(panels, kBoxPanels), kBlockKeys,
                             plane.inner_stride);
}

}  // namespace

bool takes(const RunParams& p) {
  const Plane& scales = p.cache.scales;
  for (const Plane& plane : {p.cache.latent, p.cache.rotary, scales}) {
    if (!fits_32_bits(plane.outer_stride) || !fits_32_bits(plane.inner_stride)) return false;
  }
  return fits_32_bits(p.table.stride) && p.q_latent.is_aligned() && p.q_rotary.is_aligned() &&
         p.out.is_aligned() && p.cache.latent.is_aligned() && p.cache.rotary.is_aligned() &&
         scales.is_aligned(sizeof(float));
}

void run(const RunParams& p, Stream stream) {
  const Cache& cache = p.cache;

  Args args{{}, {}, p, gpu::Widener::between(cache.latent_dtype, p.dtype)};
  args.run.workers.split_teams = std::min(p.workers.split_teams, kMostParts);
  if (cache.rotary.data != nullptr) args.rotary_bytes = kRotary * element_bytes(cache.rotary_dtype);
  const auto is_like_latent = [&](const Plane& plane) {
    return plane.data == nullptr || (plane.outer_stride == cache.latent.outer_stride &&
                                     plane.inner_stride == cache.latent.inner_stride);
  };
  args.has_one_layout = is_like_latent(cache.rotary) && is_like_latent(cache.scales);
  // With such heads, two neighbouring tiles are of one token and so have the same keys.
  args.paired =
      takes_boxes(p) && p.num_heads.value() % (2 * kTileRows) == 0 && p.workers.team_size % 2 == 0;
  // Such keys should not push code and partial results out of the L2 cache. Others must stay there
  // for the second reader.
  args.reads_once = !p.workers.rereads_keys && p.workers.team_size == (args.paired ? 2 : 1);
  if (cache.latent_dtype != p.dtype) {
    launch<Loader::kWiden>(args, stream);
  } else if (takes_boxes(p)) {
    args.latent_map = map_of(cache.latent, kLatent);
    // Without a rotary part every box of it is empty, and any map gives the zeros.
    args.rotary_map = map_of(cache.rotary.data != nullptr ? cache.rotary : cache.latent, kRotary);
    launch<Loader::kTma>(args, stream);
  } else {
    launch<Loader::kGather>(args, stream);
  }
}

}  // namespace octavo::mla::sm90
