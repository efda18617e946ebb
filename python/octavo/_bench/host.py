"""What the `flashinfer` names cost the host (H)."""

from __future__ import annotations

import functools
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from .attention_batch import Batch, Shape
from .attention_peers import flashinfer_decoder
from .row import Case, Row, WrongAnswer, import_flashinfer
from .timing import Call, host_timer

# The clock starts with torch loaded, its CUDA context made and the inputs on the device.
_FIRST_DECODE = """
import sys, time, torch
table, sizes, q, cache = torch.load(sys.argv[1])
workspace = torch.empty(128 << 20, dtype=torch.uint8, device=q.device)
wait = torch.get_device_module(q.device).synchronize
wait()
start = time.perf_counter()
import flashinfer
wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD")
wrapper.plan(*table, *sizes, q_data_type=q.dtype, kv_data_type=q.dtype)
out = wrapper.run(q, cache)
wait()
torch.save((time.perf_counter() - start, out), sys.argv[1])
"""


def _decodes(requests: int, device: torch.device) -> Batch:
    return Batch(Shape([1] * requests, [1024] * requests), device, copies=1)


def expect_no_sync(call: Call) -> None:
    """A call that returns while earlier work is still running has not waited for the GPU."""
    busy = torch.cuda.Event()
    torch.cuda._sleep(200_000_000)  # Cycles: about 0.1 s.
    busy.record()
    call(0)
    if busy.query():
        raise WrongAnswer("the call waited for the GPU")


def _plan(requests: int, device: torch.device) -> Case:
    batch = _decodes(requests, device)
    plan, run = flashinfer_decoder(batch, ours=True)

    def check(call: Call) -> None:
        expect_no_sync(call)
        batch.check(run)

    return Case(plan, check, timer=host_timer)


def _run(device: torch.device) -> Case:
    batch = _decodes(8, device)
    return Case(flashinfer_decoder(batch, ours=True)[1], batch.check, timer=host_timer)


def first_decode(device: torch.device) -> Case:
    import_flashinfer(ours=True)
    batch = _decodes(8, device)
    shape = batch.shape
    table = batch.page_indptr, batch.page_ids, batch.last_page_lens
    sizes = shape.num_qo_heads, shape.num_kv_heads, shape.head_dim, shape.page_size

    @functools.cache
    def seconds_and_output() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "tensors.pt")
            torch.save((table, sizes, batch.q[0], (batch.k[0], batch.v[0])), path)
            command = [sys.executable, "-c", _FIRST_DECODE, str(path)]
            child = subprocess.run(command, capture_output=True, text=True, timeout=600)
            if child.returncode != 0:
                why = child.stderr.strip().rpartition("\n")[2]
                raise RuntimeError(f"the new process ended with {child.returncode}: {why}")
            return torch.load(path)

    return Case(
        lambda _: seconds_and_output()[1], batch.check, timer=lambda _: [seconds_and_output()[0]]
    )


def _row(name: str, title: str, build: Any, recorded_us: float, target_us: float) -> Row:
    return Row(name, "host", title, build, recorded=("FI", recorded_us), target_us=target_us)


ROWS = [
    _row("H1", "plan 64 decodes, no sync", functools.partial(_plan, 64), 227, 20),
    _row("H2", "plan 1024 decodes, no sync", functools.partial(_plan, 1024), 2534, 20),
    _row("H3", "decode run(out=)", _run, 17, 7),
    _row("H4", "import, plan, first decode", first_decode, 42e6, 0.3e6),
]
