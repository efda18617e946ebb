// Converts rows to and from FP8 on the CPU.
#include "batch/convert.h"

#include "core/float8.h"
#include "core/parallel_rows.h"
#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "batch/cpu/convert.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "simd/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::batch::HWY_NAMESPACE {
namespace {

template <class From, class To>
void convert_typed(const ConvertParams& p, int begin, int end) {
  for (int row = begin; row < end; ++row) {
    const RowIndex at = p.shape.index(row);
    simd::HWY_NAMESPACE::convert_row(p.from.row<From>(at), p.to.row<To>(at), p.shape.width);
  }
}

}  // namespace

void convert_rows(const ConvertParams& p, int begin, int end) {
  with_stored_type(p.from.dtype, [&]<class From>(From) {
    with_stored_type(p.to.dtype, [&]<class To>(To) {
      if constexpr ((sizeof(From) == 1) != (sizeof(To) == 1))
        convert_typed<From, To>(p, begin, end);
    });
  });
}

}  // namespace octavo::batch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace octavo::batch {

void cpu::convert(const ConvertParams& params) {
  const auto run = OCTAVO_SIMD_DISPATCH(convert_rows);
  parallel_rows(params.shape.rows(), params.shape.width,
                [&](int begin, int end) { run(params, begin, end); });
}

}  // namespace octavo::batch
#endif
