"""The per-layer ops in float64, and the comparison with them.

Each function returns the result and the size of the terms that it was made from, which is what
float32 arithmetic errs in proportion to.
"""

import math

import torch

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
FLOAT8S = [torch.float8_e4m3fn, torch.float8_e5m2]
# A chain of float32 steps, with approximate exponentials and sines: 32 roundings of 2^-24.
ARITHMETIC = 2.0**-19


def assert_rounded(found, wanted, size):
    """`found` is `wanted`, saturated if FP8 and rounded once, after float32 arithmetic."""
    info = torch.finfo(found.dtype)
    if found.dtype in FLOAT8S:
        wanted = wanted.clamp(info.min, info.max)
    half_step = wanted.abs().clamp(min=info.smallest_normal) * info.eps / 2
    assert found.shape == wanted.shape
    wrong = ~((found.double() - wanted).abs() <= half_step + ARITHMETIC * size)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} are off; "
            f"{at} is {float(found[at])}, not {float(wanted[at])}"
        )


def norm(x, weight, bias=None, *, centred=False, eps=1e-6, weight_offset=0.0):
    x = x.double()
    deviation = x - x.mean(-1, keepdim=True) if centred else x
    gain = (deviation.square().mean(-1, keepdim=True) + eps).rsqrt()
    gain = gain * (weight.double() + weight_offset)
    bias = 0.0 if bias is None else bias.double()
    size = x.abs() + x.abs().mean(-1, keepdim=True) if centred else x.abs()
    return deviation * gain + bias, size * gain.abs() + abs(bias)


def gated(name, x):
    gate, up = x.double().tensor_split(2, -1)
    if name == "silu_and_mul":
        share = 1 / (1 + (-gate).exp())
    elif name == "gelu_and_mul":
        share = (1 + (gate / math.sqrt(2)).erf()) / 2
    else:
        share = (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) / 2
    return gate * share * up, (gate * up).abs()


def frequencies(dim, theta, scale=1.0, llama3=None):
    result = []
    for pair in range(dim // 2):
        frequency = theta ** (-2 * pair / dim)
        low, high, context = llama3 or (math.inf, math.inf, 1)
        turns = context * frequency / (2 * math.pi)
        if turns < low:
            frequency /= scale
        elif turns <= high:
            kept = (turns - low) / (high - low)
            frequency *= kept + (1 - kept) / scale
        result.append(frequency)
    return torch.tensor(result, dtype=torch.float64)


def table(rows, dim, device, theta=1e4):
    angles = torch.arange(rows)[:, None] * frequencies(dim, theta)
    return torch.cat([angles.cos(), angles.sin()], 1).float().to(device)


def rope(x, positions, rotary, weight=None, **norm_options):
    """Pairs are complex numbers, and a turn is a product."""
    x = x.double() if weight is None else norm(x, weight, **norm_options)[0]
    if rotary.table is not None:
        turn = torch.complex(*rotary.table.double()[positions.long()].tensor_split(2, 1))
    else:
        dim = x.shape[-1] if rotary.dim is None else rotary.dim
        rates = frequencies(dim, rotary.theta, rotary.scale, rotary.llama3).to(x.device)
        angles = positions[:, None] * rates
        turn = torch.complex(angles.cos(), angles.sin())
    pair = torch.arange(turn.shape[1], device=x.device)
    first, second = (2 * pair, 2 * pair + 1) if rotary.interleaved else (pair, pair + len(pair))
    turned = torch.complex(x[..., first], x[..., second]) * turn[:, None]
    result, size = x.clone(), x.abs()
    result[..., first], result[..., second] = turned.real, turned.imag
    size[..., first] = size[..., second] = size[..., first] + size[..., second]
    return result, size
