// The unit of work on the CPU: some query rows that share a KV head, over one range of keys.
// Kernels compute in float32 and in base 2, and keep their operands on the stack (under 1 MiB,
// most of which only the widest heads touch).
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <span>

#include "attention/run_params.h"

namespace octavo::attention::cpu {

// The running maximum starts here and not at -inf, so that subtracting it never gives NaN.
inline constexpr float kLowestScore = std::numeric_limits<float>::lowest();

// How a tile shares its rows with others that take other keys.
struct Split {
  int part = 0;
  int parts = 1;
  uint32_t* arrivals = nullptr;
  // Partial results hold, for each row, head_dim_v normalised values and then the LSE.
  float* first_partial = nullptr;
  float* second_partial = nullptr;
  int64_t partial_stride = 0;  // From the second on.

  float* partial(int index) const {
    return index == 0 ? first_partial : second_partial + (index - 1) * partial_stride;
  }
};

// Which keys a row sees.
struct Sight {
  KeyRange keys;
  MaskRow custom;
};

// Row r is head r % pack.num_heads of token r / pack.num_heads.
struct Tile {
  Request request;
  int request_index;
  Pack pack;
  int first_token;
  int num_rows;
  KeyRange keys;  // Checked with RunParams::keys_exist.
  Mask mask;
  Split split;

  int token(int row) const { return first_token + row / pack.num_heads; }
  int head(int row) const { return pack.first_head + row % pack.num_heads; }
  char* at(const Rows& rows, int row) const {
    return rows.at(request.q_begin + token(row), head(row));
  }
  // Neither end of the keys falls from one row to the next.
  Sight sight(const RunParams& p, int row) const {
    return {visible_keys(p.geometry, mask, request, token(row)),
            p.mask_row(request, request_index, token(row))};
  }
  Bias bias(const RunParams& p, int row) const { return p.bias(request, token(row), head(row)); }
};

// How a tile's products become weights. Plain scores are the products themselves, and general ones
// are logits in base 2.
struct Scoring {
  LogitScale general;
  float to_log2;  // Multiplies a score.

  Scoring() = default;
  Scoring(const RunParams& p, const Tile& tile)
      : general(p.general_scale(tile.pack.kv_head)),
        to_log2(p.general_logits ? 1.0F : general.scale) {}
};

// Where KV head 0 of the next keys of a tile lies. Keys on a bad page are left out, which keeps the
// request's output finite.
template <int kCapacity>
struct KeyBlock {
  static_assert(kCapacity < 64, "a set of keys is one word");

  std::array<const char*, kCapacity> k;
  std::array<const char*, kCapacity> v;
  int begin = 0;
  int end = 0;
  int count = 0;

  // Blocks end at multiples of their capacity, so a row's bits do not depend on where its tile's
  // keys begin. Unless `count` is 0, the last key is repeated to fill the arrays.
  void locate(const RunParams& p, const Tile& tile, int first_key) {
    begin = first_key;
    end = std::min((begin / kCapacity + 1) * kCapacity, tile.keys.end);
    count = 0;
    for (int key = begin; key < end; ++key) {
      const auto [page, token] = p.place_of(tile.request, tile.request_index, key);
      if (page < 0) continue;
      k[count] = p.kv.k.row(page, token, 0);
      v[count++] = p.kv.v.row(page, token, 0);
    }
    if (count == 0) return;
    std::fill(k.begin() + count, k.end(), k[count - 1]);
    std::fill(v.begin() + count, v.end(), v[count - 1]);
  }

  // How many of these keys come before `key`.
  int before(int key) const { return std::clamp(key - begin, 0, count); }

  // Bit i is set if a row sees key i.
  uint64_t seen_by(const Sight& sight, const CustomMask& mask) const {
    const int first = before(sight.keys.begin);
    const int last = before(sight.keys.end);
    if (mask.form == MaskForm::kNone) return (uint64_t{1} << last) - (uint64_t{1} << first);
    uint64_t seen = 0;
    for (int i = first; i < last; ++i) seen |= uint64_t{sight.custom.allows(mask, begin + i)} << i;
    return seen;
  }
};

inline constexpr size_t kCacheLineBytes = 64;

// Asks the L2 cache for memory. The hardware cannot guess where the next page or head lies.
[[gnu::always_inline]] inline void prefetch(const char* from, size_t bytes) {
  for (size_t i = 0; i < bytes; i += kCacheLineBytes) __builtin_prefetch(from + i, 0, 2);
}

// Tiles of at most kDecodeRows rows over the same keys. Both kernels end with finish_row.
void run_decode(const RunParams& p, std::span<const Tile> team);
// A tile of at most kPrefillRows rows.
void run_prefill(const RunParams& p, const Tile& tile);

// Converts a row's query to float32.
void read_query(const RunParams& p, const Tile& tile, int row, float* to);
// Writes a row's output or its partial result. `total` is the sum of the values weighted by
// 2^(logit - max), and `sum` that of the weights.
void finish_row(const RunParams& p, const Tile& tile, int row, const float* total, float max,
                float sum);
// Call once a tile's rows are finished. The last part to arrive merges all, in order.
void merge_if_last(const RunParams& p, const Tile& tile);

}  // namespace octavo::attention::cpu
