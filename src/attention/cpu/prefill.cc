// Attention for many query rows, bound by arithmetic.
//
// Layout: lanes run across query rows. Queries, scores and totals are held transposed, in panels of
// two vectors of rows, so the softmax needs no shuffle, and both products are the same loop: single
// elements of K or V, broadcast, times lines of a panel. K and V need no transpose either. A block
// of them is converted to float32 once and serves every panel.
//
// Masking: a panel takes only the keys that some row of it sees, so little work is masked away. A
// hidden key adds exactly 0 to a row, whose bits therefore do not depend on the rows beside it.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "attention/cpu/prefill.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <bit>

#include "attention/cpu/logits-inl.h"
#include "attention/cpu/tile.h"
#include "octavo/limits.h"
#include "simd/convert-inl.h"
#include "simd/dispatch.h"
#include "simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::attention::cpu::HWY_NAMESPACE {
namespace {

constexpr int kPanelRows = 2 * kLanes;
// Lines of a panel that one product keeps in registers: 12 of AVX2's 16 vectors, or 16 of 32.
constexpr int kStrip = kLanes >= 16 ? 8 : 6;
constexpr int kShortStrip = 4;
constexpr int kBlockKeys = 48;
// Wider heads are taken in slices of this many columns, so that operands stay close together.
constexpr int kSliceColumns = 128;
// The extra cache line spreads a column over all the sets of the L1 cache.
constexpr int kKvStride = kSliceColumns + 16;
// Of the queries and totals of a tile.
constexpr int kTileLines = kPrefillRows / kPanelRows * 2 * limits::kMaxHeadDim;
static_assert(kPrefillRows % kPanelRows == 0 && kBlockKeys % kStrip == 0);
static_assert(limits::kHeadDimStep % kShortStrip == 0);

// One value for each row of a panel.
struct alignas(kLanes * sizeof(float)) Line {
  float rows[kPanelRows];
};

// Rows beyond the tile's repeat its last.
struct Panel {
  Line max;
  Line sum;
  Line slopes;
  HWY_ALIGN int32_t positions[kPanelRows];
  Sight sights[kPanelRows];
  Line* q;
  Line* total;
};

using Block = KeyBlock<kBlockKeys>;

// The keys or the values of a block.
struct Operand {
  HWY_ALIGN float slices[limits::kMaxHeadDim / kSliceColumns][kBlockKeys * kKvStride];

  // The slice that starts at `column`, from `key` on.
  float* slice(int column, int64_t key) { return slices[column / kSliceColumns] + key * kKvStride; }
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

// Keys are counted within the block here.
HWY_NOINLINE void score(const Panel& panel, Operand& k, KeyRange keys, int dim, Line* scores) {
  for (int64_t key = keys.begin - keys.begin % kStrip; key < keys.end; key += kStrip) {
    multiply<kStrip, kKvStride, 1>(k.slice(0, key), panel.q, std::min(dim, kSliceColumns), nullptr,
                                   scores + key);
  }
  if (HWY_LIKELY(dim <= kSliceColumns)) return;
  Line ones;
  std::fill_n(ones.rows, kPanelRows, 1.0F);
  for (int column = kSliceColumns; column < dim; column += kSliceColumns) {
    for (int64_t key = keys.begin - keys.begin % kStrip; key < keys.end; key += kStrip) {
      multiply<kStrip, kKvStride, 1>(k.slice(column, key), panel.q + column,
                                     std::min(dim - column, kSliceColumns), &ones, scores + key);
    }
  }
}

HWY_NOINLINE void weigh(const float* values, const Line* weights, int num_keys, int width,
                        const Line& keep, Line* total) {
  int column = 0;
  for (; (width - column) % kStrip != 0; column += kShortStrip) {
    multiply<kShortStrip, 1, kKvStride>(values + column, weights, num_keys, &keep, total + column);
  }
  for (; column < width; column += kStrip) {
    multiply<kStrip, 1, kKvStride>(values + column, weights, num_keys, &keep, total + column);
  }
}

void make_panel_logits(const Geometry& geometry, const Panel& panel, LogitScale scale,
                       const Block& block, KeyRange keys, Line* scores) {
  const IntTag di;
  for (int key = keys.begin; key < keys.end; ++key) {
    const auto position = hn::Set(di, geometry.position_of(block.begin + key));
    for (int lane = 0; lane < kPanelRows; lane += kLanes) {
      make_logits(scores[key].rows + lane, scale, hn::Load(sv::Tag{}, panel.slopes.rows + lane),
                  hn::Sub(position, hn::Load(di, panel.positions + lane)));
    }
  }
}

// Which keys of a block each row of a panel sees.
class Seen {
 public:
  Seen(const RunParams& p, const Panel& panel, const Block& block) {
    all_ = p.custom_mask.form == MaskForm::kNone &&
           panel.sights[kPanelRows - 1].keys.begin <= block.begin &&
           panel.sights[0].keys.end >= block.end;
    if (all_) {
      keys_ = {0, block.count};
      return;
    }
    uint64_t any = 0;
    for (int row = 0; row < kPanelRows; ++row) {
      const bool same_token = row > 0 && panel.positions[row] == panel.positions[row - 1];
      rows_[row] = same_token ? rows_[row - 1] : block.seen_by(panel.sights[row], p.custom_mask);
      any |= rows_[row];
    }
    if (any != 0) keys_ = {std::countr_zero(any), static_cast<int>(std::bit_width(any))};
  }

