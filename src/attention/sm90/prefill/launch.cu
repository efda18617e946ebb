// The host's side of Hopper prefill: what it takes, its tensor maps and the choice of a variant.
#include <algorithm>
#include <numeric>
#include <utility>

#include "attention/cuda/kernels.h"
#include "attention/sm90/prefill/args.cuh"
#include "attention/sm90/prefill/variants.h"
#include "core/cuda/tensor_map.cuh"

namespace octavo::attention::sm90 {
namespace {

int tiling_of(const RunParams& p) { return find_tiling(p.geometry.tile_dim, p.has_fp8_cache()); }

int row_bytes(const RunParams& p, int side) {
  return (side == kKeys ? p.geometry.head_dim : p.geometry.head_dim_v) *
         (p.has_fp8_cache() ? 1 : 2);
}

CUtensorMap query_map(const RunParams& p) {
  const Geometry& g = p.geometry;
  return gpu::make_tensor_map(p.q.data, {{g.head_dim, 0, 64},
                                         {g.group, p.q.head_stride, g.pack},
                                         {p.kv.num_heads, p.q.head_stride * g.group, 1},
                                         {p.num_rows, p.q.row_stride, g.tile_tokens}});
}

// One tile, anywhere at all: see gpu::make_row_map.
CUtensorMap output_map(const RunParams& p) {
  constexpr int64_t kDigit = int64_t{1} << 30;
  const Geometry& g = p.geometry;
  return gpu::make_tensor_map(p.out.data, {{g.head_dim_v, 0, 64},
                                           {g.pack, p.out.head_stride, g.pack},
                                           {g.tile_tokens, p.out.row_stride, g.tile_tokens},
                                           {kDigit, 16, 1},
                                           {kDigit, 16 * kDigit, 1}});
}

// The keys of one TMA box, or 0 if TMA cannot load them. The swizzle repeats every 8 rows.
int box_keys_of(const RunParams& p, int tile_keys) {
  for (const KvPlane& plane : {p.kv.k, p.kv.v}) {
    if (plane.token_stride == 0 || !gpu::is_map_stride(plane.token_stride)) return 0;
  }
  const int keys = std::gcd(p.geometry.page_size, tile_keys);
  return keys % 8 == 0 && p.kv.k.data != nullptr && p.kv.num_pages > 0 ? keys : 0;
}

// The unit is 0 if 32 bits cannot hold the places.
Spacing spacing_of(const RunParams& p, int side) {
  const KvPlane& plane = plane_of(p, side);
  const int64_t page = p.kv.num_pages > 1 ? plane.page_stride : 0;
  const int64_t token = p.kv.page_size > 1 ? plane.token_stride : 0;
  if (!gpu::is_map_stride(page) || !gpu::is_map_stride(token)) return {};
  const int64_t common = std::gcd(page, token);
  const int64_t unit = common != 0 && common <= UINT32_MAX ? common : 16;
  const int64_t last = (p.kv.num_pages - 1) * page + (p.kv.page_size - 1) * token;
  // A run that starts at any place must not wrap around.
  const int64_t run = p.kv.page_size > 1 ? token : page;
  if ((last + kPrefillKeys * run) / unit >= UINT32_MAX) return {};
  const auto in_units = [&](int64_t bytes) { return static_cast<uint32_t>(bytes / unit); };
  return {static_cast<uint32_t>(unit), in_units(page), in_units(token),
          plane.data != nullptr && p.kv.num_pages > 0 ? in_units(run) : 0};
}

bool can_load(const RunParams& p) {
  return row_bytes(p, kKeys) % 16 == 0 && row_bytes(p, kValues) % 16 == 0 &&
         spacing_of(p, kKeys).unit != 0 && spacing_of(p, kValues).unit != 0 &&
         std::in_range<uint32_t>(p.page_id_step);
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
  if (tiling < 0 || kTilings[tiling].rows != p.geometry.prefill_rows || strided_mask) return false;
  return kTilings[tiling].keys_for(p.general_logits) != 0 && can_load(p) && p.num_rows > 0 &&
         gpu::is_map_stride(p.q.row_stride) &&
         gpu::is_map_stride(p.q.head_stride * p.geometry.group) &&
         gpu::is_map_stride(p.out.row_stride) && gpu::is_map_stride(p.out.head_stride);
}

void launch_prefill(const RunParams& params, cuda::Turn turn) {
  const int tiling = tiling_of(params);
  const int tile_keys = kTilings[tiling].keys_for(params.general_logits);
  const int box_keys = box_keys_of(params, tile_keys);
  PrefillArgs args{};
  args.q_map = query_map(params);
  if (kTilings[tiling].stages_output()) args.out_map = output_map(params);
  args.run = params;
  args.widener = gpu::Widener::between(params.kv.dtype, params.dtype);
  args.box_keys = box_keys;
  args.num_boxes = box_keys != 0 ? tile_keys / box_keys : 0;
  args.first = turn.first;
  for (const int side : {kKeys, kValues}) {
    const KvPlane& plane = plane_of(params, side);
    args.row_bytes[side] = row_bytes(params, side);
    const int pairs = args.row_bytes[side] / 2;  // The maps move FP8 in pairs.
    const Spacing spacing = args.spacings[side] = spacing_of(params, side);
    if (!args.gathers()) {
      args.kv_maps[side] = gpu::make_row_map(plane.data, pairs, box_keys, plane.token_stride);
    } else if (spacing.run != 0) {
      args.kv_maps[side] =
          gpu::make_row_map(plane.data, pairs, tile_keys, int64_t{spacing.run} * spacing.unit);
    }
  }
  const auto counts_pages = [](const Spacing& spacing) { return spacing.page == 1; };
  args.ids_are_places = params.geometry.page_size == 1 && params.page_id_step == 4 &&
                        !params.page_table.wide && std::ranges::all_of(args.spacings, counts_pages);
  constexpr auto kLaunchers = launchers(std::make_index_sequence<kTilings.size()>{});
  kLaunchers[tiling](args, turn.stream);
}

}  // namespace octavo::attention::sm90
