// Appending on the CPU, a head at a time.
#include "kv_cache/append.h"

#include <cstring>

#include "core/parallel_rows.h"
#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kv_cache/cpu/append.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace octavo::kv_cache::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
namespace sv = simd::HWY_NAMESPACE;

template <class T>
void convert_head(const char* from, char* to, DType dtype, int head_dim, float factor) {
  const sv::Tag d;
  sv::for_each_vector(head_dim, [&](int64_t column, int64_t count) OCTAVO_SIMD_STEP {
    const auto value = sv::load_n(d, reinterpret_cast<const T*>(from) + column, count);
    sv::store_output<T>(hn::Mul(value, hn::Set(d, factor)), dtype, to, column, count);
  });
}

}  // namespace

void append_tokens(const AppendParams& p, int begin, int end) {
  const auto convert = with_host_type(p.token_dtype, []<class T>(T) { return &convert_head<T>; });
  const size_t bytes = element_bytes(p.cache_dtype);
  for (int token = begin; token < end; ++token) {
    const Place place = p.locator.find(token, p.faults);
    if (!place.valid()) continue;
    for (const AppendSide* side : {&p.k, &p.v}) {
      for (int head = 0; head < p.num_heads; ++head) {
        const char* from = side->tokens.row(0, token, head);
        char* to = side->cache.row(place.page, place.offset, head);
        if (p.converts) {
          convert(from, to, p.cache_dtype, side->head_dim, side->scale.factor(head));
        } else {
          std::memmove(to, from, side->head_dim * bytes);
        }
      }
    }
  }
}

}  // namespace octavo::kv_cache::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void octavo::kv_cache::append_on_cpu(const AppendParams& params) {
  const auto append = OCTAVO_SIMD_DISPATCH(append_tokens);
  // A copy is so cheap that it takes four times the elements to be worth waking a thread.
  const int64_t elements = int64_t{params.num_heads} * (params.k.head_dim + params.v.head_dim);
  parallel_rows(live_rows(params.num_rows, params.num_tokens),
                params.converts ? elements : ceil_div<int64_t>(elements, 4),
                [&](int begin, int end) { append(params, begin, end); });
}
#endif
