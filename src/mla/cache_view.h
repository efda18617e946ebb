// Every accepted form of an MlaCache, reduced to one.
#pragma once

#include "core/checker.h"
#include "mla/params.h"
#include "octavo/mla_cache.h"

namespace octavo::mla {

// Checks all but the cache's scale. `dtype` is that of the data which the op reads beside it: a
// part of the cache has this dtype, or is FP8.
Cache view_cache(const Checker& check, const MlaCache& given, DType dtype);

inline int rotary_width(const Cache& cache) { return cache.rotary.data != nullptr ? kRotary : 0; }

}  // namespace octavo::mla
