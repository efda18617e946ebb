// Merging on the CPU: one head of one row at a time, summed in float32 on the stack.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "merge/cpu/merge.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <algorithm>

#include "core/parallel.h"
#include "core/weigher.h"
#include "merge/params.h"
#include "simd/convert-inl.h"
#include "simd/dispatch.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::merge::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
namespace sv = simd::HWY_NAMESPACE;

constexpr int kChunk = 512;

// Every read of a value or an LSE comes before the write that may alias it.
template <class T>
void merge_head(const Params& p, int64_t row, int head, int num_states) {
  const sv::Tag d;
  float merged_lse = 0.0F;
  for (int start = 0; start < p.dim; start += kChunk) {
    const int count = std::min(kChunk, p.dim - start);
    HWY_ALIGN float total[kChunk];
    std::fill_n(total, round_up(count, sv::kLanes), 0.0F);
    Weigher weigher(p.to_base2);
    for (int state = 0; state < num_states; ++state) {
      const States& holder = p.holder(state);
      const float lse = *holder.lse.at<float>(row, state, head);
      if (Weigher::is_empty(lse)) continue;
      const Weigher::Weights weights = weigher.add(lse);
      const T* v = holder.v.at<T>(row, state, head) + start;
      for (int i = 0; i < count; i += sv::kLanes) {
        const auto part = hn::Mul(sv::load_n(d, v + i, count - i), hn::Set(d, weights.of_state));
        hn::Store(hn::MulAdd(hn::Load(d, total + i), hn::Set(d, weights.of_total), part), d,
                  total + i);
      }
    }
    sv::convert_row(total, p.merged.v.at<T>(row, 0, head) + start, count, weigher.normalizer());
    merged_lse = weigher.lse();
  }
  *p.merged.lse.at<float>(row, 0, head) = merged_lse;
}

}  // namespace

void merge_row(const Params& p, int64_t row) {
  const bool masked = p.is_masked(row);
  if (masked && p.into_first) return;
  const auto merge = with_host_type(p.dtype, []<class T>(T) { return &merge_head<T>; });
  const int num_states = masked ? std::min(p.num_states, 1) : p.num_states;
  for (int head = 0; head < p.num_heads; ++head) merge(p, row, head, num_states);
}

}  // namespace octavo::merge::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace octavo::merge {

void run_on_cpu(const Params& params) {
  // Enough to outweigh waking a thread.
  constexpr int64_t kValuesPerTask = 1 << 16;
  const auto merge = OCTAVO_SIMD_DISPATCH(merge_row);
  const int64_t rows = live_rows(params.num_rows, params.rows);
  const int64_t row_values = int64_t{params.num_states + 1} * params.num_heads * params.dim;
  const int64_t step = ceil_div(kValuesPerTask, row_values);
  parallel_for(ceil_div(rows, step), [&](int64_t task) {
    const int64_t end = std::min(rows, (task + 1) * step);
    for (int64_t row = task * step; row < end; ++row) merge(params, row);
  });
}

}  // namespace octavo::merge
#endif
