// What each back end offers.
#pragma once

#include <string>

#include "attention/planner.h"
#include "attention/run_params.h"
#include "octavo/tensor.h"

namespace octavo::attention {

namespace cpu {
void plan(const PlanParams& params);
void place_masks(const PlanView& plan, bool packed);
void run(const RunParams& params);
}  // namespace cpu

namespace cuda {
// Which kinds of work the plan may hold.
struct Kinds {
  bool decode = true;
  bool prefill = true;
  bool follows = false;  // Prefill alone, beside the pass before it. See Turn.
};

void plan(const PlanParams& params, batch::OnHost on_host, Stream stream);
void place_masks(const PlanView& plan, bool packed, Stream stream);
void run(const RunParams& params, const DecodeRoom& room, Kinds kinds, Stream stream);
// Both in one kernel, for lengths on the device. Returns false, and starts nothing, unless the
// batch is a small one of decodes.
bool run_unplanned(const RunParams& params, const PlanParams& plan, Stream stream);
std::string kernel_names(int device);
}  // namespace cuda

}  // namespace octavo::attention
