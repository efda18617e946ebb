// The two products of the CPU's decode, for a few rows and one block of keys. Include after
// hwy/highway.h.
//
// Layout: lanes run along the head. K and V go from the cache's pages straight into registers,
// where up to four rows share each conversion.
#if defined(OCTAVO_ATTENTION_CPU_DECODE_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OCTAVO_ATTENTION_CPU_DECODE_PRODUCTS_INL_H
#undef OCTAVO_ATTENTION_CPU_DECODE_PRODUCTS_INL_H
#else
#define OCTAVO_ATTENTION_CPU_DECODE_PRODUCTS_INL_H
#endif

#include <hwy/highway.h>

#include <cstring>
#include <type_traits>

#include "attention/cpu/logits-inl.h"
#include "attention/cpu/tile.h"
#include "octavo/limits.h"
#include "simd/convert-inl.h"
#include "simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::attention::cpu::HWY_NAMESPACE::decoding {

inline constexpr int kBlockKeys = 16;
// Vectors of sums in either product: enough to hide the latency of two multiply-add units.
inline constexpr int kSums = 8;
inline constexpr int kMaxRows = 4;
static_assert(kBlockKeys % kLanes == 0 && kBlockKeys % kSums == 0);
static_assert(kDecodeRows % kMaxRows == 0 && limits::kMaxHeadDim % kLanes == 0);
static_assert(kLanes <= 2 * limits::kHeadDimStep, "a head must end on a whole or a half vector");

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

  const T* row(int64_t key) const { return reinterpret_cast<const T*>(rows[key] + offset); }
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

inline constexpr bool kMayEndOnHalf = kLanes > limits::kHeadDimStep;

// GCC would rather read a vector again for each use, and loads are what limits these loops.
template <class V>
HWY_INLINE V in_register(V vector) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm("" : "+v"(vector.raw));
#endif
  return vector;
}

// It would also put off a step's products until the next one's, and run out of registers.
HWY_INLINE void add_product(Floats& sum, Floats a, Floats b) {
  sum = in_register(hn::MulAdd(a, b, sum));
}

// Two vectors' worth of columns. A shift and a mask part bfloat16 into its even and its odd
// columns, so queries and totals that meet it are kept in that order.
template <class T>
HWY_INLINE void load_pair(const T* from, Floats (&pair)[2]) {
  const sv::Tag d;
  if constexpr (std::is_same_v<T, BFloat16>) {
    const hn::RebindToUnsigned<sv::Tag> du;
    const auto words = in_register(hn::LoadU(du, reinterpret_cast<const uint32_t*>(from)));
    pair[0] = hn::BitCast(d, hn::ShiftLeft<16>(words));
    pair[1] = hn::BitCast(d, hn::And(words, hn::Set(du, 0xFFFF0000U)));
  } else {
    pair[0] = sv::load(d, from);
    pair[1] = sv::load(d, from + kLanes);
  }
}

// Moves the columns of a row into the order of load_pair, or back.
inline void reorder(const RunParams& p, float* row, int dim, bool back) {
  if (p.kv.dtype != DType::kBFloat16) return;
  for (; dim >= 2 * kLanes; dim -= 2 * kLanes, row += 2 * kLanes) {
    float before[2 * kLanes];
    std::copy_n(row, 2 * kLanes, before);
    for (int column = 0; column < 2 * kLanes; ++column) {
      const int place = column % 2 * kLanes + column / 2;
      row[back ? column : place] = before[back ? place : column];
    }
  }
}

template <class T, int kRows>
HWY_INLINE void add_pair_products(const float* const* queries, const T* const* keys, int64_t column,
                                  Floats* sums) {
  constexpr int kKeys = kSums / kRows;
  const sv::Tag d;
  HWY_UNROLL(4)
  for (int key = 0; key < kKeys; key += 2) {
    Floats k[2][2];
    load_pair(keys[key] + column, k[0]);
    load_pair(keys[key + 1] + column, k[1]);
    HWY_UNROLL(8)
    for (int i = 0; i < 2 * kRows; ++i) {
      const int side = i / kRows;
      const Floats q = in_register(hn::Load(d, queries[i % kRows] + column + side * kLanes));
      Floats* own = sums + i % kRows * kKeys + key;
      add_product(own[0], q, k[0][side]);
      add_product(own[1], q, k[1][side]);
    }
  }
}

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
    for (; column + 2 * kLanes <= dim; column += 2 * kLanes) {
      k.ahead.template advance<2 * sizeof(T) * kKeys * kLanes>();
      add_pair_products<T, kRows>(queries, keys, column, sums);
    }
    if (column + kLanes <= dim) {
      k.ahead.template advance<sizeof(T) * kKeys * kLanes>();
      add_products<T, kRows, false>(queries, keys, column, sums);
      column += kLanes;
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

// What the second product needs of a block.
template <int kRows>
struct Weights {
  HWY_ALIGN Scores of_keys[kRows];
  float keep[kRows];
  int num_keys;
};

template <class T, int kRows, int kVectors, bool kHalf>
HWY_INLINE void add_value(const T* from, const Weights<kRows>& weights, int64_t key,
                          Floats (&sums)[kRows][kVectors]) {
  HWY_UNROLL(4)
  for (int i = 0; i < kVectors; i += 2) {
    Floats values[2];
    if constexpr (kVectors == 1) {
      values[0] = load_part<kHalf>(from);
    } else {
      load_pair(from + i * kLanes, values);
    }
    HWY_UNROLL(4)
    for (int row = 0; row < kRows; ++row) {
      const Floats weight = hn::Set(sv::Tag{}, weights.of_keys[row][key]);
      add_product(sums[row][i], weight, values[0]);
      if constexpr (kVectors > 1) add_product(sums[row][i + 1], weight, values[1]);
    }
  }
}

// Adds the weighted values to kVectors vectors of each row's total.
template <class T, int kRows, int kVectors, bool kHalf = false>
HWY_INLINE void weigh_strip(Row* rows, Operand<T>& v, const Weights<kRows>& weights, int column) {
  const sv::Tag d;
  Floats sums[kRows][kVectors];
  HWY_UNROLL(8)
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = hn::Zero(d);
  int64_t key = 0;
  // Keys go in twos if that makes a cache line of the common strip.
  for (; kVectors == 2 && key + 1 < weights.num_keys; key += 2) {
    v.ahead.template advance<2 * sizeof(T) * kVectors * kLanes>();
    add_value<T, kRows, kVectors, kHalf>(v.row(key) + column, weights, key, sums);
    add_value<T, kRows, kVectors, kHalf>(v.row(key + 1) + column, weights, key + 1, sums);
  }
  for (; key < weights.num_keys; ++key) {
    if constexpr (!kHalf) v.ahead.template advance<sizeof(T) * kVectors * kLanes>();
    add_value<T, kRows, kVectors, kHalf>(v.row(key) + column, weights, key, sums);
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

}  // namespace octavo::attention::cpu::HWY_NAMESPACE::decoding
HWY_AFTER_NAMESPACE();

#endif
