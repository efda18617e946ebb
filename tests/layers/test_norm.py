"""RMSNorm and LayerNorm."""

import pytest
import torch

import octavo
from layers import reference
from layers.reference import FLOAT8S, FLOATS, assert_rounded
from layers.tensors import Framed, far_apart, is_poison, poisoned, random, same_bits

BF16 = torch.bfloat16
# Either side of a pack, a warp, a block, and of what a block holds in registers.
WIDTHS = [1, 7, 8, 40, 128, 264, 520, 1023, 2880, 4096, 4104, 8192, 8200, 16384, 16392, 70001]
# One for each way through the GPU's kernels.
SOME_WIDTHS = [7, 128, 1023, 4096, 16384, 20000]


def check(device, shape, dtype, *, centred=False, adds=False, margin=16, **options):
    """Runs a norm on framed tensors, and compares all that it writes."""
    out_dtype = options.pop("out_dtype", dtype)
    weight_dtype = options.pop("weight_dtype", dtype)
    scale = options.pop("quant_scale", None)
    x, residual = (Framed.random(shape, dtype, device, margin) for _ in range(2))
    out = Framed(shape, out_dtype, device, margin)
    affine = [Framed.random(shape[-1:], weight_dtype, device, margin).view for _ in range(2)]
    affine = affine[: options.pop("affine_terms", 2 if centred else 1)]
    x_before = x.view.clone()
    total = x.view.double() + residual.view.double() * adds

    op = octavo.layer_norm if centred else octavo.rms_norm
    given = residual.view if adds else None
    result = op(x.view, *affine, residual=given, out=out.view, quant_scale=scale, **options)

    wanted, size = reference.norm(total, *affine, centred=centred, **options)
    divisor = 1.0 if scale is None else float(scale)
    assert result is out.view
    assert_rounded(result, wanted / divisor, size / divisor)
    if adds:
        assert_rounded(residual.view, total, total.abs())
    assert same_bits(x.view, x_before)
    assert out.frame_is_intact()
    assert residual.frame_is_intact()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", WIDTHS)
def test_widths(device, width, dtype):
    for centred in (False, True):
        for adds in (False, True):
            check(device, (3, width), dtype, centred=centred, adds=adds)


@pytest.mark.parametrize(
    "shape",
    [(96,), (1, 64), (1000, 64), (300, 1024), (37, 5, 128), (1, 40, 72), (9, 3, 5)],
    ids=str,
)
def test_tokens_and_heads(device, shape):
    check(device, shape, BF16)
    check(device, shape, BF16, centred=True, adds=True)


@pytest.mark.gpu
def test_input_beyond_l2():
    check("cuda", (700, 3, 4096), BF16, adds=True)


def test_more_axes(device):
    x, weight = random((3, 4, 1, 5, 128), BF16, device)[..., :64], random(64, BF16, device)
    assert_rounded(octavo.rms_norm(x, weight), *reference.norm(x, weight))


