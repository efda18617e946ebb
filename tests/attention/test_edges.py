"""Empty, padded and extreme inputs, and what must not change the bits of a result."""

import math

import pytest
import torch

import octavo
from attention.batch import MIXED, Batch, dirty_bytes, sized
from attention.cases import both_halves, both_places, every_loader


@every_loader
@pytest.mark.parametrize("q_len", [1, 40])
@pytest.mark.parametrize("causal", [True, False])
def test_a_request_without_keys(device, q_len, page_size, causal):
    result = Batch(device, [q_len, q_len], [0, 5], page_size=page_size).verify(causal)
    assert (result.out[:q_len] == 0).all() and (result.lse[:q_len] == -math.inf).all()


@every_loader
def test_more_queries_than_keys(device, page_size):
    Batch(device, [4, 300, 140], [2, 10, 139], heads=(4, 1), page_size=page_size).verify()


@both_places
@pytest.mark.parametrize("lengths", [([], []), ([0, 0], [5, 0]), ([2, 30], [0, 0])], ids=str)
@pytest.mark.parametrize(("page_size", "table"), [(16, "dense"), (16, "csr"), (None, None)])
@pytest.mark.parametrize("padding", [0, 3])
def test_empty_batches(device, lengths, page_size, table, padding, host_lengths):
    options = {"page_size": page_size, "table": table, "host_lengths": host_lengths}
    Batch(device, *lengths, rows=sum(lengths[0]) + padding, **options).verify()


@every_loader
def test_an_empty_pool(device, page_size):
    batch = Batch(device, [1, 30], [0, 0], page_size=page_size)
    batch.kv = [side[:0] for side in batch.kv]
    batch.verify()


@both_places
@pytest.mark.parametrize(
    ("q_lens", "rows"), [([2] * 87, 180), ([70, 50], 121), ([1], 3000), ([1, 40], 700)], ids=str
)
def test_rows_beyond_the_plan_are_padding(device, q_lens, rows, host_lengths):
    result = Batch(
        device, q_lens, [90] * len(q_lens), rows=rows, host_lengths=host_lengths
    ).verify()
    assert (result.out[sum(q_lens) :] == 0).all() and (result.lse[sum(q_lens) :] == -math.inf).all()


@both_halves
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 1), (40, 1), (1, 2048), (40, 2048)])
@pytest.mark.parametrize("key", [-64, 64])
def test_very_low_and_very_high_scores(device, q_len, kv_len, key, dtype):
    batch = Batch(device, [q_len], [kv_len], dtype=dtype)
    batch.q.fill_(64)
    for side, value in zip(batch.kv, (key, 1), strict=True):
        side.masked_fill_(~side.isnan(), value)
    result = batch.run(batch.planned(causal=False))
    assert (result.out == 1).all(), result.out.unique()
    wanted = torch.full_like(result.lse, 64 * key * 128**0.5 + math.log(kv_len))
    torch.testing.assert_close(result.lse, wanted, rtol=2**-21, atol=0)


@pytest.mark.parametrize("direction", [1, -1], ids=["rising", "falling"])
def test_scores_that_drift_along_the_keys(device, direction):
    """Each tile moves the running maximum, or lies far below it."""
    batch = Batch(device, [1, 40], [3000, 1000], heads=(4, 1), page_size=None)
    batch.q[..., 0] = 8 * direction
    batch.keys[..., 0] = torch.linspace(-200, 200, 4000, device=device)[:, None]
    batch.kv = batch.keys, batch.values
    batch.verify()


@pytest.mark.parametrize(
    ("page_size", "table"), [(16, None), (64, None), (5, None), (None, "gaps")]
)
@pytest.mark.parametrize("q_len", [1, 35])
def test_garbage_in_the_pool_changes_no_bit(device, page_size, table, q_len):
    results = []
    for poison in (0, math.nan, math.inf):
        torch.manual_seed(0)
        options = {"page_size": page_size, "table": table, "rows": 4 * q_len + 2}
        batch = Batch(device, [q_len] * 4, [1, 13, 35, 131], poison=poison, **options)
        results.append(batch.verify())
    results[0].check_same_bits(results[1])
    results[0].check_same_bits(results[2])


@every_loader
def test_nan_in_one_request_stays_there(device, page_size):
    batch = Batch(device, [1, 40, 3, 40, 1], [20, 50, 33, 70, 9], page_size=page_size)
    expected = batch.expected()
    batch.q[41:44] = math.nan
    if page_size is None:
        for side in batch.kv:
            side[70:103] = math.nan
    result = batch.run(batch.planned())
    result.out[41:44] = result.lse[41:44] = 0
    result.check(expected, unspecified=[2])


@pytest.mark.parametrize("scratch_bytes", [0, 1000, 40_000, 1 << 20])
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 32768), (40, 8192)])
def test_small_scratch(device, scratch_bytes, q_len, kv_len):
    kv_len, heads = sized(device, gpu=(kv_len, (32, 8)), cpu=(kv_len // 8, (4, 1)))
    memory = dirty_bytes(scratch_bytes + (1 << 20), device)
    Batch(device, [q_len], [kv_len], heads=heads).verify(scratch=memory[:scratch_bytes])
    assert (memory[scratch_bytes:] == 0xFF).all()


def test_scratch_at_an_odd_address(device):
    Batch(device, [1, 20], [4000, 3000], heads=(4, 1)).verify(
        scratch=dirty_bytes(4 << 20, device)[3:]
    )


def test_the_scratch_asked_for_gives_the_default_result(device):
    batch = Batch(device, [1, 20], [4000, 3000], heads=(4, 1))
    size = octavo.attention_scratch_bytes(
        num_qo_heads=4, num_kv_heads=1, head_dim=128, max_requests=2, device=device
    )
    batch.verify(scratch=dirty_bytes(size, device)).check_same_bits(batch.verify())


def test_the_same_input_gives_the_same_bits(device):
    kv_lens = sized(device, gpu=[20000, 6000, 900, 300], cpu=[3000, 1000, 90, 30])
    batch = Batch(device, [1, 40, 2, 30], kv_lens)
    first = batch.verify()
    for _ in range(3):
        attn = batch.planned()
        for result in [batch.run(attn) for _ in range(3)]:
            result.check_same_bits(first)


@both_places
def test_a_plan_keeps_its_own_copy_of_the_lengths(device, host_lengths):
    batch = Batch(device, *MIXED, table="csr", host_lengths=host_lengths)
    attn = batch.planned()
    for name in ("qo_indptr", "kv_indptr", "last_page_lens"):
        batch.indices[name].fill_(-1)
    batch.run(attn).check(batch.expected())
