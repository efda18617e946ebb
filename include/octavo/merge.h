// Merging attention states. A state is the output and the log-sum-exp (LSE) of attention over some
// keys; merging states over disjoint keys gives the state over them all.
#pragma once

#include "octavo/tensor.h"

namespace octavo {

/// An infinite LSE marks an empty state, whose values are ignored. Merging only empty states gives
/// values of 0 and an LSE of -inf.
struct AttentionState {
  Tensor v;    ///< [rows, heads, dim]: float32, float16 or bfloat16, with a dense last axis.
  Tensor lse;  ///< [rows, heads]: float32, with any strides.
};

struct MergeOptions {
  Tensor mask;      ///< Optional, bool or uint8 [rows]. A false row takes the first state alone.
  Tensor num_rows;  ///< Optional, one integer on the device. Later rows are left untouched.
  bool lse_base2 = false;  ///< Of every LSE. Default: natural log.
};

/// `merged` may be `a` or `b`.
void merge_state(const AttentionState& a, const AttentionState& b, const AttentionState& merged,
                 const MergeOptions& options = {}, Stream stream = nullptr);

/// `states` has an extra second axis, which is merged in order. `merged` may be one of the states.
void merge_states(const AttentionState& states, const AttentionState& merged,
                  const MergeOptions& options = {}, Stream stream = nullptr);

}  // namespace octavo
