// Runs MLA on the CPU, by the schedule that the GPU follows: workers, then the merge of their
// splits.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "core/parallel.h"
#include "core/weigher.h"
#include "mla/backends.h"
#include "mla/chores.h"
#include "mla/cpu/rows.h"
#include "mla/cpu/tile.h"
#include "simd/dispatch.h"

namespace octavo::mla::cpu {
namespace {

// Threads draw workers in turn, so that a slow one holds the others up less.
int num_workers() { return 4 * num_threads(); }

// `values` times `normalizer` is the attention's result, and `lse` is in base 2.
void write_vector(const RunParams& p, int vector, const float* values, float normalizer,
                  float lse) {
  const auto [token, head] = p.vector_at(vector);
  store_row(p.dtype, values, p.out.at(token, head), kLatent, normalizer * p.out_scale.load());
  if (p.lse.data != nullptr) *reinterpret_cast<float*>(p.lse.at(token, head)) = lse * p.lse_scale;
}

void run_segment(const RunParams& p, const Segment& segment, int worker) {
  const Share& share = segment.share;
  Totals totals;
  attend_segment(p, segment, totals);
  for (int row = 0; row < share.tile.rows; ++row) {
    const int vector = share.tile.first_vector + row;
    float normalizer = totals.sum[row] == 0 ? 0 : 1 / totals.sum[row];
    float lse = totals.max[row] + std::log2(totals.sum[row]);
    if (p.sinks != nullptr && share.part == 0) {
      const float sink = p.sinks[p.vector_at(vector).head] * kLog2E;
      Weigher weigher(1);
      if (!Weigher::is_empty(lse)) weigher.add(lse);
      if (!Weigher::is_empty(sink)) normalizer *= weigher.add(sink).of_total;
      normalizer *= weigher.normalizer();
      lse = weigher.lse();
    }
    if (share.parts == 1) {
      write_vector(p, vector, totals.values[row], normalizer, lse);
      continue;
    }
    float* partial = partial_of(p.workers, slot_of(worker, share.part));
    for (int i = 0; i < kLatent; ++i)
      partial[row * kLatent + i] = totals.values[row][i] * normalizer;
    partial[kTileRows * kLatent + row] = lse;
  }
  if (share.parts > 1) p.workers.shares[slot_of(worker, share.part)] = share;
}

// Merges the tile, if any, whose first part this worker took.
void merge_parts(const RunParams& p, int worker) {
  const Share share = p.workers.shares[slot_of(worker, 0)];
  if (share.parts == 0) return;
  for (int row = 0; row < share.tile.rows; ++row) {
    float total[kLatent] = {};
    Weigher weigher(1);
    for (int part = 0; part < share.parts; ++part) {
      const float* partial = partial_of(p.workers, slot_of(p.workers, worker, share, part));
      const float lse = partial[kTileRows * kLatent + row];
      if (Weigher::is_empty(lse)) continue;
      const auto [of_total, of_state] = weigher.add(lse);
      for (int i = 0; i < kLatent; ++i) {
        total[i] = total[i] * of_total + partial[row * kLatent + i] * of_state;
      }
    }
    write_vector(p, share.tile.first_vector + row, total, weigher.normalizer(), weigher.lse());
  }
}

// Reports what is wrong with the requests, too.
Census take_census(const RunParams& p, const PlanHeader& batch) {
  Census all;
  for (int i = 0; i < batch.num_requests; ++i) {
    const Request request = p.request(i, p.faults);
    check_request(p, i, request, all, p.faults);
    all = all + Census::of(p, request, batch.causal != 0);
  }
  return all;
}

// One for each team that has work.
std::vector<Cursor> find_starts(const RunParams& p, const PlanHeader& batch, const Line& line) {
  std::vector<Cursor> starts;
  Census before;
  for (int i = 0; i < batch.num_requests; ++i) {
    const Census one = Census::of(p, p.request(i, Unreported{}), batch.causal != 0);
    while (Cursor::starts_at(line, static_cast<int>(starts.size()), one, before)) {
      starts.emplace_back(line, i, before);
    }
    before = before + one;
  }
  return starts;
}

void fill_padding(const RunParams& p, const Census& all) {
  for (int row = first_unowned_row(all); row < p.num_rows; ++row) {
    if (!is_unowned(p, all, row)) continue;
    for (int head = 0; head < p.num_heads.value(); ++head) {
      std::memset(p.out.at(row, head), 0, size_t{kLatent} * element_bytes(p.dtype));
      if (p.lse.data != nullptr) *reinterpret_cast<float*>(p.lse.at(row, head)) = -kInfinity;
    }
  }
}

}  // namespace

size_t scratch_bytes() { return mla::scratch_bytes(num_workers(), kTileRows); }

void run(RunParams& p, const Room& room) {
  simd::target();  // Throws for a bad OCTAVO_SIMD, which a thread must not.
  p.workers = form_teams(num_workers(), kTileRows, p.num_heads.value(), room.typical_rows,
                         room.scratch, room.bytes);
  const int team_size = p.workers.team_size;
  const int splitters = p.workers.split_teams * team_size;
  std::fill_n(p.workers.shares, 2 * splitters, Share{});

  const PlanHeader batch{p.num_requests(), p.is_causal() ? 1 : 0, p.table_rank};
  check_run(p, p.faults);
  const Census all = take_census(p, batch);
  const std::vector<Cursor> starts = find_starts(p, batch, Line(p.workers, all));
  parallel_for(static_cast<int64_t>(starts.size()) * team_size, [&](int64_t task) {
    const auto worker = static_cast<int>(task);
    Cursor cursor = starts[worker / team_size];
    for (Segment segment{}; cursor.next(p, batch, worker, segment);)
      run_segment(p, segment, worker);
  });
  parallel_for(splitters, [&](int64_t worker) { merge_parts(p, static_cast<int>(worker)); });
  fill_padding(p, all);
}

}  // namespace octavo::mla::cpu
