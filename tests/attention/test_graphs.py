"""CUDA graphs and streams."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import octavo
from attention.batch import MIXED, Batch, Outputs, busy_gpu, captured, dirty_bytes
from attention.cases import both_places

pytestmark = pytest.mark.gpu

# The first step is the one captured. Later ones change the kernels, the splits and the padding.
STEPS = [
    ([1, 1, 0], [4096, 1, 0]),
    ([1, 1, 0], [16, 4096, 0]),
    ([150, 1, 40], [150, 700, 3000]),
    ([0, 0, 0], [0, 0, 0]),
    ([2, 4, 1], [33, 2, 0]),
    ([200, 0, 0], [4000, 0, 0]),
]
TABLES = pytest.mark.parametrize(
    "keys",
    [
        {"table": "dense", "pages": 300, "width": 260},
        {"table": "csr", "page_size": 1, "pages": 4200, "width": 4200},
        {"page_size": None, "pages": 4200},
    ],
    ids=["dense", "csr", "ragged"],
)


def _step(lengths, keys, **options):
    return Batch("cuda", *lengths, rows=200, **keys, **options)


def _replay(graph, result, step):
    result.poison()
    graph.replay()
    result.check(step.expected())


@TABLES
@both_places
@pytest.mark.parametrize("first", [0, 5], ids=["from_decode", "from_prefill"])
def test_a_captured_run_follows_later_plans(keys, host_lengths, first):
    live = _step(STEPS[first], keys, host_lengths=host_lengths)
    attn, result = live.planned(), Outputs(live.q)
    with captured() as graph:
        attn.run(live.q, live.kv, out=result.out, lse=result.lse)
    for lengths in STEPS:
        step = _step(lengths, keys)
        live.load(step)
        attn.plan(**live.indices, causal=True)
        _replay(graph, result, step)
        result.check_same_bits(live.run(attn))


@TABLES
@pytest.mark.parametrize("one_call", [False, True], ids=["plan_and_run", "attend"])
def test_a_captured_plan_follows_the_lengths(keys, one_call):
    live = _step(STEPS[0], keys)
    attn, result = live.attention(), Outputs(live.q)
    outputs = {"out": result.out, "lse": result.lse}
    with captured() as graph:
        if one_call:
            octavo.attend(live.q, live.kv, **live.indices, causal=True, **outputs)
        else:
            attn.plan(**live.indices, causal=True)
            attn.run(live.q, live.kv, **outputs)
    for lengths in STEPS:
        step = _step(lengths, keys)
        live.load(step)
        _replay(graph, result, step)


def test_a_captured_run_follows_the_batch_size_and_the_mask():
    keys = {"table": "csr", "pages": 300, "width": 300}
    live = _step(([1] * 4, [50] * 4), keys)
    attn, result = live.attention(max_requests=8), Outputs(live.q)
    attn.plan(**live.indices | {"qo_indptr": 1})
    with captured() as graph:
        attn.run(live.q, live.kv, out=result.out, lse=result.lse)
    for count, q_len in [(2, 1), (8, 20), (1, 3)]:
        step = _step(([q_len] * count, [400] * count), keys)
        indices, step.indices = step.indices, {"page_table": step.indices["page_table"]}
        live.load(step)
        table = live.indices["page_table"]
        attn.plan(**indices | {"qo_indptr": q_len, "page_table": table}, causal=True)
        _replay(graph, result, step)


def test_an_eager_run_follows_a_replayed_plan():
    keys = {"pages": 300, "width": 260}
    live = _step(STEPS[0], keys)
    attn = live.attention()
    with captured() as graph:
        attn.plan(**live.indices, causal=True)
    attn.plan(**live.indices | {"qo_indptr": 1}, causal=True)
    step = _step(STEPS[2], keys)
    live.load(step)
    graph.replay()
    live.run(attn).check(step.expected())


@pytest.mark.parametrize("name", ["qo_indptr", "kv_lens", "page_table"])
def test_host_tensors_are_refused_under_capture(name):
    batch = Batch("cuda", *MIXED)
    attn, result = batch.planned(), Outputs(batch.q)
    on_host = batch.indices | {name: batch.indices[name].cpu()}
    with captured() as graph:
        with pytest.raises(ValueError, match=f"{name} must .*captur"):
            attn.plan(**on_host)
        attn.run(batch.q, batch.kv, out=result.out, lse=result.lse)
    _replay(graph, result, batch)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_run_on_a_copied_table_cannot_be_captured():
    batch = Batch("cuda", *MIXED)
    batch.indices["page_table"] = batch.indices["page_table"].cpu()
    attn = batch.planned()
    with captured(), pytest.raises(ValueError, match=r"page_table must .*captur"):
        attn.run(batch.q, batch.kv)


@pytest.mark.timed
@pytest.mark.parametrize("count", [7, 3000])
@pytest.mark.parametrize("place", ["pageable", "pinned", "device"])
def test_plans_back_to_back_without_waiting(place, count):
    shapes = [([1] * count, [40] * count), ([2] * count, [9] * count)]
    batches = [Batch("cuda", *shape, heads=(2, 1), dim=64, width=32) for shape in shapes]
    where = "cuda" if place == "device" else "cpu"
    inputs = [{name: t.to(where) for name, t in batch.indices.items()} for batch in batches]
    shared = {
        name: t.pin_memory() if place == "pinned" else t.clone() for name, t in inputs[0].items()
    }
    attn, results = batches[0].attention(), [Outputs(batch.q) for batch in batches]

    def steps():
        for batch, given, result in zip(batches, inputs, results, strict=True):
            for name, tensor in shared.items():
                tensor.copy_(given[name])
            attn.plan(**shared, causal=True)
            attn.run(batch.q, batch.kv, out=result.out, lse=result.lse)
        for tensor in shared.values():
            tensor.fill_(-1)

    steps()  # Loading a kernel for the first time waits for the GPU.
    for result in results:
        result.poison()
    with busy_gpu():
        steps()
    for batch, result in zip(batches, results, strict=True):
        result.check(batch.expected())


def test_two_objects_on_two_streams():
    shapes = [([1, 40, 1], [20000, 6000, 50]), ([300, 2], [900, 15000])]
    batches = [Batch("cuda", *shape) for shape in shapes]
    alone = [batch.verify() for batch in batches]
    objects, streams = [b.attention() for b in batches], [torch.cuda.Stream() for _ in batches]
    torch.cuda.synchronize()
    for stream in streams:  # Work piles up behind this, and then runs side by side.
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
    results = []
    for _ in range(10):
        for batch, attn, stream, wanted in zip(batches, objects, streams, alone, strict=True):
            with torch.cuda.stream(stream):
                attn.plan(**batch.indices, causal=True)
                results.append((batch.run(attn), wanted))
    torch.cuda.synchronize()
    for result, wanted in results:
        result.check_same_bits(wanted)


def test_objects_share_scratch_along_a_stream():
    scratch = dirty_bytes(32 << 20, "cuda")
    batches = [Batch("cuda", [1, 40], [n, 6000]) for n in (20000, 9000)]
    objects = [batch.planned(scratch=scratch) for batch in batches]
    results = [Outputs(batch.q) for batch in batches]
    with captured() as graph:
        for batch, attn, result in [*zip(batches, objects, results, strict=True)] * 4:
            attn.run(batch.q, batch.kv, out=result.out, lse=result.lse)
    graph.replay()
    for batch, result in zip(batches, results, strict=True):
        result.check(batch.expected())


def test_a_run_sees_the_output_of_the_run_before_it():
    batch = Batch("cuda", [1, 40], [9000, 6000])
    attn = batch.planned()
    chain = [batch.q, *(torch.full_like(batch.q, torch.nan) for _ in range(4))]
    with captured() as graph:
        for q, out in itertools.pairwise(chain):
            attn.run(q, batch.kv, out=out, out_scale=30.0)
    graph.replay()
    for batch.q, out in itertools.pairwise(chain):
        batch.expected(out_scale=30.0).check(out)


FRESH_PROCESS = """
import ctypes
import torch
import flashinfer
import octavo

octavo.check()  # Loads the compiled library.
driver, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), ctypes.c_int(1)
assert driver.cuInit(0) == 0
assert driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active)) == 0
assert not active.value and not torch.cuda.is_initialized(), "importing created a CUDA context"

from attention.batch import MIXED, Batch, captured

batch = Batch("cuda", *MIXED)
with captured() as graph:
    results = [batch.run(batch.planned()), batch.attend()]
graph.replay()
for result in results:
    result.check(batch.expected())
"""


def test_import_creates_no_context_and_the_first_call_can_be_captured():
    tests = Path(__file__).parents[1]
    script = f"import sys; sys.path.append({str(tests)!r})\n{FRESH_PROCESS}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
