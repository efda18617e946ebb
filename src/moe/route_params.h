// A checked routing call, the rules that both back ends follow, and the back ends.
#pragma once

#include <bit>
#include <cstdint>

#include "core/index_view.h"
#include "core/row_view.h"
#include "octavo/moe.h"

namespace octavo::routing {

struct Params {
  RowView logits;
  RowView bias;
  RowView ids;
  RowView weights;
  int tokens = 0;
  int experts = 0;
  int top_k = 0;
  int num_groups = 1;
  int top_groups = 1;
  Divisor group_size;
  Scoring scoring = Scoring::kSoftmax;
  bool renormalize = true;
  float scale = 1.0F;
  IndexView num_rows;

  OCTAVO_HD bool biased() const { return bias.data != nullptr; }
  OCTAVO_HD bool grouped() const { return top_groups < num_groups; }

  OCTAVO_HD void write_id(int token, int slot, int expert) const {
    if (ids.dtype == DType::kInt64) {
      ids.row<int64_t>({token, 0})[slot] = expert;
    } else {
      ids.row<int32_t>({token, 0})[slot] = expert;
    }
  }

  // What multiplies the chosen scores of a token. The small term keeps scores of 0 finite.
  OCTAVO_HD float factor(float sum) const { return renormalize ? scale / (sum + 1e-20F) : scale; }
};

// Experts and groups are ranked by unsigned keys, which order NaN too.
inline constexpr uint32_t kExcluded = 0;

OCTAVO_HD uint32_t key_of(float merit) {
  if (merit != merit) return kExcluded + 1;
  const auto bits = std::bit_cast<uint32_t>(merit + 0.0F);  // -0 becomes 0.
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
}

// The two largest of the values added. NaN is passed over.
struct BestTwo {
  float first = -kInfinity;
  float second = -kInfinity;

  OCTAVO_HD void add(float value) {
    if (value > first) {
      second = first;
      first = value;
    } else if (value > second) {
      second = value;
    }
  }

  OCTAVO_HD uint32_t group_key(const Params& p) const {
    return key_of(p.biased() && p.group_size.value() > 1 ? first + second : first);
  }
};

void run_on_cpu(const Params& params);
void run_on_gpu(const Params& params, Stream stream);

}  // namespace octavo::routing
