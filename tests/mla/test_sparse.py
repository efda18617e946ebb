"""Sparse MLA: each row attends to its own slots."""

import pytest
import torch

import octavo
from attention.batch import raises_fault, sized
from mla.batch import FORMS, SparseBatch
from mla.reference import SCALE


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("heads", [16, 128])
def test_cache_forms(backend, form, heads):
    batch = SparseBatch(backend, 3, 150, form=form, heads=heads)
    batch.attend().check(batch.expected())


@pytest.mark.parametrize("top_k", [0, 1, 63, 64, 65, 2048])
@pytest.mark.parametrize("form", ["joint", "packed"])
def test_top_k(backend, form, top_k):
    batch = SparseBatch(backend, 2, top_k, form=form, page_size=7)
    batch.attend().check(batch.expected())


@pytest.mark.parametrize("form", ["joint", "packed"])
def test_many_rows(backend, form):
    batch = SparseBatch(backend, sized(backend, gpu=270, cpu=20), 200, form=form, heads=64)
    batch.attend().check(batch.expected())


def test_without_a_rotary_part(backend):
    batch = SparseBatch(backend, 4, 100, rope=0, page_size=1)
    batch.attend().check(batch.expected())


@pytest.mark.parametrize("form", ["joint", "packed"])
def test_rows_that_are_mostly_or_all_padding(backend, form):
    batch = SparseBatch(backend, 4, 1000, form=form)
    batch.slots[0] = -1
    batch.slots[1, 5:] = -1
    batch.slots[2, :-5] = -1
    batch.attend().check(batch.expected())


@pytest.mark.parametrize("counts", [[0, 1, 64, 99, 100, 5000], [70, 0, 200]])
def test_slots_beyond_a_count_are_not_read(backend, counts):
    batch = SparseBatch(backend, 6, 100)
    counts = torch.tensor(counts, device=backend)
    of_rows = counts.repeat_interleave(6 // len(counts))
    beyond = torch.arange(100, device=backend) >= of_rows[:, None]
    slots = batch.slots.masked_fill(beyond, 1 << 30)
    batch.attend(slots=slots, counts=counts).check(batch.expected(of_rows))


def test_rows_as_two_axes_and_strided_int64_slots(backend):
    batch = SparseBatch(backend, 6, 80)
    slots = batch.slots.long().repeat_interleave(2, 1)[:, ::2].unflatten(0, (3, 2))
    q = batch.q.unflatten(0, (3, 2))
    out, lse = octavo.mla_attend_sparse(q, batch.kv, slots, scale=SCALE, return_lse=True)
    assert out.shape == (3, 2, 16, 512) and lse.shape == (3, 2, 16)
    batch.expected().check(out.flatten(0, 1), lse.flatten(0, 1))


@pytest.mark.parametrize("form", ["joint", "packed"])
@pytest.mark.parametrize("beyond", [False, True])
def test_a_bad_slot_is_a_fault_of_its_row(backend, form, beyond):
    batch = SparseBatch(backend, 3, 100, form=form)
    expected = batch.expected()
    bad = batch.kv.shape[0] * batch.kv.shape[1] if beyond else -2
    batch.slots[1, 70] = bad
    result = batch.outputs()
    with raises_fault(backend, rf"mla_attend_sparse: token 1: its slot must .* got {bad}"):
        batch.attend(out=result.out, lse=result.lse)
    result.check(expected, unspecified=[1])


def test_a_negative_count_is_a_fault_of_its_row(backend):
    batch = SparseBatch(backend, 3, 100)
    result = batch.outputs()
    with raises_fault(backend, "request 2: its KV length must be from 0 to .* got -1"):
        counts = torch.tensor([100, 100, -1], device=backend)
        batch.attend(counts=counts, out=result.out, lse=result.lse)
    result.check(batch.expected(), unspecified=[2])
