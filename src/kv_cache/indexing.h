// token_positions and kv_lengths, written once as functions of an element's index. The CPU calls
// them in a loop, the GPU with one thread an index.
#pragma once

#include <cstdint>

#include "core/fault.h"
#include "core/index_view.h"
#include "core/portable.h"
#include "core/token_owner.h"
#include "octavo/limits.h"
#include "octavo/tensor.h"

namespace octavo::kv_cache {

struct IndexOutput {
  void* data = nullptr;
  int64_t stride = 1;
  bool wide = false;

  OCTAVO_HD void set(int64_t i, int64_t value) const {
    if (wide) {
      static_cast<int64_t*>(data)[i * stride] = value;
    } else {
      static_cast<int32_t*>(data)[i * stride] = static_cast<int32_t>(value);
    }
  }
};

struct TokenPositions {
  IndexView qo_indptr;
  IndexView kv_lens;
  IndexView num_rows;
  IndexView num_requests;
  IndexOutput batch_indices;
  IndexOutput positions;
  int64_t num_tokens = 0;
  FaultSink faults;

  // Index i checks request i and fills token i, so a request that owns no token is checked too.
  OCTAVO_HD int64_t count() const { return max_of(num_tokens, kv_lens.size); }

  OCTAVO_HD void operator()(int64_t i) const {
    Fault fault{};
    IndexView offsets = qo_indptr;
    offsets.size = live_rows(num_requests, kv_lens.size) + 1;
    if (i < offsets.size - 1 && !is_sound(i, fault)) faults.report(fault);
    if (i >= live_rows(num_rows, num_tokens)) return;
    const int request = token_owner(offsets, i, [&](int r) { return is_sound(r, fault); });
    batch_indices.set(i, request);
    positions.set(i, request < 0 ? 0 : kv_lens[request] - (qo_indptr[request + 1] - i));
  }

  OCTAVO_HD bool is_sound(int64_t request, Fault& fault) const {
    const auto holds = [&](FaultKind kind, int64_t found, int64_t low, int64_t high) {
      fault = {kind, request, found, low, high};
      return found >= low && found <= high;
    };
    const int64_t begin = qo_indptr[request];
    const int64_t end = qo_indptr[request + 1];
    return holds(FaultKind::kQueryOffset, begin, 0, num_tokens) &&
           holds(FaultKind::kQueryOffset, end, begin, num_tokens) &&
           holds(FaultKind::kKvLength, kv_lens[request], end - begin, limits::kMaxSequenceLength);
  }
};

struct KvLengths {
  IndexView kv_indptr;
  IndexView last_page_lens;
  IndexOutput out;
  int64_t page_size = 1;
  FaultSink faults;

  OCTAVO_HD int64_t count() const { return last_page_lens.size; }
  OCTAVO_HD void operator()(int64_t request) const { out.set(request, length(request)); }

  // 0 after a fault.
  OCTAVO_HD int64_t length(int64_t request) const {
    constexpr int64_t kLongest = limits::kMaxSequenceLength;
    const int64_t begin = kv_indptr[request];
    const int64_t end = kv_indptr[request + 1];
    const int64_t last = last_page_lens[request];
    const bool good =
        faults.expect(FaultKind::kKvOffset, request, begin, 0, INT64_MAX - kLongest) &&
        faults.expect(FaultKind::kKvOffset, request, end, begin, begin + kLongest / page_size) &&
        end > begin && faults.expect(FaultKind::kLastPageLength, request, last, 0, page_size);
    return good ? (end - begin - 1) * page_size + last : 0;
  }
};

// Built for the two above.
template <class Function>
void for_each_index_on_gpu(const Function& function, Stream stream);

}  // namespace octavo::kv_cache
