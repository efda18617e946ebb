// Moves rows between a run and its prefix pass (see prefix_planner.h): queries go there before it,
// and its results are merged into the main pass's after both.
#pragma once

#include <cmath>

#include "attention/prefix_planner.h"
#include "attention/run_params.h"

namespace octavo::attention {

// The tensors of one pass.
struct PassRows {
  Rows q;
  Rows out;
  Rows lse;
};

struct PrefixRows {
  const PlanHeader* header;  // Of the main pass.
  const Request* requests;
  const Membership* members;
  PassRows own;
  PassRows prefix;  // Its LSE is in base 2.
  int num_rows;     // Of `own`.
  int max_requests;
  int num_heads;
  int head_dim;
  int head_dim_v;
  float lse_scale;
  DType dtype;

  // Calls visit(own row, prefix row) for the rows that request i has in a group.
  template <class Visit>
  OCTAVO_HD void for_each_row(int i, const Visit& visit) const {
    const int first_row = members[i].first_row;
    const Request request = requests[i];
    const int tokens = first_row < 0 ? 0 : min_of(request.q_len, num_rows - request.q_begin);
    for (int token = 0; token < tokens; ++token) visit(request.q_begin + token, first_row + token);
  }

  struct Merge {
    float own_weight;
    float prefix_weight;
    float lse;
  };
  OCTAVO_HD Merge merge_of(int own_row, int prefix_row, int head) const {
    const float a = *reinterpret_cast<const float*>(own.lse.at(own_row, head)) / lse_scale;
    const float b = *reinterpret_cast<const float*>(prefix.lse.at(prefix_row, head));
    const float top = max_of(a, b);
    if (top == -kInfinity) return {0, 0, top};
    const float own_weight = exp2f(a - top);
    const float prefix_weight = exp2f(b - top);
    const float sum = own_weight + prefix_weight;
    return {own_weight / sum, prefix_weight / sum, (top + log2f(sum)) * lse_scale};
  }
};

namespace cpu {
void plan_prefixes(const PrefixParams& params);
void gather_queries(const PrefixRows& rows);
void merge_prefixes(const PrefixRows& rows);
}  // namespace cpu

namespace cuda {
void plan_prefixes(const PrefixParams& params, Stream stream);
void gather_queries(const PrefixRows& rows, Stream stream);
void merge_prefixes(const PrefixRows& rows, Stream stream);
}  // namespace cuda

}  // namespace octavo::attention
