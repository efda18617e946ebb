// Attention for many query rows, bound by arithmetic.
//
// Layout: lanes run across query rows. Queries, scores and totals are held transposed, in panels of
// two vectors of rows, so the softmax needs no shuffle, and both products are the same loop: single
// elements of K or V, broadcast, times lines of a panel. K and V need no transpose either. A block
// of them is converted to float32 once and serves every panel.
//
// Masking: a panel stops at the last key that its last row sees, so little work is masked away.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "attention/cpu/prefill.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "attention/cpu/tile.h"
#include "octavo/limits.h"
#include "simd/convert-inl.h"
#include "simd/dispatch.h"
#include "simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::attention::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
namespace sv = simd::HWY_NAMESPACE;
using sv::Floats;
using sv::kLanes;

constexpr int kPanelRows = 2 * kLanes;
// Lines of a panel that one product keeps in registers: 12 of AVX2's 16 vectors, or 16 of 32.
constexpr int kStrip = kLanes >= 16 ? 8 : 6;
constexpr int kShortStrip = 4;
constexpr int kBlockKeys = 48;
// The extra cache line spreads a column over all the sets of the L1 cache.
constexpr int kKvStride = limits::kMaxHeadDim + 16;
static_assert(kPrefillRows % kPanelRows == 0 && kBlockKeys % kStrip == 0);
static_assert(limits::kHeadDimStep % kShortStrip == 0);

// One value for each row of a panel.
struct alignas(kLanes * sizeof(float)) Line {
  float rows[kPanelRows];
};

struct Panel {
  Line q[limits::kMaxHeadDim];
  Line total[limits::kMaxHeadDim];
  Line max;
  Line sum;
  int visible_keys[kPanelRows];  // Rows beyond the tile's repeat its last.
};

struct Operands {
  HWY_ALIGN float k[kBlockKeys * kKvStride];
  HWY_ALIGN float v[kBlockKeys * kKvStride];
};

// out[i] = keep * out[i] + the sum over j < depth of scalars(i, j) * lines[j], for i < kCount.
// Without `keep`, `out` is only written.
template <int kCount, int kStrideI, int kStrideJ>
HWY_INLINE void multiply(const float* scalars, const Line* lines, int depth, const Line* keep,
                         Line* out) {
  const sv::Tag d;
  Floats low[kCount];
  Floats high[kCount];
  HWY_UNROLL(8)
  for (int i = 0; i < kCount; ++i) low[i] = high[i] = hn::Zero(d);
  HWY_UNROLL(4)
  for (int j = 0; j < depth; ++j, scalars += kStrideJ) {
    const Floats line_low = hn::Load(d, lines[j].rows);
    const Floats line_high = hn::Load(d, lines[j].rows + kLanes);
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kCount; ++i) {
      const Floats scalar = hn::Set(d, scalars[i * kStrideI]);
      low[i] = hn::MulAdd(scalar, line_low, low[i]);
      high[i] = hn::MulAdd(scalar, line_high, high[i]);
    }
  }
  HWY_UNROLL(8)
  for (int i = 0; i < kCount; ++i) {
    float* rows = out[i].rows;
    if (keep != nullptr) {
      low[i] = hn::MulAdd(hn::Load(d, keep->rows), hn::Load(d, rows), low[i]);
      high[i] = hn::MulAdd(hn::Load(d, keep->rows + kLanes), hn::Load(d, rows + kLanes), high[i]);
    }
    hn::Store(low[i], d, rows);
    hn::Store(high[i], d, rows + kLanes);
  }
}

// Turns scores into weights. `keep` receives the factor by which the totals so far shrink.
void softmax(Panel& panel, Line* scores, int num_keys, float scale_log2, Line& keep) {
  const sv::Tag d;
  const Floats scale = hn::Set(d, scale_log2);
  for (int lane = 0; lane < kPanelRows; lane += kLanes) {
    const Floats old_max = hn::Load(d, panel.max.rows + lane);
    Floats max = old_max;
    for (int key = 0; key < num_keys; ++key)
      max = hn::Max(max, hn::Load(d, scores[key].rows + lane));
    Floats sum = hn::Zero(d);
    for (int key = 0; key < num_keys; ++key) {
      const Floats weight =
          sv::exp2(d, hn::Mul(hn::Sub(hn::Load(d, scores[key].rows + lane), max), scale));
      hn::Store(weight, d, scores[key].rows + lane);
      sum = hn::Add(sum, weight);
    }
    const Floats shrink = sv::exp2(d, hn::Mul(hn::Sub(old_max, max), scale));
    hn::Store(shrink, d, keep.rows + lane);
    hn::Store(max, d, panel.max.rows + lane);
    hn::Store(hn::MulAdd(hn::Load(d, panel.sum.rows + lane), shrink, sum), d,
              panel.sum.rows + lane);
  }
}

