"""Prefill from one tile to the next: runs of small pages, many short items, jumps in the logits."""

import pytest
import torch

from attention.batch import Batch, Outputs, sized
from attention.cases import both_halves

FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    "form",
    [
        {"page_size": 1},
        {"page_size": 1, "index_dtype": torch.int64, "dim": 64, "dtype": torch.float16},
        {"page_size": 1, "storage": "joint", "dim": 256},
        {"page_size": 1, "cache_dtype": FP8},
        {"page_size": 4},
        {"page_size": 4, "layout": "HND"},
        {"page_size": 300, "dim": 96},
    ],
    ids=lambda form: "-".join(map(str, form.values())),
)
def test_pages_that_lie_in_runs(device, form):
    """Some tiles lie within a run of pages, and some span two."""
    run = max(333 // form["page_size"], 1)
    Batch(device, [40, 9], [1100, 700], run=run, **form).verify()


@pytest.mark.parametrize("key", [0, 1, 77, 127])
def test_one_stray_page_in_a_run(device, key):
    batch = Batch(device, [20], [400], page_size=1, run=1000)
    table = batch.indices["page_table"]
    page = int(table[0, 128 + key])
    for side in batch.kv:
        side[0] = side[page]
        side[page] = torch.nan
    table[0, 128 + key] = 0
    batch.verify()


@pytest.mark.parametrize("page_size", [16, 1])
@pytest.mark.parametrize(
    ("heads", "dim"), [((2, 2), 128), ((7, 1), 128), ((17, 1), 64), ((4, 1), 256)], ids=str
)
def test_many_short_requests_without_an_lse(device, heads, dim, page_size):
    """Each worker takes many items, few of which fill their tile."""
    lens = [17 + 37 * i % 150 for i in range(sized(device, gpu=700, cpu=6))]
    batch = Batch(device, lens, lens, heads=heads, dim=dim, page_size=page_size)
    result = Outputs(batch.q)
    batch.planned().run(batch.q, batch.kv, out=result.out, out_scale=0.5)
    batch.expected(out_scale=0.5).check(result.out)
    result.check_guards()


@both_halves
@pytest.mark.parametrize("key", [3, 300])
def test_a_logit_far_above_those_of_later_keys(device, dtype, key):
    """Each row has a jump of another height, up to beyond the range of float32."""
    batch = Batch(device, [120], [800], heads=(4, 1), dtype=dtype, page_size=None)
    batch.q[..., 0] = torch.linspace(0, 100, 480, device=device).view(120, 4)
    batch.keys[..., 0] = 0
    batch.keys[key, :, 0] = 128**0.5
    batch.values *= 2.0**60 if dtype == torch.bfloat16 else 1000
    batch.kv = batch.keys, batch.values
    batch.verify(batch_invariant=True)
