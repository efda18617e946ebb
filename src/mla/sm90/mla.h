// MLA on Hopper.
#pragma once

#include "mla/params.h"

namespace octavo::mla::sm90 {

inline constexpr int kTileRows = 64;

// Whether the kernel can read and write these tensors. Does not look at `workers`.
bool takes(const RunParams& params);

// `workers` has tiles of kTileRows and a worker for each SM.
void run(const RunParams& params, Stream stream);

}  // namespace octavo::mla::sm90
