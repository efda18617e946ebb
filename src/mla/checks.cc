#include "mla/checks.h"

#include <cmath>
#include <limits>
#include <string>

#include "batch/convert.h"
#include "core/row_view.h"
#include "mla/cache_view.h"
#include "octavo/limits.h"

namespace octavo::mla {
namespace {

int max_rows_of(int num_heads) { return static_cast<int>(limits::kMaxQueryVectors / num_heads); }

// A tensor of `rank` axes, given that or one whose rows are two axes.
Tensor with_flat_rows(const Checker& check, const char* name, const Tensor& tensor, int rank) {
  if (tensor.rank != rank + 1) return tensor;
  if (tensor.shape[1] == 1) return tensor.select(1, 0);
  if (tensor.shape[0] > 1 && tensor.numel() > 0 &&
      tensor.strides[0] != tensor.shape[1] * tensor.strides[1]) {
    check.fail(name, "have two leading axes that can be viewed as one",
               "stride " + std::to_string(tensor.strides[0]) + " on axis 0 of shape " +
                   shape_text(tensor));
  }
  Tensor flat = tensor.select(0, 0);
  flat.shape[0] *= tensor.shape[0];
  return flat;
}

// `width` channels from `first` on.
Tensor channels_of(Tensor tensor, int64_t first, int64_t width) {
  if (tensor.numel() > 0) {
    tensor.data = static_cast<char*>(tensor.data) + first * element_bytes(tensor.dtype);
  }
  tensor.shape[2] = width;
  return tensor;
}

Plane plane_of(const Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  return {static_cast<char*>(tensor.data), byte_stride(tensor, 0), byte_stride(tensor, 1)};
}

void check_queries(const Checker& check, const MlaArgs& args, Layer& layer) {
  RunParams& p = layer.params;
  const Tensor q = with_flat_rows(check, "q", args.q, 3);
  const bool narrow = args.wide_q.present();
  const Tensor wide = narrow ? with_flat_rows(check, "wide_q", args.wide_q, 3) : q;
  if (check.device().is_cuda()) check.dtype("q", wide, {DType::kBFloat16, DType::kFloat16});
  check.input("q", wide, {DType::kBFloat16, DType::kFloat16, DType::kFloat32}, {kAny, kAny, kAny});
  const int64_t rows = wide.shape[0];
  const int64_t heads = wide.shape[1];
  check.range("the heads of q", heads, 1, limits::kMaxHeads);
  check.range("the rows of q", rows, 0, max_rows_of(static_cast<int>(heads)));
  p.dtype = wide.dtype;
  p.num_rows = static_cast<int>(rows);
  p.num_heads = Divisor(static_cast<int>(heads));
  p.cache = view_cache(check, args.cache, p.dtype);

  const int rotary = rotary_width(p.cache);
  const bool split = args.q_rope.present();
  check.shape("q", q, {rows, heads, split ? kLatent : kLatent + rotary});
  Tensor rope = split ? with_flat_rows(check, "the rotary part of q", args.q_rope, 3)
                      : channels_of(q, kLatent, rotary);
  if (split) check.input("the rotary part of q", rope, {q.dtype}, {rows, heads, rotary});
  if (narrow) {
    check.shape("wide_q", wide, {rows, heads, kLatent + rotary});
    layer.q = {q, channels_of(wide, 0, q.shape[2])};
    batch::check_wide_copy(check, "q", q, "wide_q", layer.q.to);
    const Tensor wide_rope = channels_of(wide, kLatent, rotary);
    if (split) layer.q_rope = {rope, wide_rope};
    rope = wide_rope;
  }
  p.q_latent = plane_of(wide);
  p.q_rotary = plane_of(rope);
}

void check_outputs(const Checker& check, const MlaArgs& args, Layer& layer) {
  RunParams& p = layer.params;
  const int heads = p.num_heads.value();
  const Tensor out = with_flat_rows(check, "out", args.out, 3);
  const Tensor wide = with_flat_rows(check, "wide_out", args.wide_out, 3);
  const Tensor& written = batch::widened(check, "out", out, "wide_out", wide);
  check.output("out", written, {p.dtype}, {p.num_rows, heads, kLatent});
  p.out = plane_of(written);
  if (wide.present()) {
    check.writable("out", out);
    layer.out = {wide, out};
  }
  if (!args.lse.present()) return;
  const Tensor lse = with_flat_rows(check, "lse", args.lse, 2);
  check.on_device("lse", lse);
  check.dtype("lse", lse, {DType::kFloat32});
  check.shape("lse", lse, {p.num_rows, heads});
  check.writable("lse", lse);
  p.lse = plane_of(lse);
}

const float* on_device(const Checker& check, const char* name, const Tensor& scale) {
  return view_scale(check, name, {1, scale}).on_device;
}

void check_scales(const Checker& check, const MlaArgs& args, RunParams& p) {
  const QuantScale& stored = args.cache.scale;
  const float* stored_factor = view_scale(check, "kv_scale", stored).on_device;
  check.positive("scale", args.scale.value);
  p.logit_scale = {args.scale.value * stored.value * kLog2E,
                   on_device(check, "scale", args.scale.tensor), stored_factor};
  if (!std::isnormal(p.logit_scale.value)) {
    check.fail("scale times kv_scale", "be a normal float32", number_text(p.logit_scale.value));
  }
  p.out_scale = {args.out_scale.value * stored.value,
                 on_device(check, "out_scale", args.out_scale.tensor), stored_factor};
  check.finite("out_scale", p.out_scale.value);
  p.lse_scale = args.lse_base2 ? 1.0F : kLn2;
}

}  // namespace

void check_ranks(const Checker& check, int dcp_world, int dcp_rank) {
  check.range("dcp_world", dcp_world, 1, limits::kMaxContextRanks);
  check.range("dcp_rank", dcp_rank, 0, dcp_world - 1);
}

void check_spec(const Checker& check, const MlaSpec& spec) {
  check.range("num_heads", spec.num_heads, 1, limits::kMaxHeads);
  check.range("page_size", spec.page_size, 1, limits::kMaxSequenceLength);
  check.range("max_requests", spec.max_requests, 0, limits::kMaxRequests);
  check_ranks(check, spec.dcp_world, spec.dcp_rank);
}

batch::Checked check_batch(const Checker& check, const MlaSpec& spec, const MlaBatch& batch,
                           int query_len) {
  if (spec.dcp_world > 1) check.present("global_kv_lens", batch.global_kv_lens);
  batch::Tensors tensors = batch::tensors_of(batch);
  tensors.query_len = query_len;
  tensors.global_kv_lens = &batch.global_kv_lens;
  return batch::check_lengths(check, tensors,
                              {spec.page_size, spec.max_requests, 0, max_rows_of(spec.num_heads)});
}

Layer check_layer(const Checker& check, const MlaArgs& args, int dcp_world, int dcp_rank) {
  Layer layer;
  RunParams& p = layer.params;
  check_queries(check, args, layer);
  check_outputs(check, args, layer);
  check_scales(check, args, p);
  if (args.sinks.present()) {
    check.input("sinks", args.sinks, {DType::kFloat32}, {p.num_heads.value()});
    if (dcp_rank == 0) p.sinks = static_cast<const float*>(args.sinks.data);
  }
  p.world = Divisor(dcp_world);
  p.rank = dcp_rank;
  p.lengths.max_rows = max_rows_of(p.num_heads.value());
  return layer;
}

void check_rows(const Checker& check, const RunParams& p, int64_t needed) {
  if (p.num_rows >= needed) return;
  check.fail("q", "have at least the " + std::to_string(needed) + " rows of the plan",
             std::to_string(p.num_rows));
}

void set_table(RunParams& p, const Tensor& table) {
  const int last = table.rank - 1;
  p.table = {table.data, table.shape[last], table.strides[last], table.dtype == DType::kInt64,
             true};
  p.table_row_stride = last == 1 ? table.strides[0] : 0;
  p.table_rows = last == 1 ? table.shape[0] : limits::kMaxRequests;
  p.table_rank = table.rank;
  p.entry_keys = p.cache.page_size;
}

void check_slots(const Checker& check, const Tensor& given, const Tensor& counts, RunParams& p) {
  const Tensor slots = with_flat_rows(check, "slots", given, 2);
  check.on_device("slots", slots);
  check.dtype("slots", slots, {DType::kInt32, DType::kInt64});
  check.shape("slots", slots, {p.num_rows, kAny});
  check.range("the slots of a row", slots.shape[1], 0, limits::kMaxSequenceLength);
  check.range("the tokens of kv_cache", int64_t{p.cache.num_pages} * p.cache.page_size.value(), 0,
              std::numeric_limits<int32_t>::max());
  set_table(p, slots);
  p.sparse = true;
  p.entry_keys = {};
  p.lengths.num_requests = p.num_rows;
  p.lengths.kv_len = static_cast<int>(slots.shape[1]);
  if (!counts.present()) return;
  p.lengths.kv_lens = check.indices("counts", with_flat_rows(check, "counts", counts, 1));
  const int64_t size = p.lengths.kv_lens.size;
  if (p.num_rows == 0) return;
  if (size == 0 || p.num_rows % size != 0) {
    check.fail("counts", "have a size that divides the " + std::to_string(p.num_rows) + " rows",
               "shape " + shape_text(counts));
  }
  p.rows_per_count = Divisor(static_cast<int>(p.num_rows / size));
}

}  // namespace octavo::mla
