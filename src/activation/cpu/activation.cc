// Gated activations on the CPU.
#include "activation/params.h"
#include "core/parallel_rows.h"
#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "activation/cpu/activation.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "simd/math-inl.h"
#include "simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::activation::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
namespace sv = simd::HWY_NAMESPACE;

// The normal distribution's tail beyond |x|, within 1e-7: formula 7.1.26 of Abramowitz and Stegun.
HWY_INLINE sv::Floats normal_tail(sv::Floats x) {
  const sv::Tag d;
  const auto one = hn::Set(d, 1.0F);
  const auto t = hn::Div(one, hn::MulAdd(hn::Abs(x), hn::Set(d, 0.3275911F * kSqrtHalf), one));
  auto sum = hn::MulAdd(hn::Set(d, 1.061405429F), t, hn::Set(d, -1.453152027F));
  sum = hn::MulAdd(sum, t, hn::Set(d, 1.421413741F));
  sum = hn::MulAdd(sum, t, hn::Set(d, -0.284496736F));
  sum = hn::MulAdd(sum, t, hn::Set(d, 0.254829592F));
  const auto bell = sv::exp2(d, hn::Mul(hn::Mul(x, x), hn::Set(d, -0.5F * kLog2E)));
  return hn::Mul(hn::Mul(sum, hn::Mul(t, hn::Set(d, 0.5F))), bell);
}

HWY_INLINE sv::Floats activate(Activation kind, sv::Floats x) {
  const sv::Tag d;
  const auto one = hn::Set(d, 1.0F);
  if (kind == Activation::kGelu) {
    const auto tail = normal_tail(x);
    return hn::Mul(x, hn::IfThenElse(hn::Lt(x, hn::Zero(d)), tail, hn::Sub(one, tail)));
  }
  auto slope = hn::Set(d, -kLog2E);
  if (kind == Activation::kGeluTanh) {
    slope = hn::MulAdd(hn::Mul(x, x), hn::Set(d, -kLog2E * kTanhCubic),
                       hn::Set(d, -kLog2E * kTanhLinear));
  }
  return hn::Div(x, hn::Add(one, sv::exp2(d, hn::Mul(x, slope))));
}

// Takes `p` by value, so that stores to the output cannot alias it.
template <class T>
void gate_rows(const Params p, int begin, int end) {
  const sv::Tag d;
  const auto factor = hn::Set(d, p.scale.factor());
  for (int row = begin; row < end; ++row) {
    const RowIndex at = p.shape.index(row);
    const T* gate = p.x.row<T>(at);
    const T* up = gate + p.shape.width;
    char* out = p.out.row(at);
    sv::for_each_vector(p.shape.width, [&](int64_t column, int64_t count) OCTAVO_SIMD_STEP {
      const auto value = hn::Mul(activate(p.kind, sv::load_n(d, gate + column, count)),
                                 sv::load_n(d, up + column, count));
      sv::store_output<T>(hn::Mul(value, factor), p.out.dtype, out, column, count);
    });
  }
}

}  // namespace

void run_rows(const Params& p, int begin, int end) {
  with_host_type(p.x.dtype, [&]<class T>(T) { gate_rows<T>(p, begin, end); });
}

}  // namespace octavo::activation::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace octavo::activation {

void run_on_cpu(const Params& params) {
  const auto run = OCTAVO_SIMD_DISPATCH(run_rows);
  parallel_rows(live_rows(params.num_rows, params.shape.tokens) * params.shape.heads,
                params.shape.width, [&](int begin, int end) { run(params, begin, end); });
}

}  // namespace octavo::activation
#endif
