// RunParams::place_of for loading warps, whose speed is set by their count of instructions: split
// into a fetch and a later use, in 32 bits, and without branches.
#pragma once

#include "attention/run_params.h"

namespace octavo::attention::cuda {

// A page id on its way from memory. It stays as raw words until it is used, a step later, because
// even widening it would wait for the load. Both words start as 0, and int32 ids leave `high` so.
struct PageId {
  uint32_t low = 0;
  uint32_t high = 0;
};

struct KeyPlace {
  uint32_t page;
  uint32_t token;
  bool exists;

  // `head` is KvPlane::row for page 0 and token 0.
  __device__ const char* row(const KvPlane& plane, const char* head) const {
    return head + page * plane.page_stride + token * plane.token_stride;
  }
};

// Finds the keys of one request, below a `key_end` that has passed RunParams::keys_exist.
class KeyFinder {
 public:
  KeyFinder() = default;
  __device__ KeyFinder(const RunParams& p, const Request& request, int request_index, int key_end)
      : ids_(p.first_page_id(request, request_index)),
        first_token_(p.is_paged() ? 0 : request.kv_begin),
        key_end_(key_end) {}

  __device__ void fetch(const RunParams& p, int key, PageId& id) const {
    const auto* words = reinterpret_cast<const uint32_t*>(
        ids_ + static_cast<uint32_t>(p.by_page_size.divide(key)) * p.page_id_step);
    const bool wanted = p.is_paged() && key < key_end_;
    if (wanted) id.low = words[0];
    if (wanted && p.page_table.wide) id.high = words[1];
  }

  __device__ KeyPlace place(const RunParams& p, int key, PageId id) {
    const bool in_pool = id.high == 0 && id.low < static_cast<uint32_t>(p.kv.num_pages);
    const bool wanted = key < key_end_;
    if (wanted && !in_pool) bad_key_ = key;
    const int token = first_token_ + key - p.by_page_size.divide(key) * p.geometry.page_size;
    return {id.low, static_cast<uint32_t>(token), wanted && in_pool};
  }

  __device__ bool has_bad_page() const { return bad_key_ >= 0; }

  // Call once after the last `place`.
  __device__ void report_bad_page(const RunParams& p, const Request& request,
                                  int request_index) const {
    if (bad_key_ >= 0) p.place_of(request, request_index, bad_key_);
  }

 private:
  const char* ids_;
  int first_token_;
  int key_end_;
  int bad_key_ = -1;
};

}  // namespace octavo::attention::cuda
