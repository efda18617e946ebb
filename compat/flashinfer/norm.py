"""RMSNorm and LayerNorm. `enable_pdl` is a hint: launches overlap wherever the GPU allows."""

from __future__ import annotations

import torch
from torch import Tensor

import octavo

from ._fork import is_count, shifted


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    batch_size_tensor: Tensor | None = None,
) -> Tensor:
    """See `octavo.rms_norm`. ktransformers puts `batch_size_tensor`, a row count, before `eps`."""
    if type(eps) is not float and is_count(eps):
        batch_size_tensor, eps, out = shifted(eps, out, enable_pdl, defaults=(1e-6, None))
    return octavo.rms_norm(input, weight, eps=eps, out=out, num_rows=batch_size_tensor)


def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """`rmsnorm` with 1 added to each weight."""
    return octavo.rms_norm(input, weight, eps=eps, weight_offset=1.0, out=out)


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
    *,
    batch_size_tensor: Tensor | None = None,
) -> None:
    """Adds `input` to `residual`, then overwrites `input` with the norm of the sum.

    ktransformers puts `batch_size_tensor`, a row count, before `eps`.
    """
    if type(eps) is not float and is_count(eps):
        batch_size_tensor, eps = shifted(eps, enable_pdl, defaults=(1e-6,))
    octavo.rms_norm(
        input, weight, eps=eps, residual=residual, out=input, num_rows=batch_size_tensor
    )


def gemma_fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`fused_add_rmsnorm` with 1 added to each weight."""
    octavo.rms_norm(input, weight, eps=eps, weight_offset=1.0, residual=residual, out=input)


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Writes the norm, divided by `scale`, to `out`."""
    octavo.rms_norm(input, weight, eps=eps, out=out, quant_scale=_scale(scale, input))


def fused_add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Adds `input` to `residual`, and writes the norm of the sum, divided by `scale`, to `out`."""
    scale = _scale(scale, input)
    octavo.rms_norm(input, weight, eps=eps, residual=residual, out=out, quant_scale=scale)


def layernorm(
    input: Tensor,
    gemma: Tensor,
    beta: Tensor,
    eps: float = 1e-6,
) -> Tensor:
    """See `octavo.layer_norm`. `gemma` is the weight."""
    return octavo.layer_norm(input, gemma, beta, eps=eps)


def layernorm_quant(
    out: Tensor,
    input: Tensor,
    gemma: Tensor,
    beta: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
) -> None:
    """Writes the norm, divided by `scale`, to `out`."""
    octavo.layer_norm(input, gemma, beta, eps=eps, out=out, quant_scale=_scale(scale, input))


def _scale(scale: float | Tensor, input: Tensor) -> float | Tensor:
    return scale.to(input.device, torch.float32) if isinstance(scale, Tensor) else scale
