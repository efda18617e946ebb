"""Bad lengths, offsets and page ids: a named error, no stray access, and the next call works."""

import pytest
import torch

import octavo
from attention.batch import Batch, Outputs, captured, dirty_bytes, raises_fault
from attention.cases import BAD_LENGTHS, KV_LENS_TO_SPOIL, both_places, spoiled

Q_LENS, KV_LENS = [1, 40, 1, 40, 2], KV_LENS_TO_SPOIL


def _works_again(batch, attn):
    attn.plan(**batch.indices, causal=True)
    batch.run(attn).check(batch.expected())


@pytest.mark.parametrize("case", BAD_LENGTHS)
def test_bad_lengths_on_the_host(device, case):
    options, name, index, value, victims = BAD_LENGTHS[case]
    batch = Batch(device, Q_LENS, KV_LENS, heads=(4, 1), host_lengths=True, **options)
    attn = batch.planned()
    with pytest.raises(ValueError, match=f"^Attention.plan: request {victims[0]}: "):
        attn.plan(**spoiled(batch, name, index, value))
    batch.run(attn).check(batch.expected())  # The plan before it still stands.


@pytest.mark.gpu
@pytest.mark.parametrize("case", BAD_LENGTHS)
def test_bad_lengths_on_the_device(case):
    options, name, index, value, victims = BAD_LENGTHS[case]
    batch = Batch("cuda", Q_LENS, KV_LENS, **options)
    attn = batch.attention()
    with raises_fault("cuda", f"request {victims[0]}: "):
        attn.plan(**spoiled(batch, name, index, value), causal=True)
        result = batch.run(attn)
    result.check(batch.expected(), unspecified=victims)
    _works_again(batch, attn)


# The last is in order, but makes a request longer than max_query_len.
@pytest.mark.parametrize(
    ("index", "value"), [(0, 1), (0, -1), (5, 3), (3, 0), (2, 1 << 30), (2, 42)]
)
@both_places
def test_bad_query_offsets(device, index, value, host_lengths):
    batch = Batch(device, Q_LENS, KV_LENS, heads=(4, 1), host_lengths=host_lengths)
    attn, result = batch.attention(max_query_len=40), Outputs(batch.q)
    with raises_fault("cpu" if host_lengths else device, r"request \d: "):
        attn.plan(**spoiled(batch, "qo_indptr", index, value), causal=True)
        attn.run(batch.q, batch.kv, out=result.out, lse=result.lse)
        assert result.out.isfinite().all()
    result.check_guards()
    _works_again(batch, attn)


@pytest.mark.parametrize("page_size", [16, 1])
@pytest.mark.parametrize("victim", [2, 3], ids=["decode", "prefill"])
@pytest.mark.parametrize("bad_id", ["-1", "pool size", "2^32 + 1"])
@pytest.mark.parametrize("place", ["first", "last"])
def test_bad_page_ids(device, page_size, victim, bad_id, place):
    index_dtype = torch.int64 if bad_id == "2^32 + 1" else torch.int32
    batch = Batch(
        device, Q_LENS, KV_LENS, heads=(4, 1), page_size=page_size, index_dtype=index_dtype
    )
    value = {"-1": -1, "pool size": len(batch.kv[0]), "2^32 + 1": (1 << 32) + 1}[bad_id]
    column = 0 if place == "first" else (KV_LENS[victim] - 1) // page_size
    table = spoiled(batch, "page_table", (victim, column), value)["page_table"]
    attn, result, expected = batch.planned(), Outputs(batch.q), batch.expected()
    with raises_fault(device, f"^Attention.run: request {victim}: .*page id.*got {value}"):
        attn.run(batch.q, batch.kv, out=result.out, lse=result.lse, page_table=table)
    result.check(expected, unspecified=[victim])
    batch.run(attn).check(expected)


def test_a_bad_page_id_in_the_one_call_form(device):
    batch = Batch(device, Q_LENS, KV_LENS)
    with raises_fault(device, "^attend: request 1: .*page id"):
        batch.attend(**spoiled(batch, "page_table", (1, 2), -1))


def test_pages_in_an_empty_pool(device):
    batch = Batch(device, Q_LENS, KV_LENS)
    attn, result = batch.planned(), Outputs(batch.q)
    with raises_fault(device, "page id"):
        attn.run(batch.q, [side[:0] for side in batch.kv], out=result.out, lse=result.lse)
    result.check(batch.expected(), unspecified=range(5))


@pytest.mark.parametrize("qo_indptr", ["tensor", "int"])
def test_fewer_rows_than_planned_on_the_host(device, qo_indptr):
    batch = Batch(device, [2] * 90, [20] * 90, heads=(4, 1), host_lengths=True)
    attn, result = batch.attention(), Outputs(batch.q[:174])
    attn.plan(**batch.indices | ({"qo_indptr": 2} if qo_indptr == "int" else {}), causal=True)
    with pytest.raises(ValueError, match=r"^Attention.run: q must .*180.*174"):
        attn.run(batch.q[:174], batch.kv, out=result.out, lse=result.lse)
    result.check_untouched()
    batch.run(attn).check(batch.expected())


