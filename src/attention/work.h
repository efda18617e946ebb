// A plan's contents: the work that planner.h writes and that every back end's run reads.
//
// Decode work: requests whose rows fit one 16-row tile. Their keys are laid end to end and cut into
//   equal runs, one for each team. A team's members take neighbouring packs over the same keys, so
//   that together they read whole pages. decode_line.h has the rules.
// Prefill work: all other requests, as tiles of rows that workers draw from a counter, longest
//   first.
// Work that is split along the keys leaves partial results in scratch. They are merged in the order
// of their keys, so the bits do not depend on timing.
//
// A run may change the mask, so work names a share of the keys in force and not the keys
// themselves.
#pragma once

#include <cstdint>

#include "attention/mask.h"

namespace octavo::attention {

inline constexpr int kCountersPerItem = kPrefillRows / 16;

// One team's share of the keys of one request and `team_size` packs.
struct alignas(16) Segment {
  Request request;
  int request_index;
  int first_pack;
  float share_begin;  // From 0 to 1; see segment_keys.
  float share_end;
  int first_team;  // The teams [first_team, first_team + parts) share this request and packs.
  int parts;       // 0: the team has no work.
  int next;        // The team's next segment in PlanView::segments, or -1.
  int padding[3];  // Named so that it is written: the GPU reads a segment as whole words.
};

// The keys of a segment under the mask in force. May be empty.
OCTAVO_HD KeyRange segment_keys(const Geometry& geometry, const Mask& mask,
                                const Segment& segment) {
  const Request& request = segment.request;
  // A short cut that small batches feel on a GPU.
  const bool sees_all = !mask.is_local() && mask.skips_shared == 0 &&
                        request.position + request.q_len == request.kv_len &&
                        geometry.dcp_world.value() == 1;
  const KeyRange all = sees_all ? KeyRange{0, request.kv_len}
                                : keys_of_tokens(geometry, mask, request, 0, request.q_len - 1);
  const auto tiles = static_cast<float>(ceil_div<uint32_t>(all.size(), kDecodeKeys));
  const auto cut = [&](float share) {  // NOLINTNEXTLINE(bugprone-incorrect-roundings): all >= 0.
    return min_of(all.begin + static_cast<int>(share * tiles + 0.5F) * kDecodeKeys, all.end);
  };
  return {cut(segment.share_begin), cut(segment.share_end)};
}

// Where the partial result of `part` lies. Only a team's first and last segments can be split, and
// part 0 is always a last one, so two slots for each member are enough.
OCTAVO_HD int decode_slot(const Geometry& geometry, const Segment& segment, int part, int member) {
  return (2 * (segment.first_team + part) + (part == 0 ? 1 : 0)) * geometry.team_size + member;
}

// A prefill request. Its items run through sections of packs whose keys fit the L2 cache together,
// and within a section from the last query tile, which sees the most keys, to the first.
struct alignas(16) PrefillEntry {
  Request request;
  int request_index;
  int first_item;
  int q_tiles;
  int splits;
  int first_slot;
  int section_packs;
};

struct PrefillItem {
  Request request;
  int request_index;
  int pack_index;
  int first_token;  // Within the request.
  int split;
  int splits;
  int first_slot;  // The partial result of split i lies in slot first_slot + i.
};

// A state tensor of zeros is a plan with no requests.
struct PlanHeader {
  int num_requests;
  int num_rows;  // Later rows are padding.
  int has_gaps;  // A request was dropped for bad offsets, so earlier rows may have no owner too.
  int causal;
  int window_left;
  int chunk_size;
  int table_rank;
  int num_entries;
  int num_items;
  int next_item;      // The counter that prefill workers draw from; 0 between runs.
  int decode_blocks;  // If decode has only some of the SMs; else 0.
  uint32_t seats;     // A counter by which those blocks are chosen; 0 between runs.
  int spread;         // A block of the decode kernel holds 2^spread members of teams.
};

// The planner's note of a request that it has yet to cut.
struct Pending {
  Request request;
  int64_t key;  // Decode: the tiles of the requests before it. Prefill: the most keys of a tile.
  int request_index;
};

// The arrays of the state tensor.
struct PlanView {
  PlanHeader* header;
  Request* requests;
  Segment* first_segments;  // One for each team.
  Segment* segments;
  PrefillEntry* entries;
  // How many parts of a split have arrived; 0 between runs. Decode: first_team * team_size +
  // member. Prefill: first_slot * kCountersPerItem + the index of the 16 rows.
  uint32_t* decode_counters;
  uint32_t* prefill_counters;
  int64_t* mask_starts;  // Each request's first entry of a flat mask. A run with one writes them.
  Pending* pending_decodes;
  Pending* pending_prefills;
  int32_t* staging;  // Host lengths too long to travel as one kernel's parameters.
};

OCTAVO_HD PrefillItem prefill_item(const Geometry& geometry, const PrefillEntry* entries,
                                   int num_entries, int item) {
  int low = 0;
  for (int high = num_entries - 1; low < high;) {
    const int middle = (low + high + 1) / 2;
    if (entries[middle].first_item <= item) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  const PrefillEntry entry = entries[low];
  uint32_t rest = item - entry.first_item;
  const auto take = [&rest](uint32_t count) {
    const uint32_t digit = rest % count;
    rest /= count;
    return static_cast<int>(digit);
  };
  const int pack_in_section = take(entry.section_packs);
  const int split = take(entry.splits);
  const int tile = entry.q_tiles - 1 - take(entry.q_tiles);
  const int pack = static_cast<int>(rest) * entry.section_packs + pack_in_section;
  return {entry.request,
          entry.request_index,
          pack,
          tile * geometry.tile_tokens,
          split,
          entry.splits,
          entry.first_slot + (pack * entry.q_tiles + tile) * entry.splits};
}

// The keys of an item under the mask in force. May be empty. Only the first split's begin and the
// last one's end are not multiples of kPrefillKeys.
OCTAVO_HD KeyRange prefill_keys(const Geometry& geometry, const Mask& mask,
                                const PrefillItem& item) {
  const int last_token = min_of(item.first_token + geometry.tile_tokens, item.request.q_len) - 1;
  const KeyRange all = keys_of_tokens(geometry, mask, item.request, item.first_token, last_token);
  if (item.splits == 1) return all;
  const int first = all.begin / kPrefillKeys;
  const int tiles = ceil_div(all.end, kPrefillKeys) - first;
  const auto cut = [&](int split) {
    return clamp_to((first + tiles * split / item.splits) * kPrefillKeys, all.begin, all.end);
  };
  return {cut(item.split), cut(item.split + 1)};
}

}  // namespace octavo::attention
