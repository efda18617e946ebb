// From a token to its request, through an indptr that may be bad.
#pragma once

#include <cstdint>

#include "core/index_view.h"
#include "core/portable.h"

namespace octavo {

// The request with indptr[request] <= token < indptr[request + 1] that passes `is_sound`, or -1.
template <class IsSound>
OCTAVO_HD int token_owner(const IndexView& indptr, int64_t token, const IsSound& is_sound) {
  const int requests = static_cast<int>(indptr.size) - 1;
  if (requests <= 0) return -1;
  const auto holds_token = [&](int request) {
    return indptr[request] <= token && token < indptr[request + 1];
  };
  int request = 0;
  for (int high = requests - 1; request < high;) {
    const int middle = (request + high + 1) / 2;
    if (indptr[middle] <= token) {
      request = middle;
    } else {
      high = middle - 1;
    }
  }
  if (is_sound(request)) return holds_token(request) ? request : -1;
  // A bad offset may have led the search astray.
  for (request = 0; request < requests; ++request) {
    if (holds_token(request) && is_sound(request)) return request;
  }
  return -1;
}

}  // namespace octavo
