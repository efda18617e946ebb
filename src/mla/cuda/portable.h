// MLA on any GPU, for any tensors that pass the checks.
#pragma once

#include "mla/params.h"

namespace octavo::mla::portable {

inline constexpr int kTileRows = 32;

// `workers` has tiles of kTileRows and a worker for each SM. Merges the splits too.
void run(const RunParams& params, Stream stream);

}  // namespace octavo::mla::portable
