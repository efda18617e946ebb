// MLA's arithmetic on the CPU.
//
// Layout: lanes run across channels in both products, so any number of heads fills them. A score's
// lanes are added up once in 576 channels, which costs little. A block of keys is converted to
// float32 once, and serves every row as keys and as values.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "mla/cpu/tile.cc"
#include "mla/cpu/tile.h"

#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "mla/cpu/rows.h"
#include "simd/convert-inl.h"
#include "simd/dispatch.h"
#include "simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::mla::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
namespace sv = simd::HWY_NAMESPACE;
using sv::Floats;
using sv::kLanes;

constexpr int kKeys = 16;
// A product keeps kRows x kColumns vectors in registers: 12 of AVX2's 16, or 16 of 32.
constexpr int kRows = kLanes >= 16 ? 4 : 3;
constexpr int kColumns = 4;
static_assert(kKeys % kLanes == 0 && kKeys % kColumns == 0);

using Vector = float[kWidth];
using Scores = float[kKeys];

// The keys that exist among the next of a segment, in their order.
struct Block {
  RunParams::Place places[kKeys];
  int keys[kKeys];
  int count = 0;

  // Returns where the next block begins.
  int locate(const RunParams& p, const Segment& segment, int key) {
    for (count = 0; count < kKeys && key < segment.key_end; ++key) {
      places[count] = p.place_of(segment.entry(p, key), key, segment.request_index, p.faults);
      keys[count] = key;
      if (places[count].page >= 0) ++count;
    }
    return key;
  }

  int keys_before(int end) const {
    return static_cast<int>(std::lower_bound(keys, keys + count, end) - keys);
  }
};

// The hardware cannot guess where the next page or slot lies.
void prefetch(const Cache& cache, RunParams::Place place) {
  const char* latent = cache.latent.at(place.page, place.token);
  const int bytes = kLatent * element_bytes(cache.latent_dtype);
  for (int i = 0; i < bytes; i += 64) __builtin_prefetch(latent + i, 0, 2);
  if (cache.rotary.data != nullptr) {
    __builtin_prefetch(cache.rotary.at(place.page, place.token), 0, 2);
  }
}

void load_key(const Cache& cache, RunParams::Place place, float* key) {
  const char* latent = cache.latent.at(place.page, place.token);
  if (cache.scales.data == nullptr) {
    load_row(cache.latent_dtype, latent, key, kLatent);
  } else {
    const auto* scale = reinterpret_cast<const float*>(cache.scales.at(place.page, place.token));
    for (int first = 0; first < kLatent; first += kScaleGroup) {
      load_row(cache.latent_dtype, latent + first, key + first, kScaleGroup, *scale++);
    }
  }
  if (cache.rotary.data == nullptr) return;
  load_row(cache.rotary_dtype, cache.rotary.at(place.page, place.token), key + kLatent, kRotary,
           cache.rotary_scale);
}

// The products of kCount queries with kColumns keys, from `first_key` on.
template <int kCount>
HWY_INLINE void score(const Vector* q, const Vector* keys, int first_key, int width,
                      Scores* scores) {
  const sv::Tag d;
  Floats sums[kCount][kColumns];
  HWY_UNROLL(16)
  for (int i = 0; i < kCount * kColumns; ++i) sums[i / kColumns][i % kColumns] = hn::Zero(d);
  for (int channel = 0; channel < width; channel += kLanes) {
    HWY_UNROLL(4)
    for (int column = 0; column < kColumns; ++column) {
      const Floats key = hn::Load(d, keys[first_key + column] + channel);
      HWY_UNROLL(4)
      for (int row = 0; row < kCount; ++row) {
        sums[row][column] = hn::MulAdd(hn::Load(d, q[row] + channel), key, sums[row][column]);
      }
    }
  }
  HWY_UNROLL(4)
  for (int row = 0; row < kCount; ++row) {
    sv::store_four_sums(sums[row][0], sums[row][1], sums[row][2], sums[row][3],
                        scores[row] + first_key);
  }
}

// Turns a row's first `seen` scores into weights, and the rest into 0. Returns the factor by which
// its totals so far shrink.
HWY_INLINE float weigh(float* scores, int seen, float scale, float& max, float& sum) {
  const sv::Tag d;
  std::fill(scores + seen, scores + kKeys, -kInfinity);
  Floats top = hn::Set(d, max);
  for (int key = 0; key < kKeys; key += kLanes) top = hn::Max(top, hn::Load(d, scores + key));
  const float new_max = sv::max_of_lanes(d, top);
  Floats added = hn::Zero(d);
  for (int key = 0; key < kKeys; key += kLanes) {
    const Floats below = hn::Sub(hn::Load(d, scores + key), hn::Set(d, new_max));
    const Floats weight = sv::exp2(d, hn::Mul(below, hn::Set(d, scale)));
    hn::Store(weight, d, scores + key);
    added = hn::Add(added, weight);
  }
  const float keep = new_max == max ? 1 : std::exp2((max - new_max) * scale);
  max = new_max;
  sum = sum * keep + sv::sum_of_lanes(d, added);
  return keep;
}

