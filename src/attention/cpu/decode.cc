// Attention for few query rows, bound by memory.
//
// Layout: lanes run along the head. K and V go from the cache's pages straight into registers,
// where up to four rows share each conversion.
//
// Order: a team's tiles take turns on each block of keys, so that together they read whole pages.
// Meanwhile they prefetch the next block, byte for byte as they consume this one and in the order
// of its addresses, which keeps memory busy during the arithmetic.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "attention/cpu/decode.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <cstring>

#include "attention/cpu/logits-inl.h"
#include "attention/cpu/tile.h"
#include "octavo/limits.h"
#include "simd/convert-inl.h"
#include "simd/dispatch.h"
#include "simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::attention::cpu::HWY_NAMESPACE {
namespace {

constexpr int kBlockKeys = 16;
// Vectors of sums in either product: enough to hide the latency of two multiply-add units.
constexpr int kSums = 8;
constexpr int kMaxRows = 4;
static_assert(kBlockKeys % kLanes == 0 && kBlockKeys % kSums == 0);
static_assert(kDecodeRows % kMaxRows == 0 && limits::kMaxHeadDim % kLanes == 0);
static_assert(kLanes <= 2 * limits::kHeadDimStep, "a head must end on a whole or a half vector");

using Block = KeyBlock<kBlockKeys>;
using Scores = float[kBlockKeys];

// The lanes of `q` beyond the head are 0.
struct Row {
  HWY_ALIGN float sums[kLanes];
  float* q;
  float* total;
  float max;
  KeyRange plain;  // A whole block of these keys needs nothing done to its products.
  Sight sight;
  Bias bias;
};

// The rows of a tile.
struct Member {
  Row* rows;
  Scoring scoring;
};

// Prefetches a list of rows in small steps.
class Lookahead {
 public:
  Lookahead(const char* const* rows, size_t row_bytes)
      : rows_(rows), row_bytes_(std::max(row_bytes, kCacheLineBytes)) {}

  template <size_t kBytes>
  HWY_INLINE void advance() {
    constexpr size_t kStep = std::min(kBytes, kCacheLineBytes);
    HWY_UNROLL(8)
    for (size_t i = 0; i < kBytes; i += kStep) {
      prefetch(*rows_ + offset_, kStep);
      offset_ += kStep;
      if (HWY_UNLIKELY(offset_ >= row_bytes_)) {
        offset_ -= row_bytes_;
        ++rows_;
      }
    }
  }

 private:
  const char* const* rows_;
  size_t row_bytes_;
  size_t offset_ = 0;
};

// One head's keys or values in a block, and as many rows of the next block.
template <class T>
struct Operand {
  const char* const* rows;
  int64_t offset;
  Lookahead ahead;

