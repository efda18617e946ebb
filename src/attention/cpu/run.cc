// Runs a plan on the CPU: turns its work into tiles and deals them to threads.
#include <cstring>

#include "attention/backends.h"
#include "attention/cpu/tile.h"
#include "core/parallel.h"
#include "simd/dispatch.h"

namespace octavo::attention::cpu {
namespace {

Tile make_tile(const RunParams& p, const Request& request, int request_index, int pack_index,
               int first_token, KeyRange keys) {
  const Pack pack = p.geometry.pack_at(pack_index);
  const int tokens = std::clamp(p.tokens_present(request) - first_token, 0, p.geometry.tile_tokens);
  if (tokens == 0 || !p.keys_exist(request, request_index, keys.end)) keys = {0, 0};
  return {request,
          request_index,
          pack,
          first_token,
          tokens * pack.num_heads,
          keys,
          p.mask_in_force(*p.plan.header)};
}

void run_segment(const RunParams& p, const Segment& segment, int team) {
  const Geometry& geometry = p.geometry;
  const int64_t slot_floats = geometry.partial_floats(kDecodeRows);
  const KeyRange keys = segment_keys(geometry, p.mask_in_force(*p.plan.header), segment);
  std::array<Tile, kMaxTeamSize> storage;
  const std::span tiles(storage.data(), geometry.team_size);
  for (int member = 0; member < geometry.team_size; ++member) {
    tiles[member] =
        make_tile(p, segment.request, segment.request_index, segment.first_pack + member, 0, keys);
    if (segment.parts == 1) continue;
    const auto offset = [&](int part) {
      return decode_slot(geometry, segment, part, member) * slot_floats;
    };
    tiles[member].split = {
        team - segment.first_team,
        segment.parts,
        p.plan.decode_counters + segment.first_team * geometry.team_size + member,
        p.decode_partials + offset(0),
        p.decode_partials + offset(1),
        offset(2) - offset(1)};
  }
  run_decode(p, tiles);
  for (const Tile& tile : tiles) merge_if_last(p, tile);
}

void run_team(const RunParams& p, int team) {
  const Segment* segment = p.plan.first_segments + team;
  while (segment != nullptr && segment->parts != 0) {
    run_segment(p, *segment, team);
    segment = segment->next < 0 ? nullptr : p.plan.segments + segment->next;
  }
}

void run_item(const RunParams& p, int index) {
  const PlanHeader& header = *p.plan.header;
  const PrefillItem item = prefill_item(p.geometry, p.plan.entries, header.num_entries, index);
  Tile tile = make_tile(p, item.request, item.request_index, item.pack_index, item.first_token,
                        prefill_keys(p.geometry, p.mask_in_force(header), item));
  if (item.splits > 1) {
    const int64_t slot_floats = p.geometry.partial_floats(p.geometry.prefill_rows);
    float* first = p.prefill_partials + item.first_slot * slot_floats;
    tile.split = {item.split,
                  item.splits,
                  p.plan.prefill_counters + int64_t{item.first_slot} * kCountersPerItem,
                  first,
                  first + slot_floats,
                  slot_floats};
  }
  run_prefill(p, tile);
  merge_if_last(p, tile);
}

void clear_unowned_rows(const RunParams& p) {
  const PlanHeader& header = *p.plan.header;
  const size_t head_bytes = static_cast<size_t>(p.geometry.head_dim_v) * element_bytes(p.dtype);
  for (int row = p.first_unowned_row(header); row < p.num_rows; ++row) {
    if (!p.is_unowned(header, row)) continue;
    for (int head = 0; head < p.geometry.num_qo_heads; ++head) {
      std::memset(p.out.at(row, head), 0, head_bytes);
      if (p.lse.data != nullptr) *reinterpret_cast<float*>(p.lse.at(row, head)) = -kInfinity;
    }
  }
}

}  // namespace

void run(const RunParams& p) {
  simd::target();  // Throws for a bad OCTAVO_SIMD, which a thread must not.
  const int64_t num_items = p.plan.header->num_items;
  p.check_plan(*p.plan.header);
  // Teams come last: they are short and equal, so they even out what the items leave.
  parallel_for(num_items + p.num_teams, [&](int64_t task) {
    if (task < num_items) return run_item(p, static_cast<int>(task));
    run_team(p, static_cast<int>(task - num_items));
  });
  clear_unowned_rows(p);
}

}  // namespace octavo::attention::cpu
