// How a caller describes its keys and values.
#pragma once

#include <cstdint>

#include "octavo/tensor.h"

namespace octavo {

/// The order of the token (N), head (H) and channel (D) axes.
enum class KvLayout : uint8_t { kNHD, kHND };

/// Keys and values, with any strides but a dense last axis. Shapes are given for kNHD; kHND swaps
/// the token and head axes.
///
///                      `k` and `v`                        `k` alone
///   paged              [pages, page_size, heads, dim]     [pages, 2, page_size, heads, dim]
///   paged, pages of 1  also [pages, heads, dim]           also [pages, 2, heads, dim]
///   ragged             [tokens, heads, dim]
struct KvCache {
  Tensor k;
  Tensor v;
  KvLayout layout = KvLayout::kNHD;
};

}  // namespace octavo
