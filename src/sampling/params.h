// Checked arguments of the sampling ops, and the kernels that take them.
#pragma once

#include <cstdint>

#include "sampling/philox.h"
#include "sampling/views.h"
#include "sampling/weights.h"

namespace octavo::sampling {

// The options of one row. Values that came from device memory are clamped, not refused.
struct Filters {
  Scale scale;
  int top_k = 0;  // 0: off.
  float top_p = 1;
  float min_p = 0;
  bool greedy = false;
  bool joint = false;

  OCTAVO_HD bool has_top_p() const { return top_p < 1; }
  // Whether top_p is a share of the unfiltered row.
  OCTAVO_HD bool top_p_of_whole() const { return has_top_p() && (joint || top_k == 0); }
  OCTAVO_HD float min_p_floor(float best) const {
    return min_p > 0 ? scale.score_at(min_p, best) : scale.lowest();
  }
};

struct DistributionParams {
  Rows scores;
  Rows allowed;  // Bytes; optional.
  DType dtype = DType::kFloat32;
  int vocabulary = 0;
  FloatPerRow temperature;
  IntPerRow top_k;
  FloatPerRow top_p;
  FloatPerRow min_p;
  bool from_probs = false;
  bool joint = false;

  OCTAVO_HD Filters filters(int64_t row) const {
    const float heat = temperature[row];
    const int64_t k = top_k[row];
    const float p = top_p[row];
    const float least = min_p[row];
    const bool greedy = !(heat > 0);
    return {{greedy ? kLog2E : clamp_to(kLog2E / heat, 1e-30F, 1e30F), from_probs},
            k > 0 && k < vocabulary ? static_cast<int>(k) : 0,
            p < 0 ? 0.0F : p,
            least > 1 ? 1.0F : least,
            greedy,
            joint};
  }
};

struct SampleParams {
  DistributionParams distribution;
  RandomParams random;
  IndexView indices;
  IndexView row_count;
  int64_t num_rows = 0;
  int64_t num_score_rows = 0;
  IndexMatrix out;
  Rows logprobs;  // One float a row; optional.
  Rows valid;     // One bool a row; optional.
  FaultSink faults;
};

// sampling_probs and mask_logits.
struct FilterParams {
  DistributionParams distribution;
  IndexView row_count;
  int64_t num_rows = 0;
  Rows out;
  DType out_dtype = DType::kFloat32;
  bool writes_probs = true;
};

struct DraftParams {
  // Row (request, step) lies at request * stride + step * step_stride.
  Rows draft_probs;
  Rows target_probs;
  int64_t draft_step_stride = 0;
  int64_t target_step_stride = 0;
  DType dtype = DType::kFloat32;
  int vocabulary = 0;
  int num_steps = 0;
  IndexMatrix draft_tokens;
  RandomParams random;
  IndexView row_count;
  int64_t num_rows = 0;
  IndexMatrix out;
  IndexMatrix num_accepted;
  IndexMatrix num_passed;
  FaultSink faults;
};

namespace cpu {
void sample(const SampleParams& params);
void filter(const FilterParams& params);
void verify_draft(const DraftParams& params);
}  // namespace cpu

namespace cuda {
void sample(const SampleParams& params, Stream stream);
void filter(const FilterParams& params, Stream stream);
void verify_draft(const DraftParams& params, Stream stream);
}  // namespace cuda

}  // namespace octavo::sampling
