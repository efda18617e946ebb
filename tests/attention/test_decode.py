"""Batches of decodes alone: how a GPU's blocks share them, with a plan and without one."""

import numpy as np
import pytest
import torch

import octavo
from attention.batch import Batch, Outputs, captured, raises_fault
from attention.cases import (
    BAD_LENGTHS,
    KV_LENS_TO_SPOIL,
    TABLES,
    TUNED,
    head_scales,
    random_trees,
    sinks,
    sizes,
    spoiled,
)

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")


def uneven(requests, longest=3000):
    """Query and key lengths, some 0. One request is long enough to be cut into many parts."""
    random = np.random.default_rng(requests)
    kv_lens = random.integers(0, 150, requests)
    kv_lens[requests // 3] = longest
    return random.choice([0, 1, 1, 1, 1, 2], requests).clip(kv_lens == longest), kv_lens


def both_forms(batch, **options):
    """The one-call form cuts the work as a plan does, so the bits are the same."""
    options["max_query_len"] = 2
    batch.attend(**options).check_same_bits(batch.verify(**options))


@pytest.mark.parametrize("size", TUNED)
@pytest.mark.parametrize("requests", [3, 40, 80, 170])
def test_more_requests_get_fewer_warps_each(size, requests):
    q_lens, kv_lens = uneven(requests)
    both_forms(Batch(GPU, q_lens, kv_lens, heads=(24, 8), rows=sum(q_lens) + 2, **sizes(size)))


@pytest.mark.parametrize("heads", [(8, 1), (6, 3), (20, 20), (14, 7)], ids=str)
@pytest.mark.parametrize(("requests", "length"), [(1, 5000), (5, 700), (70, 200), (300, 40)])
def test_requests_of_about_one_length(heads, requests, length):
    both_forms(Batch(GPU, [1] * requests, length - np.arange(requests) % 3, heads=heads))


@pytest.mark.parametrize(("page_size", "table"), TABLES)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_every_form_of_lengths(page_size, table, index_dtype):
    form = {"page_size": page_size, "table": table, "index_dtype": index_dtype}
    both_forms(Batch(GPU, *uneven(9), **form))


@pytest.mark.parametrize("requests", [9, 80])
@pytest.mark.parametrize("cache_dtype", [None, torch.float8_e4m3fn], ids=["bf16", "fp8"])
def test_options(requests, cache_dtype):
    batch = Batch(GPU, *uneven(requests), heads=(32, 8), cache_dtype=cache_dtype)
    both_forms(batch, draft_mask=random_trees(batch), soft_cap=5.0)
    batch.free_pages_behind(900)
    both_forms(batch, window_left=900, sinks=sinks(batch), k_scale=head_scales(batch))


@pytest.mark.parametrize(("group", "longest"), [(4, 5), (4, 8), (8, 4), (7, 3), (2, 16), (5, 5)])
def test_drafts_of_up_to_two_tiles(group, longest):
    """Their packs are narrower, so that they are decoded all the same."""
    q_lens = [longest, 1, longest - 1, 0, longest]
    batch = Batch(GPU, q_lens, [3000, 40, 500, 7, longest], heads=(2 * group, 2))
    options = {"max_query_len": longest, "sinks": sinks(batch)}
    batch.attend(**options).check_same_bits(batch.verify(**options))
    batch.verify(draft_mask=random_trees(batch), **options)


@pytest.mark.parametrize("fill", [0, 1, 0xFF, None])
def test_one_call_merges_in_dirty_scratch(fill):
    batch = Batch(GPU, [1, 1], [20000, 3000], heads=(4, 1))
    scratch = torch.randint(256, (32 << 20,), dtype=torch.uint8, device=GPU)
    if fill is not None:
        scratch.fill_(fill)
    first = batch.attend(max_query_len=1, scratch=scratch)
    first.check(batch.expected())
    batch.attend(max_query_len=1, scratch=scratch).check_same_bits(first)


@pytest.mark.parametrize("kilobytes", [400, 1000, 3000])
def test_one_call_in_little_scratch(kilobytes):
    batch = Batch(GPU, *uneven(80), heads=(16, 8))
    memory = torch.randint(256, (4 << 20,), dtype=torch.uint8, device=GPU)
    size = kilobytes << 10
    tail = memory[size:].clone()
    batch.attend(max_query_len=2, scratch=memory[:size]).check(batch.expected())
    assert torch.equal(memory[size:], tail)


@pytest.mark.parametrize("case", BAD_LENGTHS)
def test_one_call_reports_bad_lengths(case):
    options, name, index, value, victims = BAD_LENGTHS[case]
    batch = Batch(GPU, [1, 2, 1, 2, 2], KV_LENS_TO_SPOIL, **options)
    with raises_fault(GPU, f"^attend: request {victims[0]}: "):
        result = batch.attend(max_query_len=2, **spoiled(batch, name, index, value))
    result.check(batch.expected(), unspecified=victims)


@pytest.mark.parametrize(
    ("index", "value"), [(0, 1), (0, -1), (5, 3), (3, 0), (2, 1 << 30), (5, 9)]
)
def test_one_call_reports_bad_query_offsets(index, value):
    batch = Batch(GPU, [1, 2, 1, 2, 2], KV_LENS_TO_SPOIL)
    with raises_fault(GPU, r"^attend: request \d: "):
        result = batch.attend(max_query_len=4, **spoiled(batch, "qo_indptr", index, value))
    assert result.out.isfinite().all()
    result.check_guards()


def test_a_run_that_starts_while_its_plan_is_being_replaced():
    """The kernel guesses its work from the plan that it finds, before it waits for the new one."""
    batches = [Batch(GPU, *uneven(requests), heads=(16, 8)) for requests in (80, 3, 40, 4, 4, 80)]
    attn = batches[0].attention(max_query_len=2)
    results = [Outputs(batch.q) for batch in batches]
    with captured() as graph:
        for batch, result in zip(batches, results, strict=True):
            attn.plan(**batch.indices, causal=True)
            attn.run(batch.q, batch.kv, out=result.out, lse=result.lse)
    graph.replay()
    octavo.check()
    for batch, result in zip(batches, results, strict=True):
        result.check(batch.expected())
