"""Many options at once, in the hard cases: crowds, faults, odd addresses and extreme values."""

import math

import numpy as np
import pytest
import torch

from attention import cases
from attention.batch import Batch, Outputs, raises_fault, sized
from attention.cases import TUNED, both_kernels, inside, make, sizes

E4M3 = torch.float8_e4m3fn
both_caches = pytest.mark.parametrize("cache_dtype", [None, E4M3], ids=["wide", "fp8"])
both_logits = pytest.mark.parametrize("general", [False, True], ids=["plain", "general"])
two_loaders = pytest.mark.parametrize("page_size", [16, 1], ids=["page16", "page1"])


def options_for(batch, general=True):
    options = {"sinks": cases.sinks(batch), "window_left": 150}
    options |= {"k_scale": cases.head_scales(batch), "v_scale": cases.head_scales(batch)}
    if general:
        options |= {"soft_cap": 8.0, "alibi_slopes": cases.slopes(batch)}
        options |= {"mask": cases.random_mask(batch, "flat_bits")}
    return options


@pytest.mark.parametrize("size", TUNED)
@both_caches
@both_logits
def test_each_worker_takes_many_requests_in_turn(device, size, cache_dtype, general):
    """Nothing of one request's scales, masks or keys may linger into the next."""
    shapes = [(1, 0), (1, 9), (1, 500), (3, 40), (0, 9), (9, 0), (9, 330), (40, 20), (40, 200)]
    count = sized(device, gpu=300, cpu=12)
    q_lens, kv_lens = np.random.default_rng(0).choice(shapes, count).T
    form = {"heads": sized(device, gpu=(16, 4), cpu=(8, 2)), "cache_dtype": cache_dtype}
    batch = Batch(device, q_lens, kv_lens, **form, **sizes(size)).free_pages_behind(150)
    batch.verify(**options_for(batch, general))


