// The second pass of the portable MLA kernel.
#pragma once

#include "mla/params.h"

namespace octavo::mla::cuda {

// Merges the partial results that the kernel before it has left, and reports bad lengths. That
// kernel must wait for its own predecessor before it releases the next grid. `out` may have any
// alignment.
void combine(const RunParams& params, Stream stream);

}  // namespace octavo::mla::cuda