  const T* row(int key) const { return reinterpret_cast<const T*>(rows[key] + offset); }
};

// A vector, or with kHalf its lower half and zeros.
template <bool kHalf, class T>
HWY_INLINE Floats load_part(const T* from) {
  const sv::Tag d;
#if HWY_TARGET != HWY_SCALAR
  if constexpr (kHalf) return hn::ZeroExtendVector(d, sv::load(hn::Half<sv::Tag>{}, from));
#endif
  return sv::load(d, from);
}

constexpr bool kMayEndOnHalf = kLanes > limits::kHeadDimStep;

template <class T, int kRows, bool kHalf>
HWY_INLINE void add_products(const float* const* queries, const T* const* keys, int column,
                             Floats* sums) {
  constexpr int kKeys = kSums / kRows;
  const sv::Tag d;
  HWY_UNROLL(8)
  for (int key = 0; key < kKeys; ++key) {
    const Floats k = load_part<kHalf>(keys[key] + column);
    HWY_UNROLL(4)
    for (int row = 0; row < kRows; ++row) {
      Floats& sum = sums[row * kKeys + key];
      sum = hn::MulAdd(hn::Load(d, queries[row] + column), k, sum);
    }
  }
}

template <class T, int kRows>
HWY_INLINE void score(const Row* rows, Operand<T> k, int num_keys, int dim, Scores* scores) {
  constexpr int kKeys = kSums / kRows;
  const sv::Tag d;
  const float* queries[kRows];
  for (int row = 0; row < kRows; ++row) queries[row] = rows[row].q;
  for (int first = 0; first < num_keys; first += kKeys) {
    const T* keys[kKeys];
    HWY_UNROLL(8)
    for (int key = 0; key < kKeys; ++key) keys[key] = k.row(first + key);
    Floats sums[kSums];
    HWY_UNROLL(8)
    for (Floats& sum : sums) sum = hn::Zero(d);
    int column = 0;
    HWY_UNROLL(2)
    for (; column + kLanes <= dim; column += kLanes) {
      k.ahead.template advance<sizeof(T) * kKeys * kLanes>();
      add_products<T, kRows, false>(queries, keys, column, sums);
    }
    if (kMayEndOnHalf && column < dim)
      add_products<T, kRows, kMayEndOnHalf>(queries, keys, column, sums);
    float dots[kSums];
    sv::store_four_sums(sums[0], sums[1], sums[2], sums[3], dots);
    sv::store_four_sums(sums[4], sums[5], sums[6], sums[7], dots + 4);
    HWY_UNROLL(4)
    for (int64_t row = 0; row < kRows; ++row) {
      std::memcpy(scores[row] + first, dots + row * kKeys, kKeys * sizeof(float));
    }
  }
}

// Turns a row's products into scores, with -inf for the keys that it does not see.
HWY_NOINLINE void apply_options(const RunParams& p, const Row& row, const Block& block,
                                LogitScale scale, float* scores) {
  if (p.general_logits) {
    const sv::Tag d;
    const IntTag di;
    const auto steps = hn::Mul(hn::Iota(di, 0), hn::Set(di, p.geometry.dcp_world.value()));
    for (int key = 0; key < block.count; key += kLanes) {
      const int distance = p.geometry.position_of(block.begin + key) - row.bias.position;
      make_logits(scores + key, scale, hn::Set(d, row.bias.slope),
                  hn::Add(steps, hn::Set(di, distance)));
    }
  }
  const uint64_t seen = block.seen_by(row.sight, p.custom_mask);
  for (int key = 0; key < kBlockKeys; ++key) {
    scores[key] = (seen >> key & 1) != 0 ? scores[key] : -kInfinity;
  }
}

// Turns scores into weights. Returns the factor by which the row's total so far shrinks.
HWY_INLINE float softmax(Row& row, float* scores, float scale_log2) {
  const sv::Tag d;
  const Floats scale = hn::Set(d, scale_log2);
  Floats top = hn::Load(d, scores);
  for (int key = kLanes; key < kBlockKeys; key += kLanes)
    top = hn::Max(top, hn::Load(d, scores + key));
  Floats sums = hn::Load(d, row.sums);
  float keep = 1.0F;
  if (HWY_UNLIKELY(!hn::AllFalse(d, hn::Gt(top, hn::Set(d, row.max))))) {
    const float max = sv::max_of_lanes(d, top);
    const Floats shrink = sv::exp2(d, hn::Set(d, (row.max - max) * scale_log2));
    sums = hn::Mul(sums, shrink);
    keep = hn::GetLane(shrink);
    row.max = max;
  }
  for (int key = 0; key < kBlockKeys; key += kLanes) {
    const Floats weights =
        sv::exp2(d, hn::Mul(hn::Sub(hn::Load(d, scores + key), hn::Set(d, row.max)), scale));
    hn::Store(weights, d, scores + key);
    sums = hn::Add(sums, weights);
  }
  hn::Store(sums, d, row.sums);
  return keep;
}

// What the second product needs of a block.
template <int kRows>
struct Weights {
  HWY_ALIGN Scores of_keys[kRows];
  float keep[kRows];
  int num_keys;
};

// Adds the weighted values to kVectors vectors of each row's total.
template <class T, int kRows, int kVectors, bool kHalf = false>
HWY_INLINE void weigh_strip(Row* rows, Operand<T>& v, const Weights<kRows>& weights, int column) {
  const sv::Tag d;
  Floats sums[kRows][kVectors];
  HWY_UNROLL(8)
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = hn::Zero(d);
  for (int key = 0; key < weights.num_keys; ++key) {
    if constexpr (!kHalf) v.ahead.template advance<sizeof(T) * kVectors * kLanes>();
    HWY_UNROLL(8)
    for (int i = 0; i < kVectors; ++i) {
      const Floats value = load_part<kHalf>(v.row(key) + column + i * kLanes);
      HWY_UNROLL(4)
      for (int row = 0; row < kRows; ++row) {
        sums[row][i] = hn::MulAdd(hn::Set(d, weights.of_keys[row][key]), value, sums[row][i]);
      }
    }
  }
  HWY_UNROLL(8)
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int row = i / kVectors;
    float* total = rows[row].total + column + i % kVectors * kLanes;
    const Floats keep = hn::Set(d, weights.keep[row]);
    hn::Store(hn::MulAdd(hn::Load(d, total), keep, sums[row][i % kVectors]), d, total);
  }
}

