// The FP8 quantiser on the CPU.
#include "core/parallel_rows.h"
#include "gemm/backends.h"
#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "gemm/cpu/quantize.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "simd/convert-inl.h"
#include "simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::gemm::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
namespace sv = simd::HWY_NAMESPACE;

template <class T>
void quantize_band_of(const QuantizeParams& p, int batch, int band, int begin, int end) {
  const sv::Tag d;
  for (int first = 0; first < p.columns; first += kScaleBlock) {
    const int width = min_of(kScaleBlock, p.columns - first);
    auto largest = hn::Zero(d);
    for (int row = begin; row < end; ++row) {
      for (int i = 0; i < width; i += sv::kLanes) {
        const auto size = hn::Abs(sv::load_n(d, p.x.at<T>(batch, row) + first + i, width - i));
        largest = hn::IfThenElse(hn::Gt(size, largest), size, largest);  // Passes over NaN.
      }
    }
    const float scale = block_scale(sv::max_of_lanes(d, largest));
    *p.scales.at<float>(batch, band, first / kScaleBlock) = scale;
    for (int row = begin; row < end; ++row) {
      sv::convert_row(p.x.at<T>(batch, row) + first, p.out.at<Float8E4M3>(batch, row) + first,
                      width, 1.0F / scale);
    }
  }
}

}  // namespace

// A band is the rows [begin, end) that share their scales.
void quantize_band(const QuantizeParams& p, int batch, int band, int begin, int end) {
  with_host_type(p.x.dtype, [&]<class T>(T) { quantize_band_of<T>(p, batch, band, begin, end); });
}

}  // namespace octavo::gemm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace octavo::gemm {

void quantize_on_cpu(const QuantizeParams& p) {
  const auto run = OCTAVO_SIMD_DISPATCH(quantize_band);
  const int rows = static_cast<int>(live_rows(p.num_rows, p.rows));
  const int height = p.square ? kScaleBlock : 1;
  const int bands = ceil_div(rows, height);
  parallel_rows(p.batches * bands, height * p.columns, [&](int begin, int end) {
    for (int i = begin; i < end; ++i) {
      const int band = i % bands;
      run(p, i / bands, band, band * height, min_of((band + 1) * height, rows));
    }
  });
}

}  // namespace octavo::gemm
#endif
