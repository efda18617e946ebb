// Norms: checks and dispatch.
#include "octavo/norm.h"

#include "core/gpu.h"
#include "norm/params.h"

namespace octavo {
namespace {

void normalise(const char* op, bool centred, const NormArgs& args, Stream stream) {
  const Checker check(op, args.x.device);
  norm::Params params{.shape = row_shape(check, "x", args.x),
                      .x = view_rows(check, "x", args.x),
                      .out = view_output_rows(check, "out", args.out, args.x),
                      .eps = args.eps,
                      .weight_offset = args.weight_offset,
                      .centred = centred,
                      .scale = view_scale(check, "quant_scale", args.quant_scale),
                      .num_rows = check.row_count("num_rows", args.num_rows)};
  if (args.residual.present()) {
    check.dtype("residual", args.residual, {args.x.dtype});
    params.residual = view_output_rows(check, "residual", args.residual, args.x);
    if (args.residual.data == args.out.data && !params.shape.empty()) {
      check.fail("out", "not be the residual", "the same memory");
    }
  }
  check.present("weight", args.weight);
  params.weight = view_weights(check, "weight", args.weight, args.x.dtype, params.shape.width);
  if (args.bias.present()) check.dtype("bias", args.bias, {args.weight.dtype});
  params.bias = view_weights(check, "bias", args.bias, args.x.dtype, params.shape.width);
  check.at_least("eps", args.eps, 0);
  check.finite("weight_offset", args.weight_offset);

  if (params.shape.empty()) return;
  params.per_column = 1.0F / static_cast<float>(params.shape.width);
  if (!check.device().is_cuda()) return norm::run_on_cpu(params);
  const gpu::Scope scope(check.device());
  if constexpr (gpu::kBuilt) norm::run_on_gpu(params, stream);
}

}  // namespace

void rms_norm(const NormArgs& args, Stream stream) { normalise("rms_norm", false, args, stream); }

void layer_norm(const NormArgs& args, Stream stream) {
  normalise("layer_norm", true, args, stream);
}

}  // namespace octavo
