// Products on the CPU.
// Tiles:  a task is up to kRows rows of one group by 128 columns, which is one block of an FP8
//         output's scales. It walks k in slabs of kDepth.
// Memory: a slab of A is widened and scaled once and stays in L2. B is widened four rows at a time
//         into L1, and meets three rows of A in twelve vector sums, so it is read once a task.
//         Slabs and sums take 156 KB of a thread's stack.
#include <vector>

#include "core/parallel.h"
#include "gemm/backends.h"
#include "gemm/epilogue.h"
#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "gemm/cpu/multiply.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "simd/convert-inl.h"
#include "simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::gemm::HWY_NAMESPACE {

constexpr int kRows = 36;

namespace {

namespace hn = hwy::HWY_NAMESPACE;
namespace sv = simd::HWY_NAMESPACE;

constexpr int kColumns = kScaleBlock;
constexpr int kDepth = 6 * kScaleBlock;
constexpr int kStrip = 4;  // Rows of B.

using Slab = float[kDepth];
using Sums = float[kColumns];

// Columns [begin, end) of one row, and zeros up to a whole vector. scale(block) multiplies each
// block of 128.
template <class T, class Scale>
void widen_as(const char* row, int64_t stride, int begin, int end, const Scale& scale, float* to) {
  for (int first = begin; first < end; first += kScaleBlock, to += kScaleBlock) {
    const int count = min_of(kScaleBlock, end - first);
    const float factor = sizeof(T) == 1 ? scale(first / kScaleBlock) : 1.0F;
    if (stride == sizeof(T)) {
      sv::convert_row(reinterpret_cast<const T*>(row) + first, to, count, factor);
    } else {
      for (int i = 0; i < count; ++i) {
        to[i] = to_float(*reinterpret_cast<const T*>(row + (first + i) * stride)) * factor;
      }
    }
    for (int i = count; i % sv::kLanes != 0; ++i) to[i] = 0.0F;
  }
}

template <class Scale>
void widen(const Matrices& from, int batch, int row, int begin, int end, const Scale& scale,
           float* to) {
  with_stored_type(from.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) < sizeof(float)) {
      widen_as<T>(from.at(batch, row), from.column_stride, begin, end, scale, to);
    }
  });
}

// Adds the products of kCount rows of A and a strip of B to sums[row][column...].
template <int kCount>
HWY_INLINE void add_products(const Slab* a, const Slab* b, int depth, Sums* sums, int column) {
  const sv::Tag d;
  sv::Floats partial[kCount][kStrip];
  for (auto& row : partial) {
    for (sv::Floats& vector : row) vector = hn::Zero(d);
  }
  for (int k = 0; k < depth; k += sv::kLanes) {
    sv::Floats left[kCount];
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) left[i] = hn::Load(d, a[i] + k);
#pragma GCC unroll 4
    for (int j = 0; j < kStrip; ++j) {
      const sv::Floats right = hn::Load(d, b[j] + k);
#pragma GCC unroll 4
      for (int i = 0; i < kCount; ++i) partial[i][j] = hn::MulAdd(left[i], right, partial[i][j]);
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) {
    float totals[kStrip];
    sv::store_four_sums(partial[i][0], partial[i][1], partial[i][2], partial[i][3], totals);
    for (int j = 0; j < kStrip; ++j) sums[i][column + j] += totals[j];
  }
}

void add_strip(const Slab* a, int rows, const Slab* b, int depth, Sums* sums, int column) {
  int row = 0;
  for (; row + 3 <= rows; row += 3) add_products<3>(a + row, b, depth, sums + row, column);
  for (; row < rows; ++row) add_products<1>(a + row, b, depth, sums + row, column);
}

