// How MLA's workers divide a batch among themselves, written once for the host and the device.
//
// Each worker takes the census of all requests and finds its own part, so no kernel has to run
// before it. A worker takes a tile of query vectors at a time. The members of a team take
// neighbouring tiles over the same keys, which they then share through the L2 cache; those tiles
// are a unit. Units lie end to end on a line of cost, and team t takes [t * run, (t + 1) * run).
//
// A unit that two teams share leaves partial results in scratch, which are merged in the order of
// their keys. So the bits do not depend on timing.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "mla/params.h"

namespace octavo::mla {

inline constexpr int kBlockKeys = 64;  // Units are cut at multiples of this. Costs count blocks.

OCTAVO_HD int blocks_in(int keys) { return static_cast<int>(ceil_div<uint32_t>(keys, kBlockKeys)); }

// A run of one request's query vectors, numbered across all of q.
struct Tile {
  int first_vector;
  int rows;
};

// A worker's part in a split tile. Slots 2w and 2w + 1 belong to worker w, which writes both.
struct alignas(16) Share {
  Tile tile;
  int part;
  int parts;  // 0: the slot is not in use.
};

// Only a team's first and last units can be split, and part 0 is always a last one.
OCTAVO_HD int slot_of(int worker, int part) { return 2 * worker + (part == 0 ? 1 : 0); }

// The slot of another part of the tile that `worker` has `share` of.
OCTAVO_HD int slot_of(const Workers& workers, int worker, const Share& share, int part) {
  return slot_of(worker + (part - share.part) * workers.team_size, part);
}

// A slot holds [tile_rows, kLatent] of normalised output, then a base-2 LSE for each row.
OCTAVO_HD int partial_floats(int tile_rows) { return tile_rows * (kLatent + 1); }
OCTAVO_HD float* partial_of(const Workers& workers, int slot) {
  return workers.partials + int64_t{slot} * partial_floats(workers.tile_rows);
}

// The scratch with which every split is possible. `tile_rows` is a multiple of 4.
size_t scratch_bytes(int num_workers, int tile_rows);

// Forms teams for a batch whose requests typically have `typical_rows` query vectors. Any batch
// runs correctly on any teams. `scratch` may be of any size and alignment.
Workers form_teams(int num_workers, int tile_rows, int num_heads, int64_t typical_rows,
                   void* scratch, size_t bytes);

// One worker's share of the keys of one tile.
struct alignas(16) Segment {
  Share share;  // parts is 1 unless the tile is split.
  int request_index;
  int key_begin;        // A multiple of kBlockKeys.
  int key_end;          // May equal key_begin: the results must be written all the same.
  int unmasked_end;     // Every row sees the keys before this one.
  int64_t first_entry;  // RunParams::first_entry.
  int causal_shift;     // See visible_end.
  int causal;

  // The end of the keys that a row of q sees in this segment.
  OCTAVO_HD int visible_end(const RunParams& p, int row) const {
    if (causal == 0) return key_end;
    const int bound = row + causal_shift;
    return bound <= 0 ? 0 : min_of(p.world.divide(bound - 1) + 1, key_end);
  }

  OCTAVO_HD int64_t entry(const RunParams& p, int key) const {
    return p.table.at_offset(first_entry + p.entry_keys.divide(key) * p.table.stride);
  }
};

// What a prefix of the requests adds up to.
struct Census {
  int64_t cost = 0;
  int units = 0;
  int longest = 0;   // The cost of the dearest unit.
  int num_rows = 0;  // The end of the rows of q that they own.
  int dropped = 0;   // Requests with bad query offsets.

  static OCTAVO_HD Census of(const RunParams& p, const Request& request, bool causal) {
    if (request.q_len <= 0) return {0, 0, 0, request.q_begin, request.q_len < 0 ? 1 : 0};
    const int units = p.workers.by_unit_rows.divide(request.q_len * p.num_heads.value() - 1) + 1;
    const int hidden = causal ? min_of(p.world.divide(request.q_len), request.kv_len) / 2 : 0;
    const int cost = blocks_in(request.kv_len - hidden) + p.workers.segment_cost;
    return {int64_t{cost} * units, units, cost, request.q_begin + request.q_len, 0};
  }

