// Every accepted form of a KvCache, reduced to one.
#pragma once

#include <cstdint>

#include "core/checker.h"
#include "core/portable.h"
#include "octavo/kv_layout.h"

namespace octavo {

// The keys or the values. Strides are in bytes.
struct KvPlane {
  char* data = nullptr;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  OCTAVO_HD char* row(int64_t page, int64_t token, int64_t head) const {
    return data + page * page_stride + token * token_stride + head * head_stride;
  }
};

// Ragged keys are one page that holds every token.
struct KvView {
  KvPlane k;
  KvPlane v;
  int64_t num_pages = 0;
  int64_t page_size = 0;
  int64_t num_heads = 0;
  int64_t head_dim = 0;
  DType dtype = DType::kOther;
  int head_dim_v = 0;
};

// Checks device, rank, strides and that K and V agree. The caller checks the dtype and the sizes.
KvView view_kv(const Checker& check, const KvCache& cache, bool paged,
               bool widths_may_differ = false);

}  // namespace octavo
