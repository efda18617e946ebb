// What the back ends of merge_state and merge_states receive.
#pragma once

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

void run_on_cpu(const Params& params);
void run_on_gpu(const Params& params, Stream stream);

}  // namespace octavo::merge
