"""Scales as numbers and as tensors on the device, for all heads or for each."""

import pytest
import torch

from attention.batch import captured, raises_fault
from attention.cases import both_kernels, every_kind, head_scales, make

NAMES = ["scale", "k_scale", "v_scale", "out_scale"]


@both_kernels
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("form", ["number", "tensor", "heads"])
def test_one_scale(device, kind, name, form):
    batch = make(device, kind)
    heads = (head_scales(batch) / 4).repeat_interleave(2)[::2]
    batch.verify(**{name: {"number": 0.3, "tensor": heads[1], "heads": heads}[form]})


@every_kind
@pytest.mark.parametrize("soft_cap", [None, 4.0], ids=["plain", "soft_cap"])
def test_all_scales(device, kind, soft_cap):
    batch = make(device, kind, heads=(12, 3))
    scales = {name: head_scales(batch) for name in NAMES}
    batch.verify(**scales | {"scale": scales["scale"] / 10}, soft_cap=soft_cap)


@both_kernels
def test_a_scale_of_zero_on_the_device_weighs_all_keys_alike(device, kind):
    make(device, kind).verify(k_scale=torch.tensor([0.0, 1.0], device=device))


@both_kernels
def test_a_negative_scale_on_the_device_is_a_fault(device, kind):
    batch = make(device, kind)
    with raises_fault(device, "KV head 1: "):
        batch.run(batch.planned(), k_scale=torch.tensor([1.0, -1.0], device=device))


@pytest.mark.gpu
def test_a_graph_reads_the_scales_at_each_replay():
    batch = make("cuda", "mixed")
    attn, scales = batch.planned(), {name: head_scales(batch) for name in ("k_scale", "v_scale")}
    with captured() as graph:
        result = batch.run(attn, **scales)
    for scale in scales.values():
        scale.copy_(head_scales(batch))
    graph.replay()
    result.check(batch.expected(**scales))
