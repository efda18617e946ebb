"""A logit for each head that joins the denominator and has no value."""

import math

import pytest
import torch

from attention.batch import Batch
from attention.cases import both_kernels, every_batch, every_kind, make, sinks


@every_batch
def test_sinks(device, kind, keys):
    batch = make(device, kind, keys)
    batch.verify(sinks=sinks(batch))


@every_kind
def test_extreme_sinks(device, kind):
    values = torch.tensor([-math.inf, -1e4, -100, 0, 20, 100, 1e4, 5], device=device)
    make(device, kind).verify(sinks=values)


@both_kernels
def test_sinks_are_not_scaled(device, kind):
    batch = make(device, kind)
    strided = sinks(batch).repeat_interleave(3)[::3]
    batch.verify(sinks=strided, scale=0.3, k_scale=0.5, out_scale=-2.0, lse_base2=True)


@pytest.mark.parametrize("q_len", [1, 2, 40], ids=["decode", "decode2", "prefill"])
@pytest.mark.parametrize("heads", [(64, 8), (34, 2)], ids=str)
def test_the_layers_of_gpt_oss(device, heads, q_len):
    batch = Batch(device, [q_len] * 2, [400, 150], heads=heads, dim=64).free_pages_behind(127)
    batch.verify(sinks=sinks(batch), window_left=127)
