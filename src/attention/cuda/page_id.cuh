// A page id on its way from memory.
#pragma once

#include "attention/run_params.h"

namespace octavo::attention::cuda {

// Kernels fetch an id a step before they need it. It stays as raw words until then, because even
// widening it would wait for the load.
class PageId {
 public:
  // Does nothing for ragged keys, or from `key_end` on.
  __device__ void fetch(const RunParams& p, const Request& request, int request_index, int key,
                        int key_end) {
    if (!p.is_paged() || key >= key_end) return;
    const int32_t* words = p.page_id_words(request, request_index, p.by_page_size.divide(key));
    low_ = words[0];
    if (p.page_table.wide) high_ = words[1];
  }

  // RunParams::place_of for the key that was fetched. The page is -1 from `key_end` on.
  __device__ RunParams::Place place(const RunParams& p, const Request& request, int request_index,
                                    int key, int key_end) const {
    if (key >= key_end) return {-1, 0};
    if (!p.is_paged()) return {0, int64_t{request.kv_begin} + key};
    const int64_t id =
        p.page_table.wide ? int64_t{high_} << 32 | static_cast<uint32_t>(low_) : low_;
    return {p.page_exists(id, request_index) ? id : -1,
            key - p.by_page_size.divide(key) * p.geometry.page_size};
  }

 private:
  int32_t low_ = 0;
  int32_t high_ = 0;
};

}  // namespace octavo::attention::cuda
