"""Dense and batched products against float64."""

import pytest
import torch

import octavo
from gemm.reference import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    assert_within,
    block_scales,
    blocks,
    operand,
    product,
    row_scales,
    scales,
)
from layers.tensors import Framed, far_apart, is_poison, poisoned, same_bits


def check(a, b, a_scale=None, b_scale=None, bias=None, dtype=BF16, margin=16):
    out = Framed((*a.shape[:-1], b.shape[-2]), dtype, a.device, margin)
    found = octavo.scaled_gemm(a, b, a_scale=a_scale, b_scale=b_scale, bias=bias, out=out.view)
    assert found is out.view
    assert_within(found, *product(a, b, a_scale, b_scale, bias))
    assert out.frame_is_intact()


def float8_operands(m, n, k, device):
    a, b = operand((m, k), E4M3, device), operand((n, k), E4M3, device)
    return a, b, row_scales(a), block_scales(b)


@pytest.mark.parametrize("m", [1, 7, 16, 33, 64, 65, 129, 300])
@pytest.mark.parametrize(("n", "k"), [(128, 128), (384, 1024), (200, 400), (8, 16), (576, 2176)])
def test_block_scales(device, m, n, k):
    check(*float8_operands(m, n, k, device))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 7168, 2048), (64, 2112, 7168), (256, 7168, 512), (2100, 4096, 1024)]
)
def test_model_shapes(m, n, k):
    check(*float8_operands(m, n, k, "cuda"))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 136, 72), (40, 256, 1024), (260, 264, 200)])
def test_16_bits(device, dtype, m, n, k):
    a, b = operand((m, k), dtype, device), operand((n, k), dtype, device)
    check(a, b, dtype=dtype)
    assert octavo.scaled_gemm(a, b).dtype == dtype


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("m", [5, 150])
def test_output_types_and_bias(device, dtype, m):
    check(*float8_operands(m, 264, 256, device), operand(264, dtype, device) * 9, dtype=dtype)


@pytest.mark.parametrize("m", [3, 131])
@pytest.mark.parametrize("a_form", ["tensor", "row", "block", "block, transposed"])
@pytest.mark.parametrize("b_form", ["tensor", "row", "row and block", "block, transposed"])
def test_forms_of_scales(device, m, a_form, b_form):
    a, b, _, _ = float8_operands(m, 264, 384, device)
    a_scale = {
        "tensor": scales((), device),
        "row": scales((m, 1), device),
        "block": scales((m, 3), device),
        "block, transposed": scales((3, m), device).T,
    }
    b_scale = {
        "tensor": scales(1, device),
        "row": scales((264, 1), device),
        "row and block": scales((264, 3), device),
        "block, transposed": scales((3, 3), device).T,
    }
    check(a, b, a_scale[a_form], b_scale[b_form])


@pytest.mark.parametrize(("a_type", "b_type"), [(E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)])
def test_e5m2(device, a_type, b_type):
    a, b = operand((20, 272), a_type, device), operand((40, 272), b_type, device)
    check(a, b, scales((), device), scales((), device))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_float8_code(device, dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(dtype)[:, None]
    one, unit = torch.ones(1, 1, device=device).to(dtype), torch.ones((), device=device)
    out = poisoned((256, 1), FP32, device)
    octavo.scaled_gemm(codes, one, a_scale=unit, b_scale=unit, out=out)
    torch.testing.assert_close(out, codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("m", [2, 70])
@pytest.mark.parametrize("scale_shape", [(), (5,)])
def test_batch_of_transposed_views(device, m, scale_shape):
    """As MLA absorbs its projections: heads are the batch, and lie within each token."""
    a = operand((m, 5, 128), E4M3, device).transpose(0, 1)
    b = operand((5, 264, 128), E4M3, device)
    a_scale, b_scale = scales(scale_shape, device), scales(scale_shape, device)
    out = poisoned((m, 5, 264), BF16, device).transpose(0, 1)
    octavo.scaled_gemm(a, b, a_scale=a_scale, b_scale=b_scale, out=out)
    assert_within(out, *product(a, b, a_scale, b_scale))


def test_batch_with_block_scales_and_bias(device):
    a, b = operand((3, 70, 256), E4M3, device), operand((3, 136, 256), E4M3, device)
    check(a, b, row_scales(a), block_scales(b), operand((3, 136), BF16, device))


def test_batch_that_shares_its_weights(device):
    b = operand((72, 64), BF16, device).expand(4, -1, -1)
    check(operand((4, 9, 64), BF16, device), b)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("shape", [(1, 512), (70, 400), (2, 33, 256)])
def test_quantises_16_bit_rows(device, dtype, shape):
    a = operand(shape, dtype, device)
    b = operand((*shape[:-2], 136, shape[-1]), E4M3, device)
    b_scale = block_scales(b)
    values, scale = octavo.quantize_fp8(a.flatten(0, -2))
    found = octavo.scaled_gemm(a, b, b_scale=b_scale)
    assert found.dtype == dtype
    assert_within(found, *product(values.view(shape), b, scale.unflatten(0, shape[:-1]), b_scale))


@pytest.mark.parametrize("dtype", [BF16, E4M3])
@pytest.mark.parametrize("margin", [1, 16])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (37, 131), (130, 259)])
def test_any_width_and_alignment(device, dtype, margin, n, k):
    a = Framed.random((67, k), dtype, device, margin).view
    b = Framed.random((n, k), dtype, device, margin).view
    check(a, b, *([row_scales(a), block_scales(b)] if dtype == E4M3 else []), margin=margin)


