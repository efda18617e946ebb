"""A call does no tuning and grows no cache. `octavo bench H5 H6` times it on a GPU."""

import mmap
import time
import tracemalloc

import pytest
import torch

from attention.batch import dirty_bytes
from flashinfer.mla import trtllm_batch_decode_with_kv_cache_mla
from mla.batch import Batch
from octavo._bench.mla_host import steady_timer
from octavo._bench.row import WrongAnswer

CPU = torch.device("cpu")


@pytest.mark.repetitive
def test_changing_arguments_leave_no_python_object_behind(device):
    batch = Batch(device, [1] * 7, [1] * 7, heads=1, width=50)
    workspace = dirty_bytes(1 << 20, device)
    table, lengths = batch.indices["page_table"], batch.indices["kv_lens"]

    def held_after(calls):
        for i in calls:
            n = 1 + i % 7
            trtllm_batch_decode_with_kv_cache_mla(
                *(batch.q[:n, None], batch.kv, workspace, 128, 512, 64),
                *(table[:n, : 1 + i % 50], lengths[:n], 1 + i),
                bmm1_scale=1 / (1 + i),
            )
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -held_after(range(100)) + held_after(range(100, 2100)) < 2000
    finally:
        tracemalloc.stop()


def test_the_benchmark_sees_a_growing_cache():
    cache = []

    def leak(_):
        # New pages: the heap would first hand out what earlier tests have freed.
        cache.append(mmap.mmap(-1, 1 << 18))
        cache[-1].write(bytes([1]) * (1 << 18))

    with pytest.raises(WrongAnswer, match="memory grew"):
        steady_timer(leak, CPU, calls=400)


def test_the_benchmark_sees_a_call_that_slows_down(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert steady_timer(lambda i: clock.__setitem__(0, clock[0] + 1), CPU, calls=400) == [1] * 20
    with pytest.raises(WrongAnswer, match="at first"):
        steady_timer(lambda i: clock.__setitem__(0, clock[0] + i), CPU, calls=400)
