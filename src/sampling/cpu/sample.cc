// The sampling ops on the CPU, a row at a time.
#include "core/floats.h"
#include "sampling/cpu/row.h"
#include "sampling/draft_rules.h"

namespace octavo::sampling::cpu {
namespace {

void* row_of(const Rows& rows, DType dtype, int64_t index) {
  return with_host_type(dtype, [&]<class T>(T) -> void* { return rows.row<T>(index); });
}

Source source_of(const DistributionParams& input, int64_t source, int64_t index) {
  return {input.dtype, row_of(input.scores, input.dtype, source), nullptr,
          input.allowed.row<const uint8_t>(index), input.vocabulary};
}

Token choose_token(Row& row, const Filters& filters, Mass whole, const Philox& random) {
  if (is_greedy(filters, row.best())) return row.first_best();
  const float floor = filters.top_k > 0 ? row.top_k_floor(filters.top_k) : filters.scale.lowest();
  return draw_token(row, filters, floor, whole, random);
}

template <class T>
void verify_request(const DraftParams& params, Row& row, int64_t request) {
  const Philox random = params.random.at(request);
  int accepted = 0;
  int passed = 0;
  Verdict stop = Verdict::kPassed;
  for (int step = 0; step <= params.num_steps; ++step) {
    const Verdict verdict =
        judge<T>(params, request, step, random, {params.faults}, [](T x) { return to_float(x); });
    passed += verdict == Verdict::kPassed ? 1 : 0;
    if (stop != Verdict::kPassed) continue;
    stop = verdict;
    accepted = step;
  }

  const Filters plain = plain_probabilities();
  Source source{params.dtype, target_row<T>(params, request, accepted), nullptr, nullptr,
                params.vocabulary};
  if (stop == Verdict::kRejected) source.minus = draft_row<T>(params, request, accepted);
  row.scan(source, plain.scale, true);
  if (source.minus != nullptr && is_empty(plain, row.best())) {
    // The target has nothing over the draft, which rounding allows. The target itself serves.
    source.minus = nullptr;
    row.scan(source, plain.scale, true);
  }
  const int token = draw_last_token(row, random);
  for (int step = 0; step <= params.num_steps; ++step) {
    write_draft_step(params, request, step, accepted, token);
  }
  add_to(params.num_accepted, request, accepted);
  add_to(params.num_passed, request, passed);
}

}  // namespace

void sample(const SampleParams& params) {
  const DistributionParams& input = params.distribution;
  const int64_t rows = live_rows(params.row_count, params.num_rows);
  for_each_row(rows, input.vocabulary, [&](Row& row, int64_t index) {
    const Filters filters = input.filters(index);
    const int64_t source = source_row(params, index, {params.faults});
    if (source < 0) return write_no_sample(params, index);
    row.scan(source_of(input, source, index), filters.scale, needs_masses(params, filters));
    if (is_empty(filters, row.best())) return write_no_sample(params, index);
    const Mass whole = row.mass();
    const Token token = choose_token(row, filters, whole, params.random.at(index));
    write_sample(params, index, token, row, filters.scale, whole);
  });
}

void filter(const FilterParams& params) {
  const DistributionParams& input = params.distribution;
  const int64_t rows = live_rows(params.row_count, params.num_rows);
  for_each_row(rows, input.vocabulary, [&](Row& row, int64_t index) {
    const Filters filters = input.filters(index);
    row.scan(source_of(input, index, index), filters.scale, needs_masses(params, filters));
    const Kept kept = find_kept(row, filters, params);
    const Weigher weigh = filters.scale.relative_to(kept.best);
    void* out = row_of(params.out, params.out_dtype, index);
    write_from(row.scores(), input.vocabulary, kept.floor, params.writes_probs ? &weigh : nullptr,
               kept.inverse_total, params.out_dtype, out);
    if (kept.only_token < 0) return;
    with_host_type(params.out_dtype, [&]<class T>(T) {
      static_cast<T*>(out)[kept.only_token] = from_float<T>(params.writes_probs ? 1 : row.best());
    });
  });
}

void verify_draft(const DraftParams& params) {
  const int64_t rows = live_rows(params.row_count, params.num_rows);
  for_each_row(rows, params.vocabulary, [&](Row& row, int64_t request) {
    with_host_type(params.dtype, [&]<class T>(T) { verify_request<T>(params, row, request); });
  });
}

}  // namespace octavo::sampling::cpu
