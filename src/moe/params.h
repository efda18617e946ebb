// The steps of an MoE layer that surround its two products. A pair is one choice of one token; it
// is numbered token * top_k + slot.
#pragma once

#include <cstdint>

#include "core/fault.h"
#include "core/index_view.h"
#include "gemm/params.h"

namespace octavo::moe {

struct Choices {
  IndexView ids;  // Read at token * ids.stride + slot.
  int tokens = 0;
  Divisor top_k;
  // This rank holds experts [first, first + count) of `total`.
  int first = 0;
  int count = 0;
  int total = 0;
  IndexView num_rows;

  OCTAVO_HD int live_tokens() const { return static_cast<int>(live_rows(num_rows, tokens)); }
  OCTAVO_HD int64_t id(int token, int slot) const {
    return ids.at_offset(token * ids.stride + slot);
  }
  // Among this rank's experts; `count` or more for any other id.
  OCTAVO_HD uint64_t local(int64_t id) const { return static_cast<uint64_t>(id) - first; }
};

// Orders the pairs that this rank serves by expert, and those of one expert by number.
struct SortParams {
  Choices choices;
  int32_t* offsets = nullptr;       // [count + 1]: where each expert's rows start.
  int32_t* token_of_row = nullptr;  // [pairs]; later rows are left untouched.
  int32_t* row_of_pair = nullptr;   // [pairs]; other pairs are left untouched.
};

// Adds up the results of each token, in the order of its slots.
struct SumParams {
  Choices choices;
  gemm::Matrices weights;                // [1, token, slot]
  const int32_t* row_of_pair = nullptr;  // Without it, the rows are the pairs.
  gemm::Matrices results;  // [1, row, hidden], of the dtype of `out`; rows of whole 16 bytes.
  gemm::Matrices out;      // [1, token, hidden]
  int hidden = 0;
  FaultSink faults;

  // The row of `results`, or -1 if the pair adds nothing here.
  OCTAVO_HD int row_of(int token, int slot, bool report) const {
    const int64_t id = choices.id(token, slot);
    if (report) faults.expect(FaultKind::kExpertId, token, id, -1, choices.total - 1);
    if (choices.local(id) >= static_cast<uint64_t>(choices.count)) return -1;
    const int pair = token * choices.top_k.value() + slot;
    return row_of_pair == nullptr ? pair : row_of_pair[pair];
  }
};

void sort_on_cpu(const SortParams& p);
void sort_on_gpu(const SortParams& p, Stream stream);
void sum_on_cpu(const SumParams& p);
// The kernel before it must write nothing but `results`, and release it only after its own wait.
void sum_on_gpu(const SumParams& p, Stream stream);

}  // namespace octavo::moe
