#include "octavo/sampling.h"

#include "binding/call.h"
#include "octavo/pack_bits.h"
#include "octavo/top_k.h"

using octavo::PerRow;
using octavo::binding::Call;

namespace {

PerRow<float> floats(Call& call, const char* name) {
  if (call.next_is_tensor()) return call.tensor(name);
  return static_cast<float>(call.real(name));
}

PerRow<int64_t> integers(Call& call, const char* name) {
  if (call.next_is_tensor()) return call.tensor(name);
  return call.integer(name);
}

octavo::Distribution read_distribution(Call& call) {
  return {call.tensor("logits"),   call.flag("from_probs"), floats(call, "temperature"),
          integers(call, "top_k"), floats(call, "top_p"),   floats(call, "min_p"),
          call.flag("joint"),      call.tensor("allowed")};
}

octavo::RandomSource read_random(Call& call) {
  return {integers(call, "seed"), integers(call, "offset")};
}

void filter(Call& call, decltype(&octavo::sampling_probs) op) {
  const octavo::Distribution distribution = read_distribution(call);
  const octavo::Tensor out = call.tensor("out");
  const octavo::Tensor num_rows = call.tensor("num_rows");
  op(distribution, out, num_rows, call.stream());
}

}  // namespace

OCTAVO_BIND(sample, "sample") {
  const octavo::SampleArgs args{
      read_distribution(call), read_random(call),    call.tensor("indices"), call.tensor("out"),
      call.tensor("logprobs"), call.tensor("valid"), call.tensor("num_rows")};
  octavo::sample(args, call.stream());
}

OCTAVO_BIND(sampling_probs, "sampling_probs") { filter(call, octavo::sampling_probs); }

OCTAVO_BIND(mask_logits, "mask_logits") { filter(call, octavo::mask_logits); }

OCTAVO_BIND(verify_draft, "verify_draft") {
  const octavo::VerifyDraftArgs args{call.tensor("draft_probs"),  call.tensor("draft_tokens"),
                                     call.tensor("target_probs"), read_random(call),
                                     call.tensor("out"),          call.tensor("num_accepted"),
                                     call.tensor("num_passed"),   call.tensor("num_rows")};
  octavo::verify_draft(args, call.stream());
}

OCTAVO_BIND(top_k, "top_k") {
  const octavo::TopKArgs args{call.tensor("scores"),
                              call.integer("k"),
                              call.tensor("the output indices"),
                              call.tensor("the output values"),
                              call.flag("sorted"),
                              call.flag("prefer_last"),
                              call.tensor("starts"),
                              call.tensor("lengths"),
                              call.tensor("offsets"),
                              call.tensor("page_table"),
                              call.tensor("table_rows"),
                              call.tensor("table_starts"),
                              call.int32("page_size"),
                              call.tensor("positions"),
                              call.tensor("num_rows")};
  octavo::top_k(args, call.stream());
}

OCTAVO_BIND(pack_bits, "pack_bits") {
  const octavo::PackBitsArgs args{call.tensor("bits"), call.tensor("out"),
                                  call.flag("high_bit_first"), call.tensor("indptr"),
                                  call.tensor("out_indptr")};
  octavo::pack_bits(args, call.stream());
}
