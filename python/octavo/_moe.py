"""Mixture of experts: routing, and the fused layer."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor

from ._arguments import as_pair, as_tensor, result_width
from ._gemm import result_dtype, with_scratch
from ._native import lib

# In the order of the enums in octavo/moe.h.
_SCORINGS = ("softmax", "sigmoid")
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu_squared", "identity")
_MAX_TOP_K = 32


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    out: tuple[Tensor | None, Tensor | None] | None = None,
    num_rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The ids and the weights of each token's `top_k` experts, the best first.

    Ties go to the lower id, and NaN comes last.

    Args:
        logits: [tokens, experts].
        scoring: What turns logits into scores, of which the chosen ones are the weights.
        bias: [experts]. Added to the scores for choosing only.
        num_groups: Equal runs of experts. A group is worth its best score or, with a bias, the sum
            of its best two.
        top_groups: Experts are chosen from this many of the best groups. By default from all.
        renormalize: Divides a token's weights by their sum.
        scale: Multiplies the weights last.
        out: [tokens, top_k] each. By default int32 and float32.
        num_rows: One integer on the device. Tokens from there on are left untouched.
    """
    ids, weights = as_pair("route", out)
    if ids is None or weights is None:
        shape = (*as_tensor("route", "logits", logits).shape[:1], result_width(top_k, _MAX_TOP_K))
        ids = logits.new_empty(size=shape, dtype=torch.int32) if ids is None else ids
        weights = logits.new_empty(size=shape, dtype=torch.float32) if weights is None else weights
    lib.route(
        logits,
        bias,
        ids,
        weights,
        top_k,
        _choice("route", "scoring", scoring, _SCORINGS),
        num_groups,
        top_groups,
        renormalize,
        scale,
        num_rows,
    )
    return ids, weights


@dataclass(eq=False, slots=True)
class Experts:
    """The experts that one rank holds. The tensors are read as they are, at each call.

    Attributes:
        w1: [experts, 2 * inner, hidden], a gate half and an up half; without a gate,
            [experts, inner, hidden]. float16, bfloat16 or float8_e4m3fn.
        w2: [experts, hidden, inner].
        w1_scale: For FP8, as `b_scale` of `scaled_gemm`: [experts], or one for each block.
        w2_scale: The same for `w2`.
        w1_bias: [experts, rows of w1].
        w2_bias: [experts, hidden].
        activation: "silu", "gelu" and "gelu_tanh" are gated, and the others are not.
        up_first: With a gate, the up half of `w1` comes before its gate half.
        alpha, beta, limit: For SiLU; float32, one or one for each expert. With
            g = min(gate, limit), the activation is
            g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + beta).
        inner_gain: For FP8; float32, one or one for each expert. The activation is multiplied by it
            and rounded to FP8, so `w2_scale` includes its inverse. Without it, each 128 columns of
            the activation get their own scale.
        first, total: These are experts `first` and onward of `total`, which by default they
            complete.
    """

    w1: Tensor
    w2: Tensor
    _: KW_ONLY
    w1_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    w1_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    activation: Literal["silu", "gelu", "gelu_tanh", "relu_squared", "identity"] = "silu"
    up_first: bool = False
    alpha: Tensor | None = None
    beta: Tensor | None = None
    limit: Tensor | None = None
    inner_gain: Tensor | None = None
    first: int = 0
    total: int | None = None


def fused_moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    experts: Experts,
    *,
    x_scale: Tensor | None = None,
    out: Tensor | None = None,
    scratch: Tensor | None = None,
    num_rows: Tensor | None = None,
) -> Tensor:
    """For each token, the weighted sum of what its experts make of it.

    Args:
        x: [tokens, hidden]. With FP8 experts it is FP8, or has 16 bits and is quantised as
            `quantize_fp8` does.
        expert_ids: [tokens, top_k]. Experts of other ranks, and -1, add nothing.
        expert_weights: [tokens, top_k].
        x_scale: As `a_scale` of `scaled_gemm`.
        out: [tokens, hidden]; may be `x`. By default the dtype of a 16-bit `x`, or else bfloat16.
        scratch: Dense uint8 of `fused_moe_scratch_bytes`, with any content. By default, new.
        num_rows: One integer on the device. Tokens from there on are left untouched.
    """
    if out is None:
        out = as_tensor("fused_moe", "x", x).new_empty(size=x.shape, dtype=result_dtype(x))
    arguments = x_scale, expert_ids, expert_weights, out, num_rows, *_fields("fused_moe", experts)
    if scratch is None:
        with_scratch(lib.fused_moe, as_tensor("fused_moe", "x", x), *arguments)
    else:
        lib.fused_moe(x, *arguments, scratch)
    return out


def fused_moe_scratch_bytes(experts: Experts, *, max_tokens: int, top_k: int) -> int:
    """The scratch that `fused_moe` needs for any number of tokens up to `max_tokens`."""
    fields = _fields("fused_moe_scratch_bytes", experts)
    return int(lib.fused_moe_scratch_bytes(*fields, max_tokens, top_k))


def _choice(op: str, name: str, value: str, choices: tuple[str, ...]) -> int:
    if value not in choices:
        raise ValueError(f"{op}: {name} must be one of {', '.join(choices)}, got {value!r}")
    return choices.index(value)


def _fields(op: str, e: Experts) -> tuple[object, ...]:
    if not isinstance(e, Experts):
        raise TypeError(f"{op}: experts must be an Experts, got {type(e).__name__}")
    return (
        e.w1,
        e.w2,
        e.w1_scale,
        e.w2_scale,
        e.w1_bias,
        e.w2_bias,
        _choice(op, "activation", e.activation, _ACTIVATIONS),
        e.up_first,
        e.alpha,
        e.beta,
        e.limit,
        e.inner_gain,
        e.first,
        e.total,
    )