// Covers the head from `column` on, with the widest strips that fit.
template <class T, int kRows, int kVectors>
HWY_INLINE void weigh(Row* rows, Operand<T>& v, const Weights<kRows>& weights, int column,
                      int dim) {
  for (; column + kVectors * kLanes <= dim; column += kVectors * kLanes) {
    weigh_strip<T, kRows, kVectors>(rows, v, weights, column);
  }
  if constexpr (kVectors > 1) {
    weigh<T, kRows, kVectors / 2>(rows, v, weights, column, dim);
  } else if constexpr (kMayEndOnHalf) {
    if (column < dim) weigh_strip<T, kRows, 1, true>(rows, v, weights, column);
  }
}

template <class T, int kRows>
HWY_NOINLINE void attend_block(const RunParams& p, Row* rows, const Scoring& scoring,
                               const Block& block, const Operand<T>& k, Operand<T> v) {
  Weights<kRows> weights;
  weights.num_keys = block.before(rows[kRows - 1].sight.keys.end);
  score<T, kRows>(rows, k, weights.num_keys, p.geometry.head_dim, weights.of_keys);
  for (int i = 0; i < kRows; ++i) {
    if (HWY_UNLIKELY(block.count < kBlockKeys || block.begin < rows[i].plain.begin ||
                     block.end > rows[i].plain.end)) {
      apply_options(p, rows[i], block, scoring.general, weights.of_keys[i]);
    }
  }
  const float to_log2 = scoring.to_log2;
  for (int i = 0; i < kRows; ++i) weights.keep[i] = softmax(rows[i], weights.of_keys[i], to_log2);
  weigh<T, kRows, kSums / kRows>(rows, v, weights, 0, p.geometry.head_dim_v);
}

// Rows go in fours, then a two or a one. A last three is padded with a copy of its last row.
// Returns how many that makes, and takes their vectors from `room`.
int start_rows(const RunParams& p, const Tile& tile, Row* rows, float*& room) {
  const int dim = round_up(p.geometry.head_dim, kLanes);
  const int dim_v = round_up(p.geometry.head_dim_v, kLanes);
  const int count = tile.num_rows + (tile.num_rows % kMaxRows == 3 ? 1 : 0);
  for (int i = 0; i < count; ++i) {
    const int index = std::min(i, tile.num_rows - 1);
    Row& row = rows[i];
    row.q = room;
    row.total = room + dim;
    room = std::fill_n(room, dim + dim_v, 0.0F);
    read_query(p, tile, index, row.q);
    std::fill_n(row.sums, kLanes, 0.0F);
    row.max = kLowestScore;
    row.sight = tile.sight(p, index);
    row.plain = p.general_logits ? KeyRange{0, 0} : row.sight.keys;
    row.bias = tile.bias(p, index);
  }
  return count;
}

using TeamRows = std::array<const char*, kMaxTeamSize * kBlockKeys>;

