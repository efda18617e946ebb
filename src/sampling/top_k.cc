#include "octavo/top_k.h"

#include "octavo/limits.h"
#include "sampling/checks.h"
#include "sampling/top_k_params.h"

namespace octavo {
namespace {

void check_destination(const Checker& check, const TopKArgs& args, sampling::TopKParams& params) {
  const int64_t rows = params.num_rows;
  if (!args.page_table.present()) {
    check.absent("table_rows", args.table_rows, "without a page_table");
    check.absent("table_starts", args.table_starts, "without a page_table");
    check.range("page_size without a page_table", args.page_size, 1, 1);
    params.offsets = sampling::optional_indices(check, "offsets", args.offsets, rows);
    return;
  }
  check.absent("offsets", args.offsets, "with a page_table");
  check.range("page_size", args.page_size, 1, limits::kMaxSequenceLength);
  params.page_table = sampling::index_input(check, "page_table", args.page_table, {kAny, kAny});
  params.table_height = args.page_table.shape[0];
  params.table_width = args.page_table.shape[1];
  check.range("the width of page_table", params.table_width, 0, limits::kMaxSequenceLength);
  if (!args.table_rows.present()) {
    check.range("the rows of page_table", params.table_height, rows, INT64_MAX);
  }
  params.table_rows = sampling::optional_indices(check, "table_rows", args.table_rows, rows);
  params.offsets = sampling::optional_indices(check, "table_starts", args.table_starts, rows);
  params.page_size = args.page_size;
}

}  // namespace

void top_k(const TopKArgs& args, Stream stream) {
  const Checker check("top_k", args.scores.device);
  check.input("scores", args.scores, sampling::kScoreTypes, {kAny, kAny});
  const int64_t rows = args.scores.shape[0];
  check.range("the number of rows", rows, 0, limits::kMaxSamplingRows);
  check.range("the width of scores", args.scores.shape[1], 0, limits::kMaxVocabulary);
  const int64_t k = args.k;
  check.range("k", k, 0, limits::kMaxVocabulary);
  sampling::TopKParams params;
  params.indices = sampling::index_output(check, "the output indices", args.indices, {rows, k});
  if (args.values.present()) {
    check.output("the output values", args.values, {args.scores.dtype}, {rows, k});
  }
  params.scores = sampling::rows_of(args.scores);
  params.dtype = args.scores.dtype;
  params.width = static_cast<int>(args.scores.shape[1]);
  params.k = static_cast<int>(k);
  params.sorted = args.sorted;
  params.prefer_last = args.prefer_last;
  params.row_count = check.row_count("num_rows", args.num_rows);
  params.num_rows = rows;
  params.starts = sampling::optional_indices(check, "starts", args.starts, rows);
  params.lengths = sampling::optional_indices(check, "lengths", args.lengths, rows);
  params.positions = sampling::optional_index_output(check, "positions", args.positions, {rows, k});
  params.values = sampling::rows_of(args.values);
  check_destination(check, args, params);
  if (k == 0) return;
  sampling::run(check, params, sampling::cpu::top_k,
                [stream](const auto& p) { sampling::cuda::top_k(p, stream); });
}

}  // namespace octavo