@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_weights_that_are_dense_along_n(device, dtype):
    a, b = operand((19, 272), dtype, device), operand((272, 144), dtype, device).T
    check(a, b, *([row_scales(a), block_scales(b)] if dtype == E4M3 else []))


def test_offsets_beyond_32_bits(device):
    check(far_apart((2, 64), device), operand((16, 64), BF16, device))
    check(operand((2, 8, 64), BF16, device), far_apart((2, 16, 64), device))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 128), (4, 0, 128), (4, 16, 0)])
def test_empty(device, m, n, k):
    check(*float8_operands(m, n, k, device), operand(n, BF16, device))
    b = operand((n, k), E4M3, device)
    found = octavo.scaled_gemm(operand((m, k), BF16, device), b, b_scale=block_scales(b))
    assert found.shape == (m, n)
    assert not found.any()


@pytest.mark.parametrize(("m", "live"), [(8, 0), (8, 3), (200, 131), (200, 999)])
def test_row_count_leaves_later_rows_alone(device, m, live):
    a, b, a_scale, b_scale = float8_operands(m, 136, 256, device)
    a[live:] = poisoned(a[live:].shape, E4M3, device)
    a_scale[live:] = torch.nan
    out, count = poisoned((m, 136), BF16, device), torch.tensor([live], device=device)
    octavo.scaled_gemm(a, b, a_scale=a_scale, b_scale=b_scale, out=out, num_rows=count)
    assert_within(out[:live], *product(a[:live], b, a_scale[:live], b_scale))
    assert is_poison(out[live:])


@pytest.mark.parametrize("m", [4, 140])
def test_repeats_its_bits(device, m):
    a, b, a_scale, b_scale = float8_operands(m, 256, 4096, device)
    first, *others = (octavo.scaled_gemm(a, b, a_scale=a_scale, b_scale=b_scale) for _ in range(3))
    assert all(same_bits(first, other) for other in others)


@pytest.mark.parametrize("m", [16, 144])
@pytest.mark.parametrize("signed", [True, False])
def test_error_of_a_long_sum(device, record_property, m, signed):
    """Sums kept in the tensor cores' own precision would drift by percents when terms agree."""
    k = 16384
    x, w = torch.randn(m, k, device=device), torch.randn(256, k, device=device)
    x, w = (x, w) if signed else (x.abs(), w.abs())
    (a, a_scale), (b, b_scale) = octavo.quantize_fp8(x), octavo.quantize_fp8(w, square=True)
    assert a_scale.shape == (m, blocks(k))
    found = octavo.scaled_gemm(a, b, a_scale=a_scale, b_scale=b_scale).double()
    exact, unquantised = product(a, b, a_scale, b_scale)[0], x.double() @ w.double().T
    of_summing = float((found - exact).norm() / exact.norm())
    in_all = float((found - unquantised).norm() / unquantised.norm())
    record_property("errors", (of_summing, in_all))
    # Rounding to bfloat16 alone gives up to 0.0023, and two e4m3 operands 0.037.
    assert of_summing < 0.003
    assert in_all < 0.04
