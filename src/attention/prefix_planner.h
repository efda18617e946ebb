// Finds the requests that begin with the same pages, written once for the host and the device.
//
// A run then makes two passes. In the prefix pass a group is one request, in its leader's place,
// whose queries are those of all its members and whose keys are the shared ones. In the main pass
// each request skips those keys. prefix_rows.h moves rows between the two.
//
//   choose_groups  compares one page id at each of some depths, and gives each request the depth
//                  at which it saves the most. That is a guess, which costs no long comparison.
//   compare_pages  checks every page of a request against its leader's.
//   cut_passes     settles the groups and cuts both passes into work.
#pragma once

#include <cstdint>

#include "attention/planner.h"

namespace octavo::attention {

// Depths run from 256 keys to nearly 2^20, four to an octave.
inline constexpr int kProbes = 48;
OCTAVO_HD int probe_depth(int probe) { return (4 + probe % 4) << (6 + probe / 4); }

// A request's place in its group.
struct Membership {
  int probe;      // -1: it shares nothing.
  int leader;     // The group's first request.
  int keys;       // How many it has in common with its leader.
  int first_row;  // Of the prefix pass. -1: it is in no group.
};

struct PageIds {
  const char* data;
  int64_t id_step;   // In bytes.
  int64_t row_step;  // In bytes; 0 for a CSR table.
  bool wide;

  OCTAVO_HD int64_t at(const Request& request, int request_index, int page) const {
    const char* id = data + request_index * row_step + (request.kv_begin + page) * id_step;
    return wide ? *reinterpret_cast<const int64_t*>(id) : *reinterpret_cast<const int32_t*>(id);
  }
};

struct PrefixParams {
  PlanParams passes[2];  // The main pass, already planned without groups, and the prefix pass.
  PageIds page_ids;
  Divisor by_page_size;
  Membership* members;
  int32_t* probed_ids;  // [kProbes, requests]; -1 past the keys that a request can share.
  int32_t* savings;     // Likewise, in keys.
  int max_tokens;       // Requests with more queries join no group.
  int num_rows;         // Of the prefix pass.

  OCTAVO_HD int num_requests() const { return passes[0].lengths.num_requests; }
  OCTAVO_HD const Request& request(int i) const { return passes[0].plan.requests[i]; }

