"""CUDA graphs, streams, and calls that must not wait."""

import pytest
import torch

from attention.batch import busy_gpu, captured, raises_fault
from mla.batch import Batch, SparseBatch

pytestmark = pytest.mark.gpu

ROOM = {"rows": 8, "pages": 80, "width": 70}


@pytest.fixture(params=["own", "portable"], autouse=True)
def _kernels(request):
    if request.param == "portable":
        request.getfixturevalue("portable")


def test_a_captured_run_follows_later_plans():
    batch = Batch("cuda", [1, 1], [4096, 1], **ROOM)
    mla = batch.planned()
    with captured() as graph:
        result = batch.run(mla)
    for q_lens, kv_lens, causal in (
        ([1, 1], [16, 4096], True),
        ([5, 3], [70, 900], False),
        ([2], [3000], True),
    ):
        step = Batch("cuda", q_lens, kv_lens, host_lengths=True, **ROOM)
        batch.load(step)
        mla.plan(**step.indices | {"page_table": batch.indices["page_table"]}, causal=causal)
        result.poison()
        graph.replay()
        result.check(step.expected(causal))


@pytest.mark.parametrize("form", ["plan", "attend"])
def test_one_graph_reads_the_lengths_at_each_replay(form):
    batch = Batch("cuda", [1, 1], [4096, 1], **ROOM)
    mla = batch.mla()
    with captured() as graph:
        if form == "plan":
            mla.plan(**batch.indices, causal=True)
        result = batch.run(mla) if form == "plan" else batch.attend()
    for q_lens, kv_lens in (([1, 1], [16, 4096]), ([6, 0], [70, 900])):
        step = Batch("cuda", q_lens, kv_lens, **ROOM)
        batch.load(step)
        graph.replay()
        result.check(step.expected())


def test_a_replay_names_a_plan_with_too_many_rows():
    batch = Batch("cuda", [2] * 90, [5] * 90, heads=2, page_size=8, host_lengths=True)
    mla, result = batch.mla(), batch.outputs()
    mla.plan(1, batch.indices["kv_lens"], batch.indices["page_table"])
    with captured() as graph:
        batch.run(mla, q=batch.q[:174], out=result.out[:174], lse=result.lse[:174])
    mla.plan(**batch.indices)
    with raises_fault("cuda", "request 87: the rows .* to 174, got 180"):
        graph.replay()
    assert result.out[:174].isfinite().all() and result.out[174:].isnan().all()


def test_a_graph_reads_slots_and_scales_at_each_replay():
    batch = SparseBatch("cuda", 4, 300, form="packed", holes=0)
    scale = torch.tensor([1.0], device="cuda")
    with captured() as graph:
        result = batch.attend(scale=scale)
    scale.fill_(0.03)
    batch.slots[:, ::3] = -1
    graph.replay()
    result.check(batch.expected(scale=0.03))


def test_host_lengths_are_refused_under_capture():
    batch = Batch("cuda", [1], [5], host_lengths=True)
    mla = batch.mla()
    with captured():
        for call in (lambda: mla.plan(**batch.indices), batch.attend):
            with pytest.raises(ValueError, match="under graph capture"):
                call()


@pytest.mark.timed
def test_plans_back_to_back_wait_for_nothing():
    batches = [Batch("cuda", [2, 1], [n, 3000 - n], host_lengths=True) for n in (5, 2000)]
    mla = batches[0].planned()
    batches[0].run(mla), batches[0].attend()
    results = []
    with busy_gpu():
        for batch in batches:
            mla.plan(**batch.indices, causal=True)
            results += [(batch, batch.run(mla)), (batch, batch.attend())]
            batch.indices["kv_lens"].fill_(-1)
    for batch, result in results:
        result.check(batch.expected())


def test_two_streams():
    batches = [Batch("cuda", [1, 2], [6000, 900]) for _ in range(2)]
    streams = [torch.cuda.Stream() for _ in batches]
    torch.cuda.synchronize()
    results = []
    for batch, stream in zip(batches * 3, streams * 3, strict=True):
        with torch.cuda.stream(stream):
            results.append((batch, batch.run(batch.planned())))
    torch.cuda.synchronize()
    for batch, result in results:
        result.check(batch.expected())


@pytest.mark.parametrize("heads", [16, 128])
def test_a_split_request_does_not_need_every_sm_at_once(heads):
    # Small blocks that sleep on many SMs keep the blocks of one request from running together.
    batch = Batch("cuda", [1], [20000], heads=heads)
    mla = batch.planned()
    alone = batch.run(mla)
    alone.check(batch.expected())
    torch.cuda.synchronize()
    for _ in range(8):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(40_000_000)
    for result in [batch.run(mla) for _ in range(3)]:
        assert torch.equal(result.out, alone.out)
        assert torch.equal(result.lse, alone.lse)
