// Finds the page and slot of each token, on the host and the device, for every op that writes to a
// paged cache.
#pragma once

#include <cstdint>

#include "core/checker.h"
#include "core/fault.h"
#include "core/index_view.h"
#include "core/kv_view.h"
#include "core/portable.h"
#include "octavo/kv_cache.h"
#include "octavo/limits.h"

namespace octavo::kv_cache {

// The first two arguments of KvPlane::row.
struct Place {
  int64_t page = -1;
  int64_t offset = 0;

  OCTAVO_HD bool valid() const { return page >= 0; }
};

// A kernel parameter.
class Locator {
 public:
  Locator() = default;
  // Checks `places` for a batch of `num_tokens`.
  Locator(const Checker& check, const KvPlaces& places, const KvView& cache, int64_t num_tokens);

  // A valid place lies within the cache. An invalid one means that the token is skipped or that its
  // indices are bad. Where several threads find one token, only one should set `report`.
  OCTAVO_HD Place find(int64_t token, const FaultSink& faults, bool report = true) const {
    const auto expect = [&](FaultKind kind, int64_t item, int64_t found, int64_t low,
                            int64_t high) {
      if (found >= low && found <= high) return true;
      if (report) faults.report({kind, item, found, low, high});
      return false;
    };
    const int64_t page_size = page_size_.value();
    if (slots_.present) {
      const int64_t slot = slots_[token];
      const bool good = expect(FaultKind::kSlot, token, slot, -1, num_pages_ * page_size - 1);
      return good && slot >= 0 ? split(slot) : Place{};
    }
    const int64_t request = batch_indices_[token];
    const int64_t position = positions_[token];
    if (!expect(FaultKind::kBatchIndex, token, request, -1, num_requests_ - 1) || request < 0) {
      return {};
    }
    int64_t first = request * table_row_stride_;
    int64_t owned_pages = table_.size;
    if (kv_indptr_.present) {
      const int64_t begin = kv_indptr_[request];
      const int64_t end = kv_indptr_[request + 1];
      if (!expect(FaultKind::kKvOffset, request, begin, 0, table_.size) ||
          !expect(FaultKind::kKvOffset, request, end, begin, table_.size)) {
        return {};
      }
      first = begin * table_.stride;
      owned_pages = end - begin;
    }
    const int64_t room = min_of<int64_t>(owned_pages, limits::kMaxSequenceLength) * page_size;
    if (!expect(FaultKind::kPosition, token, position, 0, room - 1)) return {};
    const Place in_request = split(position);
    const int64_t page = table_.at_offset(first + in_request.page * table_.stride);
    if (!expect(FaultKind::kPageId, request, page, 0, num_pages_ - 1)) return {};
    return {page, in_request.offset};
  }

 private:
  OCTAVO_HD Place split(int64_t index) const {
    const int64_t page = index <= INT32_MAX ? page_size_.divide(static_cast<int>(index))
                                            : index / page_size_.value();
    return {page, index - page * page_size_.value()};
  }

  IndexView slots_;
  IndexView batch_indices_;
  IndexView positions_;
  IndexView kv_indptr_;
  IndexView table_;  // All of a CSR table, or the first row of a dense one.
  int64_t table_row_stride_ = 0;
  int64_t num_requests_ = 0;
  int64_t num_pages_ = 0;
  Divisor page_size_;
};

// As view_kv for a paged cache, and checks that it can be written.
KvView view_writable_kv(const Checker& check, const KvCache& cache, bool widths_may_differ = false);

}  // namespace octavo::kv_cache
