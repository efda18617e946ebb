// Checks the options of attention that shape its logits: masks, scales, caps, sinks and slopes.
#pragma once

#include "attention/checks.h"

namespace octavo::attention {

Mask check_mask(const Checker& check, const AttentionBatch& batch);

// Fills in the options of `params`, whose geometry, keys and rows are set.
void check_options(const Checker& check, const Needs& needs, const AttentionArgs& args,
                   RunParams& params);

}  // namespace octavo::attention
