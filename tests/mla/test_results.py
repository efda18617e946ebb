"""Dense MLA against float64, over heads, pages, lengths, types and options."""

import math

import pytest
import torch

import octavo
from attention.batch import dirty_bytes, sized
from mla.batch import FORMS, MIXED, Batch
from mla.reference import LATENT, SCALE


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("heads", [1, 5, 16, 24, 64, 96, 128])
def test_heads(backend, heads, causal):
    Batch(backend, *MIXED, heads=heads).verify(causal)


@pytest.mark.parametrize("table", ["dense", "csr", "csr_lens"])
@pytest.mark.parametrize("page_size", [1, 7, 16, 64, 128])
def test_pages(backend, page_size, table):
    Batch(backend, *MIXED, page_size=page_size, table=table).verify()


@pytest.mark.parametrize("rope", [64, 0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", FORMS[:-1])
def test_cache_forms(backend, form, dtype, rope):
    Batch(backend, *MIXED, form=form, dtype=dtype, rope=rope).verify()


@pytest.mark.parametrize(("heads", "page_size"), [(16, 1), (128, 64)])
def test_packed_cache(backend, heads, page_size):
    Batch(backend, *MIXED, form="packed", heads=heads, page_size=page_size).verify()


@pytest.mark.parametrize("form", ["joint", "split", "e4m3", "blocks"])
def test_float32_on_the_cpu(form):
    Batch("cpu", *MIXED, dtype=torch.float32, form=form).verify()


@pytest.mark.parametrize(("heads", "q_len"), [(16, 1), (16, 3), (128, 1), (128, 2)])
@pytest.mark.parametrize("requests", [1, 3])
def test_long_requests_are_split(backend, requests, heads, q_len):
    longest = sized(backend, gpu=20000, cpu=900)
    lengths = [longest - 77 * i for i in range(requests)]
    Batch(backend, [q_len] * requests, lengths, heads=heads).verify()


@pytest.mark.parametrize("host_lengths", [False, True])
def test_more_requests_than_workers(backend, host_lengths):
    count = sized(backend, gpu=300, cpu=40)
    q_lens, kv_lens = torch.randint(3, (count,)), torch.randint(200, (count,))
    batch = Batch(backend, q_lens, kv_lens, host_lengths=host_lengths)
    expected = batch.expected()
    batch.run(batch.planned()).check(expected)
    batch.attend().check(expected)


def test_prefill_over_a_cached_prefix(backend):
    q_len = sized(backend, gpu=700, cpu=70)
    Batch(backend, [q_len, 1, q_len // 2], [q_len, 500, q_len + 130]).verify()


@pytest.mark.parametrize("size", [0, 1 << 10, 1 << 20, 5 << 20])
def test_small_and_dirty_scratch(backend, size):
    batch = Batch(backend, [1, 2], [sized(backend, gpu=9000, cpu=1500), 300])
    batch.verify(scratch=dirty_bytes(size + 1, backend)[1:])


def test_same_bits_on_every_run_and_without_a_plan(backend):
    batch = Batch(backend, [1, 2, 1], [2000, 700, 5], heads=32)
    scratch = dirty_bytes(octavo.mla_scratch_bytes(backend), backend)
    mla = batch.planned(scratch=scratch)
    first = batch.run(mla)
    first.check(batch.expected())
    first.check_same_bits(batch.run(mla))
    first.check_same_bits(batch.attend(scratch=scratch))


@pytest.mark.parametrize("planned", [False, True])
def test_the_mask_may_change_at_run_time(backend, planned):
    batch = Batch(backend, *MIXED)
    batch.run(batch.planned(planned), causal=not planned).check(batch.expected(not planned))


@pytest.mark.parametrize("as_tensors", [False, True])
@pytest.mark.parametrize("form", ["joint", "e4m3", "packed"])
def test_scales(backend, form, as_tensors):
    batch = Batch(backend, [1, 3, 1], [1500, 70, 0], form=form)
    scales = {"scale": 0.25, "kv_scale": 0.3, "out_scale": -1.5}
    if as_tensors:
        scales = {name: torch.tensor([value], device=backend) for name, value in scales.items()}
    keys = batch.pool.keys * 0.3
    expected = batch.expected(keys=keys, scale=0.25, out_scale=-1.5, lse_base2=True)
    batch.run(batch.planned(), lse_base2=True, **scales).check(expected)


@pytest.mark.parametrize("form", ["e4m3", "blocks"])
def test_a_scale_of_its_own_for_the_rotary_part(backend, form):
    batch = Batch(backend, *MIXED, form=form)
    keys = batch.pool.keys * 0.5
    keys[:, LATENT:] *= 3.3
    expected = batch.expected(keys=keys, key_error=torch.finfo(batch.q.dtype).eps * 0.75)
    batch.attend(kv_scale=0.5, k_rope_scale=3.3).check(expected)


def test_an_fp8_latent_beside_a_wide_rotary_part(backend):
    batch = Batch(backend, *MIXED, form="e4m3")
    parts = batch.kv[..., :LATENT], batch.kv[..., LATENT:].to(batch.q.dtype)
    batch.attend(kv_cache=parts).check(batch.expected())


def test_sinks(backend):
    batch = Batch(backend, [1, 3, 1, 2], [1500, 70, 0, 1], rows=9)
    sinks = 4 * torch.randn(batch.heads, device=backend) + 5
    sinks[0] = -math.inf
    batch.attend(sinks=sinks).check(batch.expected(sinks=sinks))


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("form", ["joint", "e4m3"])
def test_fp8_queries(backend, form, split):
    batch = Batch(backend, *MIXED, form=form)
    narrow = batch.q.to(torch.float8_e4m3fn)
    batch.q = narrow.to(batch.q.dtype)
    q = (narrow[..., :LATENT].clone(), narrow[..., LATENT:].clone()) if split else narrow
    out, lse = batch.planned().run(q, batch.kv, scale=SCALE, return_lse=True)
    assert out.dtype == torch.bfloat16
    batch.expected().check(out, lse)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_fp8_output_is_the_wide_one_rounded(backend, dtype):
    batch = Batch(backend, *MIXED, rows=30)
    wide = batch.attend(out_scale=8.0)
    wide.check(batch.expected(out_scale=8.0))
    out = dirty_bytes(wide.out.numel(), backend).view(dtype).view(wide.out.shape)
    batch.attend(out=out, out_scale=8.0)
    assert torch.equal(out.float(), wide.out.to(dtype).float())
