// The host's side of Hopper prefill: what it takes, its tensor maps and the choice of a variant.
#include <numeric>
#include <utility>

#include "attention/cuda/kernels.h"
#include "attention/sm90/prefill_args.cuh"
#include "attention/sm90/prefill_variants.h"
#include "core/cuda/tensor_map.cuh"

namespace octavo::attention::sm90 {
namespace {

bool is_fp8(const RunParams& p) { return p.kv.dtype != p.dtype; }

int tiling_of(const RunParams& p) { return find_tiling(p.geometry.tile_dim, is_fp8(p)); }

int row_bytes(const RunParams& p, int side) {
  return (side == kKeys ? p.geometry.head_dim : p.geometry.head_dim_v) * (is_fp8(p) ? 1 : 2);
}

CUtensorMap query_map(const RunParams& p) {
  const Geometry& g = p.geometry;
  return gpu::make_tensor_map(p.q.data, {{g.head_dim, 0, 64},
                                         {g.group, p.q.head_stride, g.pack},
                                         {p.kv.num_heads, p.q.head_stride * g.group, 1},
                                         {p.num_rows, p.q.row_stride, g.tile_tokens}});
}

// The keys of one TMA box, or 0 if TMA cannot load them. The swizzle repeats every 8 rows.
int box_keys_of(const RunParams& p, int tile_keys) {
  for (const KvPlane& plane : {p.kv.k, p.kv.v}) {
    if (plane.token_stride == 0 || !gpu::is_map_stride(plane.token_stride)) return 0;
  }
  const int keys = std::gcd(p.geometry.page_size, tile_keys);
  return keys % 8 == 0 && p.kv.k.data != nullptr && p.kv.num_pages > 0 ? keys : 0;
}

template <size_t... kIndices>
constexpr auto launchers(std::index_sequence<kIndices...>) {
  return std::array{&launch_tiling<kIndices>...};
}

}  // namespace

bool can_prefill(const RunParams& p) {
  const int tiling = tiling_of(p);
  // Under context parallelism, the entries of a draft mask that a row needs are not neighbours.
  const bool strided_mask =
      p.custom_mask.form == MaskForm::kDraft && p.geometry.dcp_world.value() > 1;
  return tiling >= 0 && kTilings[tiling].rows == p.geometry.prefill_rows &&
         kTilings[tiling].keys_for(p.general_logits) != 0 && !strided_mask &&
         row_bytes(p, kKeys) % 16 == 0 && row_bytes(p, kValues) % 16 == 0 && p.num_rows > 0 &&
         gpu::is_map_stride(p.q.row_stride) &&
         gpu::is_map_stride(p.q.head_stride * p.geometry.group);
}

void launch_prefill(const RunParams& params, cuda::Turn turn) {
  const int tiling = tiling_of(params);
  const int tile_keys = kTilings[tiling].keys_for(params.general_logits);
  const int box_keys = box_keys_of(params, tile_keys);
  PrefillArgs args{query_map(params),
                   {},
                   params,
                   gpu::Widener::between(params.kv.dtype, params.dtype),
                   {row_bytes(params, kKeys), row_bytes(params, kValues)},
                   box_keys,
                   box_keys != 0 ? tile_keys / box_keys : 0,
                   turn.first};
  if (!args.gathers()) {
    for (const int side : {kKeys, kValues}) {
      // The map moves FP8 in pairs.
      const KvPlane& plane = plane_of(params, side);
      args.kv_maps[side] =
          gpu::make_row_map(plane.data, args.row_bytes[side] / 2, box_keys, plane.token_stride);
    }
  }
  constexpr auto kLaunchers = launchers(std::make_index_sequence<kTilings.size()>{});
  kLaunchers[tiling](args, turn.stream);
}

}  // namespace octavo::attention::sm90
