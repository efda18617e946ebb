// Moves rows between a run and its prefix pass (see prefix_planner.h): queries go there before it,
// and its results are merged into the main pass's after both.
#pragma once

#include "attention/prefix_planner.h"
#include "attention/run_params.h"

namespace octavo::attention {

// The tensors of one pass.
struct PassRows {
  Rows q;
  Rows out;
  Rows lse;
};

// A query's row in the main pass, and its rows in the pieces of the prefix pass.
struct SharedRow {
  int own;
  int first;
  int step;
  int pieces;

  OCTAVO_HD int in_piece(int piece) const { return first + piece * step; }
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

  // Calls visit(SharedRow) for the rows that request i has in a group.
  template <class Visit>
  OCTAVO_HD void for_each_row(int i, const Visit& visit) const {
    const Membership member = members[i];
    const Request request = requests[i];
    const int tokens = member.pieces == 0 ? 0 : min_of(request.q_len, num_rows - request.q_begin);
    for (int token = 0; token < tokens; ++token) {
      visit(SharedRow{request.q_begin + token, member.first_row + token, member.group_rows,
                      member.pieces});
    }
  }

  // A row's parts are its pieces, and then its own keys.
  OCTAVO_HD char* part_out(const SharedRow& row, int part, int head) const {
    return part < row.pieces ? prefix.out.at(row.in_piece(part), head) : own.out.at(row.own, head);
  }
  OCTAVO_HD float part_lse_log2(const SharedRow& row, int part, int head) const {
    if (part < row.pieces)
      return *reinterpret_cast<const float*>(prefix.lse.at(row.in_piece(part), head));
    return own_lse(row, head) / lse_scale;
  }
  OCTAVO_HD float& own_lse(const SharedRow& row, int head) const {
    return *reinterpret_cast<float*>(own.lse.at(row.own, head));
  }
};

namespace cpu {
void plan_prefixes(const PrefixParams& p);
void gather_queries(const PrefixRows& p);
void merge_prefixes(const PrefixRows& p);
}  // namespace cpu

namespace cuda {
void plan_prefixes(const PrefixParams& p, Stream stream);
void gather_queries(const PrefixRows& p, Stream stream);
void merge_prefixes(const PrefixRows& p, Stream stream);
}  // namespace cuda

}  // namespace octavo::attention
