// The parameter of the kernels that run on every GPU.
#pragma once

#include "attention/cuda/kernels.h"
#include "core/cuda/widen.cuh"

namespace octavo::attention::cuda {

struct KernelArgs {
  RunParams run;
  gpu::Widener widener;
  bool first;  // See Turn.

  explicit KernelArgs(const RunParams& params, Turn turn = {})
      : run(params),
        widener(gpu::Widener::between(params.kv.dtype, params.dtype)),
        first(turn.first) {}
};

}  // namespace octavo::attention::cuda
