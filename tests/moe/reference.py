"""Random layers, and what they give in float64."""

import torch
from torch.nn.functional import gelu

import octavo
from gemm.reference import (
    BF16,
    E4M3,
    ROUNDING,
    assert_within,
    block_scales,
    operand,
    scales,
    summing_error,
    widened,
)
from offload import where_cheapest

GATED = ("silu", "gelu", "gelu_tanh")
# The types of experts: 16 bits, or FP8 with a scale for each block or each tensor.
KINDS = ("bf16", "fp16", "block", "tensor")


def random_experts(kind, count, hidden, inner, device, activation="silu", **options):
    rows = 2 * inner if activation in GATED else inner
    dtype = {"bf16": BF16, "fp16": torch.float16}.get(kind, E4M3)
    w1 = operand((count, rows, hidden), dtype, device)
    w2 = operand((count, hidden, inner), dtype, device)
    if kind == "block":
        options["w1_scale"] = block_scales(w1, hidden**-0.5)
        options["w2_scale"] = block_scales(w2, inner**-0.5)
    elif kind == "tensor":
        options["inner_gain"] = scales(count, device, 2.0)
        options["w1_scale"] = scales(count, device, hidden**-0.5)
        options["w2_scale"] = scales(count, device, inner**-0.5) / options["inner_gain"]
    else:
        w1, w2 = w1 * hidden**-0.5, w2 * inner**-0.5
    return octavo.Experts(w1, w2, activation=activation, **options)


def random_batch(experts, tokens, top_k):
    """Tokens, and distinct experts for each with their weights."""
    count, _, hidden = experts.w1.shape
    device = experts.w1.device
    x = operand((tokens, hidden), BF16 if experts.w1.dtype == E4M3 else experts.w1.dtype, device)
    ids = torch.rand(tokens, experts.total or count, device=device).argsort(1)[:, :top_k]
    return x, ids.int().contiguous(), torch.rand(tokens, top_k, device=device) + 0.25


def _of(tensor, expert, default=None):
    if tensor is None:
        return default
    return tensor.reshape(()) if tensor.numel() == 1 else tensor[expert]


def _activate(e, expert, sums):
    if e.activation not in GATED:
        return sums if e.activation == "identity" else sums.relu().square()
    gate, up = sums.chunk(2, 1)[:: -1 if e.up_first else 1]
    if e.activation != "silu":
        return gelu(gate, approximate="none" if e.activation == "gelu" else "tanh") * up
    limit = float(_of(e.limit, expert, torch.inf))
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * (_of(e.alpha, expert, 1) * gate).sigmoid() * (up + _of(e.beta, expert, 0))


def _inner(e, expert, sums):
    """What the second product reads, before it is rounded."""
    inner = _activate(e, expert, sums)
    if e.inner_gain is None:
        return inner
    return (inner * _of(e.inner_gain, expert)).clamp(-448, 448)


def _drift(e, expert, sums, error):
    """How far `error` in the first product's sums moves `_inner`, with gate and up either way."""
    opposed = error.clone()
    opposed[:, : sums.shape[1] // 2] *= -1
    moved = [_inner(e, expert, sums + step) for step in (error, -error, opposed, -opposed)]
    return (torch.stack(moved) - _inner(e, expert, sums)).abs().amax(0)


def _inner_scales(e, inner):
    """Without a gain, each block of FP8 activations is scaled to fill the type."""
    if e.w1.dtype != E4M3 or e.inner_gain is not None:
        return 1.0
    largest = [block.amax(1, keepdim=True).expand_as(block) for block in inner.abs().split(128, 1)]
    return torch.cat(largest, 1) / 448


def _rounding(values, dtype, scale=1.0):
    """The most that storing `values / scale` moves them. Subnormal steps do not shrink."""
    sizes = values.abs()
    least = scale * torch.finfo(dtype).smallest_normal
    return torch.minimum(ROUNDING[dtype] * sizes.clamp(min=least), sizes)


def layer(x, ids, weights, e, x_scale, dtype):
    """The exact output, and two errors that each element may have before it is rounded to `dtype`.

    The first comes from rounding each activation to the experts' type and each expert's result to
    `dtype`: the root of the sum of their squared bounds. The second comes from the products' sums.
    """
    if e.w1.dtype == E4M3 and x.element_size() == 2:
        x, x_scale = octavo.quantize_fp8(x)
    cost = {"multiplies": ids.numel() * e.w1.shape[1:].numel(), "elements": e.w1.numel()}
    return where_cheapest(_layer, widened(x, x_scale), ids, weights, e, dtype, **cost)


def _layer(x, ids, weights, e, dtype):
    exact, rounding, summing = x.new_zeros((3, *x.shape))
    for expert in range(len(e.w1)):
        tokens, slots = (ids == e.first + expert).nonzero(as_tuple=True)
        if len(tokens) == 0:
            continue
        w1 = widened(e.w1[expert], _of(e.w1_scale, expert)).T
        w2 = widened(e.w2[expert], _of(e.w2_scale, expert)).T
        sums = x[tokens] @ w1 + _of(e.w1_bias, expert, 0)
        inner = _inner(e, expert, sums)
        result = inner @ w2 + _of(e.w2_bias, expert, 0)
        weight = weights[tokens, slots, None].double()
        exact.index_add_(0, tokens, weight * result)

        stored = _rounding(inner, e.w1.dtype, _inner_scales(e, inner))
        squares = stored.square() @ w2.square() + _rounding(result, dtype).square()
        rounding.index_add_(0, tokens, weight.square() * squares)
        share = summing_error(e.w1)
        drift = _drift(e, expert, sums, share * (x[tokens].square() @ w1.square()).sqrt())
        squares = (drift.square() + (share * inner).square()) @ w2.square()
        summing.index_add_(0, tokens, weight.square() * squares)
    return exact, rounding.sqrt(), summing.sqrt()


def assert_is_layer(found, x, ids, weights, experts, x_scale=None, *, has_few_terms=False):
    """Roundings are independent and average 0.42 of their bound, so three bounds are 7 deviations.

    The norm is held to a much closer margin, which holds once there are terms enough to average.
    """
    exact, rounding, summing = layer(x, ids, weights, experts, x_scale, found.dtype)
    assert_within(found, exact, 3 * rounding + summing)
    allowed = 0.6 * (rounding.norm() + _rounding(exact, found.dtype).norm())
    assert has_few_terms or exact.numel() < 100 or (found.double() - exact).norm() <= allowed
