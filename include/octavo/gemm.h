// Matrix products in 16 bits and FP8, and the quantiser that feeds them.
#pragma once

#include <cstddef>

#include "octavo/tensor.h"

namespace octavo {

struct QuantizeArgs {
  Tensor x;    ///< [rows, columns]: float32, float16 or bfloat16.
  Tensor out;  ///< [rows, columns]: float8_e4m3fn.
  /// float32 with any strides: [rows, ceil(columns / 128)], or ceil(rows / 128) rows if `square`.
  Tensor scales;
  bool square = false;  ///< Blocks are 128 x 128, as for weights, instead of 1 x 128.
  Tensor num_rows;      ///< Optional: one integer on the device. Later rows are left untouched.
};

/// Gives each block the scale max|x| / 448, and stores x divided by it.
void quantize_fp8(const QuantizeArgs& args, Stream stream = nullptr);

/// out = (a * a_scale) (b * b_scale)^T + bias, summed in float32.
///
/// `a` and `b` are both FP8, or both float16, or both bfloat16. A 16-bit `a` may also meet an FP8
/// `b`: it is first quantised by rows, as `quantize_fp8` does.
///
/// An FP8 operand may have a float32 scale, with any strides: one element, or one for each matrix,
/// or the rank of the operand. Then it has 1, `rows` or (for `b`) ceil(rows / 128) rows, and 1 or
/// ceil(k / 128) columns.
struct GemmArgs {
  Tensor a;  ///< [m, k], or a batch: [batch, m, k].
  Tensor b;  ///< [n, k] or [batch, n, k], with any strides. A dense k is much faster.
  Tensor a_scale;
  Tensor b_scale;
  Tensor bias;      ///< Optional: the shape of `b` without k; float32, float16 or bfloat16.
  Tensor out;       ///< [m, n] or [batch, m, n]: float16, bfloat16 or float32.
  Tensor num_rows;  ///< Optional: one integer on the device. Later rows are left untouched.
};

/// `scratch` is dense uint8 with any content. It may be absent when no bytes are needed.
void scaled_gemm(const GemmArgs& args, const Tensor& scratch, Stream stream = nullptr);
size_t scaled_gemm_scratch_bytes(const GemmArgs& args);

/// Consecutive runs of the rows of `a`, on its device. Give `indptr` or `lengths`.
struct RowGroups {
  Tensor indptr;   ///< [groups + 1]
  Tensor lengths;  ///< [groups]
  /// Optional, [groups]: the matrix of each group, or -1 to skip it. By default its own.
  Tensor weight_indices;
};

/// As `scaled_gemm`, with `a` [m, k] and `b` [matrices, n, k]: each group of rows meets its own
/// matrix. Rows outside the groups are left untouched.
void grouped_gemm(const GemmArgs& args, const RowGroups& groups, const Tensor& scratch,
                  Stream stream = nullptr);
size_t grouped_gemm_scratch_bytes(const GemmArgs& args, const RowGroups& groups);

}  // namespace octavo
