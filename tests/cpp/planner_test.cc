// The planner with a GPU's resources, on the host.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "attention/backends.h"
#include "attention/layout.h"

namespace octavo::attention {
namespace {

constexpr int kSms = 132;

class Plan {
 public:
  Plan(int qo_heads, int kv_heads, const std::vector<int32_t>& qo_indptr,
       const std::vector<int32_t>& kv_lens, size_t scratch_bytes = size_t{1} << 30, Mask mask = {1})
      : Plan({qo_heads, kv_heads, 128, 16, static_cast<int>(kv_lens.size())}, qo_indptr, kv_lens,
             scratch_bytes, mask) {}

  Plan(const AttentionSpec& spec, const std::vector<int32_t>& qo_indptr,
       const std::vector<int32_t>& kv_lens, size_t scratch_bytes = size_t{1} << 30, Mask mask = {1})
      : layout_(spec, {true, kSms, true, true}),
        state_(layout_.state_bytes(), '\x7f'),
        params_{layout_.geometry(),
                layout_.resources(scratch_bytes),
                {},
                layout_.view(state_.data()),
                {&faults_, "plan"},
                mask} {
    batch::Lengths& lengths = params_.lengths;
    lengths.num_requests = static_cast<int>(kv_lens.size());
    lengths.qo_indptr = {qo_indptr.data(), lengths.num_requests + 1, 1, false, true};
    lengths.kv_lens = {kv_lens.data(), lengths.num_requests, 1, false, true};
    lengths.max_rows = lengths.max_query_len = lengths.max_kv_offset = 1 << 20;
    lengths.page_size = 16;
    cpu::plan(params_);
  }

  const PlanView& view() const { return params_.plan; }
  const Geometry& geometry() const { return params_.geometry; }
  const Resources& resources() const { return params_.resources; }
  const FaultRecord& faults() const { return faults_; }

  std::vector<Segment> segments_of(int team) const {
    std::vector<Segment> segments;
    if (view().first_segments[team].parts != 0) segments.push_back(view().first_segments[team]);
    while (!segments.empty() && segments.back().next >= 0) {
      segments.push_back(view().segments[segments.back().next]);
    }
    return segments;
  }

  int busy_teams() const {
    return static_cast<int>(
        std::count_if(view().first_segments, view().first_segments + resources().num_teams,
                      [](const Segment& segment) { return segment.parts != 0; }));
  }

  PrefillItem item(int index) const {
    return prefill_item(geometry(), view().entries, view().header->num_entries, index);
  }

 private:
  Layout layout_;
  std::vector<char> state_;
  FaultRecord faults_;
  PlanParams params_;
};

std::vector<int32_t> offsets(const std::vector<int32_t>& lengths) {
  std::vector<int32_t> indptr{0};
  for (const int32_t length : lengths) indptr.push_back(indptr.back() + length);
  return indptr;
}

// The range of keys covered so far, for each request, pack and first token. Parts must come in
// order.
class Coverage {
 public:
  using Ranges = std::map<std::tuple<int, int, int>, std::pair<int, int>>;

  void add(int request, int pack, int token, KeyRange keys) {
    auto& [begin, end] = covered_[{request, pack, token}];
    if (keys.size() == 0) return;
    if (end == 0) begin = end = keys.begin;
    EXPECT_EQ(keys.begin, end);
    end = keys.end;
  }

  void use_slot(bool decode, int slot, int limit) {
    EXPECT_LT(slot, limit);
    EXPECT_TRUE(slots_.insert({decode, slot}).second);
  }

  const Ranges& covered() const { return covered_; }

