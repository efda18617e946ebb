#include "octavo/merge.h"

#include "binding/call.h"

using octavo::AttentionState;

namespace {

octavo::MergeOptions read_options(octavo::binding::Call& call) {
  return {call.tensor("mask"), call.tensor("num_rows"), call.flag("lse_base2")};
}

}  // namespace

OCTAVO_BIND(merge_state, "merge_state") {
  const AttentionState a{call.tensor("v_a"), call.tensor("lse_a")};
  const AttentionState b{call.tensor("v_b"), call.tensor("lse_b")};
  const AttentionState merged{call.tensor("out[0]"), call.tensor("out[1]")};
  const octavo::MergeOptions options = read_options(call);
  octavo::merge_state(a, b, merged, options, call.stream());
}

OCTAVO_BIND(merge_states, "merge_states") {
  const AttentionState states{call.tensor("v"), call.tensor("lse")};
  const AttentionState merged{call.tensor("out[0]"), call.tensor("out[1]")};
  const octavo::MergeOptions options = read_options(call);
  octavo::merge_states(states, merged, options, call.stream());
}