@pytest.mark.parametrize("size", ["d128", "d256", "d512"])
@both_caches
@two_loaders
def test_bad_page_ids_spoil_only_their_requests(device, size, cache_dtype, page_size):
    form = {"heads": (4, 1), "page_size": page_size, "cache_dtype": cache_dtype} | sizes(size)
    batch = Batch(device, [1, 40, 1, 40, 2], [50, 150, 300, 290, 33], **form)
    options, result = options_for(batch), Outputs(batch.q, batch.dim_v)
    table = batch.indices["page_table"].clone()
    table[2, 299 // page_size], table[3, 200 // page_size] = -1, len(batch.kv[0])
    attn = batch.planned()
    with raises_fault(device, "request [23]: each page id"):
        attn.run(batch.q, batch.kv, page_table=table, out=result.out, lse=result.lse, **options)
    expected = batch.expected(**options)
    result.check(expected, unspecified=[2, 3])
    batch.run(attn, **options).check(expected)


def test_a_bad_page_id_leaves_the_other_requests_their_fp8_output(device):
    batch = Batch(device, [1, 20, 1], [50, 70, 30])
    batch.indices["page_table"][1, 0] = -1
    attn, result = batch.planned(), Outputs(batch.q, dtype=E4M3)
    with raises_fault(device, "request 1: each page id"):
        attn.run(batch.q, batch.kv, out=result.out, lse=result.lse)
    result.check(batch.expected(), unspecified=[1])


@pytest.mark.parametrize("margins", [(16, 32), (8, 8), (1, 2)], ids=str)
@both_caches
def test_a_cache_within_a_wider_buffer(device, margins, cache_dtype):
    batch = make(device, "mixed", cache_dtype=cache_dtype, **sizes("d192")).free_pages_behind(150)
    batch.kv = [inside(side, *margins, math.nan)[0] for side in batch.kv]
    batch.verify(**options_for(batch))


@both_kernels
@both_logits
def test_the_output_may_be_the_queries(device, kind, general):
    batch = make(device, kind)
    options = options_for(batch, general)
    expected = batch.expected(**options)
    expected.check(batch.planned().run(batch.q, batch.kv, out=batch.q, **options))


@pytest.mark.parametrize("q_len", [1, 40], ids=["decode", "prefill"])
@pytest.mark.parametrize("key", [-64, 64])
@pytest.mark.parametrize("dim", [128, 256])
@both_caches
def test_very_low_and_very_high_scores_under_a_mask(device, q_len, key, dim, cache_dtype):
    """A large negative bias in place of the mask would not hide keys from these."""
    q, ones = (torch.ones(n, 1, dim, dtype=torch.bfloat16, device=device) for n in (q_len, 600))
    mask = torch.arange(600, device=device) % 200 == 199
    values = torch.where(mask[:, None, None], ones, 9)
    data = 64 * q, *(t.to(cache_dtype or q.dtype) for t in (key * ones, values))
    batch = Batch(device, [q_len], [600], heads=(1, 1), dim=dim, data=data)
    assert (batch.run(batch.planned(False), mask=mask.expand(q_len, -1)).out == 1).all()


@pytest.mark.parametrize("q_len", [1, 20], ids=["decode", "prefill"])
def test_alibi_where_only_far_keys_are_allowed(device, q_len):
    length = sized(device, gpu=60_000, cpu=6000)
    batch = Batch(device, [q_len], [length], heads=(4, 1), dim=64, workers=8)
    mask = (torch.arange(length, device=device) < 100).expand(q_len, -1)
    batch.verify(alibi_slopes=cases.slopes(batch), mask=mask)


@pytest.mark.parametrize("q_len", [1, 20], ids=["decode", "prefill"])
@pytest.mark.parametrize("local", [{"window_left": 99}, {"chunk_size": 4096}], ids=str)
def test_the_end_of_the_longest_sequence(device, q_len, local):
    """Only the last pages of 2^28 positions are left, and ALiBi's distances stay exact."""
    kept, page_size = 4096, 2048
    batch = Batch(device, [q_len], [kept], heads=(4, 1), dim=64, page_size=page_size)
    table = batch.indices["page_table"][:, :2]
    batch.indices["page_table"] = torch.nn.functional.pad(table, (2**17 - 2, 0), value=-1)
    batch.indices["kv_lens"][0] = 2**28
    batch.verify(alibi_slopes=cases.slopes(batch), **local)


@pytest.mark.parametrize("q_len", [1, 20], ids=["decode", "prefill"])
@pytest.mark.parametrize("pack", [torch.as_tensor, cases.packed], ids=["bool", "bits"])
def test_a_mask_with_offsets_beyond_32_bits(device, q_len, pack):
    batch = Batch(device, [q_len] * 2, [100, 90])
    mask = pack(torch.rand(2, q_len, 100, device=device) < 0.5)
    rows = torch.empty_strided(
        (2, q_len, 100), (2**32 + 8, 100, 1), dtype=mask.dtype, device=device
    )
    far = rows.fill_(1)[..., : mask.shape[-1]]
    batch.run(batch.planned(), mask=far.copy_(mask)).check(batch.expected(mask=mask))


@both_caches
@both_logits
def test_garbage_in_the_pool_changes_no_bit(device, cache_dtype, general):
    results = []
    for poison in (0, 448, math.nan):
        torch.manual_seed(0)
        form = {"cache_dtype": cache_dtype, "poison": poison, "dim": 160, "dim_v": 96}
        batch = Batch(device, [1, 35, 1, 35], [1, 13, 35, 131], rows=75, **form)
        results.append(batch.verify(**options_for(batch, general)))
    results[0].check_same_bits(results[1])
    results[0].check_same_bits(results[2])


@pytest.mark.parametrize("lengths", [([], []), ([0, 0], [5, 0]), ([2, 30], [0, 0])], ids=str)
@pytest.mark.parametrize("name", ["mask", "draft_mask"])
def test_empty_batches_with_empty_masks(device, lengths, name):
    batch = Batch(device, *lengths, cache_dtype=E4M3, **sizes("d256"))
    shape = (0,) if name == "mask" else (len(batch.q), max([0, *batch.q_lens]))
    mask = {name: torch.ones(shape, dtype=torch.bool, device=device)}
    batch.verify(**options_for(batch, general=False), **mask)
