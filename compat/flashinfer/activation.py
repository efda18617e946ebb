"""Gated activations. `enable_pdl` is a hint: launches overlap wherever the GPU allows."""

from __future__ import annotations

from torch import Tensor

import octavo


def silu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """See `octavo.silu_and_mul`."""
    return octavo.silu_and_mul(input, out=out)


def gelu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """See `octavo.gelu_and_mul`."""
    return octavo.gelu_and_mul(input, out=out)


def gelu_tanh_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """See `octavo.gelu_tanh_and_mul`."""
    return octavo.gelu_tanh_and_mul(input, out=out)
