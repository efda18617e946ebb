// Chain speculative sampling (Leviathan et al. 2023; Chen et al. 2023), for both back ends.
#pragma once

#include "sampling/rules.h"

namespace octavo::sampling {

OCTAVO_HD Filters plain_probabilities() { return {.scale = {.linear = true}}; }

enum class Verdict : uint8_t { kPassed, kRejected, kNoToken };

template <class T>
OCTAVO_HD const T* draft_row(const DraftParams& params, int64_t request, int step) {
  return params.draft_probs.row<const T>(request) + step * params.draft_step_stride;
}

template <class T>
OCTAVO_HD const T* target_row(const DraftParams& params, int64_t request, int step) {
  return params.target_probs.row<const T>(request) + step * params.target_step_stride;
}

// A draft token passes with probability min(1, target / draft). Step i takes Philox round i + 1;
// round 0 is for the last token. `widen` turns a T into a float.
template <class T, class Widen>
OCTAVO_HD Verdict judge(const DraftParams& params, int64_t request, int step, const Philox& random,
                        const Guard& guard, const Widen& widen) {
  if (step == params.num_steps) return Verdict::kNoToken;
  const int64_t token = params.draft_tokens.get(request, step);
  if (!guard.expect(FaultKind::kDraftToken, request, token, -1, params.vocabulary - 1) ||
      token < 0) {
    return Verdict::kNoToken;
  }
  const float uniform = static_cast<float>(random(step + 1).first >> 40) * 0x1p-24F;
  const float draft = widen(draft_row<T>(params, request, step)[token]);
  const float target = widen(target_row<T>(params, request, step)[token]);
  return uniform * draft < target ? Verdict::kPassed : Verdict::kRejected;
}

// From a row of probabilities that was scanned with masses.
template <class Row>
OCTAVO_HD int draw_last_token(Row& row, const Philox& random) {
  if (is_empty(plain_probabilities(), row.best())) return 0;
  return is_greedy(plain_probabilities(), row.best()) ? row.first_best().id
                                                      : row.draw(random(0)).id;
}

OCTAVO_HD void write_draft_step(const DraftParams& params, int64_t request, int step, int accepted,
                                int last_token) {
  const int64_t rest = step == accepted ? last_token : -1;
  params.out.set(request, step, step < accepted ? params.draft_tokens.get(request, step) : rest);
}

OCTAVO_HD void add_to(const IndexMatrix& counters, int64_t request, int count) {
  if (counters.present) counters.set(request, 0, counters.get(request) + count);
}

}  // namespace octavo::sampling
