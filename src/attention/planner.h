// The rules that cut a batch into work, written once for the host and the device.
//
// `Crew` is who runs them, one thread or a thread block. All its members make the same calls:
//   for_each(n, f)       f(i) for each i in [0, n)
//   scan(n, value, use)  use(i, value(i), the sum of the values before i); returns the whole sum.
//                        Whoever called value(i) calls use(i) next.
// Writes made in one call are visible to everyone in the next.
#pragma once

#include <cstdint>

#include "attention/work.h"
#include "batch/lengths.h"

namespace octavo::attention {

// What the machine and the scratch allow.
struct Resources {
  int num_teams;
  int num_workers;    // For prefill.
  int split_teams;    // Teams whose partial results fit the scratch.
  int prefill_slots;  // Likewise.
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

// Decode costs count tiles of kDecodeKeys.
inline constexpr int kSegmentCost = 8;   // A part-empty last step, the queries and the output.
inline constexpr int kShortestPart = 8;  // A shorter first or last part does not repay its merge.
inline constexpr int kLongestUnsplit = 12;
inline constexpr int kShortestRun = 4;

// Prefill costs count keys. A key costs a worker about the same time in either kernel.
inline constexpr int kItemCost = 96;
inline constexpr int kSplitCost = 192;  // Writing a partial result.
inline constexpr int kMergeCost = 64;   // Reading one.
inline constexpr int kMaxSplits = 32;
inline constexpr int kMaxSorted = 1024;  // Sorting is quadratic; longer lists balance unsorted.
inline constexpr int64_t kSectionBytes = 16 << 20;

struct Census {
  int64_t decode_cost = 0;
  int decodes = 0;
  int prefills = 0;
  int num_rows = 0;
  int longest_prefill = 0;
  int dropped = 0;
  int unused = 0;

