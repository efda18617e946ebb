// The rules that cut a batch into work, written once for the host and the device.
//
// `Crew` is who runs them: cpu::SerialCrew, or batch::BlockCrew, which describes its two calls.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/decode_line.h"
#include "attention/work.h"
#include "batch/lengths.h"

namespace octavo::attention {

// What the machine and the scratch allow.
struct Resources {
  DecodeRoom decode;
  int num_teams;      // At the widest spread.
  int num_workers;    // For prefill.
  int prefill_slots;  // Partial results that fit the scratch.
  int max_prefill_slots;
  bool side_by_side;  // Decode and prefill run at once and share the workers.
};

struct PlanParams {
  Geometry geometry;
  Resources resources;
  batch::Lengths lengths;
  PlanView plan;
  FaultSink faults;
  Mask mask;
  int table_rank;  // 1: CSR; 2: dense.
};

namespace planning {

// Costs count the time that a worker takes for one key of a prefill tile.
inline constexpr float kDecodeKeyCost = 0.67F;  // As fast as one worker can read.
inline constexpr float kMemoryKeyCost = 1.65F;  // When all workers read at once.
inline constexpr int kItemCost = 96;
inline constexpr int kSplitCost = 192;  // Writing a partial result.
inline constexpr int kMergeCost = 64;   // Reading one.
inline constexpr int kMaxSplits = 32;
inline constexpr int kMaxSorted = 1024;  // Sorting is quadratic; longer lists balance unsorted.
inline constexpr int64_t kSectionBytes = 16 << 20;

struct Census {
  DecodeCensus<int64_t> decodes;
  int prefills = 0;
  int num_rows = 0;
  int longest_prefill = 0;
  int dropped = 0;

  OCTAVO_HD Census operator+(const Census& other) const {
    return {decodes + other.decodes, prefills + other.prefills, max_of(num_rows, other.num_rows),
            max_of(longest_prefill, other.longest_prefill), dropped + other.dropped};
  }
};

struct Load {
  int64_t items = 0;
  int64_t slots = 0;
  double cost = 0;

