"""Masks with an entry for each query and key, as booleans or bits."""

import pytest
import torch

import octavo
from attention.batch import Batch, Outputs, captured, raises_fault
from attention.cases import both_kernels, every_batch, every_kind, make, packed, random_mask

every_form = pytest.mark.parametrize("form", ["flat", "flat_bits", "dense", "dense_bits"])


@every_batch
def test_flat_bits(device, kind, keys):
    batch = make(device, kind, keys)
    batch.verify(False, mask=random_mask(batch, "flat_bits"))


@every_kind
@pytest.mark.parametrize("form", ["flat", "dense", "dense_bits"])
def test_other_forms(device, kind, form):
    batch = make(device, kind)
    batch.verify(False, mask=random_mask(batch, form))


@both_kernels
@every_form
def test_a_mask_only_narrows_causality_and_windows(device, kind, form):
    batch = make(device, kind).free_pages_behind(60)
    batch.verify(window_left=60, mask=random_mask(batch, form))


@every_kind
@pytest.mark.parametrize("density", [0.0, 0.004])
def test_rows_that_see_few_keys_or_none(device, kind, density):
    batch = make(device, kind)
    batch.verify(False, mask=random_mask(batch, "flat", density))


@both_kernels
def test_one_mask_broadcast_to_every_request_and_query(device, kind):
    batch = make(device, kind)
    keys = torch.rand(max(batch.kv_lens) + 1, device=device)[1:] < 0.5
    batch.verify(mask=keys.expand(len(batch.q_lens), max(batch.q_lens), -1))


@both_kernels
@pytest.mark.parametrize("form", ["flat", "flat_bits"])
def test_a_mask_at_an_odd_address(device, kind, form):
    batch = make(device, kind)
    mask = random_mask(batch, form)
    batch.verify(False, mask=torch.cat([mask[:1], mask])[1:])


@pytest.mark.parametrize("pack", [torch.as_tensor, packed], ids=["bool", "bits"])
@pytest.mark.parametrize("keys", [21, 30, 35, 44])
def test_one_request_in_one_call(device, pack, keys):
    """The mask ends at each place within a word."""
    batch = Batch(device, [11], [keys], page_size=None)
    mask = pack(torch.rand(11, keys, device=device) < 0.5)
    results = octavo.attend(batch.q, (batch.keys, batch.values), mask=mask, return_lse=True)
    batch.expected(False, mask=mask).check(*results)


@pytest.mark.parametrize("shape", [(10, 15), (20, 10)], ids=str)
def test_the_wrong_shape_is_named(device, shape):
    batch = Batch(device, [10], [20], page_size=None)
    result, mask = Outputs(batch.q), torch.ones(shape, dtype=torch.bool, device=device)
    with pytest.raises(ValueError, match=r"^attend: mask must .*10(, | x )20"):
        octavo.attend(batch.q, (batch.keys, batch.values), mask=mask, out=result.out)
    result.check_untouched()


@every_form
@pytest.mark.parametrize("q_len", [1, 40], ids=["decode", "prefill"])
def test_a_mask_too_short_for_one_of_two_requests_is_a_fault(device, form, q_len):
    batch = Batch(device, [q_len, q_len], [50, 200])
    mask, attn, result = random_mask(batch, form), batch.planned(False), Outputs(batch.q)
    with raises_fault(device, "mask"):
        attn.run(batch.q, batch.kv, mask=mask[..., :-4], out=result.out, lse=result.lse)
    result.check(batch.expected(False, mask=mask), unspecified=[1])
    batch.run(attn, mask=mask).check(batch.expected(False, mask=mask))


@pytest.mark.gpu
def test_a_captured_run_reads_a_flat_mask_by_the_lengths_of_a_later_plan():
    room = {"rows": 60, "pages": 80, "width": 40}
    batch = Batch("cuda", [1, 40, 2], [300, 100, 17], **room)
    attn, mask = batch.planned(False), torch.zeros(4000, dtype=torch.uint8, device="cuda")
    with captured() as graph:
        result = batch.run(attn, mask=mask)
    later = Batch("cuda", [33, 3, 1], [77, 500, 9], **room)
    bits = random_mask(later, "flat_bits")
    batch.load(later)
    mask[: len(bits)] = bits
    attn.plan(**batch.indices)
    graph.replay()
    result.check(later.expected(False, mask=bits))
