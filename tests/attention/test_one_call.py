"""`attend`: plan and run in one call."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import octavo
from attention.batch import MIXED, Batch, Outputs, dirty_bytes
from attention.cases import TABLES, both_places


@pytest.mark.parametrize(("page_size", "table"), TABLES)
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@both_places
def test_mixed_batch(device, page_size, table, layout, host_lengths):
    options = {"page_size": page_size, "table": table, "host_lengths": host_lengths}
    batch = Batch(device, *MIXED, heads=(4, 2), layout=layout, rows=200, **options)
    batch.attend().check(batch.expected())


@pytest.mark.parametrize("q_len", [0, 1, 5, 200])
@pytest.mark.parametrize("kv_len", [0, 130, 2000])
@pytest.mark.parametrize("causal", [True, False])
def test_one_request_needs_no_indices(device, q_len, kv_len, causal):
    batch = Batch(device, [q_len], [kv_len], heads=(2, 1), page_size=None)
    result = octavo.attend(batch.q, (batch.keys, batch.values), causal=causal, return_lse=True)
    batch.expected(causal).check(*result)


@pytest.mark.parametrize("q_len", [1, 3, 20])
def test_requests_share_the_rows_equally(device, q_len):
    batch = Batch(device, [q_len] * 3, [40, 900, 25], storage="joint")
    expected = batch.expected()
    batch.attend(qo_indptr=None).check(expected)
    batch.attend(qo_indptr=q_len, max_query_len=q_len).check(expected)


def test_rows_that_cannot_be_shared_equally(device):
    batch = Batch(device, [1, 1, 2], [40, 900, 25])
    with pytest.raises(ValueError, match=r"^attend: .*q"):
        batch.attend(qo_indptr=None)


def test_options(device):
    batch = Batch(device, *MIXED)
    options = {"causal": False, "scale": 0.2, "out_scale": 3.0, "lse_base2": True}
    batch.attend(**options).check(batch.expected(**options))


def test_dirty_scratch_serves_one_batch_after_another(device):
    size = octavo.attention_scratch_bytes(
        num_qo_heads=4, num_kv_heads=1, head_dim=128, max_requests=7, device=device
    )
    memory = torch.randint(256, (size + 4096,), dtype=torch.uint8, device=device)
    tail = memory[size:].clone()
    batches = [Batch(device, *s, heads=(4, 1)) for s in (MIXED, ([1, 20], [5000, 3000]), MIXED)]
    results = [batch.attend(scratch=memory[:size]) for batch in batches]
    for batch, result in zip(batches, results, strict=True):
        result.check(batch.expected())
    assert torch.equal(memory[size:], tail)


def test_scratch_too_small_for_the_plan(device):
    batch = Batch(device, *MIXED)
    result = Outputs(batch.q)
    with pytest.raises(ValueError, match=r"^attend: scratch must .*got 16"):
        scratch = dirty_bytes(16, device)
        octavo.attend(batch.q, batch.kv, **batch.indices, out=result.out, scratch=scratch)
    result.check_untouched()


@pytest.mark.gpu
def test_a_table_on_the_host():
    batch = Batch("cuda", *MIXED)
    batch.attend(page_table=batch.indices["page_table"].cpu()).check(batch.expected())


def test_requests_without_rows(device):
    batch = Batch(device, [0, 0], [5, 40], rows=3)
    batch.attend(qo_indptr=0).check(batch.expected())


def test_calls_keep_no_tensor_alive(device):
    batch = Batch(device, *MIXED)
    attn = batch.planned()
    outputs = [attn.run(batch.q, batch.kv), octavo.attend(batch.q, batch.kv, **batch.indices)]
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in (batch.q, *outputs)]
    del batch, outputs
    assert all(storage.expired() for storage in storages)
