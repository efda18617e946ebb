#include "gemm/checks.h"

#include <string>

#include "octavo/limits.h"

namespace octavo::gemm {
namespace {

int64_t blocks_of(int64_t length) { return ceil_div<int64_t>(length, kScaleBlock); }

std::string one_or(int64_t length) { return "1 or " + std::to_string(length); }

Matrices view_scales(const Checker& check, const char* name, const Tensor& scales,
                     const Tensor& operand, bool rows_in_blocks) {
  if (!is_float8(operand.dtype)) check.absent(name, scales, "for 16-bit values");
  if (!scales.present()) return {};
  check.on_device(name, scales);
  check.dtype(name, scales, {DType::kFloat32});
  Matrices view{.data = static_cast<char*>(scales.data), .dtype = scales.dtype};
  if (scales.numel() == 1) return view;
  const int rank = operand.rank;
  const bool stacked = rank == 3;
  if (stacked && scales.rank == 1 && scales.shape[0] == operand.shape[0]) {
    view.batch_stride = byte_stride(scales, 0);
    return view;
  }
  const int64_t rows = operand.shape[rank - 2];
  const int64_t columns = blocks_of(operand.shape[rank - 1]);
  const auto fits = [&](int axis, int64_t length) {
    return scales.shape[axis] == 1 || scales.shape[axis] == length;
  };
  if (scales.rank == rank && (!stacked || fits(0, operand.shape[0])) && fits(rank - 1, columns) &&
      (fits(rank - 2, rows) || (rows_in_blocks && fits(rank - 2, blocks_of(rows))))) {
    return view_matrices(scales);
  }
  const std::string each = stacked ? ", or " + std::to_string(operand.shape[0]) : "";
  check.fail(name,
             "have one element" + each + ", or shape [" +
                 (stacked ? one_or(operand.shape[0]) + ", " : "") +
                 (rows_in_blocks ? one_or(blocks_of(rows)) + " or " + std::to_string(rows)
                                 : one_or(rows)) +
                 ", " + one_or(columns) + "]",
             shape_text(scales));
}

}  // namespace

Matrices view_matrices(const Tensor& tensor) {
  const int last = tensor.rank - 1;
  return {static_cast<char*>(tensor.data), last == 2 ? byte_stride(tensor, 0) : 0,
          byte_stride(tensor, last - 1), byte_stride(tensor, last), tensor.dtype};
}

void check_size(const Checker& check, const char* name, int64_t rows, int64_t columns) {
  if (rows <= limits::kMaxGemmRows && columns <= limits::kMaxGemmWidth &&
      rows * blocks_of(columns) <= limits::kMaxGemmBlocks) {
    return;
  }
  check.fail(name,
             "have at most " + std::to_string(limits::kMaxGemmRows) + " rows, " +
                 std::to_string(limits::kMaxGemmWidth) + " columns and " +
                 std::to_string(limits::kMaxGemmBlocks) + " blocks of 128 columns",
             std::to_string(rows) + " rows of " + std::to_string(columns));
}

void check_pairing(const Checker& check, const char* a_name, const Tensor& a, DType b) {
  if (is_float8(b)) return check.dtype(a_name, a, kOperandTypes);
  check.dtype(a_name, a, {b});
}

Matrices view_a_scales(const Checker& check, const char* name, const Tensor& scales,
                       const Tensor& a) {
  return view_scales(check, name, scales, a, false);
}

void take_weights(const Checker& check, const WeightArgs& weights, Params& p) {
  const Tensor& b = weights.values;
  check.on_device(weights.name, b);
  check.dtype(weights.name, b, kOperandTypes);
  const int64_t count = b.rank == 3 ? b.shape[0] : 1;
  const int64_t n = b.shape[b.rank - 2];
  const int64_t k = b.shape[b.rank - 1];
  if (count > limits::kMaxGemmGroups || max_of(n, k) > limits::kMaxGemmWidth) {
    check.fail(weights.name,
               "have at most " + std::to_string(limits::kMaxGemmGroups) + " matrices of " +
                   std::to_string(limits::kMaxGemmWidth) + " rows and columns",
               "shape " + shape_text(b));
  }
  p.num_weights = static_cast<int>(count);
  p.n = static_cast<int>(n);
  p.k = static_cast<int>(k);
  p.b = view_matrices(b);
  if (k == 1) p.b.column_stride = element_bytes(b.dtype);
  p.b_scales = view_scales(check, weights.scales_name, weights.scales, b, true);
  p.b_scale_per_row = p.b_scales.row_stride != 0 && weights.scales.shape[b.rank - 2] == n;

  const Tensor& bias = weights.bias;
  if (!bias.present()) return;
  if (b.rank == 3) {
    check.input(weights.bias_name, bias, kFloatTypes, {count, n});
  } else {
    check.input(weights.bias_name, bias, kFloatTypes, {n});
  }
  p.bias = view_matrices(bias.unsqueeze(bias.rank - 1));
}

}  // namespace octavo::gemm
