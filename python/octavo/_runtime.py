"""Calls that concern the library as a whole."""

from __future__ import annotations

from ._native import lib


def check(*, wait: bool = True) -> None:
    """Wait for the GPU, then raise the first fault that a kernel has met since the last call.

    A fault is a bad length, offset or page id in device memory. It is raised as a ValueError that
    names the op and the request.

    With `wait=False` it costs next to nothing, and sees only faults that have arrived from ops that
    keep no state: an `Attention` object's come from its own next plan.
    """
    lib.check(wait)
