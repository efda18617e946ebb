// A checked matrix product, as every back end takes it. For each group g, with weight w(g):
//
//   out[row] = epilogue(a[source row] B[w]^T + bias[w])        for each row of the group
//
// A dense product is one group. Strides are in bytes. What is absent has no data.
#pragma once

#include <cstdint>

#include "core/fault.h"
#include "core/index_view.h"
#include "core/portable.h"
#include "octavo/tensor.h"

namespace octavo::gemm {

// The side of a block of scales. FP8 sums are scaled, and added in float32, after this much of k.
inline constexpr int kScaleBlock = 128;
inline constexpr float kLargestE4m3 = 448.0F;

// A stack of matrices.
struct Matrices {
  char* data = nullptr;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  DType dtype = DType::kOther;

  template <class T = char>
  OCTAVO_HD T* at(int64_t batch, int64_t row, int64_t column = 0) const {
    return reinterpret_cast<T*>(data + batch * batch_stride + row * row_stride +
                                column * column_stride);
  }
};

// A number for all weights, or one for each.
struct PerWeight {
  float value = 0.0F;
  const float* each = nullptr;
  int64_t stride = 0;  // In elements.

  OCTAVO_HD float of(int weight) const { return each == nullptr ? value : each[weight * stride]; }
};

enum class Epilogue : uint8_t {
  kNone,
  kGated,        // B has 2 n rows: n of the gate, and n of the linear half.
  kReluSquared,  // max(x, 0)^2
};

// With g = min(gate, limit) and u = clamp(up, -limit, limit):
//   g sigmoid(g (alpha + cubic g^2)) (u + beta)
// The defaults give SwiGLU; activation::kTanhLinear and kTanhCubic give tanh-GELU.
struct Gate {
  PerWeight alpha{1.0F};
  PerWeight beta{0.0F};
  PerWeight limit{kInfinity};
  float cubic = 0.0F;
  bool up_first = false;  // Whether the linear half comes first in B, its scales and the bias.
};

// One weight's gate. NaN passes through.
struct GateFunction {
  float alpha;
  float beta;
  float limit;
  float cubic;

  OCTAVO_HD GateFunction(const Gate& gate, int weight)
      : alpha(gate.alpha.of(weight)),
        beta(gate.beta.of(weight)),
        limit(gate.limit.of(weight)),
        cubic(gate.cubic) {}

  OCTAVO_HD float operator()(float gate, float up) const {
    const float g = min_of(gate, limit);
    const float x = g * (alpha + cubic * g * g);
#ifdef __CUDA_ARCH__
    const float activated = __fdividef(g, 1.0F + __expf(-x));
#else
    const float activated = g / (1.0F + __builtin_expf(-x));
#endif
    return activated * (clamp_to(up, -limit, limit) + beta);
  }
};

OCTAVO_HD float relu_squared(float x) { return x < 0.0F ? 0.0F : x * x; }

// Rows [begin, end) of matrix `batch` of the output, which read matrix `a_batch` of A.
struct Group {
  int begin = 0;
  int end = 0;
  int weight = 0;
  int batch = 0;
  int a_batch = 0;
};

struct Params {
  int rows = 0;  // Of one matrix of the output.
  int n = 0;     // Columns of the output.
  int k = 0;
  int num_groups = 1;
  int num_weights = 1;

  Matrices a;     // [batch, source row, k]; dense along k.
  Matrices b;     // [weight, n or 2 n, k]; of a's element size.
  Matrices out;   // [batch, row, n]; dense along n.
  Matrices bias;  // [weight, 1, n or 2 n]; float32, float16 or bfloat16.

  // Float32 factors; both are present for FP8, and neither otherwise. Strides of 0 give a scale for
  // each row, each weight or the whole tensor.
  Matrices a_scales;  // [batch, source row, k / 128]
  Matrices b_scales;  // [weight, row of B / 128, k / 128]

  // An e4m3 output has one of these.
  Matrices out_scales;         // [batch, row, n / 128], written: block_scale() of each 128 columns.
  PerWeight out_factor{1.0F};  // What results are multiplied by. They saturate.

  // With offsets, [num_groups + 1], groups are ranges of the rows of one matrix, and other rows are
  // left untouched. Without, each group is a whole matrix, and `groups_per_a` in turn share an A.
  IndexView offsets;
  int groups_per_a = 1;
  IndexView num_rows;  // Rows from this one on are left untouched.

  // Group g uses weight (weight_ids[g] or else g) - first_weight_id. If B has no such weight, the
  // group's rows are left untouched. An id outside the legal range is a fault, and uses weight 0.
  IndexView weight_ids;
  int first_weight_id = 0;
  int lowest_legal_id = 0;
  int highest_legal_id = INT32_MAX;

  // The row of A behind each row of a group, if not the same. Each is below `rows`, and is not
  // checked: Octavo's own kernels write them.
  const int32_t* source_rows = nullptr;

  Epilogue epilogue = Epilogue::kNone;
  Gate gate;

  // What the Hopper kernels do not take.
  bool b_scale_per_row = false;  // `b_scales` has a row for each row of B.
  bool gate_by_erf = false;      // The exact GELU, instead of `gate`'s function.

  // A hint for choosing tiles: no group is likely to have more rows. 0 stands for `rows`.
  int likely_group_rows = 0;
  // Promises that the kernel before this one writes no input but A and its scales, and that it lets
  // this one start only after its own wait_for_prior_grid. Weights then load while it still runs.
  bool only_a_is_new = false;
  FaultSink faults;

  OCTAVO_HD bool gated() const { return epilogue == Epilogue::kGated; }
  OCTAVO_HD int b_rows() const { return gated() ? 2 * n : n; }
  // Where the two halves of a gated B start.
  OCTAVO_HD int gate_row() const { return gate.up_first ? n : 0; }
  OCTAVO_HD int up_row() const { return gate.up_first ? 0 : n; }
};

// Group g, within bounds whatever the indices hold; empty if it has nothing to do. Exactly one
// caller for each group should `report`.
OCTAVO_HD Group group_of(const Params& p, int g, bool report) {
  const auto within = [&](FaultKind kind, int64_t found, int64_t low, int64_t high) {
    if (found >= low && found <= high) [[likely]]
      return true;
    if (report) p.faults.report({kind, g, found, low, high});
    return false;
  };
  const bool ranges = p.offsets.present;
  const int64_t begin = ranges ? p.offsets[g] : 0;
  const int64_t end = ranges ? p.offsets[g + 1] : p.rows;
  int64_t id = p.weight_ids.present ? p.weight_ids[g] : g;
  const int64_t live_end = min_of(end, live_rows(p.num_rows, p.rows));
  const bool begins_well = begin >= 0 && begin <= p.rows;
  if (!within(FaultKind::kGroupOffset, begins_well ? end : begin, begins_well ? begin : 0,
              p.rows) ||
      live_end <= begin) {
    return {};
  }
  if (!within(FaultKind::kWeightId, id, p.lowest_legal_id, p.highest_legal_id)) {
    id = p.first_weight_id;
  }
  const int64_t weight = id - p.first_weight_id;
  if (weight < 0 || weight >= p.num_weights) return {};
  return {static_cast<int>(begin), static_cast<int>(live_end), static_cast<int>(weight),
          ranges ? 0 : g, ranges ? 0 : g / p.groups_per_a};
}

// The scale of an e4m3 block whose largest magnitude is `largest`. It and its inverse are normal.
OCTAVO_HD float block_scale(float largest) {
  return max_of(largest * (1.0F / kLargestE4m3), 0x1p-126F);
}

}  // namespace octavo::gemm
