// Vector steps that the per-layer kernels share: weights and outputs whose type is known only at
// run time. Include after hwy/highway.h.
#if defined(OCTAVO_SIMD_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OCTAVO_SIMD_ROWS_INL_H
#undef OCTAVO_SIMD_ROWS_INL_H
#else
#define OCTAVO_SIMD_ROWS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>

#include "core/row_view.h"
#include "simd/convert-inl.h"

// Follows the parameters of a lambda that uses vectors.
#ifndef OCTAVO_SIMD_STEP
#define OCTAVO_SIMD_STEP HWY_ATTR __attribute__((always_inline))
#endif

HWY_BEFORE_NAMESPACE();
namespace octavo::simd::HWY_NAMESPACE {

// Reads up to `count` weights of type T or float.
template <class T>
HWY_INLINE Floats load_weights(const RowView& weights, int64_t column, int64_t count) {
  return weights.dtype == DType::kFloat32 ? load_n(Tag{}, weights.row<float>({}) + column, count)
                                          : load_n(Tag{}, weights.row<T>({}) + column, count);
}

// Writes up to `count` elements of a row whose `dtype` is that of T, or FP8.
template <class T>
HWY_INLINE void store_output(Floats value, DType dtype, char* row, int64_t column, int64_t count) {
  if (dtype == DType::kFloat8E4M3) {
    store_n(Tag{}, value, reinterpret_cast<Float8E4M3*>(row) + column, count);
  } else if (dtype == DType::kFloat8E5M2) {
    store_n(Tag{}, value, reinterpret_cast<Float8E5M2*>(row) + column, count);
  } else {
    store_n(Tag{}, value, reinterpret_cast<T*>(row) + column, count);
  }
}

// Calls step(column, count) for each vector of a row. Whole vectors get a constant count, which
// folds the tail code of `step` away.
template <class Step>
HWY_INLINE void for_each_vector(int64_t width, const Step& step) {
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes) step(column, int64_t{kLanes});
  if (column < width) step(column, width - column);
}

// The sum of every lane of term(column, count) over a row. Runs are added up in double, so the
// error does not grow with the width.
template <class Term>
HWY_INLINE float sum_over_row(int64_t width, const Term& term) {
  constexpr int64_t kRun = int64_t{64} * kLanes;
  const Tag d;
  double total = 0;
  for (int64_t first = 0; first < width; first += kRun) {
    const int64_t end = std::min(first + kRun, width);
    Floats sum = hn::Zero(d);
    int64_t column = first;
    // Four vectors to each addition on the chain, whose latency would otherwise set the pace.
    for (; column + 4 * kLanes <= end; column += 4 * kLanes) {
      const auto two = [&](int64_t at) OCTAVO_SIMD_STEP {
        return hn::Add(term(at, kLanes), term(at + kLanes, kLanes));
      };
      sum = hn::Add(sum, hn::Add(two(column), two(column + 2 * kLanes)));
    }
    for (; column < end; column += kLanes) sum = hn::Add(sum, term(column, end - column));
    total += hn::GetLane(hn::SumOfLanes(d, sum));
  }
  return static_cast<float>(total);
}

}  // namespace octavo::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
