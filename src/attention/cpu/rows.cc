// Reading and writing the rows of a tile, and merging those that were split along the keys.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "attention/cpu/rows.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <atomic>
#include <cmath>

#include "attention/cpu/tile.h"
#include "core/weigher.h"
#include "octavo/limits.h"
#include "simd/convert-inl.h"
#include "simd/dispatch.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::attention::cpu::HWY_NAMESPACE {
namespace {

namespace sv = simd::HWY_NAMESPACE;

template <class T>
void read_values(const char* from, float* to, int dim) {
  sv::convert_row(reinterpret_cast<const T*>(from), to, dim);
}

template <class T>
void write_values(const float* total, char* to, int dim, float scale) {
  sv::convert_row(total, reinterpret_cast<T*>(to), dim, scale);
}

void write_output(const RunParams& p, const Tile& tile, int row, const float* total,
                  float normalizer, float lse) {
  const auto write = with_host_type(p.dtype, []<class T>(T) { return &write_values<T>; });
  const Finish finish = p.finish(tile.pack.kv_head, tile.head(row), lse);
  write(total, tile.at(p.out, row), p.geometry.head_dim_v, normalizer * finish.factor);
  if (p.lse.data == nullptr) return;
  *reinterpret_cast<float*>(tile.at(p.lse, row)) = finish.lse_log2 * p.lse_scale;
}

}  // namespace

void read_row(const RunParams& p, const Tile& tile, int row, float* to) {
  const auto read = with_host_type(p.dtype, []<class T>(T) { return &read_values<T>; });
  read(tile.at(p.q, row), to, p.geometry.head_dim);
}

void write_row(const RunParams& p, const Tile& tile, int row, const float* total, float max,
               float sum) {
  const float normalizer = sum == 0.0F ? 0.0F : 1.0F / sum;
  const float lse = max + std::log2(sum);
  if (tile.split.parts == 1) return write_output(p, tile, row, total, normalizer, lse);
  const int64_t dim = p.geometry.head_dim_v;
  float* partial = tile.split.partial(tile.split.part) + row * (dim + 1);
  sv::convert_row(total, partial, dim, normalizer);
  partial[dim] = lse;
}

void merge_parts(const RunParams& p, const Tile& tile) {
  const int64_t dim = p.geometry.head_dim_v;
  for (int row = 0; row < tile.num_rows; ++row) {
    float total[limits::kMaxHeadDim];
    std::fill_n(total, dim, 0.0F);
    Weigher weigher(1.0F);
    for (int part = 0; part < tile.split.parts; ++part) {
      const float* partial = tile.split.partial(part) + row * (dim + 1);
      if (Weigher::is_empty(partial[dim])) continue;
      const auto [of_total, of_state] = weigher.add(partial[dim]);
      for (int i = 0; i < dim; ++i) total[i] = total[i] * of_total + partial[i] * of_state;
    }
    write_output(p, tile, row, total, weigher.normalizer(), weigher.lse());
  }
}

}  // namespace octavo::attention::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace octavo::attention::cpu {

void read_query(const RunParams& p, const Tile& tile, int row, float* to) {
  static const auto kRead = OCTAVO_SIMD_DISPATCH(read_row);
  kRead(p, tile, row, to);
}

void finish_row(const RunParams& p, const Tile& tile, int row, const float* total, float max,
                float sum) {
  static const auto kWrite = OCTAVO_SIMD_DISPATCH(write_row);
  kWrite(p, tile, row, total, max, sum);
}

void merge_if_last(const RunParams& p, const Tile& tile) {
  if (tile.split.parts == 1) return;
  const std::atomic_ref arrivals(*tile.split.arrivals);
  if (arrivals.fetch_add(1) + 1 != static_cast<uint32_t>(tile.split.parts)) return;
  arrivals.store(0);
  OCTAVO_SIMD_DISPATCH(merge_parts)(p, tile);
}

}  // namespace octavo::attention::cpu
#endif