  OCTAVO_HD Load operator+(const Load& other) const {
    return {items + other.items, slots + other.slots, cost + other.cost};
  }
};

OCTAVO_HD int keys_read(const PlanParams& p, const Request& request) {
  return attention::keys_read(p.geometry, p.mask, request);
}

// The most that one of its prefill tiles reads, or a little more.
OCTAVO_HD int keys_of_a_tile(const PlanParams& p, const Request& request) {
  const int keys = keys_read(p, request);
  if (!p.mask.is_local()) return keys;
  int reach = p.mask.causal != 0 ? p.mask.window_left : kNoWindow;
  if (p.mask.chunk_size != 0) reach = min_of(reach, p.mask.chunk_size);
  return min_of(keys, p.geometry.keys_before(reach + p.geometry.tile_tokens));
}

// Lists the requests of each kind. read(i, request) fills one in, and returns false if it has bad
// offsets.
template <class Crew, class Read>
OCTAVO_HD Census list_requests(const Crew& crew, const PlanParams& p, const Read& read) {
  Request request{};
  const auto count = [&](int i) {
    Census one;
    one.dropped = read(i, request) ? 0 : 1;
    one.num_rows = request.q_begin + request.q_len;
    if (request.q_len == 0) return one;
    if (p.geometry.is_decode(request.q_len)) {
      one.decodes = DecodeCensus<int64_t>::of(keys_read(p, request));
    } else {
      one.prefills = 1;
      one.longest_prefill = keys_of_a_tile(p, request);
    }
    return one;
  };
  const auto list = [&](int i, const Census& one, const Census& before) {
    if (one.decodes.requests != 0)
      p.plan.pending_decodes[before.decodes.requests] = {request, before.decodes.tiles, i};
    if (one.prefills != 0)
      p.plan.pending_prefills[before.prefills] = {request, one.longest_prefill, i};
  };
  return crew.scan(p.lengths.num_requests, count, list);
}

// After qo_indptr has fallen, later requests may name rows that earlier ones own.
template <class Crew>
OCTAVO_HD void drop_overlaps(const Crew& crew, const PlanParams& p) {
  const auto end_of = [&](int i) {
    Census one;
    one.num_rows = p.plan.requests[i].q_begin + p.plan.requests[i].q_len;
    return one;
  };
  crew.scan(p.lengths.num_requests, end_of, [&](int i, const Census&, const Census& before) {
    Request& request = p.plan.requests[i];
    if (request.q_len > 0 && !p.faults.expect(FaultKind::kQueryOffset, i, request.q_begin,
                                              before.num_rows, p.lengths.max_rows)) {
      request = {};
    }
  });
}

// Snapshots the requests and lists them.
template <class Crew>
OCTAVO_HD Census take_census(const Crew& crew, const PlanParams& p) {
  const Census census = list_requests(crew, p, [&](int i, Request& request) {
    const batch::Span queries = p.lengths.queries(i, p.faults);
    batch::Span keys = p.lengths.keys(i, p.faults);
    if (!p.faults.expect(FaultKind::kKvLength, i, keys.length, 0, p.geometry.most_keys()))
      keys = {};
    const int position = p.lengths.global_length(i, keys.length, p.faults) - queries.length;
    p.plan.requests[i] =
        request = {queries.begin, queries.length, keys.begin, keys.length, position, 0};
    return queries.valid;
  });
  if (census.dropped == 0) return census;
  drop_overlaps(crew, p);
  return list_requests(crew, p, [&](int i, Request& request) {
    request = p.plan.requests[i];
    return request.q_len > 0;
  });
}

// Returns the spread.
template <class Crew>
OCTAVO_HD int cut_decodes(const Crew& crew, const PlanParams& p, const Census& census,
                          const DecodeRoom& room) {
  const DecodeLine line(room, p.plan.pending_decodes, census.decodes);
  crew.for_each(line.num_units(), [&](int u) {
    line.cut(u, 0, p.resources.num_teams, [&](int team, bool is_first, const Segment& segment) {
      (is_first ? p.plan.first_segments[team] : p.plan.segments[u + team]) = segment;
    });
  });
  return line.spread();
}

OCTAVO_HD int splits_of(int kv_len, int chunk) { return max_of(ceil_div(kv_len, chunk), 1); }

// The work of a request whose keys are cut into pieces of at most `chunk`.
OCTAVO_HD Load load_of(const PlanParams& p, const Request& request, int chunk) {
  const int longest = keys_of_a_tile(p, request);
  const int splits = splits_of(longest, chunk);
  const int64_t items =
      int64_t{ceil_div(request.q_len, p.geometry.tile_tokens)} * p.geometry.num_packs * splits;
  const int hidden = p.mask.causal != 0 && longest == request.kv_len
                         ? min_of(p.geometry.keys_before(request.q_len), longest) / 2
                         : 0;
  const int keys = (longest - hidden + kPrefillKeys / 2) / splits;
  const int overhead = kItemCost + (splits > 1 ? kSplitCost + kMergeCost : 0);
  return {items, splits > 1 ? items : 0, static_cast<double>(items) * (keys + overhead)};
}

template <class Crew>
OCTAVO_HD Load total_load(const Crew& crew, const PlanParams& p, const Census& census, int chunk) {
  const auto one = [&](int k) { return load_of(p, p.plan.pending_prefills[k].request, chunk); };
  return crew.scan(census.prefills, one, [](int, const Load&, const Load&) {});
}

// How prefill work is cut, and when it and the decode work beside it are done.
struct Choice {
  float time = kInfinity;
  int decode_blocks = 0;
  int chunk = limits::kMaxSequenceLength;