@pytest.mark.parametrize("margin", [0, 1, 4])
def test_alignments(device, margin):
    check(device, (5, 3, 256), BF16, adds=True, margin=margin)
    check(device, (5, 256), BF16, centred=True, margin=margin, out_dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize("width", SOME_WIDTHS)
def test_options(device, width):
    shape = (4, width)
    check(device, shape, BF16, weight_offset=1.0)
    check(device, shape, BF16, weight_offset=1.0, adds=True, eps=0.5)
    check(device, shape, torch.float16, weight_dtype=torch.float32, quant_scale=3.0)
    check(device, shape, BF16, centred=True, weight_dtype=torch.float32, eps=0.5)
    check(device, shape, BF16, centred=True, affine_terms=1, weight_offset=1.0)


@pytest.mark.parametrize("out_dtype", FLOAT8S, ids=str)
@pytest.mark.parametrize("width", SOME_WIDTHS)
def test_fp8_output(device, width, out_dtype):
    saturating = torch.tensor([1.5 / torch.finfo(out_dtype).max], device=device)
    check(device, (4, width), BF16, out_dtype=out_dtype, quant_scale=saturating, adds=True)
    check(device, (4, width), torch.float32, out_dtype=out_dtype, quant_scale=20.0)
    check(device, (4, width), torch.float16, out_dtype=out_dtype, quant_scale=0.3, centred=True)


@pytest.mark.parametrize("out_dtype", FLOAT8S, ids=str)
@pytest.mark.parametrize("width", [2**16, 2**16 + 1])
def test_fp8_rounding_of_every_float16(device, width, out_dtype):
    values = torch.arange(width).to(torch.int16).view(torch.float16).float()
    x = torch.zeros(1, width, device=device)
    out = poisoned(x.shape, out_dtype, device)
    octavo.layer_norm(x, x[0], values.to(device), out=out)
    largest = torch.finfo(out_dtype).max
    wanted = values.clamp(-largest, largest).to(out_dtype).float()
    torch.testing.assert_close(out[0].float().cpu(), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", SOME_WIDTHS)
@pytest.mark.parametrize("op", [octavo.rms_norm, octavo.layer_norm])
def test_in_place(device, op, width):
    x, residual = random((2, 9, width), BF16, device)
    weight = random(width, BF16, device)
    other_residual = residual.clone()
    wanted = op(x, weight, residual=other_residual)
    op(x, weight, residual=residual, out=x)
    assert same_bits(x, wanted)
    assert same_bits(residual, other_residual)


@pytest.mark.parametrize("width", SOME_WIDTHS)
def test_a_row_is_the_same_in_any_batch(device, width):
    x, weight = random((600, width), torch.float32, device), random(width, torch.float32, device)
    x[::2] = torch.nan
    assert same_bits(octavo.rms_norm(x[5:6], weight), octavo.rms_norm(x, weight)[5:6])


@pytest.mark.parametrize("width", [128, 1023, 4096])
def test_layer_norm_far_from_zero(device, width):
    x = random((3, width), torch.float32, device) + 1000
    weight = torch.ones(width, device=device)
    assert_rounded(octavo.layer_norm(x, weight), *reference.norm(x, weight, centred=True))


def test_zeros_and_the_largest_float16(device):
    x = torch.tensor([[0.0], [65504.0]], dtype=torch.float16, device=device).repeat(1, 4096)
    weight = random(4096, torch.float16, device)
    assert_rounded(octavo.rms_norm(x, weight), *reference.norm(x, weight))


@pytest.mark.parametrize("width", SOME_WIDTHS)
@pytest.mark.parametrize("count", [-1, 0, 3, 9])
def test_row_count(device, width, count):
    x, residual = random((2, 5, 3, width), BF16, device)
    weight, out = random(width, BF16, device), poisoned(x.shape, BF16, device)
    before = residual.clone()
    num_rows = torch.tensor([count], device=device)
    octavo.rms_norm(x, weight, residual=residual, out=out, num_rows=num_rows)
    live = max(count, 0)
    assert_rounded(out[:live], *reference.norm((x.double() + before)[:live], weight))
    assert is_poison(out[live:])
    assert same_bits(residual[live:], before[live:])


@pytest.mark.parametrize("shape", [(0, 64), (3, 0, 64), (3, 0)], ids=str)
def test_empty(device, shape):
    x, weight = random(shape, BF16, device), random(shape[-1], BF16, device)
    assert octavo.rms_norm(x, weight, residual=x.clone()).shape == shape
    assert octavo.layer_norm(x, weight, weight).shape == shape


@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 4096), 0), ((2, 77), 0), ((1, 2, 128), 1)], ids=str
)
def test_large_offsets(device, shape, axis):
    x, weight = far_apart(shape, device, axis), random(shape[-1], BF16, device)
    wanted = reference.norm(x, weight)
    assert_rounded(octavo.rms_norm(x, weight, out=x), *wanted)


def test_broadcast_input(device):
    x, weight = random((1, 64), BF16, device).expand(5, 64), random(64, BF16, device)
    assert_rounded(octavo.rms_norm(x, weight), *reference.norm(x, weight))
