"""What a family of benchmarks defines: rows, each of which builds a case."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .timing import Call, Timer

PEERS = ("torch", "cudnn", "flashinfer", "fa3", "flashmla", "vllm")
_COLD_BYTES = 250e6


class WrongAnswer(Exception):
    """An output differs from the reference."""


class Unavailable(Exception):
    """A row or a peer cannot run here. It is skipped, which is no failure."""


@dataclass(frozen=True)
class Case:
    """A workload whose inputs exist."""

    run: Call
    # Makes the call that it is given, ours or a peer's, and raises WrongAnswer if that is wrong.
    check: Callable[[Call], None]
    # The least traffic and arithmetic of one call.
    bytes: float = 0
    flops: float = 0
    # The calls rotate over this many sets of inputs.
    copies: int = 1
    # Each sets a peer up, or raises Unavailable or ImportError. A key is one of PEERS, or
    # "peer/variant" where a peer has several back ends; its fastest counts.
    peers: Mapping[str, Callable[[], Call]] = field(default_factory=dict)
    # Default: graph replays on a GPU, the wall clock on the CPU.
    timer: Timer | None = None
    # How much faster than the ceiling's type this arithmetic can run: 2 for FP8.
    flops_speedup: float = 1

    @property
    def work(self) -> tuple[float, float]:
        """Bytes and operations, as the ceilings count them."""
        return self.bytes, self.flops / self.flops_speedup


@dataclass(frozen=True)
class Row:
    id: str
    group: str
    title: str
    build: Callable[[torch.device], Case]
    device: str = "cuda"
    # The best peer's name and microseconds, on an H100 with the ceilings timing.RECORDED.
    recorded: tuple[str, float] | None = None
    # On that H100.
    target_us: float | None = None
    # Over the best peer of the same run.
    target_speedup: float | None = None


def cold_copies(num_bytes: float) -> int:
    """How many sets of inputs to rotate over so that each has left the caches by its next turn."""
    return math.ceil(_COLD_BYTES / num_bytes)


def expect_close(
    found: torch.Tensor, wanted: torch.Tensor, tolerance: torch.Tensor | float
) -> None:
    """Raise WrongAnswer unless every element lies within its tolerance. NaN never does."""
    if found.shape != wanted.shape:
        raise WrongAnswer(f"shape {tuple(found.shape)}, not {tuple(wanted.shape)}")
    wrong = ~((found.double() - wanted).abs() <= tolerance)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise WrongAnswer(
            f"{int(wrong.sum())} of {wrong.numel()} elements are off; "
            f"{at} is {float(found[at]):.5g}, not {float(wanted[at]):.5g}"
        )


def import_flashinfer(*, ours: bool) -> Any:
    """Octavo's `flashinfer` package or the real one. They share a name, so at most one is here."""
    try:
        module = importlib.import_module("flashinfer")
    except ImportError as error:
        raise Unavailable(f"flashinfer cannot be imported: {error}") from error
    if ("octavo" in module.__version__) != ours:
        raise Unavailable(f"the installed flashinfer is {module.__version__}")
    return module
