// MLA's argument checks, ahead of every back end.
#pragma once

#include <cstdint>

#include "batch/checks.h"
#include "core/checker.h"
#include "mla/params.h"
#include "octavo/mla.h"

namespace octavo::mla {

void check_ranks(const Checker& check, int dcp_world, int dcp_rank);
void check_spec(const Checker& check, const MlaSpec& spec);

// `query_len` stands in for the batch's.
batch::Checked check_batch(const Checker& check, const MlaSpec& spec, const MlaBatch& batch,
                           int query_len);

// A pass between an FP8 tensor and the wide copy that kernels use. Absent tensors mean none.
struct Conversion {
  Tensor from;
  Tensor to;
};

struct Layer {
  RunParams params{};
  Conversion q;
  Conversion q_rope;
  Conversion out;
};

// Fills in the tensors, the scales and the ranks, but not the requests or the table.
Layer check_layer(const Checker& check, const MlaArgs& args, int dcp_world = 1, int dcp_rank = 0);

// q must have the rows that a batch names, if the host knows them.
void check_rows(const Checker& check, const RunParams& params, int64_t needed);

// Fills in a page table that has been checked.
void set_table(RunParams& params, const Tensor& table);

// Fills in the requests and the table of sparse attention.
void check_slots(const Checker& check, const Tensor& given, const Tensor& counts,
                 RunParams& params);

}  // namespace octavo::mla
