#include "mla/concat.h"

#include <algorithm>

#include "core/gpu.h"
#include "core/parallel_rows.h"
#include "octavo/limits.h"
#include "octavo/mla_cache.h"

namespace octavo {
namespace {

void concat_on_cpu(const mla::ConcatParams& p) {
  parallel_rows(p.live_heads(), p.shape.width, [&](int begin, int end) {
    for (int row = begin; row < end; ++row) {
      const RowIndex at = p.shape.index(row);
      char* out = p.out.row(at);
      std::copy_n(p.nope.row(at), p.nope_bytes, out);
      std::copy_n(p.rope.row(at), p.shape.width - p.nope_bytes, out + p.nope_bytes);
    }
  });
}

}  // namespace

void concat_mla_keys(const Tensor& k_nope, const Tensor& k_rope, const Tensor& out,
                     const Tensor& num_rows, Stream stream) {
  const Checker check("concat_mla_keys", k_nope.device);
  check.input(
      "k_nope", k_nope,
      {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat8E4M3, DType::kFloat8E5M2},
      {kAny, kAny, kAny});
  const int64_t tokens = k_nope.shape[0];
  const int64_t heads = k_nope.shape[1];
  const Tensor rope = k_rope.rank == 2 ? k_rope.unsqueeze(1) : k_rope;
  check.input("k_rope", rope, {k_nope.dtype}, {tokens, 1, kAny});
  const int64_t width = k_nope.shape[2] + rope.shape[2];
  check.output("out", out, {k_nope.dtype}, {tokens, heads, width});
  check.range("the head size of out", width, 0, limits::kMaxVectorLength);
  check.range("the tokens times the heads", tokens * heads, 0, limits::kMaxRows);
  const IndexView count = check.row_count("num_rows", num_rows);
  if (out.numel() == 0) return;

  const int bytes = element_bytes(out.dtype);
  const mla::ConcatParams params{
      {static_cast<int>(tokens), static_cast<int>(heads), static_cast<int>(width) * bytes,
       Divisor(static_cast<int>(heads))},
      view_rows(check, "k_nope", k_nope),
      view_rows(check, "k_rope", rope),
      view_rows(check, "out", out),
      static_cast<int>(k_nope.shape[2]) * bytes,
      count};
  if (!check.device().is_cuda()) return concat_on_cpu(params);
  const gpu::Scope scope(check.device());
  if constexpr (gpu::kBuilt) mla::concat_on_gpu(params, stream);
}

}  // namespace octavo
