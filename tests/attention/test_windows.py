"""Sliding windows. Pages behind them hold NaN and have the id -1."""

import pytest

from attention.batch import Batch, captured, raises_fault
from attention.cases import (
    both_kernels,
    both_masks,
    every_batch,
    every_kind,
    make,
    reach,
    verify_local,
)


@every_batch
def test_window(device, kind, keys):
    verify_local(make(device, kind, keys), window_left=reach(device, kind))


@both_kernels
@pytest.mark.parametrize("window_left", [0, 1, 15, 16, 127, 128, 299, 2**31 - 1, -1])
def test_sizes_either_side_of_a_page_and_a_tile(device, kind, window_left):
    verify_local(make(device, kind), window_left=window_left)


@every_kind
def test_a_window_without_causality_bounds_only_the_left(device, kind):
    verify_local(make(device, kind), False, window_left=reach(device, kind))


@pytest.mark.parametrize("page_size", [5, 8, 24, 256])
def test_page_sizes(device, page_size):
    verify_local(make(device, "mixed", page_size=page_size), window_left=40)


@pytest.mark.parametrize("heads", [(2, 2), (7, 1), (64, 8), (34, 2)], ids=str)
def test_head_ratios(device, heads):
    batch = Batch(device, [1, 16, 2, 140], [400, 333, 131, 300], heads=heads, dim=64)
    verify_local(batch, window_left=127)


@every_kind
@pytest.mark.parametrize(("planned", "given"), [(None, 50), (50, -1), (10, 200)], ids=str)
def test_run_overrides_the_planned_window(device, kind, planned, given):
    batch = make(device, kind).free_pages_behind(given)
    result = batch.run(batch.planned(window_left=planned), window_left=given)
    result.check(batch.expected(window_left=given))


@both_masks
def test_the_one_call_form(device, causal):
    batch = make(device, "mixed").free_pages_behind(100)
    batch.attend(causal, window_left=100).check(batch.expected(causal, window_left=100))


@pytest.mark.parametrize("q_len", [1, 40], ids=["decode", "prefill"])
def test_a_freed_page_within_the_window_is_a_fault(device, q_len):
    batch = Batch(device, [q_len, q_len], [100, 320 + q_len]).free_pages_behind(64)
    attn = batch.planned(window_left=65)
    with raises_fault(device, "request 1: each page id must be from 0 to .* got -1"):
        batch.run(attn)
    batch.run(attn, window_left=64).check(batch.expected(window_left=64))


@pytest.mark.gpu
def test_a_captured_run_follows_the_window_of_a_later_plan():
    batch = make("cuda", "mixed")
    attn = batch.planned()
    with captured() as graph:
        result = batch.run(attn)
    for window_left in (None, 500, 30):
        attn.plan(
            **batch.free_pages_behind(window_left).indices, causal=True, window_left=window_left
        )
        graph.replay()
        result.check(batch.expected(window_left=window_left))
