"""Bad arguments to products, routing and the layer are refused by name, before any write."""

import dataclasses
import re

import pytest
import torch

import octavo
from gemm.reference import BF16, E4M3, FP16, block_scales, operand
from layers.tensors import is_poison, poisoned
from moe.reference import random_batch, random_experts


def on(device, arguments):
    return {k: v.to(device) if torch.is_tensor(v) else v for k, v in arguments.items()}


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape).to(dtype)


def refuses(op, message):
    kind = TypeError if re.search("dtype|be a tensor|be an", message) else ValueError
    return pytest.raises(kind, match=re.escape(f"{op}: {message}"))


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


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 0}, "top_k must be from 1 to 32, got 0"),
        ({"top_k": -1}, "top_k must be from 1 to 32, got -1"),
        ({"top_k": 2.0}, "top_k must be an int"),
        ({"num_groups": 16, "top_groups": 1, "top_k": 5}, "top_k must be from 1 to 4, got 5"),
        ({"num_groups": 5}, "num_groups must divide the 64 experts, got 5"),
        ({"num_groups": 4, "top_groups": 5}, "top_groups must be from 1 to 4, got 5"),
        ({"logits": zeros(2, 1025)}, "the experts of logits must be from 1 to 1024, got 1025"),
        ({"logits": zeros(64)}, "logits must have shape [*, *]"),
        ({"bias": zeros(63)}, "bias must have shape [64], got [63]"),
        ({"scoring": "tanh"}, "scoring must be one of softmax, sigmoid, got 'tanh'"),
        ({"scale": float("nan")}, "scale must be finite"),
        ({"out": (None, zeros(2, 3))}, "expert_weights must have shape [2, 2], got [2, 3]"),
    ],
)
def test_route(change, message):
    with refuses("route", message):
        octavo.route(**{"logits": zeros(2, 64), "top_k": 2} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": zeros(5, 32, dtype=FP16)}, "x must have dtype bfloat16, got float16"),
        ({"x": zeros(5, 31, dtype=BF16)}, "x must have shape [*, 32], got [5, 31]"),
        ({"x_scale": zeros(1)}, "x_scale must be left out for 16-bit values"),
        ({"expert_ids": zeros(4, 2, dtype=torch.int32)}, "expert_ids must have shape [5, *]"),
        ({"expert_ids": zeros(10, dtype=torch.int32)}, "expert_ids must have shape [5, *]"),
        ({"expert_ids": zeros(5, 33, dtype=torch.int32)}, "top_k must be from 1 to 32, got 33"),
        ({"expert_weights": zeros(5, 3)}, "expert_weights must have shape [5, 2], got [5, 3]"),
        ({"out": zeros(5, 32, dtype=FP16)}, "out must have dtype bfloat16, got float16"),
        ({"scratch": zeros(100, dtype=torch.uint8)}, "scratch must have at least"),
        ({"experts": ()}, "experts must be an Experts, got tuple"),
        ({"w1": zeros(4, 31, 32, dtype=BF16)}, "w1 must have an even number of rows"),
        ({"w1": zeros(0, 32, 32, dtype=BF16)}, "the experts of w1 must be from 1 to 1024, got 0"),
        ({"w2": zeros(4, 16, 32, dtype=BF16)}, "w2 must have shape [4, 32, 16], got [4, 16, 32]"),
        ({"w2": zeros(4, 32, 16, dtype=E4M3)}, "w2 must have dtype bfloat16"),
        ({"w1_bias": zeros(4, 16)}, "w1_bias must have shape [4, 32], got [4, 16]"),
        ({"activation": "relu_squared"}, "w2 must have shape [4, 32, 32]"),
        ({"activation": "swish"}, "activation must be one of silu, "),
        ({"activation": "gelu", "limit": zeros(4)}, "limit must be left out unless"),
        ({"alpha": zeros(3)}, "alpha must have shape [4], got [3]"),
        ({"inner_gain": zeros(4)}, "inner_gain must be left out for 16-bit experts"),
        ({"first": -1}, "first must be from 0 to"),
        ({"first": 4, "total": 7}, "total must be from 8 to"),
    ],
)
def test_fused_moe(change, message):
    experts, out = random_experts("bf16", 4, 32, 16, "cpu"), poisoned((5, 32), BF16, "cpu")
    x, ids, weights = random_batch(experts, 5, 2)
    fields = {k: v for k, v in change.items() if hasattr(experts, k)}
    good = {"x": x, "expert_ids": ids, "expert_weights": weights, "out": out}
    good["experts"] = dataclasses.replace(experts, **fields)
    with refuses("fused_moe", message):
        octavo.fused_moe(**good | {k: v for k, v in change.items() if k not in fields})
    assert is_poison(out)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["b", "b_scale", "bias", "out", "indptr"])
def test_a_tensor_left_on_the_host(name):
    b = operand((2, 16, 128), E4M3, "cpu")
    good = {"a": zeros(4, 128, dtype=BF16), "b": b, "b_scale": block_scales(b)}
    good |= {"bias": zeros(2, 16), "out": zeros(4, 16), "indptr": torch.arange(3)}
    with refuses("grouped_gemm", f"{name} must be on cuda:0, got cpu"):
        octavo.grouped_gemm(**on("cuda", good) | {name: good[name]})
