#include "attention/checks.h"

#include <algorithm>
#include <limits>
#include <string>

#include "attention/options.h"
#include "batch/convert.h"
#include "octavo/limits.h"

namespace octavo::attention {
namespace {

constexpr int64_t kMaxOffset = std::numeric_limits<int32_t>::max();

Rows rows_of(const Tensor& tensor) {
  if (!tensor.present()) return {};
  return {static_cast<char*>(tensor.data), byte_stride(tensor, 0), byte_stride(tensor, 1)};
}

void check_head_dim(const Checker& check, const char* name, int dim) {
  if (dim <= 0 || dim > limits::kMaxHeadDim || dim % limits::kHeadDimStep != 0) {
    check.fail(name,
               "be a multiple of " + std::to_string(limits::kHeadDimStep) + " up to " +
                   std::to_string(limits::kMaxHeadDim),
               std::to_string(dim));
  }
}

void check_queries(const Checker& check, const Geometry& geometry, const Needs& needs,
                   const Tensor& q, const Tensor& out, const Tensor& lse) {
  if (check.device().is_cuda()) check.dtype("q", q, {DType::kBFloat16, DType::kFloat16});
  check.input("q", q, {DType::kBFloat16, DType::kFloat16, DType::kFloat32},
              {kAny, geometry.num_qo_heads, geometry.head_dim});
  const int64_t rows = q.shape[0];
  check.range("the rows of q", rows, 0, limits::kMaxQueryVectors / geometry.num_qo_heads);
  if (rows < needs.num_rows) {
    check.fail("q", "have at least the " + std::to_string(needs.num_rows) + " rows of the plan",
               std::to_string(rows));
  }
  check.output("out", out, {q.dtype}, {rows, geometry.num_qo_heads, geometry.head_dim_v});
  if (!lse.present()) return;
  check.on_device("lse", lse);
  check.dtype("lse", lse, {DType::kFloat32});
  check.shape("lse", lse, {rows, geometry.num_qo_heads});
  check.writable("lse", lse);
}

KvView check_keys(const Checker& check, const AttentionSpec& spec, const Needs& needs,
                  const AttentionArgs& args, DType dtype) {
  const bool paged = spec.page_size != 0;
  const KvView kv = view_kv(check, args.kv, paged, true);
  check.dtype("k", args.kv.k, {dtype, DType::kFloat8E4M3, DType::kFloat8E5M2});
  const auto expect = [&](int64_t found, int wanted, const char* what) {
    if (found == wanted) return;
    check.fail("k", "have " + std::to_string(wanted) + " " + what,
               std::to_string(found) + " in shape " + shape_text(args.kv.k) +
                   (args.kv.layout == KvLayout::kNHD ? " (NHD)" : " (HND)"));
  };
  expect(kv.num_heads, spec.num_kv_heads, "heads");
  expect(kv.head_dim, spec.head_dim, "channels");
  const int dim_v = spec.head_dim_v != 0 ? spec.head_dim_v : spec.head_dim;
  if (kv.head_dim_v != dim_v) {
    check.fail("v", "have " + std::to_string(dim_v) + " channels", std::to_string(kv.head_dim_v));
  }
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
  check_head_dim(check, "head_dim", spec.head_dim);
  if (spec.head_dim_v != 0) check_head_dim(check, "head_dim_v", spec.head_dim_v);
  check.range("page_size", spec.page_size, 0, limits::kMaxSequenceLength);
  check.range("max_requests", spec.max_requests, 0, limits::kMaxRequests);
  check.range("max_query_len", spec.max_query_len, 0, limits::kMaxQueryVectors);
  check.range("dcp_world", spec.dcp_world, 1, limits::kMaxContextRanks);
  check.range("dcp_rank", spec.dcp_rank, 0, spec.dcp_world - 1);
  if (spec.share_prefixes)
    check.range("max_requests, with share_prefixes,", spec.max_requests, 0,
                limits::kMaxSharingRequests);
  if (spec.share_prefixes && (spec.batch_invariant || spec.page_size == 0)) {
    check.fail("share_prefixes", "be off for ragged keys and in batch-invariant mode", "True");
  }
}

int64_t count_requests(const AttentionBatch& given) {
  return batch::count_requests(batch::tensors_of(given));
}

CheckedBatch check_batch(const Checker& check, const AttentionSpec& spec, const Geometry& geometry,
                         const AttentionBatch& given, int64_t all_keys) {
  const batch::Bounds bounds{spec.page_size, spec.max_requests, spec.max_query_len,
                             static_cast<int>(limits::kMaxQueryVectors / spec.num_qo_heads),
                             all_keys};
  if (spec.dcp_world > 1) check.present("global_kv_lens", given.global_kv_lens);
  batch::Tensors tensors = batch::tensors_of(given);
  tensors.global_kv_lens = &given.global_kv_lens;
  CheckedBatch checked{batch::check_lengths(check, tensors, bounds),
                       {},
                       check_mask(check, given),
                       given.page_table.rank};
  if (spec.share_prefixes) check.on_device("page_table", given.page_table);
  if (checked.longest_keys > 0) {
    check.range("the keys of a request on this rank", checked.longest_keys, 0,
                geometry.most_keys());
  }
  const int longest_decode = geometry.decode_tokens;
  if (checked.num_rows >= 0) {
    checked.kinds = {checked.longest_query > 0 && checked.shortest_query <= longest_decode,
                     checked.longest_query > longest_decode};
  }
  return checked;
}

RunParams check_run(const Checker& check, const AttentionSpec& spec, const Layout& layout,
                    const Needs& needs, const AttentionArgs& args, const Tensor& page_table) {
  const Geometry& geometry = layout.geometry();
  const Tensor& q = batch::widened(check, "q", args.q, "wide_q", args.wide_q);
  const Tensor& out = batch::widened(check, "out", args.out, "wide_out", args.wide_out);
  if (args.wide_out.present()) check.writable("out", args.out);
  check_queries(check, geometry, needs, q, out, args.lse);
  if (spec.share_prefixes) check.present("lse, with share_prefixes,", args.lse);
  RunParams params{};
  params.kv = check_keys(check, spec, needs, args, q.dtype);
  if (spec.page_size == 0) {
    check.absent("page_table", page_table, "for ragged keys");
  } else {
    batch::check_planned_table(check, page_table, needs.table_rank, needs.num_requests);
    const int last = page_table.rank - 1;
    const int id_bytes = element_bytes(page_table.dtype);
    params.page_table = {page_table.data, page_table.shape[last], page_table.rank,
                         page_table.dtype == DType::kInt64};
    params.page_id_step = page_table.strides[last] * id_bytes;
    params.table_row_step = last == 1 ? page_table.strides[0] * id_bytes : 0;
    params.table_rows = last == 1 ? page_table.shape[0] : limits::kMaxRequests;
    params.by_page_size = layout.by_page_size();
  }

  params.geometry = geometry;
  params.q = rows_of(q);
  params.out = rows_of(out);
  params.lse = rows_of(args.lse);
  params.by_pack = layout.by_pack();
  params.num_rows = static_cast<int>(args.q.shape[0]);
  params.dtype = q.dtype;
  params.batch_invariant = spec.batch_invariant;
  check_options(check, needs, args, params);
  return params;
}

}  // namespace octavo::attention
