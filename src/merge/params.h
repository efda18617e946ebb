// What the back ends of merge_state and merge_states receive, and the arithmetic that they share.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/index_view.h"
#include "core/portable.h"
#include "octavo/tensor.h"

namespace octavo::merge {

// Strides are in bytes.
struct Strided {
  char* data = nullptr;
  int64_t row_stride = 0;
  int64_t state_stride = 0;
  int64_t head_stride = 0;

  template <class T>
  OCTAVO_HD T* at(int64_t row, int64_t state, int64_t head) const {
    return reinterpret_cast<T*>(data + row * row_stride + state * state_stride +
                                head * head_stride);
  }
};

struct States {
  Strided v;
  Strided lse;
};

struct Params {
  States first;  // State 0.
  States rest;   // States 1 and up, at their own indices.
  States merged;
  Strided mask;
  IndexView num_rows;
  int64_t rows = 0;
  int num_states = 0;
  int num_heads = 0;
  int dim = 0;
  float to_base2 = 1.0F;  // Multiplies an LSE.
  DType dtype = DType::kOther;
  bool into_first = false;  // A masked row then needs no write.

  OCTAVO_HD const States& holder(int state) const { return state == 0 ? first : rest; }
  OCTAVO_HD bool is_masked(int64_t row) const {
    return mask.data != nullptr && *mask.at<uint8_t>(row, 0, 0) == 0;
  }
};

// A running softmax over the LSEs of the states.
class Weigher {
 public:
  // The new total is total * of_total + v * of_state.
  struct Weights {
    float of_total;
    float of_state;
  };

  OCTAVO_HD explicit Weigher(float to_base2) : to_base2_(to_base2) {}

  static OCTAVO_HD bool is_empty(float lse) { return fabsf(lse) == kInfinity; }

  // Takes a state that is not empty.
  OCTAVO_HD Weights add(float lse) {
    const float lesser = exp2f(-fabsf(lse - max_) * to_base2_);
    const Weights weights = lse > max_ ? Weights{lesser, 1.0F} : Weights{1.0F, lesser};
    max_ = max_of(max_, lse);
    sum_ = sum_ * weights.of_total + weights.of_state;
    return weights;
  }

  // Turns the total into the merged values.
  OCTAVO_HD float normalizer() const { return sum_ == 0.0F ? 0.0F : 1.0F / sum_; }
  OCTAVO_HD float lse() const { return max_ + log2f(sum_) / to_base2_; }

 private:
  float to_base2_;
  float max_ = -kInfinity;
  float sum_ = 0.0F;
};

void run_on_cpu(const Params& params);
void run_on_gpu(const Params& params, Stream stream);

}  // namespace octavo::merge
