#include "kv_cache/append.h"

#include "core/checker.h"
#include "core/gpu.h"
#include "octavo/kv_cache.h"
#include "octavo/limits.h"

namespace octavo {
namespace {

bool is_float8(DType dtype) { return dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2; }

bool is_given(const QuantScale& scale) { return scale.value != 1.0F || scale.tensor.present(); }

}  // namespace

void append_kv(const Tensor& k, const Tensor& v, const KvCache& cache, const KvPlaces& places,
               const KvScales& scales, const Tensor& num_rows, Stream stream) {
  const Checker check("append_kv", k.device);
  check.present("k", k);
  const KvView view = kv_cache::view_writable_kv(check, cache, /*widths_may_differ=*/true);
  check.dtype("kv_cache", cache.k,
              {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat8E4M3,
               DType::kFloat8E5M2, DType::kUInt8});
  check.range("the number of heads", view.num_heads, 1, limits::kMaxHeads);
  check.range("the head size", view.head_dim, 1, limits::kMaxVectorLength);
  check.range("the head size of v", view.head_dim_v, 1, limits::kMaxVectorLength);
  if (is_float8(view.dtype)) {
    check.dtype("k", k, {DType::kBFloat16, DType::kFloat16, DType::kFloat32, view.dtype});
  } else {
    check.dtype("k", k, {view.dtype});
  }
  check.input("k", k, {k.dtype}, {kAny, view.num_heads, view.head_dim});
  const int64_t num_tokens = k.shape[0];
  check.input("v", v, {k.dtype}, {num_tokens, view.num_heads, view.head_dim_v});
  check.range("the number of tokens", num_tokens, 0, limits::kMaxQueryVectors);
  const bool scaled = is_given(scales.k) || is_given(scales.v);
  if (scaled && element_bytes(k.dtype) == 1) {
    check.fail("k_scale and v_scale", "be left out when k is already quantised",
               std::string("k of dtype ") + dtype_name(k.dtype));
  }
  const KvView tokens = view_kv(check, {k, v}, /*paged=*/false, /*widths_may_differ=*/true);
  const int num_heads = static_cast<int>(view.num_heads);
  kv_cache::AppendParams params{
      .k = {tokens.k, view.k, view_scale(check, "k_scale", scales.k, num_heads),
            static_cast<int>(k.shape[2])},
      .v = {tokens.v, view.v, view_scale(check, "v_scale", scales.v, num_heads),
            static_cast<int>(v.shape[2])},
      .locator = kv_cache::Locator(check, places, view, num_tokens),
      .num_rows = check.row_count("num_rows", num_rows),
      .num_tokens = num_tokens,
      .num_heads = num_heads,
      .token_dtype = k.dtype,
      .cache_dtype = view.dtype,
      .converts = scaled || k.dtype != view.dtype,
  };
  if (num_tokens == 0) return;

  if (check.device().is_cuda()) {
    const gpu::Scope scope(check.device());
    if constexpr (gpu::kBuilt) {
      params.faults = gpu::fault_sink(check.op());
      kv_cache::append_on_gpu(params, stream);
    }
    return;
  }
  HostFaults faults(check.op());
  params.faults = faults.sink();
  kv_cache::append_on_cpu(params);
  faults.throw_if_any();
}

}  // namespace octavo
