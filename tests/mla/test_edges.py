"""Empty work, padding, garbage in unowned memory, extreme scores, strides and alignment."""

import math

import pytest
import torch

import octavo
from mla.batch import MIXED, Batch, SparseBatch, spread
from mla.reference import LATENT, SCALE


@pytest.mark.parametrize("host_lengths", [False, True])
def test_87_requests_padded_to_180_rows(backend, host_lengths):
    batch = Batch(backend, [2] * 87, [9] * 87, heads=4, rows=180, host_lengths=host_lengths)
    result = batch.verify(max_requests=90)
    assert not result.out[174:].any() and result.lse[174:].isneginf().all()


@pytest.mark.parametrize(
    ("q_lens", "kv_lens", "rows"),
    [([], [], 0), ([], [], 3), ([0, 0], [5, 0], 0), ([1, 2], [0, 0], 3), ([1, 1], [0, 5], 2)],
)
def test_empty_work(backend, q_lens, kv_lens, rows):
    batch = Batch(backend, q_lens, kv_lens, rows=rows)
    batch.verify().check_same_bits(batch.attend())


def test_a_cache_without_pages(backend):
    batch = Batch(backend, [1, 2], [0, 0])
    batch.attend(kv_cache=batch.kv.new_empty(0, 64, 576)).check(batch.expected())


@pytest.mark.parametrize("page_size", [16, 64])
@pytest.mark.parametrize("form", ["joint", "e4m3", "packed"])
def test_garbage_in_the_pool_changes_no_bit(backend, form, page_size):
    results = []
    for poison in (0xFF, 0):
        torch.manual_seed(1)
        shape = {"form": form, "page_size": page_size, "poison": poison}
        results.append(Batch(backend, [1, 2, 1, 1], [1, 13, 35, 131], **shape).verify())
    results[0].check_same_bits(results[1])


@pytest.mark.parametrize("sign", [-1, 1])
def test_extreme_scores(backend, sign):
    batch = Batch(backend, [1], [1])
    batch.q.fill_(64)
    batch.kv.flatten(0, 1)[batch.slots] = sign * 64.0
    assert (batch.attend().out == sign * 64).all()


@pytest.mark.parametrize("heads", [4, 64])
def test_a_scale_of_zero_on_the_device_gives_the_mean(backend, heads):
    batch = Batch(backend, *MIXED, heads=heads)
    batch.attend(scale=torch.zeros(1, device=backend)).check(batch.expected(scale=0.0))


def test_scores_that_keep_rising(backend):
    batch = Batch(backend, [2], [700])
    batch.q[..., -1] = 8
    batch.pool.keys[:, -1] = torch.arange(700, device=backend).bfloat16()
    batch.kv.flatten(0, 1)[batch.slots] = batch.pool.keys.bfloat16()
    batch.verify()


@pytest.mark.parametrize(("offset", "gap"), [(16, 48), (1, 0), (0, 3)])
@pytest.mark.parametrize("name", ["q", "kv_cache", "out"])
@pytest.mark.parametrize("form", ["joint", "e4m3"])
def test_strides_and_alignment(backend, form, name, offset, gap):
    batch = Batch(backend, [1, 3, 1], [900, 70, 0], form=form, rows=6)
    tensors = {"q": batch.q, "kv_cache": batch.kv, "out": batch.outputs().out}
    tensors[name] = spread(tensors[name], offset, gap)
    batch.expected().check(tensors["out"], batch.attend(**tensors).lse)


def test_an_unaligned_packed_cache(backend):
    batch = SparseBatch(backend, 2, 100, form="packed")
    batch.attend(kv_cache=spread(batch.kv, 4, 4)).check(batch.expected())


def test_heads_before_rows_as_a_batched_product_leaves_them(backend):
    def transposed(tensor):
        return tensor.transpose(0, 1).contiguous().transpose(0, 1)

    batch = Batch(backend, *MIXED)
    q = transposed(batch.q[..., :LATENT]), batch.q[..., LATENT:]
    out, lse = transposed(batch.outputs().out), transposed(batch.outputs().lse)
    batch.attend(q=q, out=out, lse=lse)
    batch.expected().check(out, lse)


@pytest.mark.parametrize("axis", [1, 2])
def test_layers_interleaved_by_page_and_a_head_axis(backend, axis):
    batch = Batch(backend, *MIXED)
    layers = torch.stack([torch.full_like(batch.kv, math.nan), batch.kv], 1)
    batch.attend(kv_cache=layers[:, 1].unsqueeze(axis)).check(batch.expected())


@pytest.mark.parametrize("host_lengths", [False, True])
@pytest.mark.parametrize("table", ["dense", "csr"])
def test_int64_indices_with_a_step_of_2(backend, table, host_lengths):
    batch = Batch(backend, *MIXED, table=table, index_dtype=torch.int64, host_lengths=host_lengths)
    for name, tensor in batch.indices.items():
        batch.indices[name] = tensor.repeat_interleave(2, -1)[..., ::2]
    batch.verify().check_same_bits(batch.attend())


def test_a_page_table_on_the_host(device):
    batch = Batch(device, *MIXED)
    batch.indices["page_table"] = batch.indices["page_table"].cpu()
    batch.verify().check_same_bits(batch.attend())


@pytest.mark.parametrize("rows", [2, None])
def test_equal_query_counts(device, rows):
    batch = Batch(device, [2] * 3, [70, 2, 9])
    batch.attend(qo_indptr=rows).check(batch.expected())


@pytest.mark.parametrize("requests", [1000, 5000])
def test_many_lengths_from_the_host(device, requests):
    lengths = [0] * (requests - 2) + [2, 1], [0] * (requests - 2) + [70, 5]
    batch = Batch(device, *lengths, table="csr", host_lengths=True)
    batch.verify().check_same_bits(batch.attend())


def test_offsets_beyond_32_bits(backend):
    batch = Batch(backend, [2], [64], pages=2)
    # Only the pages that are touched take memory on the CPU.
    memory = batch.kv.new_empty((1 << 31) + batch.kv[0].numel())
    cache = memory.as_strided(batch.kv.shape, (1 << 31, 576, 1)).copy_(batch.kv)
    batch.attend(kv_cache=cache).check(batch.expected())
    slots = torch.arange(64, 128, device=backend).expand(2, -1)
    batch.expected(False).check(octavo.mla_attend_sparse(batch.q, cache, slots, scale=SCALE))
