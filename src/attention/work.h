// A plan's contents: the work that planner.h writes and that every back end's run reads.
//
// Query heads that share a KV head are taken in packs of up to 16. A tile's rows interleave a
// pack's heads, row = token * pack + head, so that its keys are read once for all of them.
//
// Decode work: requests whose rows fit one 16-row tile. Their keys are laid end to end and cut into
//   equal runs, one for each team. A team's members take neighbouring packs over the same keys, so
//   that together they read whole pages.
// Prefill work: all other requests, as items of 128 rows that workers draw from a counter, longest
//   first.
// Work that is split along the keys leaves partial results in scratch. They are merged in the order
// of their keys, so the bits do not depend on timing.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace octavo::attention {

inline constexpr int kDecodeRows = 16;
inline constexpr int kDecodeKeys = 16;  // Segments are cut at multiples of this.
inline constexpr int kPrefillRows = 128;
inline constexpr int kPrefillKeys = 128;  // Splits are cut at multiples of this.
inline constexpr int kCountersPerItem = kPrefillRows / 16;
inline constexpr int kMaxTeamSize = 8;

// The query heads [first_head, first_head + num_heads) of one KV head.
struct Pack {
  int kv_head;
  int first_head;
  int num_heads;
};

struct Geometry {
  int num_qo_heads;
  int head_dim;
  int tile_dim;   // head_dim, rounded up to a size that kernels are built for.
  int page_size;  // 0: ragged.
  int group;      // Query heads for each KV head.
  int pack;       // A KV head's last pack may have fewer heads; their rows idle.
  int packs_per_kv_head;
  int num_packs;
  int team_size;    // Divides num_packs.
  int tile_tokens;  // Query tokens in a prefill tile.

  OCTAVO_HD bool is_decode(int q_len) const { return q_len <= kDecodeRows / pack; }

  OCTAVO_HD Pack pack_at(int index) const {
    if (packs_per_kv_head == 1) return {index, index * group, group};
    const int kv_head = index / packs_per_kv_head;
    const int offset = (index - kv_head * packs_per_kv_head) * pack;
    return {kv_head, kv_head * group + offset, min_of(pack, group - offset)};
  }

  // Floats in one partial result: [rows, tile_dim] of output, then one LSE a row.
  OCTAVO_HD int64_t partial_floats(int rows) const { return int64_t{rows} * (tile_dim + 1); }
};

// The checked snapshot of a request's lengths.
struct alignas(16) Request {
  int q_begin;
  int q_len;
  int kv_begin;  // Its first token (ragged), its first entry of a CSR table, or 0 (dense table).
  int kv_len;

  // How many keys its query `token` sees.
  OCTAVO_HD int visible_keys(int token, bool causal) const {
    return causal ? clamp_to(kv_len - q_len + token + 1, 0, kv_len) : kv_len;
  }
};

// One team's share of the keys of one request and `team_size` packs.
struct alignas(16) Segment {
  Request request;
  int request_index;
  int first_pack;
  int key_begin;
  int key_end;
  int first_team;  // The teams [first_team, first_team + parts) share this request and packs.
  int parts;       // 0: the team has no work.
  int next;        // The team's next segment in PlanView::segments, or -1.
};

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
  int table_rank;
  int num_entries;
  int num_items;
  int next_item;  // The counter that prefill workers draw from; 0 between runs.
};

// The planner's note of a request that it has yet to cut.
struct alignas(16) Pending {
  Request request;
  int64_t key;  // Decode: the cost of the requests before it. Prefill: its KV length.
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

struct KeyRange {
  int begin;
  int end;
};

// The keys of an item under the mask in force, which need not be the planned one. May be empty.
OCTAVO_HD KeyRange prefill_keys(const Geometry& geometry, const PrefillItem& item, bool causal) {
  const int last_token = min_of(item.first_token + geometry.tile_tokens, item.request.q_len) - 1;
  const int keys = item.request.visible_keys(last_token, causal);
  if (item.splits == 1) return {0, keys};
  const int tiles = ceil_div(keys, kPrefillKeys);
  const auto cut = [&](int split) { return tiles * split / item.splits * kPrefillKeys; };
  return {cut(item.split), min_of(cut(item.split + 1), keys)};
}

}  // namespace octavo::attention
