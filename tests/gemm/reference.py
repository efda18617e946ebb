"""Operands, and their products in float64."""

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# The most that rounding to a type moves a value, relative to it.
ROUNDING = {BF16: 2**-8, FP16: 2**-11, FP32: 2**-24, E4M3: 2**-4}


def blocks(length):
    return -(-length // 128)


def operand(shape, dtype, device):
    return torch.randn(shape, device=device).to(dtype)


def scales(shape, device, size=1.0):
    """Up to 4x apart, so that a neighbour's scale shows."""
    return 4 ** torch.rand(shape, device=device) * size / 2


def block_scales(b, size=1.0):
    *batch, n, k = b.shape
    return scales((*batch, blocks(n), blocks(k)), b.device, size)


def row_scales(a, size=1.0):
    return scales((*a.shape[:-1], blocks(a.shape[-1])), a.device, size)


def widened(values, scale=None):
    """The numbers that an operand stands for."""
    wide = values.double()
    if scale is None:
        return wide
    scale = scale.double()
    if scale.ndim < values.ndim:
        return wide * scale.reshape(-1, *[1] * (values.ndim - 1))
    for axis in (-2, -1):
        if scale.shape[axis] not in (1, values.shape[axis]):
            scale = scale.repeat_interleave(128, axis).narrow(axis, 0, values.shape[axis])
    return wide * scale


def summing_error(b):
    """The error allowed in a sum, relative to the root of the sum of its squared terms.

    Hopper adds up FP8 products in about 14 bits, for 128 terms at a time.
    """
    return 2**-8 if b.is_cuda and b.element_size() == 1 else 2**-15


def product(a, b, a_scale=None, b_scale=None, bias=None):
    """The exact product, and the error that summing may add to each element."""
    left, right = widened(a, a_scale), widened(b, b_scale).mT
    exact = left @ right
    error = summing_error(b) * (left.square() @ right.square()).sqrt()
    if bias is not None:
        exact = exact + bias.double().unsqueeze(-2)
    return exact, error


def assert_within(found, exact, error):
    """Every element, with room for its own rounding. NaN never passes."""
    assert found.shape == exact.shape
    tiny = torch.finfo(found.dtype).smallest_normal
    allowed = error + ROUNDING[found.dtype] * (exact.abs() + error + tiny)
    wrong = ~((found.double() - exact).abs() <= allowed)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} are off; {at} is {float(found[at]):.6g}, "
            f"not {float(exact[at]):.6g} +- {float(allowed[at]):.2g}"
        )
