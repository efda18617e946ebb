"""FP8 queries and outputs, which are converted around the kernels."""

import pytest
import torch

from attention.batch import captured
from attention.cases import both_halves, head_scales, make
from attention.reference import FLOAT8S

E4M3 = torch.float8_e4m3fn
both_formats = pytest.mark.parametrize("fp8", FLOAT8S, ids=["e4m3", "e5m2"])


@both_formats
@pytest.mark.parametrize("cache_dtype", [None, E4M3], ids=["wide", "narrow"])
@both_halves
def test_fp8_queries(device, fp8, cache_dtype, dtype):
    batch = make(device, "mixed", dtype=dtype, cache_dtype=cache_dtype)
    batch.q = batch.q.to(fp8)
    batch.verify(out_dtype=dtype, scale=0.05)


@both_formats
@pytest.mark.parametrize("narrow_input", [False, True])
@pytest.mark.parametrize("out_scale", [1.0, 1e5])
def test_fp8_output_rounds_and_saturates(device, fp8, narrow_input, out_scale):
    batch = make(device, "mixed", cache_dtype=fp8 if narrow_input else None)
    batch.q = batch.q.to(fp8 if narrow_input else batch.q.dtype)
    batch.verify(out_dtype=fp8, out_scale=out_scale)


def test_strided_queries_and_narrower_values_in_one_call(device):
    batch = make(device, "mixed", dim=72, dim_v=40, cache_dtype=E4M3)
    batch.q = torch.cat([batch.q[..., :3], batch.q], -1).to(E4M3)[..., 3:]
    scale = head_scales(batch)
    batch.attend(out_dtype=E4M3, out_scale=scale).check(batch.expected(out_scale=scale))


def test_the_default_output_of_fp8_queries_is_bfloat16(device):
    batch = make(device, "mixed", cache_dtype=E4M3)
    batch.q = batch.q.to(E4M3)
    out = batch.planned().run(batch.q, batch.kv)
    assert out.dtype == torch.bfloat16
    batch.expected().check(out)


@pytest.mark.gpu
def test_in_a_graph():
    batch = make("cuda", "mixed", cache_dtype=E4M3)
    batch.q = batch.q.to(E4M3)
    attn = batch.planned()
    with captured() as graph:
        result = batch.run(attn, E4M3)
    batch.q.copy_(torch.randn(batch.q.shape))
    graph.replay()
    result.check(batch.expected())
