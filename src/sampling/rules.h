// The algorithms that both back ends run on a row of scores.
//
// Every filter keeps the tokens from some score up, so a filtered row is a `floor`. A back end's
// Row reads the scores once, keeps the best score and the mass of each small group of tokens, and
// from then on reads only groups that reach the floor. On a GPU a whole block runs these functions
// together, and every thread sees the same values. A Row offers:
//
//   best()               its best score
//   saw_nan()            whether it holds a NaN
//   first_best()         the first token with that score
//   floor(), mass()      the tokens in play and their mass; all tokens after a scan with masses
//   keep_from(floor)     puts just the tokens from `floor` up in play, and returns their mass
//   bound_above(score)   at least the mass above `score`, without reading the row
//   draw(bits)           one token in play, in proportion to its weight
//   top_k_floor(k)       a floor that keeps the k best tokens and their ties
//   top_p_floor(low, m)  the same for tokens with less than mass m above them; at least `low`
//
// The last two may leave the row unweighed.
#pragma once

#include <cmath>

#include "sampling/params.h"

namespace octavo::sampling {

// The floor of a row whose scan took no masses.
inline constexpr float kUnweighed = -kInfinity;

OCTAVO_HD bool is_empty(const Filters& filters, float best) {
  return !(best >= filters.scale.lowest());
}

OCTAVO_HD bool is_greedy(const Filters& filters, float best) {
  return filters.greedy || !filters.scale.can_weigh(best);
}

// Whether the first pass of `sample` must sum weights as well as find maxima.
OCTAVO_HD bool needs_masses(const SampleParams& params, const Filters& filters) {
  if (params.logprobs.data != nullptr) return true;
  return !filters.greedy &&
         (filters.top_p_of_whole() || (filters.top_k == 0 && !(filters.min_p > 0)));
}

OCTAVO_HD bool needs_masses(const FilterParams& params, const Filters& filters) {
  const bool unfiltered = filters.top_k == 0 && !(filters.min_p > 0);
  return !filters.greedy && (filters.top_p_of_whole() || (params.writes_probs && unfiltered));
}

// The row of scores behind an output, or -1 after a fault.
OCTAVO_HD int64_t source_row(const SampleParams& params, int64_t row, const Guard& guard) {
  if (!params.indices.present) return row;
  const int64_t index = params.indices[row];
  return guard.expect(FaultKind::kScoreRow, row, index, 0, params.num_score_rows - 1) ? index : -1;
}

// `whole` is the mass of the unfiltered row.
template <class Row>
OCTAVO_HD void write_sample(const SampleParams& params, int64_t index, Token token, const Row& row,
                            const Scale& scale, Mass whole) {
  params.out.set(index, 0, token.id);
  if (params.valid.data != nullptr) *params.valid.row<bool>(index) = !row.saw_nan();
  if (params.logprobs.data == nullptr) return;
  const float total = static_cast<float>(whole) / kMassOfBest;
  *params.logprobs.row<float>(index) =
      scale.can_weigh(row.best()) ? scale.log_weight(token.score, row.best()) - logf(total) : 0.0F;
}

OCTAVO_HD void write_no_sample(const SampleParams& params, int64_t index) {
  params.out.set(index, 0, 0);
  if (params.valid.data != nullptr) *params.valid.row<bool>(index) = false;
  if (params.logprobs.data != nullptr) *params.logprobs.row<float>(index) = -kInfinity;
}

// Draws from the tokens at or above `floor` (top-k's) that top-p and min-p keep. `whole` is the
// mass of the unfiltered row.
//
// Top-p never finds its cut. A drawn token is kept exactly when the mass above it is below the
// limit, which the group summaries usually prove. Otherwise the tokens above it are weighed: that
// settles the question and, on a rejection, is the next round's distribution, which still holds
// every kept token. A row takes at most 1 + ln(1 / top_p) rounds on average.
template <class Row>
OCTAVO_HD Token draw_token(Row& row, const Filters& filters, float floor, Mass whole,
                           const Philox& random) {
  Mass limit = 0;
  if (filters.has_top_p()) {
    limit = share_of(filters.top_p_of_whole() ? whole : row.keep_from(floor), filters.top_p);
  }
  floor = fmaxf(floor, filters.min_p_floor(row.best()));
  if (floor > row.floor()) row.keep_from(floor);
  for (uint32_t round = 0;; ++round) {
    const Token token = row.draw(random(round));
    if (!filters.has_top_p() || token.score == row.best()) return token;
    if (row.bound_above(token.score) < limit) return token;
    if (row.keep_from(nextafterf(token.score, kInfinity)) < limit) return token;
  }
}

// What the filters keep of a row, in the form that writing it out needs.
struct Kept {
  float floor;  // NaN, which no score reaches, for a greedy or empty row.
  float best;
  float inverse_total;  // Of the kept weights.
  int only_token;       // The token of a greedy row; else -1.
};

template <class Row>
OCTAVO_HD Kept find_kept(Row& row, const Filters& filters, const FilterParams& params) {
  const float best = row.best();
  if (is_empty(filters, best)) return {NAN, best, 0, -1};
  if (is_greedy(filters, best)) return {NAN, best, 0, row.first_best().id};
  Mass whole = row.mass();
  float floor = filters.top_k > 0 ? row.top_k_floor(filters.top_k) : filters.scale.lowest();
  if (filters.has_top_p()) {
    if (!filters.top_p_of_whole()) whole = row.keep_from(floor);
    // Tokens this light cannot add up to what top-p drops, so the cut lies above them.
    const float light = (1 - filters.top_p) * (static_cast<float>(whole) / kMassOfBest) /
                        (2.0F * static_cast<float>(params.distribution.vocabulary));
    floor = row.top_p_floor(fmaxf(floor, filters.scale.score_at(light, best)),
                            share_of(whole, filters.top_p));
  }
  floor = fmaxf(floor, filters.min_p_floor(best));
  if (!params.writes_probs) return {floor, best, 0, -1};
  const Mass total = floor > row.floor() ? row.keep_from(floor) : row.mass();
  return {floor, best, kMassOfBest / static_cast<float>(total), -1};
}

}  // namespace octavo::sampling
