// The k best of each row on the CPU.
#include "core/floats.h"
#include "sampling/cpu/row.h"
#include "sampling/top_k_params.h"

namespace octavo::sampling::cpu {
namespace {

struct Selector {
  explicit Selector(int width)
      : row(width), positions(std::make_unique_for_overwrite<int[]>(width)) {}

  Row row;
  std::unique_ptr<int[]> positions;
};

// Lists the best `count` positions of a scanned row, in rising order.
void select(Row& row, int count, bool prefer_last, int* positions) {
  const float cut = row.kth_best(count);
  int num_above = 0;
  int num_tied = 0;
  row.for_each_from(cut,
                    [&](int /*token*/, float score) { ++(score > cut ? num_above : num_tied); });
  const int wanted = count - num_above;
  int tie = prefer_last ? wanted - num_tied : 0;
  row.for_each_from(cut, [&](int token, float score) {
    if (score > cut || (tie >= 0 && tie < wanted)) *positions++ = token;
    tie += score > cut ? 0 : 1;
  });
}

template <class T>
void select_row(const TopKParams& params, Selector& selector, int64_t index) {
  const Window window = params.window(index, {params.faults});
  const T* scores = params.scores.row<const T>(index) + window.start;
  const int count = std::min(params.k, window.length);
  int* positions = selector.positions.get();
  if (count > 0) {
    selector.row.scan({params.dtype, scores, nullptr, nullptr, window.length}, {}, false);
    select(selector.row, count, params.prefer_last, positions);
  }
  if (params.sorted) {
    const float* staged = selector.row.scores();
    std::sort(positions, positions + count, [staged](int a, int b) {
      return staged[a] > staged[b] || (staged[a] == staged[b] && a < b);
    });
  }
  T* values = params.values.row<T>(index);
  for (int i = 0; i < params.k; ++i) {
    if (values != nullptr) values[i] = i < count ? scores[positions[i]] : from_float<T>(-kInfinity);
    params.write(index, window, i, i < count ? positions[i] : -1);
  }
}

}  // namespace

void top_k(const TopKParams& params) {
  const int64_t rows = live_rows(params.row_count, params.num_rows);
  for_each_row<Selector>(rows, params.width, [&](Selector& selector, int64_t index) {
    with_host_type(params.dtype, [&]<class T>(T) { select_row<T>(params, selector, index); });
  });
}

}  // namespace octavo::sampling::cpu
