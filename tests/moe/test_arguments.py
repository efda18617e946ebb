"""Bad arguments to routing and the layer are refused by name, before any write."""

import dataclasses

import pytest
import torch

import octavo
from gemm.reference import BF16, E4M3, FP16
from gemm.refusals import refuses, zeros
from layers.tensors import is_poison, poisoned
from moe.reference import random_batch, random_experts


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