  // From the first key that some row sees to the last.
  KeyRange keys() const { return keys_; }

  void hide_others(Line* scores) const {
    if (all_) return;
    const uint64_t range = (uint64_t{1} << keys_.end) - (uint64_t{1} << keys_.begin);
    for (int row = 0; row < kPanelRows; ++row) {
      for (uint64_t hidden = range & ~rows_[row]; hidden != 0; hidden &= hidden - 1) {
        scores[std::countr_zero(hidden)].rows[row] = -kInfinity;
      }
    }
  }

 private:
  uint64_t rows_[kPanelRows];
  KeyRange keys_{0, 0};
  bool all_;
};

void attend_block(const RunParams& p, Panel& panel, const Scoring& scoring, const Block& block,
                  Operand& k, Operand& v) {
  const Seen seen(p, panel, block);
  const KeyRange keys = seen.keys();
  if (keys.size() == 0) return;
  Line scores[kBlockKeys];
  score(panel, k, keys, p.geometry.head_dim, scores);
  if (p.general_logits) make_panel_logits(p.geometry, panel, scoring.general, block, keys, scores);
  seen.hide_others(scores);
  Line keep;
  softmax(panel, scores + keys.begin, keys.size(), scoring.to_log2, keep);
  const int dim = p.geometry.head_dim_v;
  for (int column = 0; column < dim; column += kSliceColumns) {
    weigh(v.slice(column, keys.begin), scores + keys.begin, keys.size(),
          std::min(dim - column, kSliceColumns), keep, panel.total + column);
  }
}

void start_panel(const RunParams& p, const Tile& tile, int first_row, Line* lines, Panel& panel) {
  const int dim = p.geometry.head_dim;
  panel.q = lines;
  panel.total = lines + dim;
  for (int lane = 0; lane < kPanelRows; ++lane) {
    const int row = std::min(first_row + lane, tile.num_rows - 1);
    HWY_ALIGN float q[limits::kMaxHeadDim];
    read_query(p, tile, row, q);
    for (int i = 0; i < dim; ++i) panel.q[i].rows[lane] = q[i];
    panel.max.rows[lane] = kLowestScore;
    panel.sights[lane] = tile.sight(p, row);
    const Bias bias = tile.bias(p, row);
    panel.slopes.rows[lane] = bias.slope;
    panel.positions[lane] = bias.position;
  }
  std::fill_n(panel.total, p.geometry.head_dim_v, Line{});
  panel.sum = {};
}

// One head's keys or values in the cache.
struct Source {
  int64_t offset;
  int dim;
};

// Fills whole strips, since the scores are computed by strips.
template <class T>
void convert_block(const char* const* rows, int count, Source source, Operand& operand) {
  for (int64_t key = 0; key < round_up(count, kStrip); ++key) {
    const auto* row = reinterpret_cast<const T*>(rows[key] + source.offset);
    for (int column = 0; column < source.dim; column += kSliceColumns) {
      sv::convert_row(row + column, operand.slice(column, key),
                      std::min(source.dim - column, kSliceColumns));
    }
  }
}

}  // namespace

void prefill(const RunParams& p, const Tile& tile) {
  const Source keys{tile.pack.kv_head * p.kv.k.head_stride, p.geometry.head_dim};
  const Source values{tile.pack.kv_head * p.kv.v.head_stride, p.geometry.head_dim_v};
  const int num_panels = ceil_div(tile.num_rows, kPanelRows);
  Line lines[kTileLines];
  Panel panels[kPrefillRows / kPanelRows];
  for (int i = 0; i < num_panels; ++i) {
    start_panel(p, tile, i * kPanelRows, lines + int64_t{i} * (keys.dim + values.dim), panels[i]);
  }

  const Scoring scoring(p, tile);
  const auto convert = with_stored_type(p.kv.dtype, []<class T>(T) { return &convert_block<T>; });
  const size_t bytes = element_bytes(p.kv.dtype);
  Operand k;
  Operand v;
  Block blocks[2];
  blocks[0].locate(p, tile, tile.keys.begin);
  for (int turn = 0; blocks[turn].begin < tile.keys.end; turn ^= 1) {
    const Block& block = blocks[turn];
    Block& next = blocks[turn ^ 1];
    next.locate(p, tile, block.end);
    convert(block.k.data(), block.count, keys, k);
    convert(block.v.data(), block.count, values, v);
    for (int i = 0; i < num_panels; ++i) {
      for (int key = i; key < next.count; key += num_panels) {
        prefetch(next.k[key] + keys.offset, keys.dim * bytes);
        prefetch(next.v[key] + values.offset, values.dim * bytes);
      }
      attend_block(p, panels[i], scoring, block, k, v);
    }
  }

  for (int row = 0; row < tile.num_rows; ++row) {
    const Panel& panel = panels[row / kPanelRows];
    const int lane = row % kPanelRows;
    HWY_ALIGN float total[limits::kMaxHeadDim];
    for (int i = 0; i < values.dim; ++i) total[i] = panel.total[i].rows[lane];
    finish_row(p, tile, row, total, panel.max.rows[lane] * scoring.to_log2, panel.sum.rows[lane]);
  }
}

}  // namespace octavo::attention::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void octavo::attention::cpu::run_prefill(const RunParams& p, const Tile& tile) {
  OCTAVO_SIMD_DISPATCH(prefill)(p, tile);
}
#endif
