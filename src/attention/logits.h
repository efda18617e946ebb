// From a query's product with a key to its logit, and from its sum of weights to its output.
// Softmax runs in base 2.
//
// Plain logits are product * scale. A soft cap, ALiBi or a custom mask makes them general:
//   scale_product, plus bias, and -inf unless MaskRow::allows.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/geometry.h"

namespace octavo::attention {

// float32 in device memory: one value, or one for each head.
struct HeadValues {
  const float* data = nullptr;  // Null: absent.
  int step = 0;

  OCTAVO_HD float at(int head, float if_absent) const {
    return data != nullptr ? data[head * step] : if_absent;
  }
};

enum class MaskForm : uint8_t {
  kNone,
  kFlat,   // Requests end to end, each [q_len, kv_len], from PlanView::mask_starts.
  kDense,  // [requests, queries, keys].
  kDraft,  // [rows of q, queries]: over the positions of the request's own queries.
};

// Counts and steps are in entries: bytes, or if `packed` bits from the lowest.
struct CustomMask {
  const uint8_t* data = nullptr;
  int64_t request_step = 0;
  int64_t row_step = 0;
  int64_t columns = 0;  // Of a flat mask: all its entries.
  int requests = 0;
  int rows = 0;
  MaskForm form = MaskForm::kNone;
  bool packed = false;
  uint32_t end = 0;  // The low bits of the address after its last byte.
};

// One query's row of the custom mask.
struct MaskRow {
  int64_t origin = 0;  // Key j has the entry origin + j * step.
  int step = 1;
  int first_key = INT32_MAX;  // Earlier keys have no entry, and are allowed.

  // Only for a key in the query's visible range.
  OCTAVO_HD bool allows(const CustomMask& mask, int key) const {
    if (key < first_key) return true;
    const int64_t entry = origin + int64_t{key} * step;
    return mask.packed ? (mask.data[entry >> 3] >> (entry & 7) & 1) != 0 : mask.data[entry] != 0;
  }
};

// How a head's products become logits in base 2: product * scale, or under a soft cap
// cap * tanh(product * scale).
struct LogitScale {
  float scale;
  float cap;  // 0: none.

  template <class Tanh>
  OCTAVO_HD float scale_product(float product, const Tanh& tanh) const {
    return cap == 0 ? product * scale : cap * tanh(product * scale);
  }
};

// ALiBi for one query vector, in base 2. The slope is 0 without it.
struct Bias {
  float slope;
  int position;

  OCTAVO_HD float at(const Geometry& geometry, int key) const {
    return slope * static_cast<float>(geometry.position_of(key) - position);
  }
};

// What becomes of a query vector's normalised result, once all its parts are merged.
struct Finish {
  float factor;    // Multiplies the output.
  float lse_log2;  // Store it times RunParams::lse_scale.
};

// `sink_log2` joins the denominator, and has no value.
OCTAVO_HD Finish join_sink(Finish plain, float sink_log2) {
  const float top = max_of(plain.lse_log2, sink_log2);
  if (top == -kInfinity) return plain;
  const float own = exp2f(plain.lse_log2 - top);
  const float sum = own + exp2f(sink_log2 - top);
  return {plain.factor * (own / sum), top + log2f(sum)};
}

}  // namespace octavo::attention
