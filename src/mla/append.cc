#include "mla/append.h"

#include "core/gpu.h"
#include "mla/cache_view.h"
#include "octavo/limits.h"
#include "octavo/mla_cache.h"

namespace octavo {

void append_mla(const Tensor& latent, const Tensor& rope, const MlaCache& cache,
                const KvPlaces& places, const Tensor& num_rows, Stream stream) {
  const Checker check("append_mla", latent.device);
  check.input(
      "latent", latent,
      {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat8E4M3, DType::kFloat8E5M2},
      {kAny, mla::kLatent});
  const int64_t num_tokens = latent.shape[0];
  check.range("the number of tokens", num_tokens, 0, limits::kMaxRows);
  const mla::Cache view = mla::view_cache(check, cache, latent.dtype);
  for (const Tensor* part : {&cache.latent, &cache.rope, &cache.block_scales}) {
    check.writable("kv_cache", *part);
  }
  const int width = mla::rotary_width(view);
  if (width > 0 || rope.present()) check.input("rope", rope, {latent.dtype}, {num_tokens, width});
  KvView pool;
  pool.num_pages = view.num_pages;
  pool.page_size = view.page_size.value();
  mla::AppendParams params{
      .latent = view_rows(check, "latent", latent),
      .rotary = width > 0 ? view_rows(check, "rope", rope) : RowView{},
      .cache = view,
      .scale = view_scale(check, "kv_scale", cache.scale),
      .locator = kv_cache::Locator(check, places, pool, num_tokens),
      .num_rows = check.row_count("num_rows", num_rows),
      .num_tokens = static_cast<int>(num_tokens),
  };
  if (num_tokens == 0) return;

  if (!check.device().is_cuda()) {
    HostFaults faults(check.op());
    params.faults = faults.sink();
    mla::append_on_cpu(params);
    return faults.throw_if_any();
  }
  const gpu::Scope scope(check.device());
  if constexpr (gpu::kBuilt) {
    params.faults = gpu::fault_sink(check.op());
    mla::append_on_gpu(params, stream);
  }
}

}  // namespace octavo
