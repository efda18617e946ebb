"""The FP8 quantiser."""

import pytest
import torch

import octavo
from gemm.reference import BF16, E4M3, FP16, FP32, blocks, widened
from layers.tensors import Framed, is_poison, poisoned


def check(x, values, scales, square=False):
    rows, columns = x.shape
    height = 128 if square else 1
    padded = torch.nn.functional.pad(x.double(), (0, -columns % 128, 0, -rows % height))
    largest = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, height)).abs().amax((1, 3))
    wanted = (largest / 448).clamp(min=2**-126)
    torch.testing.assert_close(scales.double(), wanted, rtol=2**-22, atol=0)
    # The nearest code, or either one where float32 cannot tell.
    ratio = x.double() / widened(torch.ones_like(x), scales)
    ends = [(ratio * (1 + e)).float().to(E4M3).float() for e in (-(2**-21), 2**-21)]
    assert ((values.float() == ends[0]) | (values.float() == ends[1])).all()


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("square", [False, True])
@pytest.mark.parametrize("shape", [(1, 128), (33, 1024), (260, 200), (5, 3)])
def test_values_and_scales(device, dtype, square, shape):
    x = (torch.randn(shape) * torch.randn(shape[0], 1).exp()).to(dtype).to(device)
    values, scales = octavo.quantize_fp8(x, square=square)
    assert values.dtype == E4M3
    check(x, values, scales, square)


@pytest.mark.parametrize("margin", [1, 16])
@pytest.mark.parametrize("square", [False, True])
def test_strided_tensors(device, margin, square):
    x = Framed.random((130, 272), BF16, device, margin).view
    values = Framed(x.shape, E4M3, device, margin)
    scales = Framed((blocks(130) if square else 130, 3), FP32, device, margin)
    octavo.quantize_fp8(x, square=square, out=(values.view, scales.view))
    check(x, values.view, scales.view, square)
    assert values.frame_is_intact()
    assert scales.frame_is_intact()


@pytest.mark.parametrize("size", [0.0, 1e-37, 1e-23, 1e37])
def test_extreme_blocks_stay_finite(device, size):
    x = torch.randn(3, 256, device=device) * size
    check(x, *octavo.quantize_fp8(x))


def test_nan_stays_in_its_place(device):
    x = torch.randn(2, 256, device=device)
    x[0, 5] = torch.nan
    values, scales = octavo.quantize_fp8(x)
    assert torch.equal(values.float().isnan(), x.isnan())
    check(x.nan_to_num(), values.float().nan_to_num(), scales)


def test_row_count(device):
    x = torch.randn(40, 256, device=device)
    values, scales = poisoned(x.shape, E4M3, device), poisoned((40, 2), FP32, device)
    octavo.quantize_fp8(x, out=(values, scales), num_rows=torch.tensor(17, device=device))
    check(x[:17], values[:17], scales[:17])
    assert is_poison(values[17:])
    assert is_poison(scales[17:])


@pytest.mark.parametrize("shape", [(0, 128), (3, 0)])
def test_empty(device, shape):
    values, scales = octavo.quantize_fp8(torch.empty(shape, device=device))
    assert (values.shape, scales.shape) == (shape, (shape[0], blocks(shape[1])))