  OCTAVO_HD Choice operator+(const Choice& other) const {
    return other.time < time ? other : *this;
  }
};

// The keys of all decodes, once for each pack, if they run beside prefill work.
OCTAVO_HD float keys_beside(const PlanParams& p, const DecodeCensus<int64_t>& decodes) {
  if (!p.resources.side_by_side) return 0;
  return static_cast<float>(decodes.tiles + 2 * decodes.requests) * kDecodeKeys *
         static_cast<float>(p.geometry.num_packs);
}

// Decode is bound by memory and prefill by arithmetic, so each gets some of the workers. Those of
// decode join the prefill when they finish, but not the reverse. Prefill is judged by its longest
// item and by whole waves of average ones.
OCTAVO_HD float finish_time(const Resources& have, const Load& load, int longest, float decode_keys,
                            int decode_blocks) {
  const auto all = static_cast<float>(have.num_workers);
  const auto late = static_cast<float>(decode_blocks);
  const auto items = static_cast<float>(load.items);
  const float each = static_cast<float>(load.cost) / items;
  // The slower of the blocks' own rate and the memory's, with a soft corner.
  const float by_blocks = decode_blocks == 0 ? 0 : kDecodeKeyCost / late;
  const float by_memory = kMemoryKeyCost / all;
  const float decoded =
      decode_keys * (max_of(by_blocks, by_memory) + min_of(by_blocks, by_memory) / 8);
  const float early_waves = std::ceil(decoded / each);
  const float left = items - early_waves * (all - late);
  float end = std::ceil(items / (all - late)) * each;
  if (left > 0) {
    const float waves = std::ceil(left / all);
    end = (left - (waves - 1) * all <= late ? decoded : early_waves * each) + waves * each;
  }
  // Among near ties, fewer blocks leave shorter queues at the memory, for prefill to wait in.
  return max_of(max_of(end, decoded), static_cast<float>(longest + kItemCost)) +
         min_of(end, decoded) * late / all / 8;
}

// The chunk and the share of the workers that finish soonest.
template <class Crew>
OCTAVO_HD Choice choose(const Crew& crew, const PlanParams& p, const Census& census,
                        float decode_keys) {
  constexpr float kWorthwhile = 0.95F;
  const Resources& have = p.resources;
  const int tiles = ceil_div(census.longest_prefill, kPrefillKeys);
  // Decode gets whole teams at most spreads.
  const int step = ceil_div(p.geometry.team_size, 2);
  const int shares = decode_keys > 0 ? (have.num_workers - 1) / step - 1 : 0;
  Choice best;
  float least_time = 0;
  for (int splits = 1; splits <= clamp_to(tiles, 1, kMaxSplits); splits += splits < 8 ? 1 : 4) {
    if (least_time > kWorthwhile * best.time) break;
    const int chunk = splits == 1 ? best.chunk : ceil_div(tiles, splits) * kPrefillKeys;
    const Load load = total_load(crew, p, census, chunk);
    if (load.slots > have.prefill_slots) break;
    const int longest =
        splits == 1 ? census.longest_prefill : chunk + kSplitCost + splits * kMergeCost;
    const auto with_share = [&](int i) {
      const int blocks = shares > 0 ? (i + 2) * step : 0;
      return Choice{finish_time(have, load, longest, decode_keys, blocks), blocks, chunk};
    };
    const Choice choice =
        crew.scan(max_of(shares, 1), with_share, [](int, const Choice&, const Choice&) {});
    if (choice.time < kWorthwhile * best.time) best = choice;
    least_time = max_of(static_cast<float>(load.cost) + decode_keys * kDecodeKeyCost,
                        decode_keys * kMemoryKeyCost) /
                 static_cast<float>(have.num_workers);
  }
  return best;
}

OCTAVO_HD int section_packs_of(const Geometry& geometry, int kv_len) {
  const int64_t head_bytes =
      max_of<int64_t>(int64_t{kv_len} * (geometry.head_dim + geometry.head_dim_v) * 2, 1);
  const int64_t fitting = max_of<int64_t>(kSectionBytes / head_bytes, 1);
  auto packs =
      static_cast<int>(min_of<int64_t>(fitting * geometry.packs_per_kv_head, geometry.num_packs));
  while (geometry.num_packs % packs != 0) --packs;
  return packs;
}

// Writes the entries, longest keys first. Returns the number of items.
template <class Crew>
OCTAVO_HD int cut_prefills(const Crew& crew, const PlanParams& p, const Census& census, int chunk) {
  const Pending* pending = p.plan.pending_prefills;
  crew.for_each(census.prefills, [&](int k) {
    int rank = k;
    if (census.prefills <= kMaxSorted) {
      const int64_t length = pending[k].key;
      rank = 0;
      for (int other = 0; other < census.prefills; ++other) {
        rank += pending[other].key + (other < k ? 1 : 0) > length ? 1 : 0;
      }
    }
    p.plan.entries[rank].request_index = pending[k].request_index;
  });
  const auto one = [&](int k) {
    return load_of(p, p.plan.requests[p.plan.entries[k].request_index], chunk);
  };
  const auto write = [&](int k, const Load&, const Load& before) {
    const int index = p.plan.entries[k].request_index;
    const Request request = p.plan.requests[index];
    p.plan.entries[k] = {request,
                         index,
                         static_cast<int>(before.items),
                         ceil_div(request.q_len, p.geometry.tile_tokens),
                         splits_of(keys_of_a_tile(p, request), chunk),
                         static_cast<int>(before.slots),
                         section_packs_of(p.geometry, keys_read(p, request))};
  };
  return static_cast<int>(crew.scan(census.prefills, one, write).items);
}

}  // namespace planning

// Where each request's entries start in a flat mask.
template <class Crew>
OCTAVO_HD void place_masks(const Crew& crew, const PlanView& plan, bool packed) {
  const auto entries = [&](int i) {
    const int64_t count = int64_t{plan.requests[i].q_len} * plan.requests[i].kv_len;
    return packed ? round_up<int64_t>(count, 8) : count;
  };
  crew.scan(plan.header->num_requests, entries,
            [&](int i, int64_t, int64_t before) { plan.mask_starts[i] = before; });
}

// Cuts the requests that a census has listed, and writes the header. `choice` is for its prefills,
// or for those of another pass that run beside its decodes.
template <class Crew>
OCTAVO_HD void cut_work(const Crew& crew, const PlanParams& p, const planning::Census& census,
                        const planning::Choice& choice) {
  using namespace planning;
  const Resources& have = p.resources;
  const int team_size = p.geometry.team_size;
  const int decode_counters = have.num_teams * team_size;
  const int prefill_counters = have.max_prefill_slots * kCountersPerItem;
  crew.for_each(max_of(decode_counters, prefill_counters), [&](int i) {
    if (i < have.num_teams) p.plan.first_segments[i] = {};
    if (i < decode_counters) p.plan.decode_counters[i] = 0;
    if (i < prefill_counters) p.plan.prefill_counters[i] = 0;
  });

  DecodeRoom room = have.decode;
  if (choice.decode_blocks > 0) {
    room.blocks = choice.decode_blocks;
    room.can_spare = false;
  }
  const int num_items = census.prefills > 0 ? cut_prefills(crew, p, census, choice.chunk) : 0;
  const int spread = census.decodes.requests > 0 ? cut_decodes(crew, p, census, room) : 0;

  crew.for_each(1, [&](int) {
    *p.plan.header = {.num_requests = p.lengths.num_requests,
                      .num_rows = census.num_rows,
                      .has_gaps = census.dropped,
                      .causal = p.mask.causal,
                      .window_left = p.mask.window_left,
                      .chunk_size = p.mask.chunk_size,
                      .table_rank = p.table_rank,
                      .num_entries = census.prefills,
                      .num_items = num_items,
                      .decode_blocks = choice.decode_blocks,
                      .spread = spread};
  });
}

template <class Crew>
OCTAVO_HD void make_plan(const Crew& crew, const PlanParams& p) {
  using namespace planning;
  const Census census = take_census(crew, p);
  cut_work(
      crew, p, census,
      census.prefills > 0 ? choose(crew, p, census, keys_beside(p, census.decodes)) : Choice{});
}

}  // namespace octavo::attention
