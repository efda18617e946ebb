// Gated activations: checks and dispatch.
#include "octavo/activation.h"

#include "activation/params.h"
#include "core/gpu.h"

namespace octavo {
namespace {

const char* op_name(Activation activation) {
  if (activation == Activation::kSilu) return "silu_and_mul";
  return activation == Activation::kGelu ? "gelu_and_mul" : "gelu_tanh_and_mul";
}

}  // namespace

void activate_and_mul(Activation activation, const ActivationArgs& args, Stream stream) {
  const Checker check(op_name(activation), args.x.device);
  RowShape shape = row_shape(check, "x", args.x);
  if (shape.width % 2 != 0) {
    check.fail("x", "have a last axis of even length", "shape " + shape_text(args.x));
  }
  shape.width /= 2;
  Tensor gate = args.x;
  gate.shape[gate.rank - 1] = shape.width;
  const activation::Params params{shape,
                                  view_rows(check, "x", args.x),
                                  view_output_rows(check, "out", args.out, gate),
                                  activation,
                                  view_scale(check, "quant_scale", args.quant_scale),
                                  check.row_count("num_rows", args.num_rows)};

  if (shape.empty()) return;
  if (!check.device().is_cuda()) return activation::run_on_cpu(params);
  const gpu::Scope scope(check.device());
  if constexpr (gpu::kBuilt) activation::run_on_gpu(params, stream);
}

}  // namespace octavo
