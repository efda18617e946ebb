"""RMSNorm and LayerNorm over the last axis."""

from __future__ import annotations

from torch import Tensor

from ._arguments import new_like
from ._native import lib


def rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    quant_scale: float | Tensor | None = None,
    num_rows: Tensor | None = None,
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * (weight + weight_offset), computed in float32.

    Args:
        x: [tokens, width], or [tokens, heads, width] for a norm of each head.
        weight: [width], in the dtype of `x` or float32.
        weight_offset: 1 for Gemma.
        residual: Becomes x + residual, in place, and that sum is what is normalised.
        out: In the dtype of `x` or FP8. May be `x` itself.
        quant_scale: Divides the result: a number, or one float32 on the device.
        num_rows: One integer on the device. Tokens from there on are left untouched.
    """
    if out is None:
        out = new_like("rms_norm", "x", x)
    lib.rms_norm(x, residual, weight, None, out, eps, weight_offset, quant_scale, num_rows)
    return out


def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    quant_scale: float | Tensor | None = None,
    num_rows: Tensor | None = None,
) -> Tensor:
    """`rms_norm` of x - mean(x), plus `bias`, which has the shape and dtype of `weight`."""
    if out is None:
        out = new_like("layer_norm", "x", x)
    lib.layer_norm(x, residual, weight, bias, out, eps, weight_offset, quant_scale, num_rows)
    return out
