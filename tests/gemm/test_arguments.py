"""Bad arguments to products and the quantiser are refused by name, before any write."""

import pytest
import torch

import octavo
from gemm.reference import BF16, E4M3, block_scales, operand
from gemm.refusals import refuses, zeros
from layers.tensors import is_poison, poisoned


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": zeros(256, dtype=E4M3)}, "a must have 2 or 3 axes, got shape [256]"),
        ({"a": zeros(4, 128, dtype=E4M3)}, "a must have the 256 columns of b, got shape [4, 128]"),
        ({"a": zeros(4, 256)}, "a must have dtype bfloat16, float16, float8_e4m3fn or"),
        ({"a": zeros(256, 4, dtype=E4M3).T}, "a must have a last stride of 1, got 4"),
        ({"a": zeros(2, 4, 256, dtype=E4M3)}, "b must have shape [2, *, *], got [200, 256]"),
        ({"a": None}, "a must be a tensor"),
        ({"b": zeros(200, 256, dtype=BF16), "b_scale": None}, "a must have dtype bfloat16, got"),
        ({"b": zeros(200, 256, dtype=BF16)}, "b_scale must be left out for 16-bit values"),
        ({"b": zeros(200, 256, dtype=torch.uint8)}, "b must have dtype"),
        ({"a_scale": zeros(2, 4)}, "a_scale must have one element, or shape [1 or 4, 1 or 2], got"),
        (
            {"b_scale": zeros(3, 2)},
            "b_scale must have one element, or shape [1 or 2 or 200, 1 or 2]",
        ),
        ({"b_scale": zeros(2, 2, dtype=BF16)}, "b_scale must have dtype float32, got bfloat16"),
        ({"bias": zeros(199)}, "bias must have shape [200], got [199]"),
        ({"out": zeros(4, 201)}, "out must have shape [4, 200], got [4, 201]"),
        ({"out": zeros(4, 200, dtype=E4M3)}, "out must have dtype"),
        ({"num_rows": zeros(2, dtype=torch.int32)}, "num_rows must have one element"),
    ],
)
def test_scaled_gemm(change, message):
    out = poisoned((4, 200), BF16, "cpu")
    good = {"a": zeros(4, 256, dtype=E4M3), "b": zeros(200, 256, dtype=E4M3), "out": out}
    with refuses("scaled_gemm", message):
        octavo.scaled_gemm(**good | {"a_scale": zeros(4, 2), "b_scale": zeros(2, 2)} | change)
    assert is_poison(out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indptr": None}, "indptr must be a tensor"),
        ({"indptr": torch.arange(3)}, "indptr must have shape [4], got [3]"),
        ({"indptr": zeros(4)}, "indptr must have dtype int32 or int64"),
        ({"lengths": torch.arange(3)}, "indptr must be left out when there are lengths"),
        ({"weight_indices": torch.arange(2)}, "indptr must have shape [3], got [4]"),
        ({"b": zeros(8, 16, dtype=BF16)}, "b must have shape [*, *, *]"),
        ({"bias": zeros(8)}, "bias must have shape [3, 8]"),
    ],
)
def test_grouped_gemm(change, message):
    good = {"a": zeros(4, 16, dtype=BF16), "b": zeros(3, 8, 16, dtype=BF16)}
    with refuses("grouped_gemm", message):
        octavo.grouped_gemm(**good | {"indptr": torch.arange(4)} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": zeros(4)}, "x must have shape [*, *], got [4]"),
        ({"x": zeros(4, 8, dtype=E4M3)}, "x must have dtype"),
        ({"out": (None, zeros(1, 1))}, "scales must have shape [4, 1], got [1, 1]"),
        ({"out": (None, zeros(1, 1).expand(4, 1))}, "scales must have no broadcast axis"),
        ({"x": zeros(1, 1).expand(2**24 + 1, 1)}, "x must have at most 16777216 rows"),
    ],
)
def test_quantize_fp8(change, message):
    with refuses("quantize_fp8", message):
        octavo.quantize_fp8(**{"x": zeros(4, 8)} | change)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["b", "b_scale", "bias", "out", "indptr"])
def test_a_tensor_left_on_the_host(name):
    b = operand((2, 16, 128), E4M3, "cpu")
    good = {"a": zeros(4, 128, dtype=BF16), "b": b, "b_scale": block_scales(b)}
    good |= {"bias": zeros(2, 16), "out": zeros(4, 16), "indptr": torch.arange(3)}
    on_gpu = {key: tensor.cuda() for key, tensor in good.items()}
    with refuses("grouped_gemm", f"{name} must be on cuda:0, got cpu"):
        octavo.grouped_gemm(**on_gpu | {name: good[name]})
