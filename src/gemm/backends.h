// What runs a checked product or quantisation.
#pragma once

#include "gemm/params.h"

namespace octavo::gemm {

struct QuantizeParams {
  int batches = 1;
  int rows = 0;
  int columns = 0;
  bool square = false;
  Matrices x;       // [batch, row, column]; dense along a row, as is `out`.
  Matrices out;     // e4m3
  Matrices scales;  // [batch, row or row / 128, column / 128]
  IndexView num_rows;
};

void quantize_on_cpu(const QuantizeParams& p);
void quantize_on_gpu(const QuantizeParams& p, Stream stream);

// offsets[0] = 0 and offsets[i + 1] = offsets[i] + lengths[i]. A length that is negative, or that
// passes the last row, is a fault and counts as 0.
struct OffsetParams {
  IndexView lengths;
  int rows = 0;
  int32_t* offsets = nullptr;
  FaultSink faults;

  OCTAVO_HD int64_t length_after(int64_t group, int64_t offset) const {
    const int64_t length = lengths[group];
    return faults.expect(FaultKind::kGroupLength, group, length, 0, rows - offset) ? length : 0;
  }
};

void offsets_on_gpu(const OffsetParams& p, Stream stream);

// A constant 1 in the memory of the current GPU.
float* one_on_gpu();

// These take any product with rows, columns and groups.
void multiply_on_cpu(const Params& p);
void multiply_on_any_gpu(const Params& p, Stream stream);

// The Hopper kernels. Call these inside a gpu::Scope, on a GPU of compute capability 9.0.
namespace sm90 {

// They take 16-bit or e4m3 operands that are dense along k, and a 16-bit output or, after an
// epilogue, an e4m3 one, with nothing empty and every row on a boundary of 16 bytes. FP8
// operands must have their scales.
bool can_run(const Params& p);

// Variants are numbered from 0. Each gives the same bits on every run; two may differ in rounding.
int num_variants();
const char* variant_name(int variant);
// Whether a variant can run a product that can_run accepts. The default always can.
bool variant_fits(const Params& p, int variant);
int default_variant(const Params& p);
void launch(const Params& p, int variant, Stream stream);

}  // namespace sm90
}  // namespace octavo::gemm