// totals = keep * totals + weights x values, for kCount rows.
template <int kCount>
HWY_INLINE void accumulate(const Scores* weights, const float* keep, const Vector* values,
                           int num_keys, float (*totals)[kLatent]) {
  const sv::Tag d;
  for (int first = 0; first < kLatent; first += kColumns * kLanes) {
    Floats sums[kCount][kColumns];
    HWY_UNROLL(16)
    for (int i = 0; i < kCount * kColumns; ++i) {
      const float* total = totals[i / kColumns] + first + i % kColumns * kLanes;
      sums[i / kColumns][i % kColumns] =
          hn::Mul(hn::Load(d, total), hn::Set(d, keep[i / kColumns]));
    }
    for (int key = 0; key < num_keys; ++key) {
      HWY_UNROLL(4)
      for (int column = 0; column < kColumns; ++column) {
        const Floats value = hn::Load(d, values[key] + first + column * kLanes);
        HWY_UNROLL(4)
        for (int row = 0; row < kCount; ++row) {
          sums[row][column] = hn::MulAdd(hn::Set(d, weights[row][key]), value, sums[row][column]);
        }
      }
    }
    HWY_UNROLL(16)
    for (int i = 0; i < kCount * kColumns; ++i) {
      hn::Store(sums[i / kColumns][i % kColumns], d,
                totals[i / kColumns] + first + i % kColumns * kLanes);
    }
  }
}

struct Operands {
  HWY_ALIGN Vector q[kTileRows];
  HWY_ALIGN Vector keys[kKeys];
  int visible_end[kTileRows];
  int width;
  float scale;
};

template <int kCount>
HWY_NOINLINE void attend_rows(const Operands& operands, const Block& block, int first_row,
                              Totals& totals) {
  const int num_keys = block.keys_before(operands.visible_end[first_row + kCount - 1]);
  if (num_keys == 0) return;
  HWY_ALIGN Scores scores[kCount];
  for (int key = 0; key < num_keys; key += kColumns) {
    score<kCount>(operands.q + first_row, operands.keys, key, operands.width, scores);
  }
  float keep[kCount];
  for (int i = 0; i < kCount; ++i) {
    const int row = first_row + i;
    keep[i] = weigh(scores[i], block.keys_before(operands.visible_end[row]), operands.scale,
                    totals.max[row], totals.sum[row]);
  }
  accumulate<kCount>(scores, keep, operands.keys, num_keys, totals.values + first_row);
}

void start_rows(const RunParams& p, const Segment& segment, Operands& operands, Totals& totals) {
  operands.width = p.cache.rotary.data != nullptr ? kWidth : kLatent;
  operands.scale = p.positive_logit_scale();
  for (int row = 0; row < segment.share.tile.rows; ++row) {
    const auto [token, head] = p.vector_at(segment.share.tile.first_vector + row);
    load_row(p.dtype, p.q_latent.at(token, head), operands.q[row], kLatent);
    if (operands.width > kLatent) {
      load_row(p.dtype, p.q_rotary.at(token, head), operands.q[row] + kLatent, kRotary);
    }
    operands.visible_end[row] = segment.visible_end(p, token);
    std::fill_n(totals.values[row], kLatent, 0.0F);
    // Not -inf, so that subtracting it never gives NaN.
    totals.max[row] = std::numeric_limits<float>::lowest();
    totals.sum[row] = 0;
  }
}

}  // namespace

void attend(const RunParams& p, const Segment& segment, Totals& totals) {
  const int rows = segment.share.tile.rows;
  Operands operands;
  start_rows(p, segment, operands, totals);
  Block blocks[2];
  int next_key = blocks[0].locate(p, segment, segment.key_begin);
  for (int turn = 0; blocks[turn].count > 0; turn ^= 1) {
    const Block& block = blocks[turn];
    Block& next = blocks[turn ^ 1];
    next_key = next.locate(p, segment, next_key);
    for (int key = 0; key < block.count; ++key) {
      if (key < next.count) prefetch(p.cache, next.places[key]);
      load_key(p.cache, block.places[key], operands.keys[key]);
    }
    for (int key = block.count; key % kColumns != 0; ++key) {
      std::fill_n(operands.keys[key], kWidth, 0.0F);
    }
    int row = 0;
    for (; row + kRows <= rows; row += kRows) attend_rows<kRows>(operands, block, row, totals);
    for (; row < rows; ++row) attend_rows<1>(operands, block, row, totals);
  }
  for (int row = 0; row < rows; ++row) totals.max[row] *= operands.scale;
}

}  // namespace octavo::mla::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void octavo::mla::cpu::attend_segment(const RunParams& p, const Segment& segment, Totals& totals) {
  OCTAVO_SIMD_DISPATCH(attend)(p, segment, totals);
}
#endif