  // The keys before its first query, which all its queries see under any mask that is not local.
  OCTAVO_HD int shareable_keys(int i) const {
    const Request& own = request(i);
    if (own.q_len == 0 || own.q_len > max_tokens || passes[0].mask.is_local()) return 0;
    return min_of(own.kv_len, passes[0].geometry.keys_before(own.position));
  }
};

namespace planning {

struct Deepest {
  int keys = 0;
  OCTAVO_HD Deepest operator+(const Deepest& other) const { return {max_of(keys, other.keys)}; }
};

// Fills in probed_ids and savings. Returns the number of probes.
template <class Crew>
OCTAVO_HD int probe_pages(const Crew& crew, const PrefixParams& p) {
  const int n = p.num_requests();
  const Deepest deepest = crew.scan(
      n, [&](int i) { return Deepest{p.shareable_keys(i)}; }, [](int, Deepest, Deepest) {});
  int probes = 0;
  while (probes < kProbes && probe_depth(probes) <= deepest.keys) ++probes;
  crew.for_each(probes * n, [&](int at) {
    const int i = at % n;
    const int depth = probe_depth(at / n);
    const int page = p.by_page_size.divide(depth - 1);
    p.probed_ids[at] = depth <= p.shareable_keys(i)
                           ? static_cast<int32_t>(p.page_ids.at(p.request(i), i, page))
                           : -1;
  });
  crew.for_each(probes * n, [&](int at) {
    const int32_t id = p.probed_ids[at];
    const int32_t* others = p.probed_ids + at / n * n;
    int sharers = id < 0 ? 1 : 0;
    for (int j = 0; id >= 0 && j < n; ++j) sharers += others[j] == id ? 1 : 0;
    const int depth = probe_depth(at / n);
    p.savings[at] = sharers > 1 ? depth - depth / sharers : 0;
  });
  return probes;
}

// Gives the members of a leader's group their shared keys, and their rows within the group. Returns
// the group as a request, which is empty if no member passed compare_pages.
OCTAVO_HD Request form_group(const PrefixParams& p, int leader) {
  const Membership own = p.members[leader];
  if (own.probe < 0 || own.leader != leader) return {};
  const auto belongs = [&](const Membership& member) {
    return member.leader == leader && member.keys >= probe_depth(own.probe);
  };
  int keys = own.keys;
  int count = 0;
  for (int i = leader; i < p.num_requests(); ++i) {
    if (!belongs(p.members[i])) continue;
    keys = min_of(keys, p.members[i].keys);
    ++count;
  }
  if (count < 2) return {};
  int rows = 0;
  for (int i = leader; i < p.num_requests(); ++i) {
    if (!belongs(p.members[i])) continue;
    p.members[i].first_row = rows;
    p.passes[0].plan.requests[i].shared_keys = keys;
    rows += p.request(i).q_len;
  }
  return {0, rows, p.request(leader).kv_begin, keys, 0, 0};
}

}  // namespace planning

template <class Crew>
OCTAVO_HD void choose_groups(const Crew& crew, const PrefixParams& p) {
  const int n = p.num_requests();
  const int probes = planning::probe_pages(crew, p);
  crew.for_each(n, [&](int i) {
    int best = -1;
    for (int probe = 0, most = 0; probe < probes; ++probe) {
      const int saving = p.savings[probe * n + i];
      if (saving > most) best = probe;
      most = max_of(most, saving);
    }
    p.members[i] = {best, -1, 0, -1};
  });
  crew.for_each(n, [&](int i) {
    Membership& member = p.members[i];
    if (member.probe < 0) return;
    const int32_t* ids = p.probed_ids + int64_t{member.probe} * n;
    int leader = 0;
    while (p.members[leader].probe != member.probe || ids[leader] != ids[i]) ++leader;
    member.leader = leader;
    member.keys = min_of(p.shareable_keys(i), p.shareable_keys(leader));
  });
}

// The keys before the first page that differs from the leader's, among the pages first, first +
// step, and so on. The least over all pages is the request's Membership::keys.
OCTAVO_HD int compare_pages(const PrefixParams& p, int i, const Membership& member, int first,
                            int step) {
  int keys = member.keys;
  if (member.probe < 0 || member.leader == i) return keys;
  const Request own = p.request(i);
  const Request leader = p.request(member.leader);
  const int last = p.by_page_size.divide(member.keys - 1);
  for (int page = first; page <= last; page += step) {
    if (p.page_ids.at(own, i, page) != p.page_ids.at(leader, member.leader, page)) {
      keys = min_of(keys, page * p.by_page_size.value());
    }
  }
  return keys;
}

template <class Crew>
OCTAVO_HD void cut_passes(const Crew& crew, const PrefixParams& p) {
  const int n = p.num_requests();
  Request* groups = p.passes[1].plan.requests;
  const int has_gaps = p.passes[0].plan.header->has_gaps;
  crew.for_each(n, [&](int i) { groups[i] = planning::form_group(p, i); });
  crew.scan(
      n, [&](int i) { return groups[i].q_len; },
      [&](int i, int, int before) { groups[i].q_begin = before; });
  crew.for_each(n, [&](int i) {
    Membership& member = p.members[i];
    if (member.first_row >= 0) member.first_row += groups[member.leader].q_begin;
  });
  for (const PlanParams& pass : p.passes) {
    planning::Census census = planning::list_requests(crew, pass, [&](int i, Request& request) {
      request = pass.plan.requests[i];
      return true;
    });
    if (&pass == p.passes) {
      census.dropped = has_gaps;
    } else {
      census.num_rows = p.num_rows;  // Nobody reads the spare rows, so none is padding to fill.
    }
    cut_work(crew, pass, census);
  }
}

}  // namespace octavo::attention
