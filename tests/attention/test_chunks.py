"""Chunked local attention. Pages behind every query's chunk hold NaN and have the id -1."""

import pytest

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
def test_chunks(device, kind, keys):
    verify_local(make(device, kind, keys), chunk_size=reach(device, kind))


@both_kernels
@both_masks
@pytest.mark.parametrize("chunk_size", [1, 16, 127, 128, 8192])
def test_sizes(device, kind, causal, chunk_size):
    verify_local(make(device, kind), causal, chunk_size=chunk_size)


@both_kernels
def test_chunks_with_a_window(device, kind):
    verify_local(make(device, kind), chunk_size=64, window_left=20)


@every_kind
@pytest.mark.parametrize(("planned", "given"), [(None, 96), (96, 0)], ids=str)
def test_run_overrides_the_planned_chunks(device, kind, planned, given):
    batch = make(device, kind).free_pages_behind(chunk_size=given)
    result = batch.run(batch.planned(chunk_size=planned), chunk_size=given)
    result.check(batch.expected(chunk_size=given))