@pytest.mark.gpu
@pytest.mark.parametrize(("q_len", "rows"), [(2, 174), (20, 1790)])
def test_fewer_rows_than_planned_on_the_device(q_len, rows):
    batch = Batch("cuda", [q_len] * 90, [20] * 90)
    attn, short = batch.planned(), Outputs(batch.q[:rows])
    with raises_fault("cuda", f"^Attention.run: request 8[789]: .*{rows}"):
        attn.run(batch.q[:rows], batch.kv, out=short.out, lse=short.lse)
    short.check_guards()
    whole = torch.cat([short.out, torch.zeros_like(batch.q[rows:])])
    batch.expected().check(whole, unspecified=range(rows // q_len, 90))
    batch.run(attn).check(batch.expected())


@pytest.mark.parametrize("q_len", [1, 40])
@both_places
def test_fewer_ragged_keys_than_planned(device, q_len, host_lengths):
    batch = Batch(device, [q_len] * 2, [100, 200], page_size=None, host_lengths=host_lengths)
    attn, result = batch.planned(), Outputs(batch.q)
    with raises_fault("cpu" if host_lengths else device, r"^Attention.run: "):
        attn.run(batch.q, [side[:299] for side in batch.kv], out=result.out, lse=result.lse)
        result.check(batch.expected(), unspecified=[1])
    batch.run(attn).check(batch.expected())


def _fault(batch, attn, value):
    batch.run(attn, page_table=spoiled(batch, "page_table", (0, 0), value)["page_table"])
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_a_plan_raises_only_its_own_fault():
    batch = Batch("cuda", Q_LENS, KV_LENS)
    first, second, innocent = (batch.planned() for _ in range(3))
    _fault(batch, first, -5)
    _fault(batch, second, -6)
    _works_again(batch, innocent)
    batch.attend().check(batch.expected())
    batch.run(first).check(batch.expected())
    with pytest.raises(ValueError, match="got -6"):
        second.plan(**batch.indices)
    _works_again(batch, second)
    with pytest.raises(ValueError, match="got -5"):
        octavo.check()
    _works_again(batch, first)


@pytest.mark.gpu
def test_check_raises_the_first_fault_and_counts_the_rest():
    batch = Batch("cuda", Q_LENS, KV_LENS)
    first, second = batch.planned(), batch.planned()
    _fault(batch, second, -5)
    _fault(batch, first, -6)
    with pytest.raises(ValueError, match=r"got -5 \(the first of \d+ faults\)"):
        octavo.check()


@pytest.mark.gpu
def test_no_fault_is_raised_under_capture():
    batch = Batch("cuda", Q_LENS, KV_LENS)
    attn = batch.planned()
    _fault(batch, attn, -5)
    with captured():
        attn.plan(**batch.indices)
    with pytest.raises(ValueError, match="got -5"):
        attn.plan(**batch.indices)


@pytest.mark.gpu
def test_on_fault_receives_the_fault_and_the_plan_takes_effect():
    batch, after = Batch("cuda", Q_LENS, KV_LENS), Batch("cuda", [3, 1], [70, 20])
    faults = []
    attn = batch.planned(on_fault=faults.append)
    _fault(batch, attn, -5)
    _works_again(after, attn)
    _works_again(batch, attn)
    assert len(faults) == 1 and isinstance(faults[0], ValueError) and "got -5" in str(faults[0])


@pytest.mark.gpu
def test_a_fall_in_qo_indptr_leaves_earlier_requests_their_rows():
    batch = Batch("cuda", [10, 10, 1, 1, 1], KV_LENS, heads=(4, 1))
    attn = batch.attention()
    stale_tail = torch.tensor([0, 10, 20, 3, 4, 5], device="cuda")
    with raises_fault("cuda", "request 2: its offset in qo_indptr"):
        attn.plan(**batch.indices | {"qo_indptr": stale_tail}, causal=True)
        result = batch.run(attn)
    result.check(batch.expected(), unspecified=[2, 3, 4])


@pytest.mark.gpu
@pytest.mark.repetitive
def test_faults_keep_coming_when_the_host_takes_them_during_a_run():
    batch = Batch("cuda", [1] * 64, [2000] * 64)
    batch.indices["page_table"].fill_(-1)
    seen = []
    attn = batch.planned(on_fault=seen.append)
    for _ in range(300):
        attn.run(batch.q, batch.kv)
        attn.plan(**batch.indices)
    torch.cuda.synchronize()
    attn.plan(**batch.indices)
    assert seen
    with raises_fault("cuda", "each page id"):
        attn.run(batch.q, batch.kv)


@pytest.mark.gpu
def test_a_replay_reports_a_plan_for_the_other_form_of_table():
    dense, csr = (Batch("cuda", [1], [50], table=table) for table in ("dense", "csr"))
    attn, result = dense.planned(), Outputs(dense.q)
    with captured() as graph:
        attn.run(dense.q, dense.kv, out=result.out, lse=result.lse)
    with raises_fault("cuda", "the axes of page_table.* from 1 to 1, got 2"):
        attn.plan(**csr.indices)
        graph.replay()
    assert result.out.isfinite().all()


@pytest.mark.gpu
def test_a_run_before_the_first_replay_of_its_plan_sees_no_requests():
    batch = Batch("cuda", Q_LENS, KV_LENS)
    dirty = [dirty_bytes(1 << size, "cuda") for size in range(12, 20)]
    del dirty  # The object's memory comes from these blocks.
    attn = batch.attention()
    with captured():
        attn.plan(**batch.indices)
    assert not attn.run(batch.q, batch.kv).any()
