"""Checks and times rows, ours and the peers' alike."""

from __future__ import annotations

import statistics
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

import torch

from .._runtime import check
from .row import Case, Row, Unavailable, WrongAnswer
from .timing import RECORDED, Ceilings, Timer, graph_timer, measure_ceilings, wall_timer


@dataclass
class Result:
    id: str
    title: str
    status: Literal["ok", "skipped", "wrong", "error"] = "ok"
    message: str = ""
    us: float | None = None
    # The distance between the quartiles, over the median.
    spread: float | None = None
    # Whichever bounds the row.
    tb_per_s: float | None = None
    tflop_per_s: float | None = None
    floor_us: float | None = None
    # Recorded times and targets are scaled by this run's ceiling over the recorded one.
    target_us: float | None = None
    recorded_peer: str | None = None
    recorded_us: float | None = None
    peer_us: dict[str, float] = field(default_factory=dict)
    peer_errors: dict[str, str] = field(default_factory=dict)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


class Runner:
    def __init__(self, peers: Collection[str]) -> None:
        self.peers = peers
        self.ceilings: dict[str, Ceilings] = {}

    def run(self, row: Row) -> Result:
        """Never raises: what goes wrong is in the result."""
        result = Result(row.id, row.title)
        try:
            self._measure(row, result)
        except Unavailable as error:
            result.status, result.message = "skipped", str(error)
        except WrongAnswer as error:
            result.status, result.message = "wrong", str(error)
        except Exception as error:
            result.status, result.message = "error", _describe(error)
        return result

    def _measure(self, row: Row, result: Result) -> None:
        device = torch.device(row.device)
        if device.type == "cuda" and not torch.cuda.is_available():
            raise Unavailable("needs a GPU")
        torch.manual_seed(0)
        case = row.build(device)
        case.check(case.run)

        work = case.work
        if any(work) and row.device not in self.ceilings:
            self.ceilings[row.device] = measure_ceilings(device)
        timer = case.timer or _default_timer(case, device)
        samples = timer(case.run)
        check()

        seconds = statistics.median(samples)
        result.us = seconds * 1e6
        if len(samples) > 1:
            low, _, high = statistics.quantiles(samples, method="inclusive")
            result.spread = (high - low) / seconds
        scale = 1.0
        if any(work):
            ceilings = self.ceilings[row.device]
            result.floor_us = ceilings.floor(*work) * 1e6
            scale = ceilings.floor(*work) / RECORDED.floor(*work)
            if ceilings.compute_bound(*work):
                result.tflop_per_s = case.flops / seconds / 1e12
            else:
                result.tb_per_s = case.bytes / seconds / 1e12
        if row.recorded:
            result.recorded_peer, result.recorded_us = row.recorded[0], row.recorded[1] * scale
        if row.target_us:
            result.target_us = row.target_us * scale

        self._measure_peers(case, timer, result)
        if row.target_speedup and result.peer_us:
            result.target_us = min(result.peer_us.values()) / row.target_speedup

    def _measure_peers(self, case: Case, timer: Timer, result: Result) -> None:
        for variant, set_up in case.peers.items():
            peer = variant.partition("/")[0]
            if peer not in self.peers:
                continue
            try:
                call = set_up()
                case.check(call)
                us = statistics.median(timer(call)) * 1e6
            except (Unavailable, ImportError):
                continue
            except Exception as error:
                result.peer_errors[variant] = _describe(error)
                continue
            result.peer_us[peer] = min(us, result.peer_us.get(peer, us))


def _default_timer(case: Case, device: torch.device) -> Timer:
    if device.type == "cpu":
        return wall_timer
    floor = RECORDED.floor(*case.work)
    heavy = case.work[1] / RECORDED.flops_per_s > floor / 4
    return graph_timer(copies=case.copies, floor=floor, rest=heavy)
