// Where the loading warps of the Hopper prefill kernel find an item's keys or values. It does the
// job of cuda::KeyFinder in half the instructions, given a Spacing.
#pragma once

#include "attention/sm90/prefill/shared.cuh"
#include "ptx/hints.cuh"

namespace octavo::attention::sm90 {

class Places {
 public:
  static constexpr uint32_t kAbsent = ~0U;

  __device__ Places(const PrefillArgs& args, const Work& work, int side)
      : p_(args.run),
        spacing_(args.spacings[side]),
        keys_(work.keys),
        ids_(p_.first_page_id(work.request, work.request_index)),
        head_(plane_of(p_, side).row(0, p_.is_paged() ? 0 : work.request.kv_begin,
                                     work.rows.pack.kv_head)) {
    // The optimiser would keep the terms of both sums apart, and add them for every row.
    asm volatile("" : "+l"(ids_), "+l"(head_));
  }

  __device__ KeyRange keys() const { return keys_; }
  // The rows of place 0 and of any other lie Spacing::unit times its place apart.
  __device__ const char* head() const { return head_; }

  // Lanes outside the item look up its nearest key, so that no load needs a condition of its own.
  __device__ int nearest(int key) const { return min(max(key, keys_.begin), keys_.end - 1); }

  // The words of a key's page id. Call them only if `has_pages`, and the second for int64 ids.
  __device__ bool has_pages() const { return p_.is_paged() && keys_.end > 0; }
  __device__ uint32_t id_word(int key, int word) const {
    const uint32_t step = ptx::opaque(static_cast<int>(p_.page_id_step));
    const uint32_t entry = p_.by_page_size.divide(key);
    return __ldca(reinterpret_cast<const uint32_t*>(ids_ + uint64_t{step} * entry) + word);
  }

  // Under PrefillArgs::ids_are_places.
  __device__ const uint32_t* ids() const { return reinterpret_cast<const uint32_t*>(ids_); }

  // kAbsent for a page outside the pool.
  __device__ uint32_t place(int key, uint32_t low, uint32_t high) {
    const uint32_t token = key - p_.by_page_size.divide(key) * p_.geometry.page_size;
    const bool in_pool = high == 0 && low < static_cast<uint32_t>(p_.kv.num_pages);
    const uint32_t place = ptx::opaque(low * spacing_.page + token * spacing_.token);
    bad_key_ = in_pool ? bad_key_ : key;
    return in_pool ? place : kAbsent;
  }

  // Call once after the last `place`.
  __device__ void report_bad_page(const Work& work) const {
    if (bad_key_ >= 0) p_.place_of(work.request, work.request_index, bad_key_);
  }

 private:
  const RunParams& p_;
  const Spacing& spacing_;
  const KeyRange keys_;
  const char* ids_;
  const char* head_;
  int bad_key_ = -1;
};

}  // namespace octavo::attention::sm90
