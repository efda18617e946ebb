#include "kv_cache/append.h"

#include "core/checker.h"
#include "core/gpu.h"
#include "octavo/kv_cache.h"
#include "octavo/limits.h"

namespace octavo {

void append_kv(const Tensor& k, const Tensor& v, const KvCache& cache, const KvPlaces& places,
               const Tensor& num_rows, Stream stream) {
  const Checker check("append_kv", k.device);
  check.present("k", k);
  const KvView view = kv_cache::view_writable_kv(check, cache);
  check.dtype("kv_cache", cache.k,
              {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat8E4M3,
               DType::kFloat8E5M2, DType::kUInt8});
  check.range("the number of heads", view.num_heads, 1, limits::kMaxHeads);
  check.range("the head size", view.head_dim, 1, limits::kMaxVectorLength);
  check.input("k", k, {view.dtype}, {kAny, view.num_heads, view.head_dim});
  const int64_t num_tokens = k.shape[0];
  check.input("v", v, {view.dtype}, {num_tokens, view.num_heads, view.head_dim});
  check.range("the number of tokens", num_tokens, 0, limits::kMaxQueryVectors);
  const KvView tokens = view_kv(check, {k, v}, /*paged=*/false);
  kv_cache::AppendParams params{
      .new_k = tokens.k,
      .new_v = tokens.v,
      .cache = view,
      .locator = kv_cache::Locator(check, places, view, num_tokens),
      .num_rows = check.row_count("num_rows", num_rows),
      .num_tokens = num_tokens,
      .head_bytes = static_cast<int>(view.head_dim) * element_bytes(view.dtype),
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
