"""Gated activations."""

import pytest
import torch

import octavo
from layers import reference
from layers.reference import FLOAT8S, FLOATS, assert_rounded
from layers.tensors import Framed, far_apart, is_poison, poisoned, random, same_bits

BF16 = torch.bfloat16
every_op = pytest.mark.parametrize("name", ["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"])


def check(device, name, shape, dtype, *, margin=16, out_dtype=None, scale=None):
    x = Framed.random((*shape[:-1], 2 * shape[-1]), dtype, device, margin).view.mul_(3)
    out = Framed(shape, out_dtype or dtype, device, margin)
    assert getattr(octavo, name)(x, out=out.view, quant_scale=scale) is out.view
    wanted, size = reference.gated(name, x)
    divisor = 1.0 if scale is None else float(scale)
    assert_rounded(out.view, wanted / divisor, size / divisor)
    assert out.frame_is_intact()


@every_op
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_widths(device, name, dtype):
    for width in (1, 7, 8, 40, 129, 256, 264, 768, 3420, 14336):
        check(device, name, (5, width), dtype)


@pytest.mark.parametrize("shape", [(64,), (1, 64), (3000, 24), (700, 2056), (17, 8, 768)], ids=str)
def test_rows(device, shape):
    check(device, "silu_and_mul", shape, BF16)


@pytest.mark.parametrize("margin", [0, 1, 4])
def test_alignments(device, margin):
    check(device, "silu_and_mul", (5, 3, 256), BF16, margin=margin)


@every_op
def test_every_finite_gate(device, name):
    gate = torch.arange(2**16).to(torch.int16).view(BF16).float()
    gate = gate[gate.isfinite() & (gate.abs() > 1e-30)][:, None].to(device)
    x = torch.cat([gate, torch.ones_like(gate)], 1)
    assert_rounded(getattr(octavo, name)(x), *reference.gated(name, x))


@every_op
def test_nan_stays_in_its_place(device, name):
    x = random((2, 32), BF16, device)
    x[0, 3] = x[1, 16 + 5] = torch.nan
    assert getattr(octavo, name)(x).isnan().nonzero().tolist() == [[0, 3], [1, 5]]


@every_op
@pytest.mark.parametrize("out_dtype", FLOAT8S, ids=str)
def test_fp8_output(device, name, out_dtype):
    saturating = torch.tensor(4 / torch.finfo(out_dtype).max, device=device)
    check(device, name, (5, 512), BF16, out_dtype=out_dtype, scale=saturating)
    check(device, name, (5, 512), torch.float32, out_dtype=out_dtype, scale=2.5)
    check(device, name, (5, 77), torch.float16, out_dtype=out_dtype)


@pytest.mark.parametrize("width", [77, 1024])
@pytest.mark.parametrize("half", [0, 1])
def test_in_place(device, width, half):
    x = random((6, 2 * width), BF16, device)
    wanted = octavo.silu_and_mul(x)
    assert same_bits(octavo.silu_and_mul(x, out=x.chunk(2, -1)[half]), wanted)


@pytest.mark.parametrize("width", [77, 1024])
@pytest.mark.parametrize("count", [-1, 0, 3, 9])
def test_row_count(device, width, count):
    x, out = random((5, 2, 2 * width), BF16, device), poisoned((5, 2, width), BF16, device)
    octavo.silu_and_mul(x, out=out, num_rows=torch.tensor(count, dtype=torch.int32, device=device))
    live = max(count, 0)
    assert_rounded(out[:live], *reference.gated("silu_and_mul", x[:live]))
    assert is_poison(out[live:])


@every_op
def test_empty(device, name):
    assert getattr(octavo, name)(random((0, 64), BF16, device)).shape == (0, 32)
    assert getattr(octavo, name)(random((3, 0), BF16, device)).shape == (3, 0)


@pytest.mark.parametrize("width", [77, 1024])
def test_large_offsets(device, width):
    x = far_apart((2, 2 * width), device)
    wanted = reference.gated("silu_and_mul", x)
    assert_rounded(octavo.silu_and_mul(x, out=x[:, :width]), *wanted)
