// RMSNorm and LayerNorm on the CPU. A row is read once for each pass, from the cache after the
// first. The residual is written in the last pass only, so every pass sees the unrounded sum.
#include <cmath>

#include "core/parallel_rows.h"
#include "norm/params.h"
#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "norm/cpu/norm.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::norm::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
namespace sv = simd::HWY_NAMESPACE;

// Takes `p` by value, so that stores to the output cannot alias it.
template <class T>
void normalise_rows(const Params p, int begin, int end) {
  const sv::Tag d;
  const int width = p.shape.width;
  const float factor = p.scale.factor();
  for (int row = begin; row < end; ++row) {
    const RowIndex at = p.shape.index(row);
    const T* x = p.x.row<T>(at);
    T* residual = p.residual.row<T>(at);
    char* out = p.out.row(at);
    const auto read = [&](int64_t column, int64_t count) OCTAVO_SIMD_STEP {
      const auto value = sv::load_n(d, x + column, count);
      return residual == nullptr ? value : hn::Add(value, sv::load_n(d, residual + column, count));
    };
    const auto mean = hn::Set(d, p.centred ? sv::sum_over_row(width, read) * p.per_column : 0.0F);
    const float squares =
        sv::sum_over_row(width, [&](int64_t column, int64_t count) OCTAVO_SIMD_STEP {
          auto value = hn::Sub(read(column, count), mean);
          if (count < sv::kLanes) value = hn::IfThenElseZero(hn::FirstN(d, count), value);
          return hn::Mul(value, value);
        });
    const auto gain = hn::Set(d, factor / std::sqrt(squares * p.per_column + p.eps));
    sv::for_each_vector(width, [&](int64_t column, int64_t count) OCTAVO_SIMD_STEP {
      auto value = read(column, count);
      if (residual != nullptr) sv::store_n(d, value, residual + column, count);
      const auto weight =
          hn::Add(sv::load_weights<T>(p.weight, column, count), hn::Set(d, p.weight_offset));
      value = hn::Mul(hn::Sub(value, mean), hn::Mul(gain, weight));
      if (p.bias.data != nullptr) {
        value = hn::MulAdd(sv::load_weights<T>(p.bias, column, count), hn::Set(d, factor), value);
      }
      sv::store_output<T>(value, p.out.dtype, out, column, count);
    });
  }
}

}  // namespace

void run_rows(const Params& p, int begin, int end) {
  with_host_type(p.x.dtype, [&]<class T>(T) { normalise_rows<T>(p, begin, end); });
}

}  // namespace octavo::norm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace octavo::norm {

void run_on_cpu(const Params& params) {
  const auto run = OCTAVO_SIMD_DISPATCH(run_rows);
  parallel_rows(live_rows(params.num_rows, params.shape.tokens) * params.shape.heads,
                params.shape.width, [&](int begin, int end) { run(params, begin, end); });
}

}  // namespace octavo::norm
#endif
