// Attention for few query rows, bound by memory. decode_products-inl.h has its inner loops.
//
// Order: a team's tiles take turns on each block of keys, so that together they read whole pages.
// Meanwhile they prefetch the next block, byte for byte as they consume this one and in the order
// of its addresses, which keeps memory busy during the arithmetic.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "attention/cpu/decode.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "attention/cpu/decode_products-inl.h"
#include "attention/cpu/logits-inl.h"
#include "attention/cpu/tile.h"
#include "octavo/limits.h"
#include "simd/dispatch.h"
#include "simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::attention::cpu::HWY_NAMESPACE {
namespace {

using namespace decoding;

using Block = KeyBlock<kBlockKeys>;

// The rows of a tile.
struct Member {
  Row* rows;
  Scoring scoring;
};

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
    reorder(p, row.q, p.geometry.head_dim, /*back=*/false);
    std::fill_n(row.sums, kLanes, 0.0F);
    row.max = kLowestScore;
    row.sight = tile.sight(p, index);
    row.plain = p.general_logits ? KeyRange{0, 0} : row.sight.keys;
    row.bias = tile.bias(p, index);
  }
  return count;
}

// The blocks of a tile's keys in turn. They are located several at a time, and their memory is
// touched at once: a thread stalls on each walk of the page table, but walks can overlap.
class Blocks {
 public:
  Blocks(const RunParams& p, const Tile& tile) : p_(p), tile_(tile), next_key_(tile.keys.begin) {
    locate_batch();
  }

  bool remain() const { return current().begin < tile_.keys.end; }
  const Block& current() const { return ring_[at_ % ring_.size()]; }
  const Block& next() const { return ring_[(at_ + 1) % ring_.size()]; }
  void advance() {
    if (++at_ + 1 == located_) locate_batch();
  }

 private:
  static constexpr size_t kBatch = 4;

  void locate_batch() {
    Block* batch = &ring_[located_ % ring_.size()];
    located_ += kBatch;
    for (size_t i = 0; i < kBatch; ++i) {
      batch[i].locate(p_, tile_, next_key_);
      next_key_ = batch[i].end;
    }
    for (int key = 0; key < kBlockKeys; ++key) {
      for (size_t i = 0; i < kBatch; ++i) {
        if (key >= batch[i].count) continue;
        prefetch(batch[i].k[key], 1);
        prefetch(batch[i].v[key], 1);
      }
    }
  }

  const RunParams& p_;
  const Tile& tile_;
  std::array<Block, 2 * kBatch> ring_;
  int next_key_;
  size_t at_ = 0;
  size_t located_ = 0;
};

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
  for (Blocks blocks(p, team.front()); blocks.remain(); blocks.advance()) {
    const Block& block = blocks.current();
    if (block.count == 0) continue;
    const Block& ahead = blocks.next().count > 0 ? blocks.next() : block;
    TeamRows next_k;
    TeamRows next_v;
    list_rows(team, p.kv.k, ahead.k.data(), next_k);
    list_rows(team, p.kv.v, ahead.v.data(), next_v);
    for (size_t i = 0; i < team.size(); ++i) {
      attend(p, team[i], members[i], block, &next_k[i * kBlockKeys], &next_v[i * kBlockKeys]);
    }
  }

  const sv::Tag d;
  for (size_t i = 0; i < team.size(); ++i) {
    for (int r = 0; r < team[i].num_rows; ++r) {
      const Row& row = members[i].rows[r];
      reorder(p, row.total, p.geometry.head_dim_v, /*back=*/true);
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
