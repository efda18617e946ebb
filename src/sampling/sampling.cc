#include "octavo/sampling.h"

#include <string>

#include "octavo/limits.h"
#include "sampling/checks.h"
#include "sampling/params.h"

namespace octavo {
namespace {

using namespace sampling;  // NOLINT(google-build-using-namespace)

// The step from one row's value to the next: 0 if all share one.
int64_t per_row_stride(const Checker& check, const char* name, const Tensor& tensor, int64_t rows) {
  check.on_device(name, tensor);
  if (tensor.rank <= 1 && tensor.numel() == 1) return 0;
  check.shape(name, tensor, {rows});
  return tensor.strides[0];
}

FloatPerRow floats(const Checker& check, const char* name, const PerRow<float>& argument,
                   int64_t rows, float high) {
  if (!argument.tensor.present()) {
    if (!(argument.value >= 0 && argument.value <= high)) {
      check.fail(name, "be from 0 to " + number_text(high), number_text(argument.value));
    }
    return {.value = argument.value};
  }
  check.dtype(name, argument.tensor, {DType::kFloat32});
  return {static_cast<const float*>(argument.tensor.data),
          per_row_stride(check, name, argument.tensor, rows)};
}

IntPerRow integers(const Checker& check, const char* name, const PerRow<int64_t>& argument,
                   int64_t rows) {
  const Tensor& tensor = argument.tensor;
  if (!tensor.present()) return {.value = argument.value};
  check.dtype(name, tensor, {DType::kInt32, DType::kInt64, DType::kUInt64});
  const int64_t stride = per_row_stride(check, name, tensor, rows);
  if (tensor.dtype == DType::kInt32) return {static_cast<const int32_t*>(tensor.data), {}, stride};
  return {{}, static_cast<const int64_t*>(tensor.data), stride};
}

RandomParams check_random(const Checker& check, const RandomSource& random, int64_t rows) {
  return {integers(check, "seed", random.seed, rows),
          integers(check, "offset", random.offset, rows),
          !random.seed.tensor.present() || random.seed.tensor.numel() == 1};
}

int check_vocabulary(const Checker& check, int64_t rows, int64_t vocabulary) {
  check.range("the number of rows", rows, 0, limits::kMaxSamplingRows);
  check.range("the vocabulary", vocabulary, rows > 0 ? 1 : 0, limits::kMaxVocabulary);
  return static_cast<int>(vocabulary);
}

Rows check_allowed(const Checker& check, const Tensor& allowed, int64_t rows, int vocabulary) {
  if (!allowed.present()) return {};
  check.input("allowed", allowed, {DType::kInt32, DType::kUInt32, DType::kUInt8}, {rows, kAny});
  const int64_t bytes = element_bytes(allowed.dtype);
  const auto words = ceil_div<int64_t>(vocabulary, 8 * bytes);
  if (allowed.shape[1] < words) {
    check.fail("allowed", "have at least " + std::to_string(words) + " words a row",
               "shape " + shape_text(allowed));
  }
  return {allowed.data, allowed.strides[0] * bytes};
}

// `indices`, if present, sets the number of output rows.
DistributionParams check_distribution(const Checker& check, const Distribution& input,
                                      const IndexView& indices = {}) {
  check.input("logits", input.scores, kScoreTypes, {kAny, kAny});
  const int64_t rows = indices.present ? indices.size : input.scores.shape[0];
  const int vocabulary = check_vocabulary(check, rows, input.scores.shape[1]);
  if (input.from_probs) {
    check.absent("temperature", input.temperature.tensor, "with probabilities");
    if (input.temperature.value != 1) {
      check.fail("temperature", "be 1 with probabilities", number_text(input.temperature.value));
    }
  }
  return {rows_of(input.scores),
          check_allowed(check, input.allowed, rows, vocabulary),
          input.scores.dtype,
          vocabulary,
          floats(check, "temperature", input.temperature, rows, kInfinity),
          integers(check, "top_k", input.top_k, rows),
          floats(check, "top_p", input.top_p, rows, 1),
          floats(check, "min_p", input.min_p, rows, 1),
          input.from_probs,
          input.joint};
}

Rows optional_vector(const Checker& check, const char* name, const Tensor& tensor, DType dtype,
                     int64_t rows) {
  if (!tensor.present()) return {};
  check.on_device(name, tensor);
  check.dtype(name, tensor, {dtype});
  check.shape(name, tensor, {rows});
  check.writable(name, tensor);
  return rows_of(tensor);
}

void check_and_filter(const char* op, const Distribution& input, const Tensor& out,
                      const Tensor& num_rows, bool writes_probs, Stream stream) {
  const Checker check(op, input.scores.device);
  if (!writes_probs && input.from_probs) check.fail("from_probs", "be false", "true");
  const DistributionParams distribution = check_distribution(check, input);
  const int64_t rows = input.scores.shape[0];
  if (out.dtype != DType::kFloat32) check.dtype("out", out, {distribution.dtype});
  check.output("out", out, kScoreTypes, {rows, distribution.vocabulary});
  FilterParams params{distribution, check.row_count("num_rows", num_rows),
                      rows,         rows_of(out),
                      out.dtype,    writes_probs};
  run(check, params, sampling::cpu::filter,
      [stream](const auto& p) { sampling::cuda::filter(p, stream); });
}

}  // namespace

void sample(const SampleArgs& args, Stream stream) {
  const Checker check("sample", args.distribution.scores.device);
  check.present("logits", args.distribution.scores);
  SampleParams params;
  params.indices = optional_indices(check, "indices", args.indices);
  params.distribution = check_distribution(check, args.distribution, params.indices);
  params.num_score_rows = args.distribution.scores.shape[0];
  const int64_t rows = params.indices.present ? params.indices.size : params.num_score_rows;
  params.num_rows = rows;
  params.random = check_random(check, args.random, rows);
  params.row_count = check.row_count("num_rows", args.num_rows);
  params.out = index_output(check, "out", args.out, {rows});
  params.logprobs = optional_vector(check, "logprobs", args.logprobs, DType::kFloat32, rows);
  params.valid = optional_vector(check, "valid", args.valid, DType::kBool, rows);
  run(check, params, sampling::cpu::sample,
      [stream](const auto& p) { sampling::cuda::sample(p, stream); });
}

void sampling_probs(const Distribution& distribution, const Tensor& out, const Tensor& num_rows,
                    Stream stream) {
  check_and_filter("sampling_probs", distribution, out, num_rows, true, stream);
}

void mask_logits(const Distribution& distribution, const Tensor& out, const Tensor& num_rows,
                 Stream stream) {
  check_and_filter("mask_logits", distribution, out, num_rows, false, stream);
}

void verify_draft(const VerifyDraftArgs& args, Stream stream) {
  const Tensor& draft = args.draft_probs;
  const Checker check("verify_draft", draft.device);
  check.input("draft_probs", draft, kScoreTypes, {kAny, kAny, kAny});
  const int64_t rows = draft.shape[0];
  const int64_t steps = draft.shape[1];
  const int vocabulary = check_vocabulary(check, rows, draft.shape[2]);
  check.range("the number of draft tokens", steps, 0, limits::kMaxDraftTokens);
  check.input("target_probs", args.target_probs, {draft.dtype}, {rows, steps + 1, vocabulary});
  DraftParams params{rows_of(draft),
                     rows_of(args.target_probs),
                     draft.strides[1],
                     args.target_probs.strides[1],
                     draft.dtype,
                     vocabulary,
                     static_cast<int>(steps),
                     index_input(check, "draft_tokens", args.draft_tokens, {rows, steps}),
                     check_random(check, args.random, rows),
                     check.row_count("num_rows", args.num_rows),
                     rows,
                     index_output(check, "out", args.out, {rows, steps + 1}),
                     optional_index_output(check, "num_accepted", args.num_accepted, {rows}),
                     optional_index_output(check, "num_passed", args.num_passed, {rows})};
  run(check, params, sampling::cpu::verify_draft,
      [stream](const auto& p) { sampling::cuda::verify_draft(p, stream); });
}

}  // namespace octavo
