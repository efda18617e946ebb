// The parts of a run that belong to no segment: reporting a bad batch, and finding the rows that no
// request owns. Written once for the host and the device.
#pragma once

#include "mla/schedule.h"

namespace octavo::mla {

// Reports what the host cannot see and no request is to blame for: a negative or NaN scale on the
// device, and in a replay a plan for the other form of table. One thread calls it in each run.
template <class Faults>
OCTAVO_HD void check_run(const RunParams& p, const Faults& faults) {
  faults.expect(FaultKind::kScaleSign, 0, p.logit_scale.load() >= 0 ? 0 : -1, 0, 1);
  if (p.plan == nullptr || p.plan->num_requests == 0) return;
  faults.expect(FaultKind::kTableRank, 0, p.table_rank, p.plan->table_rank, p.plan->table_rank);
}

// Reports what is wrong with request i. One thread calls it in each run.
template <class Faults>
OCTAVO_HD void check_request(const RunParams& p, int i, const Request& request,
                             const Census& before, const Faults& faults) {
  if (request.q_len <= 0) return;
  if (!owns_rows(request, before)) {
    faults.report(
        {FaultKind::kQueryOffset, i, request.q_begin, before.num_rows, p.lengths.max_rows});
  } else if (request.q_begin + request.q_len <= p.num_rows) {
    p.keys_exist(request, i, faults);
  } else if (before.num_rows <= p.num_rows) {
    // The first request that does not fit speaks for the batch.
    int needed = 0;
    for (int later = i, count = p.num_requests(); later < count; ++later) {
      const Request other = p.request(later, Unreported{});
      needed = max_of(needed, other.q_begin + other.q_len);
    }
    faults.report({FaultKind::kQueryRows, i, needed, 0, p.num_rows});
  }
}

// Rows from this one on may belong to no request. Such a row gets output 0 and LSE -inf.
OCTAVO_HD int first_unowned_row(const Census& all) { return all.dropped != 0 ? 0 : all.num_rows; }

OCTAVO_HD bool is_unowned(const RunParams& p, const Census& all, int row) {
  if (row >= all.num_rows) return true;
  Census before;
  for (int i = 0, count = p.num_requests(); i < count && before.num_rows <= row; ++i) {
    const Request request = p.request(i, Unreported{});
    const int end = request.q_begin + max_of(request.q_len, 0);
    if (row < end) return row < request.q_begin || !owns_rows(request, before);
    before.num_rows = max_of(before.num_rows, end);
  }
  return true;
}

}  // namespace octavo::mla
