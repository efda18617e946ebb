"""What an MLA call costs the host (H), over 100,000 calls whose arguments keep changing."""

from __future__ import annotations

import functools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import octavo

from .mla import scratch_for
from .mla_batch import LATENT, PAGE_SIZE, SCALE, WIDTH, Batch, Shape
from .row import Case, Row, WrongAnswer, import_flashinfer
from .timing import Call

_SHAPE = Shape(heads=16, requests=64, kv_len=256)
_BURST = 20
# A cache with an entry for each call would pass these by far.
_MOST_SLOWDOWN = 1.5
_MOST_GROWTH_BYTES = 1 << 20


def _held_bytes(device: torch.device) -> int:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident + (torch.cuda.memory_allocated(device) if device.type == "cuda" else 0)


def steady_timer(call: Call, device: torch.device, calls: int = 100_000) -> list[float]:
    """As `host_timer`. Raises WrongAnswer if time or memory grows from the first tenth on."""
    wait = torch.get_device_module(device).synchronize
    samples = [0.0] * (calls // _BURST)
    tenth = len(samples) // 10
    held = 0
    for burst in range(len(samples)):
        if burst == tenth:
            held = _held_bytes(device)
        wait()
        start = time.perf_counter()
        for i in range(burst * _BURST, (burst + 1) * _BURST):
            call(i)
        samples[burst] = (time.perf_counter() - start) / _BURST
    growth = _held_bytes(device) - held
    if growth > _MOST_GROWTH_BYTES:
        raise WrongAnswer(f"memory grew by {growth} bytes over {calls} calls")
    first, last = (statistics.quantiles(part)[0] for part in (samples[:tenth], samples[-tenth:]))
    if last > _MOST_SLOWDOWN * first:
        raise WrongAnswer(
            f"a call took {first * 1e6:.1f} us at first, and {last * 1e6:.1f} at last"
        )
    return samples


def _views(batch: Batch) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """q, lengths, table and out for many sizes of batch, query and table. The first is whole."""
    views = []
    for q_len in (1, 2, 4):
        for requests in range(_SHAPE.requests // q_len, 0, -1):
            q, out = (
                x[0][: requests * q_len].unflatten(0, (-1, q_len)) for x in (batch.q, batch.out)
            )
            for pages in range(batch.page_table.shape[1], 0, -1):
                lengths = batch.kv_lens[:requests].clamp(max=pages * PAGE_SIZE)
                views.append((q, lengths, batch.page_table[:requests, :pages], out))
    return views


def _function(batch: Batch) -> Call:
    decode = import_flashinfer(ours=True).mla.trtllm_batch_decode_with_kv_cache_mla
    views, cache, workspace = _views(batch), batch.cache[0], scratch_for(batch)

    def call(i: int) -> object:
        q, lengths, table, out = views[i % len(views)]
        return decode(
            query=q,
            kv_cache=cache,
            workspace_buffer=workspace,
            qk_nope_head_dim=128,
            kv_lora_rank=LATENT,
            qk_rope_head_dim=WIDTH - LATENT,
            block_tables=table,
            seq_lens=lengths,
            max_seq_len=_SHAPE.kv_len + i,
            out=out,
            bmm1_scale=SCALE + i * 1e-7,
        )

    return call


def _run(batch: Batch) -> Call:
    cache, scratch, steps = batch.cache[0], scratch_for(batch), []
    for q, lengths, table, out in _views(batch):
        mla = octavo.MLA(
            num_heads=_SHAPE.heads, max_requests=len(q), scratch=scratch, device=batch.device
        )
        mla.plan(q.shape[1], lengths, table, causal=True)
        steps.append((mla, q, out))

    def call(i: int) -> object:
        mla, q, out = steps[i % len(steps)]
        return mla.run(q, cache, scale=SCALE + i * 1e-7, out=out)

    return call


def _case(form: Callable[[Batch], Call], device: torch.device) -> Case:
    batch = Batch(_SHAPE, device, copies=1)
    return Case(form(batch), batch.check, timer=functools.partial(steady_timer, device=device))


ROWS = [
    Row("H5", "host", "MLA.run, 100,000 calls", functools.partial(_case, _run), target_us=12),
    Row("H6", "host", "MLA function, likewise", functools.partial(_case, _function), target_us=12),
]