void store_row(const Params& p, const Group& tile, int row, int first, int width,
               const float* values) {
  float factor = 1.0F;
  if (p.out_scales.data != nullptr) {
    float largest = 0.0F;
    for (int i = 0; i < width; ++i) largest = max_of(largest, std::abs(values[i]));
    const float scale = block_scale(largest);
    *p.out_scales.at<float>(tile.batch, row, first / kScaleBlock) = scale;
    factor = 1.0F / scale;
  } else if (p.out.dtype == DType::kFloat8E4M3) {
    factor = p.out_factor.of(tile.weight);
  }
  with_stored_type(p.out.dtype, [&]<class T>(T) HWY_ATTR {
    sv::convert_row(values, p.out.at<T>(tile.batch, row) + first, width, factor);
  });
}

}  // namespace

void multiply_tile(const Params& p, const Group& tile, int first) {
  alignas(64) Slab a[kRows];
  alignas(64) Slab b[kStrip];
  Sums sums[2][kRows];
  const int rows = tile.end - tile.begin;
  const int width = min_of(kColumns, p.n - first);
  for (auto& half : sums) std::memset(half, 0, rows * sizeof(Sums));

  for (int begin = 0; begin < p.k; begin += kDepth) {
    const int end = min_of(begin + kDepth, p.k);
    for (int i = 0; i < rows; ++i) {
      const int row = p.source_rows != nullptr ? p.source_rows[tile.begin + i] : tile.begin + i;
      const auto scale = [&](int block) { return *p.a_scales.at<float>(tile.a_batch, row, block); };
      widen(p.a, tile.a_batch, row, begin, end, scale, a[i]);
    }
    for (int half = 0; half < (p.gated() ? 2 : 1); ++half) {
      for (int column = 0; column < width; column += kStrip) {
        for (int j = 0; j < kStrip; ++j) {
          // Past the last column, a strip repeats it.
          const int row = first_row_of(p, half) + first + min_of(column + j, width - 1);
          const auto scale = [&](int block) {
            return *reinterpret_cast<const float*>(b_scales_of(p, tile.weight, row) +
                                                   block * p.b_scales.column_stride);
          };
          if (p.b.column_stride <= 2 && column + j + kStrip < width) {
            const char* next = p.b.at(tile.weight, row + kStrip, begin);
            for (int at = 0; at < (end - begin) * p.b.column_stride; at += 64) {
              __builtin_prefetch(next + at);
            }
          }
          widen(p.b, tile.weight, row, begin, end, scale, b[j]);
        }
        add_strip(a, rows, b, end - begin, sums[half], column);
      }
    }
  }

  const GateFunction gate(p.gate, tile.weight);
  for (int i = 0; i < rows; ++i) {
    float* values = sums[0][i];
    for (int j = 0; j < width; ++j) {
      const auto sum = [&](int half) {
        return sums[half][i][j] + bias_of(p, tile.weight, half, first + j);
      };
      values[j] = p.gated() ? gated(p, gate, sum(0), sum(1)) : ungated(p, sum(0));
    }
    store_row(p, tile, tile.begin + i, first, width, values);
  }
}

}  // namespace octavo::gemm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace octavo::gemm {

void multiply_on_cpu(const Params& p) {
  constexpr int kRows = HWY_STATIC_DISPATCH(kRows);
  std::vector<Group> tiles;
  for (int g = 0; g < p.num_groups; ++g) {
    const Group group = group_of(p, g, true);
    for (int begin = group.begin; begin < group.end; begin += kRows) {
      Group& tile = tiles.emplace_back(group);
      tile.begin = begin;
      tile.end = min_of(begin + kRows, group.end);
    }
  }
  const auto run = OCTAVO_SIMD_DISPATCH(multiply_tile);
  const auto count = static_cast<int64_t>(tiles.size());
  // Neighbouring tasks share their part of B.
  parallel_for(count * ceil_div(p.n, kScaleBlock), [&](int64_t task) {
    run(p, tiles[task % count], static_cast<int>(task / count) * kScaleBlock);
  });
}

}  // namespace octavo::gemm
#endif