  OCTAVO_HD Census operator+(const Census& other) const {
    return {decode_cost + other.decode_cost,
            decodes + other.decodes,
            prefills + other.prefills,
            max_of(num_rows, other.num_rows),
            max_of(longest_prefill, other.longest_prefill),
            dropped + other.dropped};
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

// The keys that a request's rows read under the planned mask.
OCTAVO_HD int keys_read(const PlanParams& p, const Request& request) {
  if (!p.mask.is_local()) return request.kv_len - request.shared_keys;
  return keys_of_tokens(p.geometry, p.mask, request, 0, request.q_len - 1).size();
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
      one.decodes = 1;
      one.decode_cost = ceil_div(keys_read(p, request), kDecodeKeys) + kSegmentCost;
    } else {
      one.prefills = 1;
      one.longest_prefill = keys_of_a_tile(p, request);
    }
    return one;
  };
  const auto list = [&](int i, const Census& one, const Census& before) {
    if (one.decodes != 0) p.plan.pending_decodes[before.decodes] = {request, before.decode_cost, i};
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
    const batch::Span keys = p.lengths.keys(i, p.faults);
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

// A unit is one request with one team's worth of packs. Units lie end to end on a line of cost, and
// team t takes [t * run, (t + 1) * run) of it.
class DecodeLine {
 public:
  struct Unit {
    int64_t start;
    int64_t cost;
    int first_team;
    int last_team;
  };

  OCTAVO_HD DecodeLine(const PlanParams& p, const Census& census, int teams)
      : pending_(p.plan.pending_decodes),
        num_requests_(census.decodes),
        units_per_request_(p.geometry.num_packs / p.geometry.team_size),
        request_costs_(census.decode_cost) {
    const int split_teams = p.resources.split_teams;
    may_split_ = teams <= split_teams || num_units() < split_teams;
    if (may_split_) teams = min_of(teams, split_teams);
    run_ = max_of<int64_t>(quotient(request_costs_ * units_per_request_ + teams - 1, teams),
                           kShortestRun);
  }

  OCTAVO_HD int num_units() const { return num_requests_ * units_per_request_; }
  OCTAVO_HD int units_per_request() const { return units_per_request_; }

  OCTAVO_HD Unit unit(int index) const {
    const int k = index / units_per_request_;
    const int64_t before = pending_[k].key;
    const int64_t cost = (k + 1 < num_requests_ ? pending_[k + 1].key : request_costs_) - before;
    const int64_t start = before * units_per_request_ + (index - k * units_per_request_) * cost;
    if (!may_split_ || cost - kSegmentCost <= kLongestUnsplit) {
      const int team = team_at(start + cost / 2);
      return {start, cost, team, team};
    }
    static_assert(2 * kShortestPart <= kLongestUnsplit + kSegmentCost);
    return {start, cost, team_at(start + kShortestPart), team_at(start + cost - kShortestPart)};
  }

  // The share of the keys at which `team` takes over from the one before it.
  OCTAVO_HD float first_share(const Unit& unit, int team) const {
    return static_cast<float>(static_cast<int>(team * run_ - unit.start)) /
           static_cast<float>(static_cast<int>(unit.cost));
  }

 private:
  // A GPU divides 32 bits several times faster than 64.
  static OCTAVO_HD int64_t quotient(int64_t a, int64_t b) {
    return (a | b) >> 32 == 0 ? static_cast<uint32_t>(a) / static_cast<uint32_t>(b) : a / b;
  }
  OCTAVO_HD int team_at(int64_t position) const {
    return static_cast<int>(quotient(position, run_));
  }

  const Pending* pending_;
  int num_requests_;
  int units_per_request_;
  int64_t request_costs_;
  int64_t run_ = 1;
  bool may_split_ = true;
};

// The segment of unit u and team t lies at u + t: both only rise along the line, so the places
// differ and a team's segments are neighbours.
template <class Crew>
OCTAVO_HD void cut_decodes(const Crew& crew, const PlanParams& p, const Census& census, int teams) {
  const DecodeLine line(p, census, teams);
  crew.for_each(line.num_units(), [&](int u) {
    const DecodeLine::Unit unit = line.unit(u);
    const int team_before = u > 0 ? line.unit(u - 1).last_team : -1;
    const int team_after = u + 1 < line.num_units() ? line.unit(u + 1).first_team : -1;
    const auto [request, start, index] = p.plan.pending_decodes[u / line.units_per_request()];
    const auto leave_idle = [&](int begin, int end) {
      for (int team = begin; team < end; ++team) p.plan.first_segments[team].parts = 0;
    };
    leave_idle(team_before + 1, unit.first_team);
    if (team_after < 0) leave_idle(unit.last_team + 1, p.resources.num_teams);
    for (int team = unit.first_team; team <= unit.last_team; ++team) {
      const Segment segment{request,
                            index,
                            u % line.units_per_request() * p.geometry.team_size,
                            team == unit.first_team ? 0 : line.first_share(unit, team),
                            team == unit.last_team ? 1 : line.first_share(unit, team + 1),
                            unit.first_team,
                            unit.last_team - unit.first_team + 1,
                            team == team_after ? u + team + 1 : -1};
      (team == team_before ? p.plan.segments[u + team] : p.plan.first_segments[team]) = segment;
    }
  });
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

// The chunk that finishes soonest, judged by the longest item and by whole waves of average ones.
template <class Crew>
OCTAVO_HD int choose_chunk(const Crew& crew, const PlanParams& p, const Census& census,
                           const Load& unsplit, int workers) {
  const auto finish_time = [&](const Load& load, int longest) {
    const auto waves = static_cast<double>(ceil_div<int64_t>(load.items, workers));
    return max_of<double>(longest + kItemCost, waves * load.cost / static_cast<double>(load.items));
  };
  constexpr double kWorthwhile = 0.95;
  const int tiles = ceil_div(census.longest_prefill, kPrefillKeys);
  int best_chunk = limits::kMaxSequenceLength;
  double best_time = finish_time(unsplit, census.longest_prefill);
  for (int splits = 2; splits <= min_of(tiles, kMaxSplits); splits += splits < 8 ? 1 : 4) {
    if (unsplit.cost / workers > kWorthwhile * best_time) break;
    const int chunk = ceil_div(tiles, splits) * kPrefillKeys;
    const Load load = total_load(crew, p, census, chunk);
    if (load.slots > p.resources.prefill_slots) break;
    const double time = finish_time(load, chunk + kSplitCost + splits * kMergeCost);
    if (time < kWorthwhile * best_time) {
      best_time = time;
      best_chunk = chunk;
    }
  }
  return best_chunk;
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

// Cuts the requests that a census has listed, and writes the header.
template <class Crew>
OCTAVO_HD void cut_work(const Crew& crew, const PlanParams& p, const planning::Census& census) {
  using namespace planning;
  const Resources& have = p.resources;
  const int team_size = p.geometry.team_size;
  const int decode_counters = have.num_teams * team_size;
  const int prefill_counters = have.max_prefill_slots * kCountersPerItem;
  crew.for_each(max_of(decode_counters, prefill_counters), [&](int i) {
    if (i < have.num_teams && census.decodes == 0) p.plan.first_segments[i].parts = 0;
    if (i < decode_counters) p.plan.decode_counters[i] = 0;
    if (i < prefill_counters) p.plan.prefill_counters[i] = 0;
  });

  int teams = have.num_teams;
  int num_items = 0;
  if (census.prefills > 0) {
    const Load unsplit = total_load(crew, p, census, limits::kMaxSequenceLength);
    int workers = have.num_workers;
    if (have.side_by_side && census.decodes > 0) {
      // Decode is bound by memory and prefill by arithmetic, so each gets a share of the workers.
      // Rounding favours decode: its workers join the prefill when they finish, but not the
      // reverse.
      const double decode_keys =
          static_cast<double>(census.decode_cost) * kDecodeKeys * p.geometry.num_packs;
      const int per_block = teams_per_block(p.geometry.tile_dim);
      const int most = max_of(teams / per_block, 1);
      const int blocks =
          min_of(static_cast<int>(most * decode_keys / (decode_keys + unsplit.cost)) + 1, most);
      teams = min_of(blocks * per_block, teams);
      workers = max_of(workers - blocks * team_size, 1);
    }
    num_items = cut_prefills(crew, p, census, choose_chunk(crew, p, census, unsplit, workers));
  }
  if (census.decodes > 0) cut_decodes(crew, p, census, teams);

  crew.for_each(1, [&](int) {
    *p.plan.header = {
        p.lengths.num_requests, census.num_rows, census.dropped,  p.mask.causal, p.mask.window_left,
        p.mask.chunk_size,      p.table_rank,    census.prefills, num_items,     0};
  });
}

template <class Crew>
OCTAVO_HD void make_plan(const Crew& crew, const PlanParams& p) {
  cut_work(crew, p, planning::take_census(crew, p));
}

}  // namespace octavo::attention