  OCTAVO_HD Census operator+(const Census& other) const {
    return {cost + other.cost, units + other.units, max_of(longest, other.longest),
            max_of(num_rows, other.num_rows), dropped + other.dropped};
  }
};

// After qo_indptr has fallen, a request may name rows that an earlier one owns. It gets none.
OCTAVO_HD bool owns_rows(const Request& request, const Census& before) {
  return request.q_len > 0 && request.q_begin >= before.num_rows;
}

// Where the line is cut.
//
// A GPU takes a tenth of a microsecond to divide integers, so this works in floats. Their rounding
// moves a cut a little but loses no work: team_at and first_key never fall, and all workers ask
// them.
class Line {
 public:
  // The teams that share a unit.
  struct Teams {
    int first;
    int last;
  };

  Line() = default;
  OCTAVO_HD Line(const Workers& workers, const Census& all) : even_length_(0) {
    int teams = workers.num_teams;
    const bool may_split = teams <= workers.split_teams || all.units < workers.split_teams;
    if (may_split) teams = min_of(teams, workers.split_teams);
    const auto cost = static_cast<float>(all.cost);
    const auto units = static_cast<float>(max_of(all.units, 1));
    const auto longest = static_cast<float>(all.longest);
    const auto count = static_cast<float>(teams);
    // An even deal gives each team as many units, or each unit as many teams. It may leave some
    // workers idle, and still win by making fewer segments.
    const int blocks = all.longest - workers.segment_cost;
    const float parts =
        floorf(min_of(ratio(count + 0.5F, units), ratio(blocks + 0.5F, workers.shortest_part)));
    const float units_each = ceilf(ratio(units - 0.5F, workers.num_teams));
    run_ = max_of(ratio(cost, count), kShortestRun);
    if (may_split && parts > 1 && blocks >= kFewestBlocksToSplit &&
        longest <= parts * (ceilf(run_) + workers.segment_cost)) {
      run_ = 1;
      even_length_ = static_cast<int>(parts);
    } else if (units_each * longest <= ceilf(run_) + workers.split_cost) {
      run_ = units_each;
      even_length_ = 1;
    }
    per_run_ = ratio(1, run_);
    last_team_ = teams - 1;
    margin_ = even_length_ != 0 ? 0 : static_cast<int>(min_of(run_ / 4, kWidestMargin));
    longest_whole_ = even_length_ != 0 ? 1
                     : may_split       ? max_of(2 * margin_, workers.segment_cost + 2)
                                       : INT32_MAX;
  }

  // -1 for the position before the first.
  OCTAVO_HD int team_at(int64_t position) const {
    const float runs = (static_cast<float>(position) + 0.5F) * per_run_;
    return min_of(static_cast<int>(floorf(runs)), last_team_);
  }

  OCTAVO_HD int64_t length_of(const Census& census) const {
    return even_length_ != 0 ? int64_t{census.units} * even_length_ : census.cost;
  }
  OCTAVO_HD int unit_length(const Census& request) const {
    return even_length_ != 0 ? even_length_ : request.longest;
  }

  // A first or last part that would be very short stays with its neighbour.
  OCTAVO_HD Teams teams_of(int64_t start, int length) const {
    const bool whole = length <= longest_whole_;
    return {team_at(start + (whole ? length / 2 : margin_)),
            team_at(start + (whole ? length / 2 : length - 1 - margin_))};
  }

  // Of the units that lie end to end from `start` on, a number that surely end before `team`
  // begins.
  OCTAVO_HD int units_before(int team, int64_t start, int length) const {
    constexpr float kBelowRounding = 1 - 0x1p-19F;
    return static_cast<int>(max_of(ratio(into(start, team * kBelowRounding) - 1, length), 0.0F));
  }

  // Of a unit's `keys`, the one at which `team` takes over from the team before it.
  OCTAVO_HD int first_key(int64_t start, int length, int keys, int team) const {
    const int blocks = blocks_in(keys);
    const auto block = static_cast<int>(rintf(into(start, team) * ratio(blocks, length)));
    return max_of(min_of(block, blocks - 1), 0) * kBlockKeys;
  }

 private:
  static constexpr float kShortestRun = 2;
  static constexpr float kWidestMargin = 3;
  static constexpr int kFewestBlocksToSplit = 4;

  static OCTAVO_HD float ratio(float a, float b) {
#ifdef __CUDA_ARCH__
    return __fdividef(a, b);
#else
    return a / b;
#endif
  }

