// From logits or probabilities to tokens. On a GPU each op is one launch and needs no scratch.
#pragma once

#include <cstdint>

#include "octavo/tensor.h"

namespace octavo {

/// One value for all rows, or a tensor on the op's device with one element or one for each output
/// row. Such tensors are float32 for a float, and int32 or int64 for an integer.
template <class T>
struct PerRow {
  PerRow(T all = {}) : value(all) {}            // NOLINT(google-explicit-constructor)
  PerRow(const Tensor& each) : tensor(each) {}  // NOLINT(google-explicit-constructor)

  T value{};
  Tensor tensor;
};

/// A distribution over tokens for each row. Filters keep every tie at their cut, and always the
/// best token. Tokens whose score is NaN or -inf, or whose probability is 0, are never kept.
struct Distribution {
  Tensor scores;            ///< [rows, vocabulary] of float32, float16 or bfloat16.
  bool from_probs = false;  ///< Scores are probabilities, which need not sum to 1, not logits.
  PerRow<float> temperature = 1.0F;  ///< Logits only. 0 keeps the first best token alone.
  PerRow<int64_t> top_k = 0;         ///< Keeps the k best. 0 or less: off.
  PerRow<float> top_p = 1.0F;        ///< Keeps a token if the better ones hold less than this.
  PerRow<float> min_p = 0.0F;        ///< Keeps tokens at least this likely, relative to the best.
  bool joint = false;  ///< top_p is a share of the whole row. Default: of what top_k keeps.
  /// Optional, [output rows, words] of int32, uint32 or uint8. Token i exists only if bit i of its
  /// row is set, counting from the lowest bit of the first word. Applies before the filters.
  Tensor allowed;
};

/// The key and counter of Philox. Each (seed, offset) gives independent draws. With one seed for
/// all, rows get separate streams by their place; with one seed a row, the place does not matter.
struct RandomSource {
  PerRow<int64_t> seed;
  PerRow<int64_t> offset;
};

struct SampleArgs {
  Distribution distribution;
  RandomSource random;
  Tensor indices;  ///< Optional. Output i is drawn from row indices[i] of the scores.
  Tensor out;      ///< [output rows] of int32 or int64. A row that keeps no token gets 0.
  /// Optional, float32: the token's natural log-probability after `allowed` and the temperature
  /// (taken as 1 in a greedy row), and before the filters.
  Tensor logprobs;
  Tensor valid;     ///< Optional, bool: false where a row holds NaN or keeps no token.
  Tensor num_rows;  ///< Optional, one integer on the device. Later rows are left untouched.
};

void sample(const SampleArgs& args, Stream stream = nullptr);

/// Writes the probabilities with which `sample` would draw; zeros for a row that keeps no token.
/// `out` is shaped as the scores, has their dtype or float32, and may be the same tensor.
void sampling_probs(const Distribution& distribution, const Tensor& out,
                    const Tensor& num_rows = {}, Stream stream = nullptr);

/// Copies the logits that the filters keep, and writes -inf for the others. `out` is as above.
void mask_logits(const Distribution& distribution, const Tensor& out, const Tensor& num_rows = {},
                 Stream stream = nullptr);

struct VerifyDraftArgs {
  Tensor draft_probs;   ///< [requests, steps, vocabulary].
  Tensor draft_tokens;  ///< [requests, steps] of int32 or int64. A -1 ends a shorter draft.
  Tensor target_probs;  ///< [requests, steps + 1, vocabulary], with the dtype of `draft_probs`.
  RandomSource random;
  Tensor out;  ///< [requests, steps + 1]: the accepted tokens, one drawn token, then -1.
  /// Optional counters, [requests] of int32 or int64, to which the op adds: the accepted tokens,
  /// and the draft tokens that pass their own test, whatever happened to those before them.
  Tensor num_accepted;
  Tensor num_passed;
  Tensor num_rows;  ///< Optional, one integer on the device. Later requests are left untouched.
};

/// Speculative sampling of a chain of draft tokens: the output follows the target's distribution.
void verify_draft(const VerifyDraftArgs& args, Stream stream = nullptr);

}  // namespace octavo