 private:
  Ranges covered_;
  std::set<std::pair<bool, int>> slots_;
};

Coverage coverage_of(const Plan& plan, Mask mask = {}) {
  const Geometry& g = plan.geometry();
  Coverage coverage;
  for (int team = 0; team < plan.resources().num_teams; ++team) {
    for (const Segment& segment : plan.segments_of(team)) {
      for (int member = 0; member < g.team_size; ++member) {
        coverage.add(segment.request_index, segment.first_pack + member, 0,
                     segment_keys(g, mask, segment));
        if (segment.parts == 1) continue;
        coverage.use_slot(true, decode_slot(g, segment, team - segment.first_team, member),
                          2 * plan.resources().decode.split_teams * g.team_size);
      }
    }
  }
  for (int i = 0; i < plan.view().header->num_items; ++i) {
    const PrefillItem item = plan.item(i);
    coverage.add(item.request_index, item.pack_index, item.first_token,
                 prefill_keys(g, mask, item));
    if (item.splits > 1)
      coverage.use_slot(false, item.first_slot + item.split, plan.resources().prefill_slots);
  }
  return coverage;
}

// The keys of a tile of queries under a causal window, or {0, 0} if there are none.
std::pair<int, int> window_of(int q_len, int kv_len, int token, int tile_tokens, int window_left) {
  const int begin = std::max(kv_len - q_len + token - window_left, 0);
  const int end = kv_len - q_len + std::min(token + tile_tokens, q_len);
  return end > begin ? std::pair(begin, end) : std::pair(0, 0);
}

TEST(Planner, CoversEveryKeyOnceWithinItsScratchUnderAnyWindow) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the cases must repeat.
  const auto up_to = [&](int bits) {
    return static_cast<int>(random() % (1U << random() % (bits + 1)));
  };
  for (int trial = 0; trial < 400; ++trial) {
    const int kv_heads = 1 + up_to(4);
    const int qo_heads = kv_heads * (1 + up_to(5));
    std::vector<int32_t> q_lens(up_to(7));
    std::vector<int32_t> kv_lens(q_lens.size());
    for (int32_t& length : q_lens) length = trial % 2 == 0 ? 1 : up_to(9);
    for (int32_t& length : kv_lens) length = up_to(17);
    const auto any_window = [&] { return Mask{1, random() % 2 == 0 ? kNoWindow : up_to(16)}; };
    const size_t scratch_bytes = size_t{1} << (15 + random() % 12);
    const Plan plan(qo_heads, kv_heads, offsets(q_lens), kv_lens, scratch_bytes, any_window());
    const Mask in_force = any_window();
    const int tile_tokens = plan.geometry().tile_tokens;

    Coverage::Ranges wanted;
    for (int i = 0; i < static_cast<int>(q_lens.size()); ++i) {
      for (int pack = 0; pack < plan.geometry().num_packs; ++pack) {
        for (int token = 0; token < q_lens[i]; token += tile_tokens) {
          wanted[{i, pack, token}] =
              window_of(q_lens[i], kv_lens[i], token, tile_tokens, in_force.window_left);
        }
      }
    }
    ASSERT_EQ(coverage_of(plan, in_force).covered(), wanted) << "trial " << trial;
  }
}

TEST(Planner, BalancesSkewedDecodesWithinTheirWindow) {
  std::vector<int32_t> kv_lens(64, 2048);
  kv_lens[5] = 100000;
  for (const int window_left : {kNoWindow, 19999}) {
    const Mask mask{1, window_left};
    const Plan plan(32, 8, offsets(std::vector<int32_t>(64, 1)), kv_lens, size_t{1} << 30, mask);
    const int teams = plan.resources().decode.teams(plan.view().header->spread);
    const double mean = (63 * 2048.0 + std::min(100000, window_left + 1)) / teams;
    for (int team = 0; team < teams; ++team) {
      int keys = 0;
      for (const Segment& segment : plan.segments_of(team)) {
        keys += segment_keys(plan.geometry(), mask, segment).size();
      }
      EXPECT_LT(keys, 1.05 * mean);
      // Runs are rounded up to whole tiles, and the last team's is short by all of that.
      const int rounding = team + 1 == teams ? team * kDecodeKeys : 0;
      EXPECT_GT(keys + rounding, 0.95 * mean);
    }
  }
}

Plan even_decodes(int kv_heads, int requests, int keys) {
  return {8 * kv_heads, kv_heads, offsets(std::vector<int32_t>(requests, 1)),
          std::vector<int32_t>(requests, keys)};
}

TEST(Planner, LeavesEvenDecodesWholeIfTheyFillMostTeams) {
  for (const int requests : {13, 16, 30, 64, 100, 256, 1024}) {
    const Plan plan = even_decodes(8, requests, 4096);
    for (int team = 0; team < plan.busy_teams(); ++team) {
      for (const Segment& segment : plan.segments_of(team)) EXPECT_EQ(segment.parts, 1) << requests;
    }
    const int teams = plan.resources().decode.teams(plan.view().header->spread);
    EXPECT_GE(4 * plan.busy_teams(), 3 * teams) << requests;
  }
}

TEST(Planner, MergesOnTwoLevelsOnlyForLongDecodes) {
  EXPECT_EQ(even_decodes(1, 1, 4096).busy_teams(), kMergedAtOnce);
  EXPECT_EQ(even_decodes(1, 1, 32768).busy_teams(), 128);
}

TEST(Planner, GivesDecodeMoreWorkersAsItsShareOfAMixedBatchGrows) {
  const auto decode_blocks = [](int decodes) {
    std::vector<int32_t> q_lens(decodes + 1, 1);
    std::vector<int32_t> kv_lens(decodes + 1, 2048);
    q_lens.back() = 1024;
    kv_lens.back() = 8192;
    return Plan(32, 8, offsets(q_lens), kv_lens).view().header->decode_blocks;
  };
  EXPECT_EQ(decode_blocks(0), 0);
  EXPECT_GT(decode_blocks(128), kSms / 4);
  EXPECT_LT(decode_blocks(128), kSms / 2);
  EXPECT_GT(decode_blocks(2048), kSms / 2);
}

TEST(Planner, SplitsAPrefillOnlyWhenWorkersWouldIdle) {
  EXPECT_EQ(Plan(32, 8, {0, 128}, {16384}).view().header->num_items, 128);
  EXPECT_EQ(Plan(32, 8, {0, 4096}, {4096}).item(0).splits, 1);
  EXPECT_EQ(Plan(32, 8, {0, 128}, {16384}, size_t{1} << 30, {1, 127}).item(0).splits, 1);
}

TEST(Planner, StartsWithTheLongestPrefill) {
  const Plan plan(32, 8, offsets({500, 900, 700}), {500, 900, 700});
  EXPECT_EQ(plan.item(0).request_index, 1);
  EXPECT_EQ(plan.item(0).first_token, 896);
  EXPECT_EQ(plan.item(plan.view().header->num_items - 1).request_index, 0);
}

TEST(Planner, DropsTheKeysOfARankThatHoldsMoreThanItsShare) {
  const AttentionSpec spec{8, 8, 128, 16, 2, 0, 0, /*dcp_world=*/1024};
  const Plan plan(spec, {0, 1, 2}, {1 << 18, (1 << 18) + 1});
  EXPECT_EQ(plan.faults().count, 1U);
  EXPECT_EQ(plan.view().requests[0].kv_len, 1 << 18);
  EXPECT_EQ(plan.view().requests[1].kv_len, 0);
}

// The decode kernel reads them all, and a sanitizer reports bytes that nothing has written.
TEST(Planner, WritesEveryTeamsFirstSegmentWhole) {
  const Plan plan = even_decodes(1, 1, 4096);
  ASSERT_LT(plan.busy_teams(), plan.resources().num_teams);
  for (int team = 0; team < plan.resources().num_teams; ++team) {
    const auto words =
        std::bit_cast<std::array<int, sizeof(Segment) / 4>>(plan.view().first_segments[team]);
    EXPECT_EQ(std::ranges::count(words, 0x7F7F7F7F), 0) << team;
  }
}

TEST(Planner, GivesNoRowToTwoRequests) {
  const Plan plan(8, 8, {0, 10, 20, 3, 4, 20, 21}, {10, 10, 10, 10, 10, 10});
  EXPECT_EQ(plan.faults().count, 3U);
  std::set<int> served;
  const Coverage coverage = coverage_of(plan);
  for (const auto& [place, keys] : coverage.covered()) served.insert(std::get<0>(place));
  EXPECT_EQ(served, (std::set<int>{0, 1, 5}));
}

TEST(Planner, DropsOnlyTheRequestsWithBadLengths) {
  const Plan plan(8, 8, {0, 1, -4, 3, 4, 5}, {10, 10, 10, -1, 10});
  EXPECT_EQ(plan.faults().count, 3U);
  EXPECT_EQ(plan.faults().first.item, 1);
  EXPECT_NE(plan.view().header->has_gaps, 0);
  const Coverage coverage = coverage_of(plan);
  EXPECT_EQ(coverage.covered().size(), 3U * 8);
  EXPECT_EQ(coverage.covered().at({0, 0, 0}).second, 10);
  EXPECT_EQ(coverage.covered().at({3, 0, 0}).second, 0);
  EXPECT_EQ(coverage.covered().at({4, 0, 0}).second, 10);
}

}  // namespace
}  // namespace octavo::attention