  // From `start` to where a team begins.
  OCTAVO_HD float into(int64_t start, float team) const {
    return fmaf(team, run_, -static_cast<float>(start));
  }

  float run_;
  float per_run_;
  int last_team_;
  int margin_;
  int longest_whole_;  // Longer units may be split.
  int even_length_;    // Of every unit, in an even deal. Else 0.
};

// Walks through one worker's segments.
class Cursor {
 public:
  // Whether a worker's walk starts among the requests that add `some` to `before`. True of at most
  // one of several such runs; a worker that has none is idle.
  static OCTAVO_HD bool starts_at(const Line& line, int team, const Census& some,
                                  const Census& before) {
    const int64_t last = line.length_of(before) - 1;
    return line.team_at(last) < team && team <= line.team_at(last + line.length_of(some));
  }

  Cursor() = default;
  OCTAVO_HD Cursor(const Line& line, int request_index, const Census& before)
      : line_(line), before_(before), request_index_(request_index), next_unit_(0) {}

  // Returns false when there are no more.
  OCTAVO_HD bool next(const RunParams& p, const PlanHeader& batch, int worker, Segment& segment) {
    return next(p, batch, worker, segment, [&](int i) { return p.request(i, Unreported{}); });
  }

  // The same, with request i from `read(i)`.
  template <class Read>
  OCTAVO_HD bool next(const RunParams& p, const PlanHeader& batch, int worker, Segment& segment,
                      const Read& read) {
    const int team = p.workers.by_team_size.divide(worker);
    const int member = worker - team * p.workers.team_size;
    for (; request_index_ < batch.num_requests; ++request_index_, next_unit_ = 0) {
      const int64_t base = line_.length_of(before_);
      if (line_.team_at(base) > team) break;
      const Request request = read(request_index_);
      const Census one = Census::of(p, request, batch.causal != 0);
      const int length = line_.unit_length(one);
      if (one.units > 1 && next_unit_ == 0) next_unit_ = line_.units_before(team, base, length);
      while (next_unit_ < one.units && owns_rows(request, before_)) {
        const int place = next_unit_++;
        const int64_t start = base + int64_t{place} * length;
        const Line::Teams teams = line_.teams_of(start, length);
        if (teams.first > team) return false;
        if (teams.last < team) continue;
        // Early tiles see fewer keys under a causal mask, so they alternate with late ones.
        const int unit = place % 2 == 0 ? one.units - 1 - place / 2 : place / 2;
        if (!describe(p, request, batch.causal, unit, member, segment)) continue;
        const int keys = segment.key_end;
        if (team != teams.first) segment.key_begin = line_.first_key(start, length, keys, team);
        if (team != teams.last) segment.key_end = line_.first_key(start, length, keys, team + 1);
        segment.share.part = team - teams.first;
        segment.share.parts = teams.last - teams.first + 1;
        segment.unmasked_end =
            segment.visible_end(p, p.num_heads.divide(segment.share.tile.first_vector));
        return true;
      }
      before_ = before_ + one;
    }
    return false;
  }

 private:
  // Fills in a member's tile with all its keys. Returns false if q has none of its rows.
  OCTAVO_HD bool describe(const RunParams& p, const Request& request, int causal, int unit,
                          int member, Segment& segment) const {
    const int heads = p.num_heads.value();
    const int tile_rows = p.workers.tile_rows;
    const int first = request.q_begin * heads + (unit * p.workers.team_size + member) * tile_rows;
    const int end = min_of(request.q_begin + request.q_len, p.num_rows) * heads;
    if (first >= end) return false;
    const bool has_keys = request.kv_len > 0 && p.keys_exist(request, request_index_, Unreported{});
    const int global_len = has_keys && p.global_lens.present
                               ? static_cast<int>(p.global_lens[request_index_])
                               : request.kv_len;
    segment.share.tile = {first, min_of(end - first, tile_rows)};
    segment.request_index = request_index_;
    segment.first_entry = p.first_entry(request, request_index_);
    segment.causal = causal;
    segment.causal_shift = global_len - (request.q_begin + request.q_len - 1) - p.rank;
    segment.key_begin = 0;
    segment.key_end = has_keys ? request.kv_len : 0;
    segment.key_end =
        segment.visible_end(p, p.num_heads.divide(first + segment.share.tile.rows - 1));
    return true;
  }

  Line line_;
  Census before_;
  int request_index_;
  int next_unit_;
};

}  // namespace octavo::mla