// Lists the rows that a team reads in a block, in the order in which they lie in a page.
void list_rows(std::span<const Tile> team, const KvPlane& plane, const char* const* keys,
               TeamRows& list) {
  const bool heads_adjoin = plane.token_stride == 0 || plane.head_stride < plane.token_stride;
  const size_t key_step = heads_adjoin ? team.size() : 1;
  const size_t member_step = heads_adjoin ? 1 : kBlockKeys;
  for (size_t member = 0; member < team.size(); ++member) {
    const int64_t offset = team[member].pack.kv_head * plane.head_stride;
    for (int key = 0; key < kBlockKeys; ++key) {
      list[key * key_step + member * member_step] = keys[key] + offset;
    }
  }
}

template <class T>
void attend_rows(const RunParams& p, const Tile& tile, const Member& member, const Block& block,
                 const char* const* next_k, const char* const* next_v) {
  const int head = tile.pack.kv_head;
  const Operand<T> k{
      block.k.data(), head * p.kv.k.head_stride, {next_k, p.geometry.head_dim * sizeof(T)}};
  const Operand<T> v{
      block.v.data(), head * p.kv.v.head_stride, {next_v, p.geometry.head_dim_v * sizeof(T)}};
  const auto& [rows, scoring] = member;
  int row = 0;
  for (; row + 2 < tile.num_rows; row += kMaxRows) {
    attend_block<T, kMaxRows>(p, rows + row, scoring, block, k, v);
  }
  if (tile.num_rows - row == 2) attend_block<T, 2>(p, rows + row, scoring, block, k, v);
  if (tile.num_rows - row == 1) attend_block<T, 1>(p, rows + row, scoring, block, k, v);
}

}  // namespace

void decode(const RunParams& p, std::span<const Tile> team) {
  Row rows[kMaxTeamSize * kDecodeRows];
  HWY_ALIGN float vectors[kMaxTeamSize * kDecodeRows * 2 * limits::kMaxHeadDim];
  float* room = vectors;
  Member members[kMaxTeamSize];
  for (size_t i = 0, used = 0; i < team.size(); ++i) {
    members[i] = {rows + used, Scoring(p, team[i])};
    used += start_rows(p, team[i], rows + used, room);
  }

  const auto attend = with_stored_type(p.kv.dtype, []<class T>(T) { return &attend_rows<T>; });
  const Tile& first = team.front();
  Block blocks[2];
  blocks[0].locate(p, first, first.keys.begin);
  for (int turn = 0; blocks[turn].begin < first.keys.end; turn ^= 1) {
    const Block& block = blocks[turn];
    Block& next = blocks[turn ^ 1];
    next.locate(p, first, block.end);
    if (block.count == 0) continue;
    const Block& ahead = next.count > 0 ? next : block;
    TeamRows next_k;
    TeamRows next_v;
    list_rows(team, p.kv.k, ahead.k.data(), next_k);
    list_rows(team, p.kv.v, ahead.v.data(), next_v);
    // Starts all the TLB's page walks at once. Met one by one, they cost pages of 1 a third more.
    for (int key = 0; key < kBlockKeys; ++key) {
      prefetch(ahead.k[key], 1);
      prefetch(ahead.v[key], 1);
    }
    for (size_t i = 0; i < team.size(); ++i) {
      attend(p, team[i], members[i], block, &next_k[i * kBlockKeys], &next_v[i * kBlockKeys]);
    }
  }

  const sv::Tag d;
  for (size_t i = 0; i < team.size(); ++i) {
    for (int r = 0; r < team[i].num_rows; ++r) {
      const Row& row = members[i].rows[r];
      finish_row(p, team[i], r, row.total, row.max * members[i].scoring.to_log2,
                 sv::sum_of_lanes(d, hn::Load(d, row.sums)));
    }
  }
}

}  // namespace octavo::attention::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void octavo::attention::cpu::run_decode(const RunParams& p, std::span<const Tile> team) {
  OCTAVO_SIMD_DISPATCH(decode)(p, team);
}
#endif
