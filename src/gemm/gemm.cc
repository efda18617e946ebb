// Products and the quantiser: checks, and the steps of each op.
#include "octavo/gemm.h"

#include "gemm/checks.h"
#include "gemm/scratch.h"
#include "gemm/steps.h"
#include "octavo/limits.h"

namespace octavo {
namespace gemm {
namespace {

// A checked product, and the steps that may come before it.
struct Product {
  Params params;
  IndexView lengths;
  int a_batches = 1;
};

// What a batch and groups of rows have in common. `a` and `b` have two or three axes.
Product check_operands(const Checker& check, const GemmArgs& args) {
  const Tensor& a = args.a;
  Product product;
  Params& p = product.params;
  take_weights(check, {"b", args.b, "b_scale", args.b_scale, "bias", args.bias}, p);
  check_pairing(check, "a", a, p.b.dtype);
  check.dense_last_axis("a", a);
  const bool batched = a.rank == 3;
  const int64_t batches = batched ? a.shape[0] : 1;
  const int64_t rows = a.shape[a.rank - 2];
  if (a.shape[a.rank - 1] != p.k) {
    check.fail("a", "have the " + std::to_string(p.k) + " columns of b", "shape " + shape_text(a));
  }
  check_size(check, "a", rows, p.k);
  check_size(check, "a", batches * rows, p.k);
  check_size(check, "out", batches * rows, p.n);
  if (batched) {
    check.output("out", args.out, kFloatTypes, {batches, rows, p.n});
  } else {
    check.output("out", args.out, kFloatTypes, {rows, p.n});
  }
  product.a_batches = static_cast<int>(batches);
  p.rows = static_cast<int>(rows);
  p.a = view_matrices(a);
  p.a_scales = view_a_scales(check, "a_scale", args.a_scale, a);
  p.out = view_matrices(args.out);
  p.a.column_stride = element_bytes(p.a.dtype);
  p.out.column_stride = element_bytes(p.out.dtype);
  p.num_rows = check.row_count("num_rows", args.num_rows);
  return product;
}

Product check_batch(const Checker& check, const GemmArgs& args) {
  check.present("a", args.a);
  if (args.a.rank == 3) {
    check.shape("b", args.b, {args.a.shape[0], kAny, kAny});
  } else {
    if (args.a.rank != 2) check.fail("a", "have 2 or 3 axes", "shape " + shape_text(args.a));
    check.shape("b", args.b, {kAny, kAny});
  }
  Product product = check_operands(check, args);
  product.params.num_groups = product.a_batches;
  return product;
}

Product check_groups(const Checker& check, const GemmArgs& args, const RowGroups& groups) {
  check.shape("a", args.a, {kAny, kAny});
  check.shape("b", args.b, {kAny, kAny, kAny});
  Product product = check_operands(check, args);
  Params& p = product.params;
  const bool indexed = groups.weight_indices.present();
  if (indexed) {
    p.weight_ids = check.indices("weight_indices", groups.weight_indices);
    check.range("the length of weight_indices", p.weight_ids.size, 0, limits::kMaxGemmGroups);
    p.lowest_legal_id = -1;
    p.highest_legal_id = p.num_weights - 1;
  }
  p.num_groups = indexed ? static_cast<int>(p.weight_ids.size) : p.num_weights;
  if (groups.lengths.present()) {
    check.absent("indptr", groups.indptr, "when there are lengths");
    product.lengths = check.indices("lengths", groups.lengths, p.num_groups);
  } else {
    p.offsets = check.indices("indptr", groups.indptr, p.num_groups + 1);
  }
  return product;
}

// The buffers of the steps before a product.
struct Buffers {
  int32_t* offsets = nullptr;
  Matrices a;
  Matrices a_scales;

  Buffers(const Product& product, Scratch& scratch) {
    const Params& p = product.params;
    if (product.lengths.present) offsets = scratch.take<int32_t>(p.num_groups + 1);
    if (is_float8(p.a.dtype) == is_float8(p.b.dtype)) return;
    a = scratch.matrices(product.a_batches, p.rows, p.k, DType::kFloat8E4M3);
    a_scales = scratch.scales(product.a_batches, p.rows, p.k);
  }
};

size_t scratch_bytes(const Product& product) {
  Scratch counter;
  const Buffers buffers(product, counter);
  return counter.bytes();
}

void run(const Checker& check, const Product& product, const Tensor& memory, Stream stream) {
  Scratch scratch(check, memory, scratch_bytes(product));
  const Buffers buffers(product, scratch);
  Params p = product.params;
  if (p.rows == 0 || p.n == 0 || p.num_groups == 0) return;

  Steps steps(check, stream);
  p.faults = steps.faults();
  if (product.lengths.present) {
    steps.find_offsets({product.lengths, p.rows, buffers.offsets, p.faults});
    p.offsets = {buffers.offsets, p.num_groups + 1, 1, false, true};
  }
  if (buffers.a.dtype == DType::kFloat8E4M3) {
    steps.quantize(
        {product.a_batches, p.rows, p.k, false, p.a, buffers.a, buffers.a_scales, p.num_rows});
    p.a = buffers.a;
    p.a_scales = buffers.a_scales;
    p.only_a_is_new = p.k > 0;
  }
  steps.multiply(p);
  steps.finish();
}

}  // namespace
}  // namespace gemm

void quantize_fp8(const QuantizeArgs& args, Stream stream) {
  const Checker check("quantize_fp8", args.x.device);
  check.input("x", args.x, gemm::kFloatTypes, {kAny, kAny});
  const int64_t rows = args.x.shape[0];
  const int64_t columns = args.x.shape[1];
  gemm::check_size(check, "x", rows, columns);
  check.output("out", args.out, {DType::kFloat8E4M3}, {rows, columns});
  check.on_device("scales", args.scales);
  check.dtype("scales", args.scales, {DType::kFloat32});
  check.shape("scales", args.scales,
              {ceil_div<int64_t>(rows, args.square ? gemm::kScaleBlock : 1),
               ceil_div<int64_t>(columns, gemm::kScaleBlock)});
  check.writable("scales", args.scales);
  const gemm::QuantizeParams params{1,
                                    static_cast<int>(rows),
                                    static_cast<int>(columns),
                                    args.square,
                                    gemm::view_matrices(args.x),
                                    gemm::view_matrices(args.out),
                                    gemm::view_matrices(args.scales),
                                    check.row_count("num_rows", args.num_rows)};
  gemm::Steps(check, stream).quantize(params);
}

void scaled_gemm(const GemmArgs& args, const Tensor& scratch, Stream stream) {
  const Checker check("scaled_gemm", args.a.device);
  gemm::run(check, gemm::check_batch(check, args), scratch, stream);
}

size_t scaled_gemm_scratch_bytes(const GemmArgs& args) {
  return gemm::scratch_bytes(gemm::check_batch({"scaled_gemm", args.a.device}, args));
}

void grouped_gemm(const GemmArgs& args, const RowGroups& groups, const Tensor& scratch,
                  Stream stream) {
  const Checker check("grouped_gemm", args.a.device);
  gemm::run(check, gemm::check_groups(check, args, groups), scratch, stream);
}

size_t grouped_gemm_scratch_bytes(const GemmArgs& args, const RowGroups& groups) {
  return gemm::scratch_bytes(gemm::check_groups({"grouped_gemm", args.a.device}, args, groups));
}

}  // namespace octavo
