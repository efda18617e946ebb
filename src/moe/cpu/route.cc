// Routing on the CPU.
#include <algorithm>
#include <array>
#include <cmath>

#include "core/any_float.h"
#include "core/parallel_rows.h"
#include "moe/route_params.h"
#include "octavo/limits.h"

namespace octavo::routing {
namespace {

using Values = std::array<float, limits::kMaxExperts>;
using Keys = std::array<uint32_t, limits::kMaxExperts>;

void score(const Params& p, const Values& logits, Values& scores) {
  if (p.scoring == Scoring::kSigmoid) {
    for (int e = 0; e < p.experts; ++e) scores[e] = 1.0F / (1.0F + std::exp(-logits[e]));
    return;
  }
  float largest = -kInfinity;
  for (int e = 0; e < p.experts; ++e) largest = std::max(largest, logits[e]);
  double sum = 0;
  for (int e = 0; e < p.experts; ++e) sum += scores[e] = std::exp(logits[e] - largest);
  for (int e = 0; e < p.experts; ++e) scores[e] /= static_cast<float>(sum);
}

// The first of the largest keys, which then drops out.
int take_best(uint32_t* keys, int count) {
  uint32_t* best = std::max_element(keys, keys + count);
  *best = kExcluded;
  return static_cast<int>(best - keys);
}

void exclude_groups(const Params& p, const Values& merits, Keys& keys) {
  const int size = p.group_size.value();
  std::array<uint32_t, limits::kMaxExpertGroups> group_keys{};
  for (int group = 0; group < p.num_groups; ++group) {
    BestTwo best;
    for (int i = 0; i < size; ++i) best.add(merits[group * size + i]);
    group_keys[group] = best.group_key(p);
  }
  for (int i = 0; i < p.top_groups; ++i) take_best(group_keys.data(), p.num_groups);
  for (int group = 0; group < p.num_groups; ++group) {
    if (group_keys[group] != kExcluded) std::fill_n(&keys[group * size], size, kExcluded);
  }
}

void route_token(const Params& p, int token) {
  Values merits;
  Values scores;
  Keys keys;
  const char* logits = p.logits.row({token, 0});
  for (int e = 0; e < p.experts; ++e) merits[e] = read_float(logits, p.logits.dtype, e);
  score(p, merits, scores);
  for (int e = 0; e < p.experts; ++e) {
    // Without a bias, logits rank as scores do, and do not tie where scores round to 0 or 1.
    if (p.biased()) merits[e] = scores[e] + read_float(p.bias.data, p.bias.dtype, e);
    keys[e] = key_of(merits[e]);
  }
  if (p.grouped()) exclude_groups(p, merits, keys);

  std::array<int, limits::kMaxExpertsPerToken> chosen{};
  float sum = 0;
  for (int slot = 0; slot < p.top_k; ++slot) {
    chosen[slot] = take_best(keys.data(), p.experts);
    sum += scores[chosen[slot]];
  }
  for (int slot = 0; slot < p.top_k; ++slot) {
    p.write_id(token, slot, chosen[slot]);
    write_float(p.weights.row({token, 0}), p.weights.dtype, slot,
                scores[chosen[slot]] * p.factor(sum));
  }
}

}  // namespace

void run_on_cpu(const Params& p) {
  parallel_rows(live_rows(p.num_rows, p.tokens), p.experts * p.top_k, [&](int begin, int end) {
    for (int token = begin; token < end; ++token) route_token(p, token);
  });
}

}  // namespace octavo::routing
