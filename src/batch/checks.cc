#include "batch/checks.h"

#include <algorithm>
#include <limits>
#include <string>

namespace octavo::batch {
namespace {

constexpr int64_t kMaxOffset = std::numeric_limits<int32_t>::max();

int64_t length_of(const Tensor& vector) { return vector.rank > 0 ? vector.shape[0] : 0; }

void check_table_type(const Checker& check, const Tensor& table) {
  check.dtype("page_table", table, {DType::kInt32, DType::kInt64});
  if (table.rank != 1 && table.rank != 2) {
    check.fail("page_table", "have 1 axis (CSR) or 2 (dense)", "shape " + shape_text(table));
  }
}

void check_table_rows(const Checker& check, const Tensor& table, int64_t num_requests) {
  if (table.rank == 2 && table.shape[0] < num_requests) {
    check.fail("page_table",
               "have a row for each of the " + std::to_string(num_requests) + " requests",
               "shape " + shape_text(table));
  }
}

// Checks that the batch names its keys in one of the accepted ways.
void check_form(const Checker& check, const Tensors& batch, const Bounds& bounds) {
  if (bounds.page_size == 0) {
    check.absent("page_table", batch.page_table, "for ragged keys");
    check.absent("last_page_lens", batch.last_page_lens, "for ragged keys");
    if (bounds.all_keys < 0 || batch.kv_lens.present() || count_requests(batch) != 1) {
      check.present("kv_indptr", batch.kv_indptr);
    }
    return;
  }
  check_table_type(check, batch.page_table);
  if (batch.page_table.rank == 2) {
    check.absent("kv_indptr", batch.kv_indptr, "with a dense page table");
    check.absent("last_page_lens", batch.last_page_lens, "with a dense page table");
    check.present("kv_lens", batch.kv_lens);
    return;
  }
  check.present("kv_indptr", batch.kv_indptr);
  if (batch.kv_lens.present()) {
    check.absent("last_page_lens", batch.last_page_lens, "when kv_lens is given");
  } else {
    check.present("kv_lens or last_page_lens", batch.last_page_lens);
  }
}

IndexView optional_indices(const Checker& check, const char* name, const Tensor& tensor,
                           int64_t size) {
  return tensor.present() ? check.host_or_device_indices(name, tensor, size) : IndexView{};
}

bool lies_on_host(const Tensor& tensor) { return tensor.present() && !tensor.device.is_cuda(); }

void survey_queries(const FaultSink& faults, Checked& batch) {
  const Lengths& lengths = batch.lengths;
  if (lengths.qo_indptr.present && !batch.on_host.qo_indptr) return;
  batch.num_rows = 0;
  batch.shortest_query = lengths.max_query_len;
  // Without an indptr all requests are alike, and the last one tells everything.
  const int first = lengths.qo_indptr.present ? 0 : std::max(lengths.num_requests - 1, 0);
  for (int i = first; i < lengths.num_requests; ++i) {
    const Span span = lengths.queries(i, faults);
    if (span.length > 0) batch.shortest_query = std::min(batch.shortest_query, span.length);
    batch.longest_query = std::max(batch.longest_query, span.length);
    batch.num_rows = span.begin + span.length;
  }
}

void survey_keys(const FaultSink& faults, Checked& batch) {
  if (!batch.lengths.kv_indptr.present && !batch.lengths.kv_lens.present)
    batch.longest_keys = batch.lengths.kv_len;
  if (!batch.on_host.kv_indptr && !batch.on_host.counts) return;
  Lengths visible = batch.lengths;
  if (!batch.on_host.kv_indptr) visible.kv_indptr = {};
  if (!batch.on_host.counts) visible.kv_lens = visible.last_page_lens = {};
  int64_t end = 0;
  int longest = 0;
  for (int i = 0; i < visible.num_requests; ++i) {
    const Span span = visible.keys(i, faults);
    if (span.length > 0) end = std::max(end, int64_t{span.begin} + span.length);
    longest = std::max(longest, span.length);
  }
  const bool complete =
      batch.on_host.kv_indptr && visible.kv_lens.present == batch.lengths.kv_lens.present;
  if (visible.page_size == 0 && complete) batch.num_keys = end;
  if (visible.kv_lens.present ||
      (complete && visible.last_page_lens.present == batch.lengths.last_page_lens.present))
    batch.longest_keys = longest;
}

}  // namespace

int64_t count_requests(const Tensors& batch) {
  for (const Tensor* indptr : {&batch.qo_indptr, &batch.kv_indptr}) {
    if (indptr->present()) return std::max<int64_t>(length_of(*indptr) - 1, 0);
  }
  return batch.kv_lens.present() ? length_of(batch.kv_lens) : 1;
}

Checked check_lengths(const Checker& check, const Tensors& batch, const Bounds& bounds) {
  check_form(check, batch, bounds);
  const int64_t n = count_requests(batch);
  check.range("the number of requests", n, 0, bounds.max_requests);
  check_table_rows(check, batch.page_table, n);

  Checked checked;
  Lengths& lengths = checked.lengths;
  lengths.qo_indptr = optional_indices(check, "qo_indptr", batch.qo_indptr, n + 1);
  lengths.kv_indptr = optional_indices(check, "kv_indptr", batch.kv_indptr, n + 1);
  lengths.kv_lens = optional_indices(check, "kv_lens", batch.kv_lens, n);
  lengths.last_page_lens = optional_indices(check, "last_page_lens", batch.last_page_lens, n);
  const Tensor* global = batch.global_kv_lens;
  if (global != nullptr)
    lengths.global_kv_lens = optional_indices(check, "global_kv_lens", *global, n);
  lengths.num_requests = static_cast<int>(n);
  lengths.max_rows = bounds.max_rows;
  lengths.max_query_len = bounds.max_query_len > 0 ? bounds.max_query_len : lengths.max_rows;
  lengths.page_size = bounds.page_size;
  const Tensor& table = batch.page_table;
  lengths.max_kv_offset = static_cast<int>(
      table.present() ? std::min(table.shape[table.rank - 1], kMaxOffset) : kMaxOffset);
  if (!batch.qo_indptr.present()) {
    check.range("the queries of each request", batch.query_len, 0, lengths.max_query_len);
    check.range("the rows of the batch", n * batch.query_len, 0, lengths.max_rows);
    lengths.query_len = batch.query_len;
  }
  if (bounds.page_size == 0 && !batch.kv_indptr.present()) {
    check.range("the tokens of k", bounds.all_keys, 0, limits::kMaxSequenceLength);
    lengths.kv_len = static_cast<int>(bounds.all_keys);
  }

  checked.on_host = {lies_on_host(batch.qo_indptr), lies_on_host(batch.kv_indptr),
                     lies_on_host(batch.kv_lens) || lies_on_host(batch.last_page_lens),
                     global != nullptr && lies_on_host(*global)};
  HostFaults faults(check.op());
  survey_queries(faults.sink(), checked);
  survey_keys(faults.sink(), checked);
  for (int i = 0; checked.on_host.global_kv_lens && i < n; ++i)
    lengths.global_length(i, 0, faults.sink());
  faults.throw_if_any();
  return checked;
}

void refuse_host_lengths(const Checker& check, const Checked& batch) {
  const OnHost on_host = batch.on_host;
  if (!on_host.any()) return;
  const char* name = batch.lengths.kv_lens.present ? "kv_lens" : "last_page_lens";
  if (on_host.global_kv_lens) name = "global_kv_lens";
  if (on_host.kv_indptr) name = "kv_indptr";
  if (on_host.qo_indptr) name = "qo_indptr";
  check.fail(name, "be on " + device_text(check.device()) + " under graph capture", "cpu");
}

void check_planned_table(const Checker& check, const Tensor& table, int rank,
                         int64_t num_requests) {
  check.on_device("page_table", table);
  check_table_type(check, table);
  if (table.rank != rank) {
    check.fail("page_table", rank == 1 ? "be CSR, as planned" : "be dense, as planned",
               "shape " + shape_text(table));
  }
  check_table_rows(check, table, num_requests);
}

int64_t check_bytes(const Checker& check, const char* name, const Tensor& buffer,
                    int64_t min_bytes) {
  check.on_device(name, buffer);
  check.dtype(name, buffer, {DType::kUInt8});
  if (!buffer.is_dense()) check.fail(name, "be contiguous", "a strided view");
  const int64_t bytes = buffer.numel();
  if (bytes < min_bytes) {
    check.fail(name, "have at least " + std::to_string(min_bytes) + " bytes",
               std::to_string(bytes));
  }
  return bytes;
}

}  // namespace octavo::batch
