// Chooses a Hopper variant for a product, by the table, by timing, or by the default. Call these in
// a gpu::Scope, and only in a build with CUDA.
#pragma once

#include <cstdint>
#include <vector>

#include "gemm/params.h"

namespace octavo::gemm::tuning {

// Never waits for the GPU.
int variant_for(const Params& p);

// Whether the table has room for the key of `p`, and no entry yet.
bool lacks(const Params& p);
// Times every variant on `p` itself, which waits for the GPU, and enters the result.
void tune(const Params& p, Stream stream);

// Integers on the GPU, for a trial run. Freeing them waits for it.
class TrialIndices {
 public:
  TrialIndices(const std::vector<int32_t>& values, Stream stream);
  ~TrialIndices();
  TrialIndices(const TrialIndices&) = delete;
  TrialIndices& operator=(const TrialIndices&) = delete;

  const int32_t* data() const { return data_; }

 private:
  int32_t* data_ = nullptr;
};

}  // namespace octavo::gemm::tuning
