"""Each bad argument is refused by name, before anything is written."""

import math
import re

import pytest
import torch

import octavo
from layers.tensors import is_poison, poisoned
from octavo import Rotary


def t(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def ids(*shape):
    return t(*shape, dtype=torch.int32)


def f32(*shape):
    return t(*shape, dtype=torch.float32)


def written(*shape):
    return poisoned(shape, torch.bfloat16, "cpu")


def refused(op, good, bad, error, message):
    with pytest.raises(error, match=f"^{op}: " + re.escape(message)):
        getattr(octavo, op)(**{**good, **bad})
    for name in ("out", "residual", "kv_cache"):
        assert all(is_poison(part) for part in good.get(name, ()))


NORM_CASES = [
    ({"x": None}, TypeError, "x must be a tensor"),
    ({"x": 1.0, "out": None}, TypeError, "x must be a tensor"),
    ({"x": ids(4, 8)}, TypeError, "x must have dtype bfloat16, float16 or float32, got int32"),
    ({"x": t()}, ValueError, "x must have an axis"),
    ({"x": t(4, 16)[:, ::2]}, ValueError, "x must have a last stride of 1, got 2"),
    ({"x": t(1, 8).expand(2**28 + 1, 8)}, ValueError, "x must have at most 268435456 rows"),
    ({"x": t(2, 3, 4, 8)[:, :, :2], "out": None}, ValueError, "x must have middle axes that"),
    ({"weight": None}, TypeError, "weight must be a tensor"),
    ({"weight": t(9)}, ValueError, "weight must have shape [8], got [9]"),
    ({"weight": t(8).half()}, TypeError, "weight must have dtype bfloat16 or float32"),
    ({"out": t(3, 8)}, ValueError, "out must have shape [4, 8], got [3, 8]"),
    ({"out": f32(4, 8)}, TypeError, "out must have dtype bfloat16, float8_e4m3fn or float8_e5m2"),
    ({"out": t(1, 8).expand(4, 8)}, ValueError, "out must have no broadcast axis"),
    ({"residual": t(4, 9)}, ValueError, "residual must have shape [4, 8], got [4, 9]"),
    ({"residual": f32(4, 8)}, TypeError, "residual must have dtype bfloat16, got float32"),
    (dict.fromkeys(["out", "residual"], t(4, 8)), ValueError, "out must not be the residual"),
    ({"eps": -1.0}, ValueError, "eps must be at least 0, got -1"),
    ({"eps": f32(1)}, TypeError, "eps must be a number, got a tensor"),
    ({"weight_offset": math.nan}, ValueError, "weight_offset must be finite"),
    ({"quant_scale": 0.0}, ValueError, "quant_scale must be positive, got 0"),
    ({"quant_scale": f32(2)}, ValueError, "quant_scale must have one element"),
    ({"quant_scale": t(1)}, TypeError, "quant_scale must have dtype float32"),
    ({"num_rows": ids(2)}, ValueError, "num_rows must have one element"),
]


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize(("bad", "error", "message"), NORM_CASES)
def test_norms(op, bad, error, message):
    good = {"x": t(4, 8), "weight": t(8), "residual": written(4, 8), "out": written(4, 8)}
    refused(op, good, bad, error, message)


def test_bias():
    good = {"x": t(4, 8), "weight": t(8), "out": written(4, 8)}
    refused("layer_norm", good, {"bias": f32(8)}, TypeError, "bias must have dtype bfloat16")
    refused("layer_norm", good, {"bias": t(4)}, ValueError, "bias must have shape [8]")


@pytest.mark.parametrize("op", ["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"])
@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"x": t(4, 17)}, ValueError, "x must have a last axis of even length, got shape [4, 17]"),
        ({"x": t(), "out": None}, ValueError, "x must have an axis"),
        ({"x": [1, 2], "out": None}, TypeError, "x must be a tensor, got list"),
        ({"out": t(4, 16)}, ValueError, "out must have shape [4, 8], got [4, 16]"),
        ({"quant_scale": math.inf}, ValueError, "quant_scale must be finite"),
    ],
)
def test_activations(op, bad, error, message):
    refused(op, {"x": t(4, 16), "out": written(4, 8)}, bad, error, message)


