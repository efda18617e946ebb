#include "octavo/merge.h"

#include "core/checker.h"
#include "core/gpu.h"
#include "merge/params.h"
#include "octavo/limits.h"

namespace octavo {
namespace {

constexpr std::initializer_list<DType> kValueTypes{DType::kBFloat16, DType::kFloat16,
                                                   DType::kFloat32};

// Of a tensor that starts [rows, states, heads].
merge::Strided strided(const Tensor& tensor) {
  return {static_cast<char*>(tensor.data), byte_stride(tensor, 0), byte_stride(tensor, 1),
          byte_stride(tensor, 2)};
}

merge::States one_state(const AttentionState& state) {
  return {strided(state.v.unsqueeze(1)), strided(state.lse.unsqueeze(1))};
}

void check_lse(const Checker& check, const char* name, const Tensor& lse,
               std::initializer_list<int64_t> shape) {
  check.on_device(name, lse);
  check.dtype(name, lse, {DType::kFloat32});
  check.shape(name, lse, shape);
}

bool same_place(const merge::Strided& a, const merge::Strided& b) {
  return a.data == b.data && a.row_stride == b.row_stride && a.head_stride == b.head_stride;
}

// `v` is the values of the checked inputs, [rows, states, heads, dim].
void run(const Checker& check, const Tensor& v, merge::Params params, const AttentionState& merged,
         const MergeOptions& options, Stream stream) {
  const int64_t rows = v.shape[0];
  const int64_t num_heads = v.shape[2];
  const int64_t dim = v.shape[3];
  check.range("the number of heads", num_heads, 1, limits::kMaxHeads);
  check.range("the head size", dim, 1, limits::kMaxVectorLength);
  check.range("the number of rows", rows, 0, limits::kMaxQueryVectors / num_heads);
  check.output("out[0]", merged.v, {v.dtype}, {rows, num_heads, dim});
  check_lse(check, "out[1]", merged.lse, {rows, num_heads});
  check.writable("out[1]", merged.lse);
  if (options.mask.present()) {
    check.on_device("mask", options.mask);
    check.dtype("mask", options.mask, {DType::kBool, DType::kUInt8});
    check.shape("mask", options.mask, {rows});
    params.mask = {static_cast<char*>(options.mask.data), options.mask.strides[0]};
  }
  params.merged = one_state(merged);
  params.num_rows = check.row_count("num_rows", options.num_rows);
  params.rows = rows;
  params.num_heads = static_cast<int>(num_heads);
  params.dim = static_cast<int>(dim);
  params.to_base2 = options.lse_base2 ? 1.0F : kLog2E;
  params.dtype = v.dtype;
  params.into_first = same_place(params.merged.v, params.first.v) &&
                      same_place(params.merged.lse, params.first.lse);
  if (rows == 0) return;

  if (!check.device().is_cuda()) return merge::run_on_cpu(params);
  const gpu::Scope scope(check.device());
  if constexpr (gpu::kBuilt) merge::run_on_gpu(params, stream);
}

}  // namespace

void merge_state(const AttentionState& a, const AttentionState& b, const AttentionState& merged,
                 const MergeOptions& options, Stream stream) {
  const Checker check("merge_state", a.v.device);
  check.input("v_a", a.v, kValueTypes, {kAny, kAny, kAny});
  const auto& shape = a.v.shape;
  check_lse(check, "lse_a", a.lse, {shape[0], shape[1]});
  check.input("v_b", b.v, {a.v.dtype}, {shape[0], shape[1], shape[2]});
  check_lse(check, "lse_b", b.lse, {shape[0], shape[1]});
  run(check, a.v.unsqueeze(1), {.first = one_state(a), .rest = one_state(b), .num_states = 2},
      merged, options, stream);
}

void merge_states(const AttentionState& states, const AttentionState& merged,
                  const MergeOptions& options, Stream stream) {
  const Checker check("merge_states", states.v.device);
  check.input("v", states.v, kValueTypes, {kAny, kAny, kAny, kAny});
  const auto& shape = states.v.shape;
  check_lse(check, "lse", states.lse, {shape[0], shape[1], shape[2]});
  check.range("the number of states", shape[1], 0, limits::kMaxSequenceLength);
  const merge::States all{strided(states.v), strided(states.lse)};
  run(check, states.v, {.first = all, .rest = all, .num_states = static_cast<int>(shape[1])},
      merged, options, stream);
}

}  // namespace octavo
