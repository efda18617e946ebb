// Attention's argument checks, ahead of every back end.
#pragma once

#include <cstdint>

#include "attention/backends.h"
#include "attention/layout.h"
#include "attention/run_params.h"
#include "batch/checks.h"
#include "core/checker.h"
#include "octavo/attention.h"

namespace octavo::attention {

void check_spec(const Checker& check, const AttentionSpec& spec);

// The number of requests that the batch's tensors describe.
int64_t count_requests(const AttentionBatch& given);

struct CheckedBatch : batch::Checked {
  cuda::Kinds kinds;
  Mask mask;
  int table_rank;
};

// `all_keys` is the length of a single request that names no lengths, or -1 if that is not allowed.
CheckedBatch check_batch(const Checker& check, const AttentionSpec& spec, const Geometry& geometry,
                         const AttentionBatch& given, int64_t all_keys);

// What a run's tensors must hold for the plan.
struct Needs {
  int64_t num_rows;
  int64_t num_keys;
  int num_requests;
  int table_rank;
  int longest_keys = -1;
};

// Fills in all of RunParams but the plan, the partials and the fault sink.
RunParams check_run(const Checker& check, const AttentionSpec& spec, const Layout& layout,
                    const Needs& needs, const AttentionArgs& args, const Tensor& page_table);

}  // namespace octavo::attention