ROPE_CASES = [
    ({"q": t(4, 24)}, ValueError, "q must have 3 axes when head_dim is not given"),
    (
        {"q": t(4, 20), "head_dim": 8},
        ValueError,
        "q must have 3 axes, or shape [tokens, heads * 8]",
    ),
    ({"head_dim": 4}, ValueError, "q must have shape [4, *, 4], got [4, 3, 8]"),
    ({"head_dim": 0}, ValueError, "head_dim must be from 1 to"),
    ({"k": t(5, 2, 8)}, ValueError, "k must have shape [4, *, 8], got [5, 2, 8]"),
    ({"k": f32(4, 2, 8)}, TypeError, "k must have dtype bfloat16, got float32"),
    ({"positions": ids(3)}, ValueError, "positions must have shape [4], got [3]"),
    ({"positions": f32(4)}, TypeError, "positions must have dtype int32 or int64"),
    ({"q_norm": t(24)}, ValueError, "q_norm must have shape [8], got [24]"),
    ({"k_scale": -1.0}, ValueError, "k_scale must be positive"),
    ({"rotary": f32(9, 8)}, TypeError, "rotary must be an octavo.Rotary, got Tensor"),
    ({"rotary": Rotary()}, ValueError, "rotary must have a table or theta"),
    ({"rotary": Rotary(table=t(9, 8))}, TypeError, "table must have dtype float32"),
    (
        {"rotary": Rotary(table=f32(9, 10))},
        ValueError,
        "the rotary dim must be from 0 to 8, got 10",
    ),
    ({"rotary": Rotary(table=f32(9, 8), dim=4)}, ValueError, "table must have shape [*, 4]"),
    ({"rotary": Rotary(table=f32(9, 8), scale=2)}, ValueError, "theta, scale and llama3 must be"),
    ({"rotary": Rotary(theta=1e4, dim=5)}, ValueError, "the rotary dim must be even, got 5"),
    ({"rotary": Rotary(theta=0)}, ValueError, "theta must be positive"),
    ({"rotary": Rotary(theta=1e4, scale=0)}, ValueError, "scale must be positive"),
    ({"rotary": Rotary(theta=1e4, llama3=(1, 4))}, TypeError, "llama3 must be three numbers"),
    ({"rotary": Rotary(theta=1e4, llama3=(4, 1, 9))}, ValueError, "high_freq_factor must be at"),
]


def rope_arguments():
    return {"q": t(4, 3, 8), "k": t(4, 2, 8), "positions": ids(4), "rotary": Rotary(theta=1e4)}


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        *ROPE_CASES,
        ({"indptr": ids(4)}, ValueError, "indptr must have shape [5], got [4]"),
        ({"out": t(4, 3, 8)}, TypeError, "out must be a pair"),
        ({"out": (None, t(4, 3, 8))}, ValueError, "k_out must have shape [4, 2, 8]"),
    ],
)
def test_rope(bad, error, message):
    good = {**rope_arguments(), "out": (written(4, 3, 8), written(4, 2, 8))}
    refused("rope", good, bad, error, message)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        *ROPE_CASES,
        ({"v": t(4, 3, 8)}, ValueError, "v must have shape [4, 2, 8], got [4, 3, 8]"),
        ({"kv_cache": t(5, 2, 4, 1, 8)}, ValueError, "kv_cache must have 2 heads of 8, got 1 of 8"),
        ({"kv_cache": f32(5, 2, 4, 2, 8)}, TypeError, "kv_cache must have dtype bfloat16, float8"),
        ({"slots": ids(5)}, ValueError, "slots must have shape [4], got [5]"),
        ({"slots": None}, TypeError, "slots or batch_indices must be a tensor"),
        ({"page_table": ids(1, 1)}, ValueError, "page_table must be left out"),
    ],
)
def test_rope_append_kv(bad, error, message):
    good = {**rope_arguments(), "v": t(4, 2, 8), "slots": ids(4)}
    good.update(out=written(4, 3, 8), kv_cache=written(5, 2, 4, 2, 8))
    refused("rope_append_kv", good, bad, error, message)


@pytest.mark.gpu
def test_devices_must_agree():
    good = {"x": t(4, 8).cuda(), "weight": t(8).cuda(), "out": written(4, 8).cuda()}
    refused("rms_norm", good, {"weight": t(8)}, ValueError, "weight must be on cuda:0, got cpu")
    refused("rms_norm", good, {"quant_scale": f32(1)}, ValueError, "quant_scale must be on cuda:0")
    refused("rope", rope_arguments(), {"k": t(4, 2, 8).cuda()}, ValueError, "k must be on cpu")