HWY_NOINLINE void attend_block(Panel& panel, const KeyBlock<kBlockKeys>& block,
                               const Operands& operands, int dim, float scale_log2) {
  const int num_keys = block.seen(panel.visible_keys[kPanelRows - 1]);
  if (num_keys == 0) return;
  Line scores[kBlockKeys];
  for (int64_t key = 0; key < num_keys; key += kStrip) {
    multiply<kStrip, kKvStride, 1>(operands.k + key * kKvStride, panel.q, dim, nullptr,
                                   scores + key);
  }
  for (int row = 0; block.seen(panel.visible_keys[row]) < num_keys; ++row) {
    for (int key = block.seen(panel.visible_keys[row]); key < num_keys; ++key) {
      scores[key].rows[row] = -kInfinity;
    }
  }
  Line keep;
  softmax(panel, scores, num_keys, scale_log2, keep);
  int column = 0;
  for (; (dim - column) % kStrip != 0; column += kShortStrip) {
    multiply<kShortStrip, 1, kKvStride>(operands.v + column, scores, num_keys, &keep,
                                        panel.total + column);
  }
  for (; column < dim; column += kStrip) {
    multiply<kStrip, 1, kKvStride>(operands.v + column, scores, num_keys, &keep,
                                   panel.total + column);
  }
}

template <class T>
void start_panel(const RunParams& p, const Tile& tile, int first_row, Panel& panel) {
  const int dim = p.geometry.head_dim;
  for (int lane = 0; lane < kPanelRows; ++lane) {
    const int row = std::min(first_row + lane, tile.num_rows - 1);
    HWY_ALIGN float q[limits::kMaxHeadDim];
    sv::convert_row(reinterpret_cast<const T*>(tile.at(p.q, row)), q, dim);
    for (int i = 0; i < dim; ++i) panel.q[i].rows[lane] = q[i];
    panel.max.rows[lane] = kLowestScore;
    panel.visible_keys[lane] = tile.visible_keys(row);
  }
  std::fill_n(panel.total, dim, Line{});
  panel.sum = {};
}

// Fills whole strips, since the scores are computed by strips.
template <class T>
void convert_block(const RunParams& p, int kv_head, const KeyBlock<kBlockKeys>& block,
                   Operands& operands) {
  const int dim = p.geometry.head_dim;
  for (int64_t key = 0; key < round_up(block.count, kStrip); ++key) {
    sv::convert_row(reinterpret_cast<const T*>(block.k[key] + kv_head * p.kv.k.head_stride),
                    operands.k + key * kKvStride, dim);
    sv::convert_row(reinterpret_cast<const T*>(block.v[key] + kv_head * p.kv.v.head_stride),
                    operands.v + key * kKvStride, dim);
  }
}

template <class T>
void attend_tile(const RunParams& p, const Tile& tile) {
  const int dim = p.geometry.head_dim;
  const int num_panels = ceil_div(tile.num_rows, kPanelRows);
  Panel panels[kPrefillRows / kPanelRows];
  for (int i = 0; i < num_panels; ++i) start_panel<T>(p, tile, i * kPanelRows, panels[i]);

  Operands operands;
  KeyBlock<kBlockKeys> blocks[2];
  blocks[0].locate(p, tile, tile.keys.begin);
  for (int turn = 0; blocks[turn].begin < tile.keys.end; turn ^= 1) {
    const auto& block = blocks[turn];
    auto& next = blocks[turn ^ 1];
    next.locate(p, tile, block.begin + kBlockKeys);
    convert_block<T>(p, tile.pack.kv_head, block, operands);
    for (int i = 0; i < num_panels; ++i) {
      for (int key = i; key < next.count; key += num_panels) {
        prefetch(next.k[key] + tile.pack.kv_head * p.kv.k.head_stride, dim * sizeof(T));
        prefetch(next.v[key] + tile.pack.kv_head * p.kv.v.head_stride, dim * sizeof(T));
      }
      attend_block(panels[i], block, operands, dim, p.scale_log2);
    }
  }

  for (int row = 0; row < tile.num_rows; ++row) {
    const Panel& panel = panels[row / kPanelRows];
    const int lane = row % kPanelRows;
    HWY_ALIGN float total[limits::kMaxHeadDim];
    for (int i = 0; i < dim; ++i) total[i] = panel.total[i].rows[lane];
    finish_row(p, tile, row, total, panel.max.rows[lane], panel.sum.rows[lane]);
  }
}

}  // namespace

void prefill(const RunParams& p, const Tile& tile) {
  with_host_type(p.kv.dtype, []<class T>(T) { return &attend_tile<T>; })(p, tile);
}

}  // namespace octavo::attention::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void octavo::attention::cpu::run_prefill(const RunParams& p, const Tile& tile) {
  OCTAVO_SIMD_DISPATCH(prefill)(p, tile);
}
#endif
