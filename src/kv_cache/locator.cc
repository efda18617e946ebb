#include "kv_cache/locator.h"

namespace octavo::kv_cache {

Locator::Locator(const Checker& check, const KvPlaces& places, const KvView& cache,
                 int64_t num_tokens)
    : num_pages_(cache.num_pages) {
  check.range("the page size", cache.page_size, 1, limits::kMaxSequenceLength);
  page_size_ = Divisor(static_cast<int>(cache.page_size));
  if (places.slots.present()) {
    constexpr const char* kWhen = "when slots is given";
    check.absent("batch_indices", places.batch_indices, kWhen);
    check.absent("positions", places.positions, kWhen);
    check.absent("page_table", places.page_table, kWhen);
    check.absent("kv_indptr", places.kv_indptr, kWhen);
    slots_ = check.indices("slots", places.slots, num_tokens);
    return;
  }
  check.present("slots or batch_indices", places.batch_indices);
  batch_indices_ = check.indices("batch_indices", places.batch_indices, num_tokens);
  positions_ = check.indices("positions", places.positions, num_tokens);
  const Tensor& table = places.page_table;
  if (places.kv_indptr.present()) {
    kv_indptr_ = check.indices("kv_indptr", places.kv_indptr);
    if (kv_indptr_.size == 0) check.fail("kv_indptr", "have an element", "shape [0]");
    table_ = check.indices("page_table", table);
    num_requests_ = kv_indptr_.size - 1;
    return;
  }
  check.present("page_table", table);
  if (table.rank != 2) {
    check.fail("page_table", "have shape [requests, pages] when there is no kv_indptr",
               shape_text(table));
  }
  table_ = check.indices("page_table", table.select(0, 0));
  table_row_stride_ = table.strides[0];
  num_requests_ = table.shape[0];
}

KvView view_writable_kv(const Checker& check, const KvCache& cache, bool widths_may_differ) {
  check.on_device("kv_cache", cache.k);
  const KvView view = view_kv(check, cache, /*paged=*/true, widths_may_differ);
  check.writable("kv_cache", cache.k);
  check.writable("kv_cache", cache.v);
  return view;
}

}  // namespace octavo::kv_cache
