// Which keys a query sees. Causality, windows, chunks and context parallelism all leave it one
// range of keys, whose ends never fall from one query to the next. So every row of a tile sees the
// keys from its last row's begin to its first row's end, and only the others need masking.
#pragma once

#include "attention/geometry.h"

namespace octavo::attention {

inline constexpr int kNoWindow = 1 << 30;

struct Mask {
  int causal = 0;
  int window_left = kNoWindow;  // Positions before its own that a query sees.
  int chunk_size = 0;           // A query sees only its own chunk of positions. 0: no chunks.
  int skips_shared = 0;         // See Request::shared_keys.

  OCTAVO_HD bool is_local() const { return window_left != kNoWindow || chunk_size != 0; }
};

// 0 <= begin <= end.
struct KeyRange {
  int begin;
  int end;

  OCTAVO_HD int size() const { return end - begin; }
};

// The keys that a request's query `token` sees. They never pass kv_len, whatever the token.
OCTAVO_HD KeyRange visible_keys(const Geometry& geometry, const Mask& mask, const Request& request,
                                int token) {
  const int position = request.position + token;
  int low = max_of(position, 0) - mask.window_left;
  int high = mask.causal != 0 ? position + 1 : kNoWindow;
  if (mask.chunk_size != 0) [[unlikely]] {
    const auto size = static_cast<uint32_t>(mask.chunk_size);
    const auto start = static_cast<int>(static_cast<uint32_t>(max_of(position, 0)) / size * size);
    low = max_of(low, start);
    high = min_of(high, position < 0 ? 0 : start + mask.chunk_size);
  }
  const int end = min_of(geometry.keys_before(high), request.kv_len);
  const int skipped = mask.skips_shared != 0 ? request.shared_keys : 0;
  return {min_of(max_of(geometry.keys_before(low), skipped), end), end};
}

// From the first key that `first_token` sees to the last that `last_token` does. A page that lies
// wholly outside this range must not be read, and its id may be anything.
OCTAVO_HD KeyRange keys_of_tokens(const Geometry& geometry, const Mask& mask,
                                  const Request& request, int first_token, int last_token) {
  return {visible_keys(geometry, mask, request, first_token).begin,
          visible_keys(geometry, mask, request, last_token).end};
}

}  // namespace octavo::attention
