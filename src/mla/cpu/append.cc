#include "mla/append.h"

#include <algorithm>
#include <cmath>

#include "core/parallel_rows.h"
#include "mla/cpu/rows.h"
#include "simd/dispatch.h"

namespace octavo::mla {
namespace {

float largest_in_group(const float* values) {
  float largest = 0;
  for (int i = 0; i < kScaleGroup; ++i) largest = std::max(largest, std::abs(values[i]));
  return largest;
}

void append_token(const AppendParams& p, int token, kv_cache::Place place, float factor) {
  const Cache& cache = p.cache;
  float values[kLatent];
  cpu::load_row(p.latent.dtype, p.latent.row({token, 0}), values, kLatent, factor);
  char* latent = cache.latent.at(place.page, place.offset);
  if (cache.scales.data == nullptr) {
    cpu::store_row(cache.latent_dtype, values, latent, kLatent);
  } else {
    auto* scales = reinterpret_cast<float*>(cache.scales.at(place.page, place.offset));
    for (int first = 0; first < kLatent; first += kScaleGroup, ++scales) {
      *scales = block_scale(largest_in_group(values + first), cache.latent_dtype);
      cpu::store_row(cache.latent_dtype, values + first, latent + first, kScaleGroup, 1 / *scales);
    }
  }
  if (cache.rotary.data == nullptr) return;
  cpu::load_row(p.rotary.dtype, p.rotary.row({token, 0}), values, kRotary,
                factor / cache.rotary_scale);
  cpu::store_row(cache.rotary_dtype, values, cache.rotary.at(place.page, place.offset), kRotary);
}

}  // namespace

void append_on_cpu(const AppendParams& p) {
  simd::target();  // Throws for a bad OCTAVO_SIMD, which a thread must not.
  const float factor = p.scale.factor();
  parallel_rows(live_rows(p.num_rows, p.num_tokens), kLatent, [&](int begin, int end) {
    for (int token = begin; token < end; ++token) {
      const kv_cache::Place place = p.locator.find(token, p.faults);
      if (place.valid()) append_token(p, token, place, factor);
    }
  });
}

}  // namespace octavo::mla
