"""Clocks, and the ceilings of a device."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

# One call of the code under test. It gets its own number, to pick a set of inputs by.
Call = Callable[[int], object]
# Gives samples of the seconds that one call takes.
Timer = Callable[[Call], list[float]]


@dataclass(frozen=True)
class Ceilings:
    bytes_per_s: float
    flops_per_s: float

    def floor(self, num_bytes: float, flops: float) -> float:
        return max(num_bytes / self.bytes_per_s, flops / self.flops_per_s)

    def compute_bound(self, num_bytes: float, flops: float) -> bool:
        return flops / self.flops_per_s > num_bytes / self.bytes_per_s


# Of the H100 80GB HBM3 (CUDA 13.0, torch 2.11) on which the peers' times were recorded.
RECORDED = Ceilings(bytes_per_s=3.16e12, flops_per_s=777e12)


def graph_timer(*, copies: int = 1, floor: float = 0, rest: bool = False) -> Timer:
    """Times replays of a CUDA graph of at least 8 calls, more if `floor` seconds is short.

    Heavy arithmetic makes an H100 lower its clock. With `rest` it first idles, so that a result
    does not depend on what ran before.
    """
    wanted = min(max(8, 500e-6 / max(floor, 1e-6)), 64)
    calls = copies * math.ceil(wanted / copies)

    def timer(call: Call) -> list[float]:
        graph = torch.cuda.CUDAGraph()
        call(0)
        with torch.cuda.graph(graph):
            for i in range(calls):
                call(i)
        if rest:
            time.sleep(0.25)
        replays = 7 if floor * calls > 2e-3 else 21
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        # Replays are queued back to back, so the GPU never waits for the host inside a sample.
        graph.replay()
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        return [a.elapsed_time(b) * 1e-3 / calls for a, b in itertools.pairwise(events)]

    return timer


def wall_timer(call: Call) -> list[float]:
    """Times single calls on the CPU: at least 5, and more until a second has passed."""
    call(0)
    samples: list[float] = []
    while len(samples) < 5 or (sum(samples) < 1 and len(samples) < 100):
        start = time.perf_counter()
        call(len(samples) + 1)
        samples.append(time.perf_counter() - start)
    return samples


def host_timer(call: Call) -> list[float]:
    """Times the host's part of GPU calls, in bursts too short to fill the launch queue."""
    burst = 20
    samples = []
    for _ in range(30):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for i in range(burst):
            call(i)
        samples.append((time.perf_counter() - start) / burst)
    return samples[5:]


def measure_ceilings(device: torch.device) -> Ceilings:
    """The best rates of torch's sum over 1 GiB and of its matrix product (bf16; CPU: float32)."""
    on_gpu = device.type == "cuda"
    timer = graph_timer(floor=1e-3, rest=True) if on_gpu else wall_timer
    # On an H100, torch sums float64 at 3.15 TB/s but float32 at only 3.10.
    data = torch.rand(1 << 20, dtype=torch.float64, device=device).repeat(1 << 7)
    read = data.nbytes / min(timer(lambda _: data.sum()))
    n, dtype = (8192, torch.bfloat16) if on_gpu else (2048, torch.float32)
    a, b, product = torch.randn(3, n, n, device=device, dtype=dtype)
    multiply = 2 * n**3 / min(timer(lambda _: torch.matmul(a, b.T, out=product)))
    time.sleep(0.25 if on_gpu else 0)  # The clock is low for a while after that product.
    return Ceilings(read, multiply)
