#include "attention/checks.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>

#include "octavo/limits.h"

namespace octavo::attention {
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
void check_form(const Checker& check, const AttentionSpec& spec, const AttentionBatch& batch,
                bool may_omit_lengths) {
  if (spec.page_size == 0) {
    check.absent("page_table", batch.page_table, "for ragged keys");
    check.absent("last_page_lens", batch.last_page_lens, "for ragged keys");
    if (!may_omit_lengths || batch.kv_lens.present() || count_requests(batch) != 1) {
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

void survey_queries(const Geometry& geometry, const FaultSink& faults, CheckedBatch& batch) {
  const Lengths& lengths = batch.lengths;
  if (lengths.qo_indptr.present && !batch.on_host.qo_indptr) return;
  const int longest_decode = kDecodeRows / geometry.pack;
  batch.kinds = {false, false};
  batch.num_rows = 0;
  // Without an indptr all requests are alike, and the last one tells everything.
  const int first = lengths.qo_indptr.present ? 0 : std::max(lengths.num_requests - 1, 0);
  for (int i = first; i < lengths.num_requests; ++i) {
    const Span span = lengths.queries(i, faults);
    batch.kinds.decode |= span.length > 0 && span.length <= longest_decode;
    batch.kinds.prefill |= span.length > longest_decode;
    batch.num_rows = span.begin + span.length;
  }
}

void survey_keys(const FaultSink& faults, CheckedBatch& batch) {
  if (!batch.on_host.kv_indptr && !batch.on_host.counts) return;
  Lengths visible = batch.lengths;
  if (!batch.on_host.kv_indptr) visible.kv_indptr = {};
  if (!batch.on_host.counts) visible.kv_lens = visible.last_page_lens = {};
  int64_t end = 0;
  for (int i = 0; i < visible.num_requests; ++i) {
    const Span span = visible.keys(i, faults);
    if (span.length > 0) end = std::max(end, int64_t{span.begin} + span.length);
  }
  const bool complete =
      batch.on_host.kv_indptr && visible.kv_lens.present == batch.lengths.kv_lens.present;
  if (visible.page_size == 0 && complete) batch.num_keys = end;
}

Rows rows_of(const Tensor& tensor) {
  if (!tensor.present()) return {};
  return {static_cast<char*>(tensor.data), byte_stride(tensor, 0), byte_stride(tensor, 1)};
}

void check_queries(const Checker& check, const AttentionSpec& spec, const Needs& needs,
                   const AttentionArgs& args) {
  const Tensor& q = args.q;
  if (check.device().is_cuda()) check.dtype("q", q, {DType::kBFloat16, DType::kFloat16});
  check.input("q", q, {DType::kBFloat16, DType::kFloat16, DType::kFloat32},
              {kAny, spec.num_qo_heads, spec.head_dim});
  const int64_t rows = q.shape[0];
  check.range("the rows of q", rows, 0, limits::kMaxQueryVectors / spec.num_qo_heads);
  if (rows < needs.num_rows) {
    check.fail("q", "have at least the " + std::to_string(needs.num_rows) + " rows of the plan",
               std::to_string(rows));
  }
  check.output("out", args.out, {q.dtype}, {rows, spec.num_qo_heads, spec.head_dim});
  if (!args.lse.present()) return;
  check.on_device("lse", args.lse);
  check.dtype("lse", args.lse, {DType::kFloat32});
  check.shape("lse", args.lse, {rows, spec.num_qo_heads});
  check.writable("lse", args.lse);
}

KvView check_keys(const Checker& check, const AttentionSpec& spec, const Needs& needs,
                  const AttentionArgs& args) {
  const bool paged = spec.page_size != 0;
  const KvView kv = view_kv(check, args.kv, paged);
  check.dtype("k", args.kv.k, {args.q.dtype});
  const auto expect = [&](int64_t found, int wanted, const char* what) {
    if (found == wanted) return;
    check.fail("k", "have " + std::to_string(wanted) + " " + what,
               std::to_string(found) + " in shape " + shape_text(args.kv.k) +
                   (args.kv.layout == KvLayout::kNHD ? " (NHD)" : " (HND)"));
  };
  expect(kv.num_heads, spec.num_kv_heads, "heads");
  expect(kv.head_dim, spec.head_dim, "channels");
  if (paged) expect(kv.page_size, spec.page_size, "tokens a page");
  check.range(paged ? "the pages of k" : "the tokens of k", paged ? kv.num_pages : kv.page_size, 0,
              kMaxOffset);
  if (!paged && kv.page_size < needs.num_keys) {
    check.fail("k", "have at least the " + std::to_string(needs.num_keys) + " tokens of the plan",
               std::to_string(kv.page_size));
  }
  return kv;
}

}  // namespace

void check_spec(const Checker& check, const AttentionSpec& spec) {
  check.range("num_qo_heads", spec.num_qo_heads, 1, limits::kMaxHeads);
  check.range("num_kv_heads", spec.num_kv_heads, 1, limits::kMaxHeads);
  if (spec.num_qo_heads % spec.num_kv_heads != 0) {
    check.fail("num_qo_heads",
               "be a multiple of num_kv_heads, " + std::to_string(spec.num_kv_heads),
               std::to_string(spec.num_qo_heads));
  }
  if (spec.head_dim <= 0 || spec.head_dim > limits::kMaxHeadDim ||
      spec.head_dim % limits::kHeadDimStep != 0) {
    check.fail("head_dim",
               "be a multiple of " + std::to_string(limits::kHeadDimStep) + " up to " +
                   std::to_string(limits::kMaxHeadDim),
               std::to_string(spec.head_dim));
  }
  check.range("page_size", spec.page_size, 0, limits::kMaxSequenceLength);
  check.range("max_requests", spec.max_requests, 0, limits::kMaxRequests);
  check.range("max_query_len", spec.max_query_len, 0, limits::kMaxQueryVectors);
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

int64_t count_requests(const AttentionBatch& batch) {
  for (const Tensor* indptr : {&batch.qo_indptr, &batch.kv_indptr}) {
    if (indptr->present()) return std::max<int64_t>(length_of(*indptr) - 1, 0);
  }
  return batch.kv_lens.present() ? length_of(batch.kv_lens) : 1;
}

CheckedBatch check_batch(const Checker& check, const AttentionSpec& spec, const Geometry& geometry,
                         const AttentionBatch& batch, int64_t all_keys) {
  check_form(check, spec, batch, all_keys >= 0);
  const int64_t n = count_requests(batch);
  check.range("the number of requests", n, 0, spec.max_requests);
  check_table_rows(check, batch.page_table, n);

  CheckedBatch checked;
  Lengths& lengths = checked.lengths;
  lengths.qo_indptr = optional_indices(check, "qo_indptr", batch.qo_indptr, n + 1);
  lengths.kv_indptr = optional_indices(check, "kv_indptr", batch.kv_indptr, n + 1);
  lengths.kv_lens = optional_indices(check, "kv_lens", batch.kv_lens, n);
  lengths.last_page_lens = optional_indices(check, "last_page_lens", batch.last_page_lens, n);
  lengths.num_requests = static_cast<int>(n);
  lengths.max_rows = static_cast<int>(limits::kMaxQueryVectors / spec.num_qo_heads);
  lengths.max_query_len = spec.max_query_len > 0 ? spec.max_query_len : lengths.max_rows;
  lengths.page_size = spec.page_size;
  const Tensor& table = batch.page_table;
  lengths.max_kv_offset = static_cast<int>(
      table.present() ? std::min(table.shape[table.rank - 1], kMaxOffset) : kMaxOffset);
  if (!batch.qo_indptr.present()) {
    check.range("the queries of each request", batch.query_len, 0, lengths.max_query_len);
    check.range("the rows of the batch", n * batch.query_len, 0, lengths.max_rows);
    lengths.query_len = batch.query_len;
  }
  if (spec.page_size == 0 && !batch.kv_indptr.present()) {
    check.range("the tokens of k", all_keys, 0, limits::kMaxSequenceLength);
    lengths.kv_len = static_cast<int>(all_keys);
  }

  checked.on_host = {lies_on_host(batch.qo_indptr), lies_on_host(batch.kv_indptr),
                     lies_on_host(batch.kv_lens) || lies_on_host(batch.last_page_lens)};
  HostFaults faults(check.op());
  survey_queries(geometry, faults.sink(), checked);
  survey_keys(faults.sink(), checked);
  faults.throw_if_any();
  return checked;
}

RunParams check_run(const Checker& check, const AttentionSpec& spec, const Geometry& geometry,
                    const Needs& needs, const AttentionArgs& args, const Tensor& page_table) {
  check_queries(check, spec, needs, args);
  RunParams params{};
  params.kv = check_keys(check, spec, needs, args);
  if (spec.page_size == 0) {
    check.absent("page_table", page_table, "for ragged keys");
  } else {
    check.on_device("page_table", page_table);
    check_table_type(check, page_table);
    if (page_table.rank != needs.table_rank) {
      check.fail("page_table",
                 needs.table_rank == 1 ? "be CSR, as planned" : "be dense, as planned",
                 "shape " + shape_text(page_table));
    }
    check_table_rows(check, page_table, needs.num_requests);
    const int last = page_table.rank - 1;
    const int id_bytes = element_bytes(page_table.dtype);
    params.page_table = {page_table.data, page_table.shape[last], page_table.rank,
                         page_table.dtype == DType::kInt64};
    params.page_id_step = page_table.strides[last] * id_bytes;
    params.table_row_step = last == 1 ? page_table.strides[0] * id_bytes : 0;
    params.table_rows = last == 1 ? page_table.shape[0] : limits::kMaxRequests;
    params.by_page_size = Divisor(spec.page_size);
  }

  // Kernels take the maximum before scaling, and mask with -inf: both need a positive scale.
  const float scale = args.scale.value_or(1.0F / std::sqrt(static_cast<float>(spec.head_dim)));
  params.scale_log2 = scale * kLog2E;
  if (!std::isnormal(params.scale_log2) || scale < 0) {
    check.fail("scale", "be positive and finite", std::to_string(scale));
  }
  if (!std::isfinite(args.out_scale)) {
    check.fail("out_scale", "be finite", std::to_string(args.out_scale));
  }
  params.geometry = geometry;
  params.q = rows_of(args.q);
  params.out = rows_of(args.out);
  params.lse = rows_of(args.lse);
  params.by_pack = Divisor(geometry.pack);
  params.num_rows = static_cast<int>(args.q.shape[0]);
  params.causal = args.causal ? static_cast<int>(*args.causal) : -1;
  params.out_scale = args.out_scale;
  params.lse_scale = args.lse_base2 ? 1.0F : kLn2;
  return params;
}

}  // namespace octavo::attention
