// Norms, activations and RoPE.
#include "binding/call.h"
#include "octavo/activation.h"
#include "octavo/norm.h"
#include "octavo/rope.h"

namespace {

using octavo::binding::Call;

float real32(Call& call, const char* name) { return static_cast<float>(call.real(name)); }

octavo::NormArgs norm_args(Call& call) {
  return {call.tensor("x"),
          call.tensor("residual"),
          call.tensor("weight"),
          call.tensor("bias"),
          call.tensor("out"),
          real32(call, "eps"),
          real32(call, "weight_offset"),
          call.quant_scale("quant_scale"),
          call.tensor("num_rows")};
}

void activate(Call& call, octavo::Activation activation) {
  const octavo::ActivationArgs args{call.tensor("x"), call.tensor("out"),
                                    call.quant_scale("quant_scale"), call.tensor("num_rows")};
  octavo::activate_and_mul(activation, args, call.stream());
}

// Llama 3's scaling is three numbers, or one None.
octavo::Rotary rotary(Call& call) {
  octavo::Rotary rotary{.table = call.tensor("table")};
  if (!call.skip_none()) rotary.theta = call.real("theta");
  rotary.scale = call.real("scale");
  if (!call.skip_none()) {
    rotary.llama3 = octavo::Llama3Scaling{
        call.real("low_freq_factor"), call.real("high_freq_factor"), call.real("original_context")};
  }
  rotary.dim = call.optional_int32("dim");
  rotary.interleaved = call.flag("interleaved");
  return rotary;
}

octavo::RopeArgs rope_args(Call& call) {
  return {call.tensor("q"),
          call.tensor("k"),
          call.tensor("q_out"),
          call.tensor("k_out"),
          call.optional_int32("head_dim"),
          call.tensor("positions"),
          call.tensor("indptr"),
          rotary(call),
          call.tensor("q_norm"),
          call.tensor("k_norm"),
          real32(call, "eps"),
          real32(call, "weight_offset"),
          call.quant_scale("q_scale"),
          call.quant_scale("k_scale"),
          call.tensor("num_rows")};
}

}  // namespace

OCTAVO_BIND(rms_norm, "rms_norm") {
  const octavo::NormArgs args = norm_args(call);
  octavo::rms_norm(args, call.stream());
}

OCTAVO_BIND(layer_norm, "layer_norm") {
  const octavo::NormArgs args = norm_args(call);
  octavo::layer_norm(args, call.stream());
}

OCTAVO_BIND(silu_and_mul, "silu_and_mul") { activate(call, octavo::Activation::kSilu); }

OCTAVO_BIND(gelu_and_mul, "gelu_and_mul") { activate(call, octavo::Activation::kGelu); }

OCTAVO_BIND(gelu_tanh_and_mul, "gelu_tanh_and_mul") {
  activate(call, octavo::Activation::kGeluTanh);
}

OCTAVO_BIND(rope, "rope") {
  const octavo::RopeArgs args = rope_args(call);
  octavo::rope(args, call.stream());
}

OCTAVO_BIND(rope_append_kv, "rope_append_kv") {
  const octavo::RopeArgs args = rope_args(call);
  const octavo::RopeAppendArgs append{
      call.tensor("v"),
      call.kv_cache(),
      {call.tensor("slots"), call.tensor("batch_indices"), call.tensor("cache_positions"),
       call.tensor("page_table"), call.tensor("kv_indptr")},
      call.quant_scale("v_scale")};
  octavo::rope_append_kv(args, append, call.stream());
}
